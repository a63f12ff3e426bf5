"""`from_data`."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, overload

import jax
import numpy as np
from jax.sharding import Sharding

from ..._check.comparison import Comparison
from ..._check.dims import DimSolver
from ..._check.pairing import ComparedLeaf, ComparedTree, pairs, side_of
from ..._check.report import Mismatch
from ..._meta.arrays import buffers_of, is_concrete, is_torch
from ..._meta.containers import require_no_hidden_tensors
from ..._meta.dtypes import traits
from ..._meta.errors import MetaError
from ..._meta.flat import FlatTree
from ..._meta.host import HostArray, as_array, fetch, to_numpy
from ..._meta.paths import flatten_with_paths
from ..._meta.placement import find_device
from ..._meta.processes import Team
from ..._meta.quant import stored_range
from ..._meta.shapes import as_shape, format_shape, static
from ..._meta.tensor import TensorMeta, known_dtype
from ..._meta.tree import flat_view, tree_of
from ..._meta.types import PyTree
from ..._meta.value import altered, is_value
from ..placing import BuiltArray, Library, Target, place
from ..resolving import DeviceOption, library_of, require_dtype, resolve
from .agreement import (
    LOCAL_ADVICE,
    Claim,
    can_skip_exchange,
    digest_of,
    require_jax_for_local,
    require_same_data,
    require_same_shapes,
    sharding_for_local,
    shared_shardings,
)
from .inputs import GivenData, compare_dtypes, given_data
from .shaping import stored_shapes, values_in_shape
from .shares import WHOLE, ProcessShare, twins_under


@overload
def from_data(
    metas: TensorMeta,
    data: object,
    *,
    shape: Sequence[int] | None = None,
    device: DeviceOption = None,
    xp: None = None,
    copy: bool | None = True,
    local: bool = False,
    cast: bool = False,
) -> jax.Array: ...
@overload
def from_data(
    metas: object,
    data: object,
    *,
    shape: Sequence[int] | None = None,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    copy: bool | None = True,
    local: bool = False,
    cast: bool = False,
) -> PyTree: ...
def from_data(
    metas: PyTree,
    data: object,
    *,
    shape: Sequence[int] | None = None,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    copy: bool | None = True,
    local: bool = False,
    cast: bool = False,
) -> PyTree:
    """Arrays that hold your data, checked against the metas and placed as they say.

    Args:
        metas: A meta or a tree. One unknown dim of each is inferred from the count of flat data.
        data: A flat or nested sequence, an array, or raw bytes, row-major. A tree's data is
            matched by path.
        shape: All the sizes of one tensor, where the count cannot tell them.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        copy: `False` shares the data's memory or raises, and `None` shares it if it can.
        local: Whether `data` is only this process's part of a sharded array. Otherwise all
            processes must give the same.
        cast: Whether an array of another dtype is converted, on the host, as `load` would: floats
            to floats, rounding, and integers to integers that hold every value.

    Returns:
        Arrays in the structure of `metas`.

    Raises:
        MismatchError: A path, a shape or an array's dtype disagrees with the metas.
        MetaError: The count fits no shape or several, a dtype cannot hold a number, or the data of
            several processes does not make one array.

    >>> jm.from_data(jm.TensorMeta((None, 3), "int32"), range(6))
    Array([[0, 1, 2],
           [3, 4, 5]], dtype=int32)
    """
    flat, library = flat_view(metas), library_of(xp)
    if shape is not None:
        flat = _with_shape(flat, shape)
    if local:
        require_jax_for_local(library)
    shardings = shared_shardings(flat, library, find_device(device) if library == "jax" else None)
    team = Team(shardings, waits=False)

    def read() -> _ShapedData:
        hint = "" if local or team.is_alone else LOCAL_ADVICE
        return _read(flat, data, library, device, local=local, cast=cast, hint_on_shapes=hint)

    is_fixed = local and all(meta.is_static for meta in flat.metas)
    if team.is_alone or (is_fixed and can_skip_exchange(shardings)):
        shaped = read()
    else:
        shaped = _read_together(team, read, shardings, local=local)

    def meta_of_array(_: str, meta: TensorMeta, stored_shape: tuple[int, ...]) -> TensorMeta:
        sharding = meta.sharding if device is None and library != "numpy" else None
        return meta.replace(
            shape=stored_shape, sharding=sharding, layout=None, quant=None, bounds=None
        )

    def make_array(
        _: str, __: TensorMeta, given: GivenData, values: BuiltArray, target: Target
    ) -> BuiltArray:
        return _placed(given, values, target, copy=copy)

    flat = shaped.flat
    array_metas = flat.with_metas(flat.each(meta_of_array, shaped.whole_shapes))
    targets = resolve(array_metas, "data", library, device)
    return flat.rebuild(flat.each(make_array, shaped.givens, shaped.values, targets))


class _ShapedData(NamedTuple):
    """For each tensor: its data as given, the whole array's shape, and this process's values."""

    flat: FlatTree
    givens: list[GivenData]
    whole_shapes: list[tuple[int, ...]]
    values: list[BuiltArray]


def _read(
    flat: FlatTree,
    data: object,
    library: Library,
    device: DeviceOption,
    *,
    local: bool,
    cast: bool,
    hint_on_shapes: str,
) -> _ShapedData:
    comparison = Comparison()
    flat, data_by_tensor = _pair_with_data(flat, data, comparison)

    def accept(path: str, meta: TensorMeta, own_data: object) -> GivenData:
        require_dtype(known_dtype(meta), "data", library)
        share = WHOLE
        if local:
            share = ProcessShare.under(sharding_for_local(find_device(device) or meta.sharding))
        given = given_data(meta, own_data, share, cast=cast)
        compare_dtypes(path, given, comparison)
        return given

    def in_shape(_: str, meta: TensorMeta, given: GivenData, shape: tuple[int, ...]) -> BuiltArray:
        values = values_in_shape(given, shape)
        if meta.quant is not None and not isinstance(values, jax.core.Tracer):
            require_stored_range(meta, as_array(values))
        if given.share != WHOLE:
            return fetch(values)  # JAX takes a process's part only from the host
        return values

    givens = flat.each(accept, data_by_tensor)
    try:
        shapes = stored_shapes(flat, givens, comparison)
    except MetaError as error:
        if hint_on_shapes and not comparison.found:  # which has all faults but those of shapes
            error.args = (f"{error}\n({hint_on_shapes})",)
        raise
    return _ShapedData(flat, givens, shapes, flat.each(in_shape, givens, shapes))


def _read_together(
    team: Team,
    read: Callable[[], _ShapedData],
    shardings: Sequence[Sharding | None],
    *,
    local: bool,
) -> _ShapedData:
    """What `read` gives, if it succeeds in all processes and their data makes one array."""
    read_once = functools.cache(read)

    def report() -> tuple[dict[str, str], dict[str, Claim]]:
        flat, _, whole_shapes, all_values = read_once()
        shapes, claims = {}, {}
        for index, sharding in enumerate(shardings):
            if sharding is None:
                continue
            path, values = flat.paths[index], all_values[index]
            shapes[path] = format_shape(whole_shapes[index])
            twins = twins_under(sharding) if local else team.processes
            # An array that spans the processes already is one array.
            if len(twins) > 1 and (not is_concrete(values) or values.is_fully_addressable):
                claims[path] = Claim(twins[0], digest_of([fetch(values)]))
        return shapes, claims

    reports = team.pool(report)
    require_same_data({process: claims for process, (_, claims) in reports.items()}, local=local)
    require_same_shapes({process: shapes for process, (shapes, _) in reports.items()})
    return read_once()


def _with_shape(flat: FlatTree, shape: Sequence[int]) -> FlatTree:
    if not (flat.is_lone and flat.metas):
        raise MetaError("shape= is for one tensor; bind a tree's dims instead")
    (meta,) = flat.metas
    sizes, dims = static(as_shape(shape)), DimSolver()
    dims.match_meta("", meta, sizes, is_logical=True)
    dims.settle()
    if dims.faults:
        raise MetaError(f"shape={format_shape(sizes)} does not agree with {meta}")
    return flat.with_metas([altered(meta, shape=sizes)])


def _pair_with_data(
    flat: FlatTree, data: PyTree, comparison: Comparison
) -> tuple[FlatTree, list[object]]:
    """The metas, and each tensor's data, which is found by its path.

    A Python scalar that the metas only carry along, such as a step count, takes the data's value.
    """
    if flat.is_lone and flat.metas:
        return flat, [data]
    data_tree = _flatten_data(data, tensor_paths=set(flat.paths))
    meta_tree = side_of(tree_of(flat))
    positions = {id(leaf): position for position, leaf in enumerate(meta_tree.leaves)}
    leaves = list(flat.leaves)
    data_by_tensor = []
    for meta_leaf, data_leaf in pairs(meta_tree, data_tree):
        if meta_leaf and data_leaf:
            if meta_leaf.is_tensor:
                data_by_tensor.append(data_leaf.value)
            else:
                leaves[positions[id(meta_leaf)]] = data_leaf.value
        elif meta_leaf:
            comparison.record(Mismatch(meta_leaf.path, "missing", meta_leaf.meta, None))
        elif data_leaf:
            comparison.record(Mismatch(data_leaf.path, "extra", None, data_leaf.rough_meta))
    if comparison.found:
        comparison.total = len(data_by_tensor) + len(comparison.found)
        comparison.require()
    return FlatTree(flat.structure, leaves, flat.leaf_paths), data_by_tensor


def _flatten_data(data: PyTree, tensor_paths: set[str]) -> ComparedTree:
    """The leaves of `data`. A list at a tensor's path is that tensor's rows, and so one leaf."""
    paths, values, structure = flatten_with_paths(data, is_value, whole=tensor_paths)
    leaves: list[ComparedLeaf | None] = []
    for path, value in zip(paths, values, strict=True):
        if path not in tensor_paths:
            require_no_hidden_tensors([path], [value])
        leaves.append(None if callable(value) else ComparedLeaf(path, value, True))
    return ComparedTree(leaves, structure)


def _placed(
    given: GivenData, values: BuiltArray, target: Target, *, copy: bool | None
) -> BuiltArray:
    result = place(values, target, copy=bool(copy))
    if copy is False and 0 not in target.shape and not _shares_memory(result, given.original):
        raise MetaError(
            "copy=False, but the result cannot share the data's memory. That needs an array or "
            "bytes on the result's device, in this machine's byte order. JAX also needs them "
            "row-major, aligned to 64 bytes, and of a dtype of 8 bits or more. "
            "Leave copy=True, or pass copy=None"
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


def _shares_memory(result: BuiltArray, original: object) -> bool:
    if result is original:
        return True
    addresses = _addresses_of(result)
    if not addresses:
        return False
    if isinstance(original, np.ndarray):
        low, high = np.lib.array_utils.byte_bounds(original)
        return all(low <= address < high for address in addresses)
    return addresses <= _addresses_of(original)


def _addresses_of(array: object) -> set[int]:
    if is_concrete(array):
        return set(buffers_of(array))
    if is_torch(array):
        return {array.data_ptr()}
    if isinstance(array, np.ndarray):
        return {array.ctypes.data}
    return set()
