"""Exactly which arrays a load is to make, once the file has settled the model's open dims."""

from collections.abc import Mapping

from .._build.memory import require_room
from .._build.placing import Library, Target
from .._build.resolving import DeviceOption, resolve
from .._meta.dtypes import traits
from .._meta.shapes import static
from .._meta.tensor import TensorMeta, known_dtype
from .._meta.value import altered
from .matching.match import Match


def targets_of(
    match: Match,
    fresh: Mapping[int, TensorMeta],
    numbers: frozenset[str],
    library: Library,
    device: DeviceOption,
) -> dict[int, Target]:
    """A target for each tensor that is loaded or `fresh`, by its position, if all fit in memory.

    `numbers` are the paths of Python numbers, which stay on the host.
    """
    model = match.model
    targets = {}
    metas = {}
    for position, as_stored in enumerate(match.metas):
        meta = fresh.get(position)
        if as_stored is not None:
            meta = settled(model.metas[position], as_stored)
        if meta is None:
            continue
        if model.paths[position] in numbers:
            targets[position] = Target((), known_dtype(meta), "numpy")
        else:
            metas[position] = meta
    arrays = model.only(list(metas)).with_metas(list(metas.values()))
    targets.update(zip(metas, resolve(arrays, "data", library, device), strict=True))
    # A tensor that grows is there twice for a while: as `init` gives it, and as it is loaded.
    grown = [targets[position] for position in fresh if match.metas[position] is not None]
    require_room([*targets.values(), *grown])
    return targets


def settled(meta: TensorMeta, as_stored: TensorMeta) -> TensorMeta:
    """The model's meta, with the sizes and the dtype that it left open taken from the file."""
    if meta.is_static and meta.dtype is not None:
        return meta
    shape, dtype = static(as_stored.shape), as_stored.dtype
    if meta.dtype is not None and traits(meta.dtype).kind == "key":
        # A file holds a key as a last dim of uint32.
        shape, dtype = shape[:-1], meta.dtype
    # The stored shape has a layout's padding in it already.
    return altered(meta, shape=shape, dtype=dtype, layout=None, quant=None)
