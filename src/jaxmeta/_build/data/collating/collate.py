"""`collate`, which calls the other files of this folder in turn."""

from collections.abc import Mapping
from types import ModuleType
from typing import Literal

from ...._meta.errors import MetaError
from ...._meta.placement import find_device
from ...._meta.settings import is_tracing
from ...._meta.tree import flat_view
from ...._meta.types import PyTree
from ...placing import place_fresh
from ...resolving import DeviceOption, library_of
from ..agreement import require_jax_for_local
from .examples import split_into_columns
from .lengths import MeasuredExamples, measure
from .padding import fill_values, mask, padded
from .plan import plan_for, targets_for
from .processes import agreed_sizes
from .rows import as_arrays
from .sizing import SizesOption, as_buckets


def collate(
    metas: object,
    examples: object,
    *,
    sizes: SizesOption | None = None,
    fill: complex | str | Mapping[str, complex | str] = 0,
    side: Literal["right", "left"] = "right",
    subset: bool = False,
    local: bool = False,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
) -> tuple[PyTree, dict[str, PyTree]]:
    """One batch of ragged examples, padded and placed as the metas say, and its masks.

    Args:
        metas: A meta or a tree. Every tensor has the same named first dim, the batch.
        examples: A list of trees without that dim, or else one tree of columns. Values are lists
            or any library's arrays, and are cast as by `from_data(cast=True)`.
        sizes: For a named dim, its size, or ascending buckets of which the smallest that holds is
            taken. Any other dim takes the longest, rounded up to what its sharding divides.
        fill: The padding's value, or a mapping of path globs to values, with 0 for the rest.
        side: Where an example's padding goes. Rows of padding always come last.
        subset: Whether examples may have fields that the metas lack.
        local: Whether `examples` are only this process's own. `sizes` are still the whole batch's.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's. No backend then starts.

    Returns:
        Arrays in the structure of `metas`, and a dict with a bool array for each named dim, which
        is true where the data is real: `[batch]` for the batch's, and `[batch, size]` for others.

    Raises:
        MismatchError: An example's paths, shapes or dtypes disagree with the metas.
        MetaError: An example exceeds `sizes`, or a dtype cannot hold a value.

    >>> tokens = jm.TensorMeta(("batch", "seq"), "int32")
    >>> batch, masks = jm.collate(tokens, [[5, 6, 7], [8]], sizes={"seq": (4, 16)})
    >>> batch.tolist(), masks["seq"].sum(axis=1).tolist()
    ([[5, 6, 7, 0], [8, 0, 0, 0]], [3, 1])
    """
    flat, library = flat_view(metas), library_of(xp)
    if side not in ("right", "left"):
        raise MetaError(f'side is "right" or "left", found {side!r}')
    if library == "jax" and is_tracing():
        raise MetaError("collate works on the host; call it outside jit, and pass its result in")
    if local:
        require_jax_for_local(library)
    plan = plan_for(flat, library, find_device(device) if library == "jax" else None)
    buckets = as_buckets(sizes, plan)
    fills = fill_values(fill, plan)

    def read_examples() -> MeasuredExamples:
        columns = split_into_columns(flat, examples, subset=subset)
        return measure(plan, list(map(as_arrays, flat.paths, plan.example_metas, columns)))

    measured, chosen, rows = agreed_sizes(plan, buckets, read_examples, local=local)
    field_targets, mask_targets = targets_for(plan, chosen, device)
    arrays = []
    for column, value, target in zip(measured.columns, fills, field_targets, strict=True):
        arrays.append(place_fresh(padded(column, value, target, rows, side), target))
    masks = {}
    for name, target in zip(plan.names, mask_targets, strict=True):
        masks[name] = place_fresh(mask(measured, name, target, rows, side), target)
    return flat.rebuild(arrays), masks
