"""The FLOPs of traced functions, against closed forms and against XLA's own count."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import compute_on, custom_partitioning
from jax.extend.core import Primitive

import jaxmeta as jm


def f32(*shape):
    return jm.TensorMeta(shape, "float32")


X, W, ONE = f32(8, 64), f32(64, 64), 2 * 8 * 64 * 64


def flops(fn, *metas):
    return jm.trace(fn, *metas).flops


def dot(x, w):
    return x @ w


def conv(strides=(1, 1), padding="VALID", **options):
    return lambda x, k: lax.conv_general_dilated(x, k, strides, padding, **options)


def gradient(fn):
    return jax.grad(lambda *args: fn(*args).sum(), argnums=(0, 1))


@pytest.mark.parametrize(
    ("fn", "left", "right"),
    [
        (dot, X, W),
        (dot, f32(5, 7), f32(7)),
        (functools.partial(jnp.einsum, "bhqd,bkhd->bhqk"), f32(2, 3, 4, 5), f32(2, 6, 3, 5)),
        (conv((2, 1), rhs_dilation=(1, 2)), f32(2, 3, 9, 8), f32(4, 3, 3, 2)),
        (conv(feature_group_count=2), f32(2, 6, 5, 5), f32(4, 3, 3, 3)),
        (conv(batch_group_count=2), f32(4, 3, 5, 5), f32(4, 3, 3, 3)),
        (conv(dimension_numbers=("NHWC", "HWIO", "NHWC")), f32(2, 7, 6, 3), f32(3, 2, 3, 5)),
        (conv(padding=[(2, 2)] * 2, lhs_dilation=(2, 2)), f32(2, 3, 5, 5), f32(4, 3, 3, 3)),
    ],
)
def test_products_agree_with_xla(fn, left, right):
    costs = jax.jit(fn).lower(*jm.abstract((left, right))).cost_analysis()
    assert flops(fn, left, right) == costs["flops"]


@pytest.mark.parametrize(
    ("fn", "positions"),
    [
        (conv(padding="SAME"), 8 * 8),
        (conv((2, 2), "SAME"), 4 * 4),
        (conv(padding=[(2, 2)] * 2, lhs_dilation=(2, 2)), 8 * 8),
    ],
)
def test_padding_counts_and_holes_do_not(fn, positions):
    image, kernel = f32(2, 3, 8, 8), f32(4, 3, 3, 3)
    forward = 2 * 2 * positions * kernel.size
    assert flops(fn, image, kernel) == forward
    assert flops(gradient(fn), image, kernel) == 3 * forward
    named = jm.trace(fn, f32("b", 3, "2*h", 8), kernel)
    assert named.bind(b=2, h=4).flops == forward


def test_ragged_and_scaled_products():
    def experts(x, w):
        return lax.ragged_dot(x, w, np.int32([3, 4, 1]))

    assert flops(experts, X, f32(3, 64, 64)) == ONE
    assert flops(gradient(experts), X, f32(3, 64, 64)) == 3 * ONE
    assert flops(lax.scaled_dot, X, W) == ONE
    sides = f32(1, 8, 64), f32(1, 64, 64), f32(1, 8, 2), f32(1, 64, 2)
    assert flops(jax.nn.scaled_matmul, *sides) == ONE


def layers(x, ws, wrap=lambda fn: fn):
    return lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, ws)[0]


def test_a_scan_counts_every_step_and_remat_its_recomputation():
    ws = W.batched(12)
    assert flops(layers, X, ws) == 786_432
    assert flops(gradient(layers), X, ws) == 3 * 786_432
    assert flops(gradient(functools.partial(layers, wrap=jax.checkpoint)), X, ws) == 4 * 786_432
    assert flops(jax.vmap(layers, (0, None)), X.batched(5), ws) == 5 * 786_432
    assert jm.trace(layers, X, ws).operations[0].subgraphs[0].flops == ONE


def test_named_dims_give_an_expression_and_unknown_ones_none():
    graph = jm.trace(layers, f32("b", 64), W.batched("depth"))
    assert graph.flops == "8192*b*depth"
    assert graph.bind(b=8, depth=12) == jm.trace(layers, X, W.batched(12))
    assert flops(dot, f32(None, 64), W) is None
    assert flops(jnp.sin, f32(None)) == 0


def test_a_cond_counts_its_dearer_branch():
    def choose(first, second):
        return lambda *args: lax.cond(args[0].sum() > 0, first, second, *args)

    once_or_twice = choose(dot, lambda x, w: x @ w @ w)
    assert flops(once_or_twice, X, W) == 2 * ONE
    assert flops(once_or_twice, f32("b", 64), W) == "16384*b"
    either = choose(lambda x, y: x @ x, lambda x, y: y @ y)
    graph = jm.trace(either, f32("m"), f32("n"))
    assert (graph.flops, graph.bind(m=3, n=5).flops) == ("max(2*m, 2*n)", 10)


def test_a_shard_map_counts_all_its_shards(auto_mesh):
    def over(fn, axis, **options):
        specs = {"in_specs": (P(axis), P()), "out_specs": P(axis)}
        return jax.shard_map(fn, **specs, **options)

    rows = functools.partial(over, axis="data", mesh=auto_mesh)
    assert flops(rows(dot, axis_names={"data"}), X, W) == ONE
    nested = rows(over(dot, "model", axis_names={"model"}), axis_names={"data"})
    assert flops(nested, X, W) == ONE
    # Both devices along the other axis do the same work.
    assert flops(rows(dot), X, W) == 2 * ONE
    assert flops(jax.pmap(dot, in_axes=(0, None), backend="cpu"), X, W) == ONE


def test_what_cannot_be_seen_is_unknown():
    from jax.experimental import pallas

    result = jm.abstract(X)
    foreign = Primitive("foreign_gemm")
    foreign.def_abstract_eval(lambda x, w: x)

    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    for fn in (
        lambda x, w: lax.while_loop(lambda x: x.sum() > 0, lambda x: x @ w, x),
        lambda x, w: jax.pure_callback(np.matmul, result, x, w),
        jax.export.export(jax.jit(dot))(result, jm.abstract(W)).call,
        jax.ffi.ffi_call("gemm", result),
        pallas.pallas_call(kernel, out_shape=result),
        foreign.bind,
    ):
        assert flops(fn, X, W) is None


def test_work_without_products_is_nothing():
    def busy(x, key):
        jax.debug.print("{}", x)
        x = lax.while_loop(lambda x: x.sum() > 0, jnp.sin, x)
        x = jax.nn.softmax(jax.nn.gelu(x)).at[0].subtract(1) + jax.random.gamma(key, 2.0)
        ref = jax.new_ref(jnp.stack(jnp.split(x, 2)))
        ref[...] += jax.random.normal(jax.random.fold_in(key, 1))
        return jnp.fft.fft(jnp.sort(ref[...])), jnp.linalg.qr(x), jnp.tile(x, 2).cumsum()

    assert flops(busy, X, jax.random.key(0)) == 0


def test_a_linear_solve_counts_its_solver_alone():
    def solve(x, w):
        return lax.custom_linear_solve(lambda v: v @ w @ w, x, lambda _, b: b @ w)

    assert flops(solve, X, W) == ONE


def with_rule(decorator, define):
    fn = decorator(dot)
    define(fn)
    return fn


def on_host(fn):
    wrap = getattr(compute_on, "compute_on2", None) or compute_on.compute_on
    if "out_memory_spaces" not in inspect.signature(wrap).parameters:
        return wrap("device_host")(jax.jit(fn))
    return wrap(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


CALLS = {
    "jit": lambda: jax.jit(dot),
    "remat": lambda: jax.checkpoint(dot),
    "custom_jvp": lambda: with_rule(jax.custom_jvp, lambda fn: fn.defjvp(dot)),
    "custom_vjp": lambda: with_rule(jax.custom_vjp, lambda fn: fn.defvjp(dot, dot)),
    "custom_vmap": lambda: with_rule(jax.custom_batching.custom_vmap, lambda fn: fn.def_vmap(dot)),
    "custom_partitioning": lambda: with_rule(
        custom_partitioning.custom_partitioning,
        lambda fn: fn.def_partition(dot, sharding_rule="i j, j k -> i k"),
    ),
    "composite": lambda: lax.composite(dot, "test.dot"),
    "compute_on": lambda: on_host(dot),
    "linear_call": lambda: functools.partial(jax.custom_derivatives.linear_call, dot, dot),
    "closure_convert": lambda: lambda x, w: jax.closure_convert(dot, x, w)[0](x, w),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_is_opened(call):
    graph = jm.trace(CALLS[call](), X, W)
    assert [(op.type, op.flops) for op in graph.operations] == [("dot_general", ONE)]


@pytest.mark.parametrize("call", ["remat", "custom_jvp", "custom_vjp"])
def test_so_is_its_successor(call, auto_mesh):
    flag = f"jax_{call}3"
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        test_a_call_is_opened(call)
        specs = {"in_specs": (P(("data", "model")), P()), "out_specs": P(("data", "model"))}
        assert flops(jax.shard_map(CALLS[call](), mesh=auto_mesh, **specs), X, W) == ONE
    finally:
        jax.config.update(flag, before)
