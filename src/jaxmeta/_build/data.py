"""`from_data` and `to_bytes`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._check.checks import check
from .._check.comparison import Comparison
from .._check.dims import Dims
from .._check.pairing import Leaf, Side, pairs, side_of
from .._check.report import Mismatch
from .._meta.arrays import ArraySpec, is_array, is_concrete, is_torch
from .._meta.dtypes import as_dtype, key_impl, traits
from .._meta.errors import MetaError, locating
from .._meta.paths import flatten_with_paths
from .._meta.placement import find_device, is_offloaded
from .._meta.quant import stored_range
from .._meta.shapes import as_shape, format_shape, static
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, as_metas, from_parts, is_value, unwrapped
from . import host, packing
from .programs import move, own_settings
from .sources import Source
from .targets import Library, is_tracing, library_of, require_dtype, require_real, resolve
from .values import cast_checked, to_numpy


def from_data(
    metas: Any,
    data: Any,
    *,
    shape: Sequence[int] | None = None,
    device: Any = None,
    xp: Any = None,
    copy: bool | None = True,
    local: bool = False,
) -> Any:
    """Arrays that hold `data`: a flat or nested sequence, an array or raw bytes, row-major.

    One unknown dim is inferred from the count; otherwise `shape` states them all. A tree's data is
    matched by path. `copy=False` shares the data's memory or raises, and `None` shares it if it
    can. With `local`, the data is this process's own part of a sharded array.

    >>> from_data(TensorMeta((None, 3), "int32"), range(6))
    Array([[0, 1, 2],
           [3, 4, 5]], dtype=int32)
    """
    tree, library = as_metas(metas), library_of(xp)
    if shape is not None:
        tree = _with_shape(tree, shape)
    if local and library != "jax":
        raise MetaError(f"local=True makes a sharded JAX array, which {library} cannot hold")
    comparison = Comparison()
    tree, found = _data_for(tree, data, comparison)
    given = iter(found)

    def open_source(path: str, meta: TensorMeta) -> Source:
        require_dtype(meta.dtype, "data", library)
        sharding = (find_device(device) or meta.sharding) if local else None
        if local and sharding is None:
            raise MetaError("local=True needs a sharding, to tell which part this process holds")
        source = Source(path, meta, next(given), sharding and require_real(sharding))
        source.compare(comparison)
        return source

    sources = tree._each(open_source)
    _infer_flat_shapes(sources, comparison)
    remaining = iter(sources)
    is_placed = device is None and library != "numpy"
    stored = tree._each(
        lambda _, meta: meta.replace(
            shape=next(remaining).shape,
            sharding=meta.sharding if is_placed else None,
            layout=None,
            quant=None,
        )
    )
    arrays = []
    for source, spec in zip(
        sources, resolve(tree._with(stored), "data", library, device), strict=True
    ):
        with locating(source.path):
            arrays.append(_deliver(source, spec, library, device, copy))
    return tree._rebuild(arrays)


def _with_shape(tree: TreeMeta, shape: Any) -> TreeMeta:
    meta = unwrapped(tree)
    if not isinstance(meta, TensorMeta):
        raise MetaError("shape= is for one tensor; bind a tree's dims instead")
    sizes, dims = static(as_shape(shape)), Dims()
    dims.match("", meta.shape, sizes)
    dims.settle()
    if dims.faults:
        raise MetaError(f"shape={format_shape(sizes)} does not agree with {meta}")
    return tree._with([meta._with(shape=sizes, quant=None)])


def _data_for(tree: TreeMeta, data: Any, comparison: Comparison) -> tuple[TreeMeta, list[Any]]:
    """The tree, carrying the data's own scalars where it carried any, and each tensor's data."""
    if unwrapped(tree) is not tree:
        return tree, [data]
    paths, values, treedef = flatten_with_paths(data, is_value, whole=set(tree._paths))
    offered = [
        None if callable(v) else Leaf(p, v, True) for p, v in zip(paths, values, strict=True)
    ]
    side = side_of(tree)
    positions = {id(leaf): position for position, leaf in enumerate(side.leaves)}
    found, leaves = [], list(tree._leaves)
    for wanted, leaf in pairs(side, Side(offered, treedef)):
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
    return from_parts(tree._treedef, leaves, tree._leaf_paths), found


def _infer_flat_shapes(sources: list[Source], comparison: Comparison) -> None:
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


def _deliver(source: Source, spec: Any, library: Library, device: Any, copy: bool | None) -> Any:
    values = source.values()
    if source.meta.quant is not None and not isinstance(values, jax.Array):
        _require_stored_range(source.meta, to_numpy(values))
    is_host_only = traits(spec.dtype).kind in ("string", "float0")
    if library == "torch" and is_torch(values):
        result = values.detach().to(host.torch_device(device, spec.sharding), copy=bool(copy))
    elif library == "jax" and isinstance(values, jax.Array) and not source.share:
        result = move(values, spec.sharding, spec.weak_type, copy=bool(copy))
    else:
        array = _on_host(values)
        if traits(spec.dtype).kind != "key":
            array = array.astype(spec.dtype, copy=False)
        if library == "jax" and not is_host_only:
            result = _upload(array, spec, copy, is_part=bool(source.share))
        elif library == "torch":
            is_usable = array.flags.writeable and min(array.strides, default=0) >= 0
            tensor = host.to_torch(array if is_usable and not copy else array.copy())
            result = tensor.to(host.torch_device(device, spec.sharding))
        else:
            host.require_host(device if library == "numpy" else None)
            result = array.copy() if copy else array
    if copy is False and 0 not in spec.shape and not _shares_memory(result, source.original):
        raise MetaError(
            "copy=False, but the result cannot share the data's memory. That takes an array or "
            "bytes in the right place and byte order; JAX also needs them row-major, in whole "
            "bytes and aligned to 64. Leave copy=True, or pass copy=None"
        )
    return result


def _require_stored_range(meta: Any, values: Any) -> None:
    if (meta.quant.bits or meta.quant.narrow) and values.size:
        low, high = stored_range(meta.dtype, meta.quant.bits, meta.quant.narrow)
        for extreme in (float(values.min()), float(values.max())):
            if not low <= extreme <= high:
                raise MetaError(
                    f"the value {extreme:.10g} is outside the stored range, {low} to {high}"
                )


def _on_host(values: Any) -> Any:
    if isinstance(values, jax.core.Tracer):
        raise MetaError("a tracer has no values to take to the host; call this outside jit")
    if is_concrete(values) and not (values.is_fully_addressable or values.is_fully_replicated):
        raise MetaError("other processes hold parts of this array; gather it first")
    is_key = traits(as_dtype(values)).kind == "key"
    return to_numpy(jax.random.key_data(values) if is_key else values)


def _upload(array: Any, spec: ArraySpec, copy: bool | None, *, is_part: bool) -> Any:
    # JAX reads host memory later, or keeps it for good, so it must get memory of its own.
    own: Any = np.array if copy else np.asarray
    is_key = traits(spec.dtype).kind == "key"
    sharding = spec.sharding
    if is_tracing():
        result, sharding = jax.numpy.asarray(own(array)), None
    elif sharding is None:
        with own_settings():
            result = jax.device_put(own(array))
    else:
        if is_offloaded(sharding) and (is_key or spec.weak_type):
            sharding = sharding.with_memory_kind("device")
        if is_part:
            whole = (*spec.shape, *array.shape[len(spec.shape) :])
            result = jax.make_array_from_process_local_data(sharding, own(array), whole)
        else:
            result = jax.make_array_from_callback(
                array.shape, sharding, lambda at: own(array[at]), array.dtype
            )
    if is_key:
        result = jax.random.wrap_key_data(result, impl=key_impl(spec.dtype))
    if is_key or spec.weak_type or sharding is not spec.sharding:
        return move(result, spec.sharding, spec.weak_type)
    return result


def _shares_memory(result: Any, original: Any) -> bool:
    def addresses(array: Any) -> set[int]:
        if is_concrete(array):
            return {shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}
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
    """The bytes of `array`, which must match `meta`: row-major, little-endian and packed.

    >>> nibbles = TensorMeta((3,), "int4")
    >>> to_bytes(nibbles, from_data(nibbles, [1, 2, 3])).hex()
    '2103'
    """
    if not isinstance(meta, TensorMeta):
        raise TypeError(f"to_bytes takes one TensorMeta, found {type(meta).__name__}")
    if isinstance(array, jax.ShapeDtypeStruct) or is_value(array):
        raise TypeError(f"expected an array, found the description {array}")
    check(meta, array)
    dtype = Leaf("", array, True).meta.dtype
    values = _on_host(array if is_array(array) else cast_checked(array, dtype))
    return packing.pack(values, as_dtype(np.uint32) if traits(dtype).kind == "key" else dtype)
