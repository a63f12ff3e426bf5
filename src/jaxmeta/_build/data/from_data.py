"""`from_data` and `to_bytes`."""

from collections.abc import Sequence
from typing import Any, overload

import jax
import numpy as np

from ..._check.checks import check
from ..._check.comparison import Comparison
from ..._check.dims import DimSolver
from ..._check.pairing import ComparedLeaf, ComparedTree, pairs, side_of
from ..._check.report import Mismatch
from ..._meta.arrays import buffers_of, has_values, is_concrete, is_tensor, is_torch
from ..._meta.containers import require_no_hidden_tensors
from ..._meta.dtypes import as_dtype, traits
from ..._meta.errors import MetaError, locating
from ..._meta.flat import FlatTree
from ..._meta.host import HostArray, as_array, fetch, to_numpy
from ..._meta.paths import flatten_with_paths
from ..._meta.placement import find_device
from ..._meta.quant import stored_range
from ..._meta.shapes import as_shape, format_shape, static
from ..._meta.tensor import TensorMeta, known_dtype
from ..._meta.tree import flat_view, tree_of
from ..._meta.value import altered, is_value
from ..casting import cast_checked
from ..placing import place
from ..resolving import library_of, require_dtype, require_real, resolve
from . import raw_bytes
from .shaping import Data


@overload
def from_data(
    metas: TensorMeta,
    data: Any,
    *,
    shape: Sequence[int] | None = None,
    device: Any = None,
    xp: None = None,
    copy: bool | None = True,
    local: bool = False,
    cast: bool = False,
) -> jax.Array: ...
@overload
def from_data(
    metas: object,
    data: Any,
    *,
    shape: Sequence[int] | None = None,
    device: Any = None,
    xp: Any = None,
    copy: bool | None = True,
    local: bool = False,
    cast: bool = False,
) -> Any: ...
def from_data(
    metas: Any,
    data: Any,
    *,
    shape: Sequence[int] | None = None,
    device: Any = None,
    xp: Any = None,
    copy: bool | None = True,
    local: bool = False,
    cast: bool = False,
) -> Any:
    """Arrays that hold your data, checked against the metas and placed as they say.

    Args:
        metas: A meta or a tree. One unknown dim of each is inferred from the count of flat data.
        data: A flat or nested sequence, an array, or raw bytes, row-major. A tree's data is
            matched by path.
        shape: All the sizes of one tensor, where the count cannot tell them.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        copy: `False` shares the data's memory or raises, and `None` shares it if it can.
        local: Whether `data` is only this process's part of a sharded array.
        cast: Whether an array of another dtype is converted, on the host, as `load` would: floats
            to floats, rounding, and integers to integers that hold every value.

    Returns:
        Arrays in the structure of `metas`.

    Raises:
        MismatchError: A path, a shape or an array's dtype disagrees with the metas.
        MetaError: The count fits no shape or several, or a dtype cannot hold a number.

    >>> jm.from_data(jm.TensorMeta((None, 3), "int32"), range(6))
    Array([[0, 1, 2],
           [3, 4, 5]], dtype=int32)
    """
    flat, library = flat_view(metas), library_of(xp)
    if shape is not None:
        flat = _with_shape(flat, shape)
    if local and library != "jax":
        raise MetaError(f"local=True makes a sharded JAX array, which {library} cannot hold")
    comparison = Comparison()
    flat, found = _data_for(flat, data, comparison)

    def take(path: str, meta: TensorMeta, given: Any) -> Data:
        require_dtype(known_dtype(meta), "data", library)
        sharding = (find_device(device) or meta.sharding) if local else None
        if local and sharding is None:
            raise MetaError("local=True needs a sharding, to tell which part this process holds")
        source = Data(path, meta, given, sharding and require_real(sharding), cast=cast)
        source.compare(comparison)
        return source

    def as_stored(_: str, meta: TensorMeta, source: Data) -> TensorMeta:
        sharding = meta.sharding if device is None and library != "numpy" else None
        return meta.replace(
            shape=source.shape, sharding=sharding, layout=None, quant=None, bounds=None
        )

    sources = flat.each(take, found)
    _infer_flat_shapes(sources, comparison)
    targets = resolve(flat.with_metas(flat.each(as_stored, sources)), "data", library, device)
    return flat.rebuild(flat.each(lambda _, __, *row: _deliver(*row, copy=copy), sources, targets))


def _with_shape(flat: FlatTree, shape: Any) -> FlatTree:
    if not (flat.is_lone and flat.metas):
        raise MetaError("shape= is for one tensor; bind a tree's dims instead")
    (meta,) = flat.metas
    sizes, dims = static(as_shape(shape)), DimSolver()
    dims.match_meta("", meta, sizes, is_logical=True)
    dims.settle()
    if dims.faults:
        raise MetaError(f"shape={format_shape(sizes)} does not agree with {meta}")
    return flat.with_metas([altered(meta, shape=sizes)])


def _data_for(flat: FlatTree, data: Any, comparison: Comparison) -> tuple[FlatTree, list[Any]]:
    """The tree, carrying the data's own scalars where it carried any, and each tensor's data."""
    if flat.is_lone and flat.metas:
        return flat, [data]
    whole = set(flat.paths)
    paths, values, treedef = flatten_with_paths(data, is_value, whole=whole)
    others = {path: x for path, x in zip(paths, values, strict=True) if path not in whole}
    require_no_hidden_tensors(others, others.values())
    offered = [
        None if callable(v) else ComparedLeaf(p, v, True)
        for p, v in zip(paths, values, strict=True)
    ]
    side = side_of(tree_of(flat))
    positions = {id(leaf): position for position, leaf in enumerate(side.leaves)}
    found, leaves = [], list(flat.leaves)
    for wanted, leaf in pairs(side, ComparedTree(offered, treedef)):
        if wanted and leaf and wanted.is_tensor:
            found.append(leaf.value)
        elif wanted and leaf:
            leaves[positions[id(wanted)]] = leaf.value
        elif wanted:
            comparison.record(Mismatch(wanted.path, "missing", wanted.meta, None))
        elif leaf:
            comparison.record(Mismatch(leaf.path, "extra", None, leaf.rough_meta))
    if comparison.found:
        comparison.total = len(found) + len(comparison.found)
        comparison.require()
    return FlatTree(flat.structure, leaves, flat.leaf_paths), found


def _infer_flat_shapes(sources: list[Data], comparison: Comparison) -> None:
    """One tensor's count may bind a name that tells another's shape, so this goes in rounds."""
    waiting, is_stuck = sources, False
    while True:
        comparison.require()
        before = len(waiting)
        waiting = [source for source in waiting if source.shape is None]
        if not waiting:
            return
        for source in waiting:
            with locating(source.path):
                source.infer(comparison.dims, is_last_chance=is_stuck)
        is_stuck = len(waiting) == before and all(source.shape is None for source in waiting)


def _deliver(source: Data, target: Any, *, copy: bool | None) -> Any:
    values = source.values()
    if source.meta.quant is not None and not isinstance(values, jax.core.Tracer):
        require_stored_range(source.meta, as_array(values))
    result = place(fetch(values) if source.share else values, target, copy=bool(copy))
    if copy is False and 0 not in target.shape and not _shares_memory(result, source.original):
        raise MetaError(
            "copy=False, but the result cannot share the data's memory. That takes an array or "
            "bytes in the right place and byte order; JAX also needs them row-major, in whole "
            "bytes and aligned to 64. Leave copy=True, or pass copy=None"
        )
    return result


def require_stored_range(meta: TensorMeta, values: jax.Array | HostArray) -> None:
    """Refuses stored values that the dtype holds, but the quantization's `bits` or `narrow` bar."""
    quant = meta.quant
    if quant is None or not (quant.bits or quant.narrow) or not values.size:
        return
    dtype = known_dtype(meta)
    low, high = stored_range(dtype, quant.bits, quant.narrow)
    if traits(dtype).bits < 8:
        values = values.astype(np.int8)
    for extreme in (values.min(), values.max()):
        value = float(to_numpy(extreme))
        if not low <= value <= high:
            raise MetaError(f"the value {value:.10g} is outside the stored range, {low} to {high}")


def _shares_memory(result: Any, original: Any) -> bool:
    def addresses(array: Any) -> set[int]:
        if is_concrete(array):
            return set(buffers_of(array))
        if is_torch(array):
            return {array.data_ptr()}
        return {array.ctypes.data} if isinstance(array, np.ndarray) else set()

    if result is original:
        return True
    found = addresses(result)
    if isinstance(original, np.ndarray) and found:
        low, high = np.lib.array_utils.byte_bounds(original)
        return all(low <= address < high for address in found)
    return bool(found) and found <= addresses(original)


def to_bytes(meta: TensorMeta, array: Any) -> bytes:
    """An array's raw bytes, which `from_data` reads back.

    Args:
        meta: What `array` must match.
        array: A JAX, NumPy or PyTorch array.

    Returns:
        The elements, row-major, little-endian and packed with no gaps.

    Raises:
        MismatchError: `array` does not match `meta`.
        MetaError: It is a tracer, or other processes hold parts of it.

    >>> nibbles = jm.TensorMeta((3,), "int4")
    >>> jm.to_bytes(nibbles, jm.from_data(nibbles, [1, 2, 3])).hex()
    '2103'
    """
    if not isinstance(meta, TensorMeta):
        raise TypeError(f"to_bytes takes one TensorMeta, found {type(meta).__name__}")
    if is_value(array) or (is_tensor(array) and not has_values(array)):
        raise TypeError(f"expected an array, found the description {array}")
    check(meta, array)
    dtype = ComparedLeaf("", array, True).meta.dtype if meta.dtype is None else meta.dtype
    values = fetch(array if is_tensor(array) else cast_checked(array, dtype))
    return raw_bytes.pack(values, as_dtype(np.uint32) if traits(dtype).kind == "key" else dtype)
