"""The programs behind an eager call of a public constructor, caught on their way to JAX.

Devices that only compile can hold no array, so arrays are stood in for, and nothing is run.
"""

import contextlib
import re
from unittest import mock

import jax

import jaxmeta as jm
from jaxmeta._build.fill.cache import PLANS
from jaxmeta._build.fill.programs import program

COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-|reduce-scatter")


def stand_in(struct):
    array = mock.NonCallableMock(spec=type(jax.device_put(0, jax.devices("cpu")[0])))
    array.configure_mock(
        shape=struct.shape, dtype=struct.dtype, size=1, weak_type=False, struct=struct
    )
    array.sharding = struct.sharding or jax.sharding.make_single_device_sharding(jax.devices()[0])
    array.committed, array.addressable_shards = struct.sharding is not None, []
    array.format = None
    array.is_deleted.return_value = False
    array.unsafe_buffer_pointer.return_value = id(array)
    return array


@contextlib.contextmanager
def forgetting_plans():
    try:
        PLANS.clear()
        program.cache_clear()
        yield
    finally:
        PLANS.clear()
        program.cache_clear()


def programs_for(metas, verb):
    """Each jitted function, its arguments, and the metas of its outputs."""
    calls, jit = [], jax.jit

    def catching_jit(function, **options):
        def call(*arguments):
            compiled = jit(function, **options)
            arguments = [getattr(argument, "struct", argument) for argument in arguments]
            outputs = list(map(stand_in, compiled.eval_shape(*arguments)))
            calls.append((compiled, arguments, outputs))
            return outputs

        return call

    def from_callback(shape, sharding, _, dtype):
        return stand_in(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))

    old = jax.tree.map(stand_in, jm.abstract(metas))
    constructors = {
        "zeros": lambda: jm.zeros(metas),
        "full": lambda: jm.full(metas, 1),
        "refill": lambda: jm.refill(old, 1),
    }
    with (
        forgetting_plans(),
        mock.patch("jax.jit", catching_jit),
        mock.patch("jax.make_array_from_callback", from_callback),
    ):
        arrays = jax.tree.leaves(constructors[verb]())
    meta_of = {id(array): meta for array, (_, meta) in zip(arrays, metas.items(), strict=True)}
    return [(f, arguments, [meta_of[id(x)] for x in outputs]) for f, arguments, outputs in calls]


def assert_born_sharded(metas, verb):
    """By the compiler for their devices, `verb` makes `metas` in place and moves nothing."""
    ((program, arguments, outputs),) = programs_for(metas, verb)
    compiled = program.lower(*arguments).compile()
    for meta, sharding in zip(outputs, compiled.output_shardings, strict=True):
        assert sharding.is_equivalent_to(meta.sharding, meta.ndim)
    assert not COLLECTIVES.search(compiled.as_text())
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < metas["0/kernel"].nbytes_per_device
    # The compiler also counts a table of the outputs' addresses.
    assert 0 <= memory.output_size_in_bytes - metas.nbytes_per_device <= 1024
    if verb == "refill":
        assert memory.alias_size_in_bytes == metas.nbytes_per_device
