"""Gymnasium's spaces and dm_env's specs, which are recognised and never imported."""

import sys
from typing import Any

from .errors import MetaError

_GYMS = ("gymnasium.spaces", "gym.spaces")


def _is(x: Any, name: str, modules: tuple[str, ...] = _GYMS) -> bool:
    # An instance can only exist once its owner has imported the library.
    return any(isinstance(x, getattr(sys.modules.get(module), name, ())) for module in modules)


def spaces_in(x: Any) -> Any:
    """A `Dict` or a `Tuple` space as the container that its samples are, or else `None`."""
    return dict(x.spaces) if _is(x, "Dict") else tuple(x.spaces) if _is(x, "Tuple") else None


def fields_of_spec(x: Any) -> dict[str, Any] | None:
    """The fields of the `TensorMeta` for a space or a spec, or `None` if `x` is neither."""
    if _is(x, "Array", ("dm_env.specs",)):
        dtype = "string" if _is(x, "StringArray", ("dm_env.specs",)) else x.dtype
        bounds = (x.minimum, x.maximum) if hasattr(x, "minimum") else None
        return {"shape": x.shape, "dtype": dtype, "name": x.name, "bounds": bounds}
    if not _is(x, "Space"):
        return None
    if _is(x, "Box"):
        bounds = x.low, x.high
    elif _is(x, "Discrete"):
        bounds = int(x.start), int(x.start) + int(x.n) - 1
    elif _is(x, "MultiDiscrete"):
        start = getattr(x, "start", 0)
        bounds = start, start + (x.nvec - 1)
    elif _is(x, "MultiBinary"):
        bounds = 0, 1
    elif x.shape is None or x.dtype is None:
        raise MetaError(
            f"a {type(x).__name__} space has no fixed shape; put a TensorMeta in its place"
        )
    else:
        bounds = None
    return {"shape": x.shape, "dtype": x.dtype, "bounds": bounds}
