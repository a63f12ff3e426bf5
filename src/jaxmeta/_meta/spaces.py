"""Gymnasium's spaces and dm_env's specs, which are recognised and never imported."""

from typing import Any, NamedTuple

from .errors import MetaError
from .imported import imported_class


class SpaceFields(NamedTuple):
    """What a space or a spec says of its samples, as arguments for `TensorMeta`."""

    shape: tuple[int, ...]
    dtype: object
    bounds: tuple[object, object] | None
    name: str | None = None


def spaces_in(space: Any) -> dict[str, object] | tuple[object, ...] | None:
    """A `Dict` or a `Tuple` space as the container that its samples are, or else `None`."""
    if _is_space(space, "Dict"):
        return dict(space.spaces)
    if _is_space(space, "Tuple"):
        return tuple(space.spaces)
    return None


def fields_of_space(space: Any) -> SpaceFields | None:
    """The fields of a Gymnasium space or a dm_env spec, or `None` for anything else."""
    if _is_spec(space, "Array"):
        fields = SpaceFields(space.shape, space.dtype, None, space.name)
        if _is_spec(space, "StringArray"):
            fields = fields._replace(dtype="string")
        if hasattr(space, "minimum"):
            fields = fields._replace(bounds=(space.minimum, space.maximum))
        return fields
    if not _is_space(space, "Space"):
        return None
    if _is_space(space, "Box"):
        bounds = space.low, space.high
    elif _is_space(space, "Discrete"):
        bounds = int(space.start), int(space.start) + int(space.n) - 1
    elif _is_space(space, "MultiDiscrete"):
        start = getattr(space, "start", 0)
        bounds = start, start + (space.nvec - 1)
    elif _is_space(space, "MultiBinary"):
        bounds = 0, 1
    elif space.shape is None or space.dtype is None:
        raise MetaError(
            f"a {type(space).__name__} space has no fixed shape; put a TensorMeta in its place"
        )
    else:
        bounds = None
    return SpaceFields(space.shape, space.dtype, bounds)


def _is_space(x: object, name: str) -> bool:
    classes = imported_class("gymnasium.spaces", name) + imported_class("gym.spaces", name)
    return isinstance(x, classes)


def _is_spec(x: object, name: str) -> bool:
    return isinstance(x, imported_class("dm_env.specs", name))
