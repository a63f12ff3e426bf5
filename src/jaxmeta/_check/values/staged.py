"""`values=True` under a trace, where the check becomes part of the program.

Good values cost one reduction for each array, and a `cond` that is not taken. Its branch finds the
bad values, and hands them to a callback that raises. A callback is an effect, so neither JAX nor
the compiler drops it, although nothing uses its result.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, PartitionSpec

from ..._meta.arrays import HostArray, varying_axes
from ..._meta.dtypes import DType
from ..._meta.errors import MismatchError, locating
from ..._meta.settings import own_settings
from ..report import ExplainedMismatch, explained_diff
from .outliers import (
    BoundedArray,
    BoundedTensor,
    Outliers,
    find_outliers,
    is_any_outside,
    report_outliers,
)
from .within import bounds_mismatches

_PACKAGE = Path(__file__).parents[2]

# What is found goes to the host as one table of uint32, with a row for each array. These are its
# columns: the number of bad values; the element of `vmap` that they are in, and of how many (0
# outside `vmap`); the bytes of the first bad value; and its index.
_NUMBER, _ELEMENT, _ELEMENTS = 0, 1, 2
_VALUE = slice(3, 7)
_PLACE = slice(7, None)
_Reader: TypeAlias = Callable[[HostArray], list[ExplainedMismatch]]


class _RowFormat(NamedTuple):
    """What it takes to read an array's row. It holds no tracer, since the program keeps it."""

    tensor: BoundedTensor
    rank: int
    dtype: DType


def stage_check(
    bounded: Sequence[BoundedArray], heading: str, total: int
) -> list[ExplainedMismatch]:
    """Gives the mismatches that are known already, and makes the program raise any others.

    The program's report starts with `heading`, and counts `total` tensors.
    """
    on_host = [item for item in bounded if not isinstance(item.array, jax.Array)]
    mismatches = bounds_mismatches(on_host)
    traced = []
    for tensor, array in bounded:
        if isinstance(array, jax.Array):
            if jax.typeof(array).memory_space != jax.memory.Space.Device:
                array = jax.device_put(array, jax.memory.Space.Device)
            traced.append(BoundedArray(tensor, jax.lax.stop_gradient(array)))
    if not traced:
        return mismatches

    with own_settings():
        is_bad = _is_any_bad(traced)
        verdict = _if_computed(is_bad)
        if verdict is None:
            heading = heading or f"in the check at {_calling_line()}, "
            jax.lax.cond(is_bad, lambda: _fail(traced, heading, total), lambda: None)
        elif verdict:
            read, tables = _find_all(traced)
            mismatches += read(np.asarray(_if_computed(tables)))
    return mismatches


def _if_computed(array: jax.Array) -> HostArray | None:
    """Outside `jit`, transformations compute as they go, and an error need not be put off."""
    computed = array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array
    return None if computed is None else np.asarray(jax.device_get(computed))


def _calling_line() -> str:
    """The file and the line of the user's code that asked for the check."""
    frame = inspect.currentframe()
    while frame and _PACKAGE in Path(frame.f_code.co_filename).parents:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _is_any_bad(traced: Sequence[BoundedArray]) -> jax.Array:
    """One answer for all the elements of a `vmap`, and all the devices of a `shard_map`."""
    flags = []
    for (path, _, limits, _), array in traced:
        with locating(path):
            flags.append(is_any_outside(limits, array))
    is_bad: jax.Array = _in_any_element(functools.reduce(jnp.logical_or, flags))
    if axes := _axes_of_shards(is_bad):
        is_bad = jax.lax.psum(is_bad.astype(np.uint32), axes) > 0
    return is_bad


@custom_vmap
def _in_any_element(is_bad: jax.Array) -> jax.Array:
    """If each element of a `vmap` had an answer, `cond` would take both branches every time."""
    return is_bad


@_in_any_element.def_vmap
def _reduce_elements(_: int, __: object, are_bad: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_element(are_bad.any()), False


def _mesh_of(array: jax.Array) -> AbstractMesh:
    """The current mesh, or else the array's, which may be empty too."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def _axes_of_shards(array: jax.Array) -> tuple[str, ...]:
    """The axes of a `shard_map` that `array` may differ along. JAX need not be tracking them."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    varying = varying_axes(jax.typeof(array))
    return tuple(axis for axis in manual_axes if axis in varying or not varying)


def _fail(traced: Sequence[BoundedArray], heading: str, total: int) -> None:
    """Stages the search for the bad values, and the error."""
    read, tables = _find_all(traced)

    def raise_report(tables: jax.Array) -> None:
        diff = explained_diff(read(np.asarray(tables)), total)
        raise MismatchError(f"{heading}{diff}", diff)

    _call_on_every_device(raise_report, tables)


def _call_on_every_device(callback: Callable[[jax.Array], None], tables: jax.Array) -> None:
    """A device that went on after another had failed would wait for it in the next collective."""
    call = functools.partial(jax.debug.callback, callback)
    mesh = _mesh_of(tables)
    other_axes = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)

    def call_together(copy: jax.Array) -> None:
        # The devices meet first, so that none fails while another waits in an earlier collective.
        call(jax.lax.pmax(copy, other_axes))

    if other_axes:
        # `shard_map` refuses an Explicit axis that a `vmap` around it maps over.
        with contextlib.suppress(ValueError):
            jax.shard_map(
                call_together,
                mesh=mesh,
                axis_names=set(other_axes),
                in_specs=PartitionSpec(),
                out_specs=None,
                check_vma=False,
            )(tables)
            return
    if mesh.manual_axes:
        call(tables)
    else:
        # Even with no mesh in sight, `jit` may give the program several devices. JAX has no
        # partitioned callback for TPUs.
        on_each = functools.partial(call, partitioned=True)
        jax.lax.platform_dependent(tables, tpu=call, default=on_each)


def _find_all(traced: Sequence[BoundedArray]) -> tuple[_Reader, jax.Array]:
    """A table for each shard of a `shard_map`, or else one, and what reads them on the host."""
    formats = []
    found = []
    for tensor, array in traced:
        outliers = find_outliers(tensor.limits, array)
        # A quantized tensor's scales may be tracers.
        tensor = tensor._replace(limits=dataclasses.replace(tensor.limits, encoding=None))
        formats.append(_RowFormat(tensor, len(outliers.place), outliers.value.dtype))
        found.append(outliers)
    highest_rank = max(row_format.rank for row_format in formats)
    table = jnp.stack([_as_row(outliers, highest_rank) for outliers in found])
    table = _from_first_bad_element(table)
    axes = _axes_of_shards(table)
    tables = jax.lax.all_gather(table, axes, to="invarying") if axes else table[None]
    axis_sizes = {axis: jax.lax.axis_size(axis) for axis in axes}
    return functools.partial(_read_tables, formats, axis_sizes), tables


@functools.partial(jax.jit, static_argnums=1)
def _as_row(outliers: Outliers, highest_rank: int) -> jax.Array:
    value = jnp.asarray(outliers.value)
    # A `vmap` over an Explicit axis can only broadcast constants if that mesh is the current one.
    with jax.sharding.use_abstract_mesh(_mesh_of(value)):
        parts = jnp.stack([value.real, value.imag]) if value.dtype.kind == "c" else value[None]
        padded = jnp.pad(parts.view(np.uint8), (0, 16 - value.dtype.itemsize))
        place = [*outliers.place, *[0] * (highest_rank - len(outliers.place))]
        counts = jnp.array([outliers.number, 0, 0], np.uint32)
        return jnp.concatenate([counts, padded.view(np.uint32), jnp.array(place, np.uint32)])


@custom_vmap
def _from_first_bad_element(table: jax.Array) -> jax.Array:
    """Under `vmap`, each array's row is that of the first element in which it is bad."""
    return table


@_from_first_bad_element.def_vmap
def _choose_elements(count: int, _: object, tables: jax.Array) -> tuple[jax.Array, bool]:
    # Reductions alone choose the rows, since the mapped axis may be sharded.
    elements = jax.lax.broadcasted_iota(np.uint32, (count, 1, 1), 0)
    last = np.uint32(2**32 - 1)
    is_bad = tables[:, :, _NUMBER, None] > 0
    first = jnp.where(is_bad, elements, last).min(axis=0, initial=last)
    table = jnp.where(elements == first[None], tables, 0).sum(axis=0, dtype=np.uint32)
    # The elements of an inner `vmap` are numbered on, as the last digit of a number is.
    inner_count = jnp.maximum(table[:, _ELEMENTS], 1)
    table = table.at[:, _ELEMENT].add(first[:, 0] * inner_count)
    table = table.at[:, _ELEMENTS].set(inner_count * count)
    return _from_first_bad_element(table), False


def _read_tables(
    formats: Sequence[_RowFormat], axis_sizes: dict[str, int], tables: HostArray
) -> list[ExplainedMismatch]:
    mismatches = []
    for (tensor, rank, dtype), rows in zip(formats, tables.swapaxes(0, 1), strict=True):
        shard = int(np.argmax(rows[:, _NUMBER] > 0))
        row = rows[shard]
        if not row[_NUMBER]:
            continue
        value = np.frombuffer(row[_VALUE].tobytes(), dtype, count=1).reshape(())
        outliers = Outliers(int(row[_NUMBER]), row[_PLACE][:rank].tolist(), value)
        mismatch, text = report_outliers(tensor, outliers)
        if row[_ELEMENTS]:
            text += f", in element {row[_ELEMENT]} of vmap's {row[_ELEMENTS]}"
        if axis_sizes:
            coordinates = np.unravel_index(shard, tuple(axis_sizes.values()))
            named = map("{}={}".format, axis_sizes, coordinates)
            text += f", in the shard at {', '.join(named)}"
        mismatches.append(ExplainedMismatch(mismatch, text))
    return mismatches
