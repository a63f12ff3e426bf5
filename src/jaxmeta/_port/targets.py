"""Exactly which arrays a load is to make, once the file has settled the model's open dims."""

from .._build.memory import require_room
from .._build.placing import Library, Target
from .._build.resolving import DeviceOption, resolve
from .._meta.dtypes import traits
from .._meta.shapes import static
from .._meta.tensor import TensorMeta, known_dtype
from .._meta.value import altered
from .matching.match import Match


def targets_of(
    match: Match, numbers: frozenset[str], library: Library, device: DeviceOption
) -> dict[int, Target]:
    """A target for each tensor that is not left out, by its position, if they all fit in memory.

    `numbers` are the paths of Python numbers, which stay on the host.
    """
    model = match.model
    targets = {}
    settled = {}
    for position, as_stored in enumerate(match.metas):
        if as_stored is None:
            continue
        if model.paths[position] in numbers:
            targets[position] = Target((), known_dtype(as_stored), "numpy")
        else:
            settled[position] = _settled(model.metas[position], as_stored)
    arrays = model.only(list(settled)).with_metas(list(settled.values()))
    targets.update(zip(settled, resolve(arrays, "data", library, device), strict=True))
    require_room(targets.values())
    return targets


def _settled(meta: TensorMeta, as_stored: TensorMeta) -> TensorMeta:
    """The model's meta, with the sizes and the dtype that it left open taken from the file."""
    if meta.is_static and meta.dtype is not None:
        return meta
    shape, dtype = static(as_stored.shape), as_stored.dtype
    if meta.dtype is not None and traits(meta.dtype).kind == "key":
        # A file holds a key as a last dim of uint32.
        shape, dtype = shape[:-1], meta.dtype
    # The stored shape has a layout's padding in it already.
    return altered(meta, shape=shape, dtype=dtype, layout=None, quant=None)
