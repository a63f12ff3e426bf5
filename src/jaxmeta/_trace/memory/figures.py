"""Compiling a step, and reading its bytes per device."""

import collections
import dataclasses
import math
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from ..._meta.dtypes import dtype_name, packed_bytes
from ..._meta.errors import MetaError
from ..._meta.flat import FlatTree
from ..._meta.placement import devices_of, is_offloaded
from ..._meta.settings import default_device
from ..._meta.shapes import static
from ..._meta.types import TreeDef
from .lowering import LoweredStep


class OverCapacityError(Exception):
    """The compiler gave no figures, since the step exceeds its device. A TPU's does that."""


@dataclasses.dataclass(frozen=True)
class CompiledFigures:
    """`unread` is the part of `arguments` that `jit` left out of the program."""

    arguments: int
    unread: int
    outputs: int
    donated: int
    temporaries: int
    devices: list[jax.Device]
    has_auto_axes: bool

    @property
    def nbytes(self) -> int:
        return self.arguments + self.outputs - self.donated + self.temporaries


def compile_figures(step: LoweredStep) -> CompiledFigures:
    try:
        compiled = step.lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise OverCapacityError(str(error)) from error
        raise
    # JAX fails to give the outputs' shardings if an argument is a `Ref`.
    shardings = jax.tree.leaves(compiled.input_shardings) or jax.tree.leaves(
        compiled.output_shardings
    )
    devices = devices_of(shardings[0]) if shardings else [default_device()]
    memory: Any = compiled.memory_analysis()
    if memory is None:
        raise MetaError(f"the compiler for {devices[0].platform} gives no figures of memory")
    unread = _unread_bytes(step.arguments, compiled)
    return CompiledFigures(
        arguments=memory.argument_size_in_bytes + unread,
        unread=unread,
        outputs=memory.output_size_in_bytes,
        donated=memory.alias_size_in_bytes,
        temporaries=memory.temp_size_in_bytes,
        devices=devices,
        has_auto_axes=any(map(_is_split_by_compiler, shardings)),
    )


def _is_split_by_compiler(sharding: Sharding) -> bool:
    if isinstance(sharding, NamedSharding):
        return any(sharding.mesh.shape[axis] > 1 for axis in sharding.mesh.auto_axes)
    return sharding.num_devices > 1


def _unread_bytes(arguments: FlatTree, compiled: jax.stages.Compiled) -> int:
    """The bytes of the arguments that the program does not take. They are on the device anyway.

    Static arguments and Python numbers shift the program's inputs against the step's tensors, so
    the two are paired by type, and by the shape of a shard.
    """
    inputs = jax.tree.leaves(compiled.args_info)
    structure: TreeDef = jax.tree.structure(compiled.args_info)
    shardings = structure.flatten_up_to(compiled.input_shardings)
    shards_taken = collections.defaultdict(list)
    for taken, sharding in zip(inputs, shardings, strict=True):
        if sharding is not None:
            shard = sharding.shard_shape(taken.shape)
            shards_taken[taken.shape, dtype_name(taken.dtype)].append(shard)

    unread = 0
    # An unplaced tensor may have been given any sharding, so it takes what the others leave.
    for meta in sorted(arguments.metas, key=lambda meta: meta.sharding is None):
        shard = shape = static(meta.storage_shape)
        candidates = shards_taken[shape, dtype_name(meta.dtype)]
        if meta.sharding is not None:
            shard = meta.sharding.shard_shape(shape)
        elif candidates:
            shard = candidates[0]
        if shard in candidates:
            candidates.remove(shard)
        elif not is_offloaded(meta.sharding):
            unread += packed_bytes(math.prod(shard), meta.dtype)
    return unread
