"""`values=True` under JAX's transformations."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxmeta as jm
from jaxmeta import TensorMeta as T

NAN, INF = float("nan"), float("inf")
UNIT = {"x": T((...,), "float32", bounds=(0, 1))}
GOOD = np.full((4, 2), 0.5, "float32")
BAD = GOOD.copy()
BAD[2, 1] = BAD[3, 0] = 7
WHOLE = "x  values  expected values from 0.0 to 1.0, found 2 of 8 outside: first 7.0 at [2, 1]"
ROW = "x  values  expected values from 0.0 to 1.0, found 1 of 2 outside: first 7.0 at [1]"


def total(x):
    jm.check(UNIT, {"x": x}, values=True)
    return (x * x).sum()


@pytest.fixture(autouse=True)
def forgetting_failures():
    """`effects_barrier` raises a device's failure again, until another callback has run there."""
    yield
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), P())
    call_back(jax.device_put(0, everywhere))


@jax.jit
def call_back(x):
    jax.debug.callback(lambda: None)
    return x


def failing_with(words):
    return pytest.raises(jax.errors.JaxRuntimeError, match=re.escape(words))


@contextlib.contextmanager
def counting_callbacks():
    calls = []
    stage = jax.debug.callback

    def counted(callback, *args, **options):
        stage(lambda *args: (calls.append(1), callback(*args)), *args, **options)

    with mock.patch("jax.debug.callback", counted):
        yield calls


def scanned(fn):
    return lambda x: jax.lax.scan(lambda carry, row: (carry + fn(row), None), 0.0, x)[0]


def summed(fn):
    return lambda x: jax.vmap(fn)(x).sum()


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, cotangent: (2 * x * cotangent,))
    return wrapped


TRANSFORMS = {
    "jit": (lambda f: f, WHOLE),
    "unused": (lambda f: lambda x: (jax.jit(f)(x + 0), x)[1], WHOLE),
    "scan": (scanned, ROW),
    "while": (lambda f: lambda x: jax.lax.while_loop(lambda t: t < 1, lambda t: f(x), 0.0), WHOLE),
    "grad": (jax.grad, WHOLE),
    "hessian": (jax.hessian, WHOLE),
    "grad of remat": (lambda f: jax.grad(jax.checkpoint(f)), WHOLE),
    # The backward pass checks again, from the last row, and need not wait for the forward pass.
    "grad of scan of remat": (lambda f: jax.grad(scanned(jax.checkpoint(f))), ROW[:-7]),
    "grad of custom_vjp": (lambda f: jax.grad(with_custom_vjp(f)), WHOLE),
    "vmap": (jax.vmap, f"{ROW}, in element 2 of vmap's 4"),
    "vmap of columns": (lambda f: jax.vmap(f, 1), "first 7.0 at [3], in element 0 of vmap's 2"),
    "vmap of jit": (lambda f: jax.vmap(jax.jit(f)), f"{ROW}, in element 2 of vmap's 4"),
    "vmap of vmap": (lambda f: jax.vmap(jax.vmap(f)), "first 7.0, in element 5 of vmap's 8"),
    "vmap of scan": (lambda f: jax.vmap(scanned(f)), "first 7.0, in element 3 of vmap's 4"),
    "vmap of grad": (lambda f: jax.vmap(jax.grad(jax.jit(f))), f"{ROW}, in element 2 of vmap's 4"),
    "grad of vmap": (lambda f: jax.grad(summed(jax.checkpoint(f))), "element 2 of vmap's 4"),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_good_values_stay_on_the_device_and_bad_ones_raise(name):
    transform, words = TRANSFORMS[name]
    expected = jax.jit(transform(lambda x: (x * x).sum()))(GOOD)
    with counting_callbacks() as calls:
        step = jax.jit(transform(lambda x: total(x)))
        jax.tree.map(np.testing.assert_array_equal, step(GOOD), expected)
        jax.effects_barrier()
        assert not calls
        with failing_with(words):
            jax.block_until_ready(step(BAD))
        assert calls


@pytest.mark.parametrize("name", ["grad", "vmap", "vmap of vmap"])
def test_without_jit_the_error_is_raised_at_once(name):
    transform, words = TRANSFORMS[name]
    transform(total)(jnp.asarray(GOOD))
    with pytest.raises(jm.MismatchError, match=re.escape(words)) as caught:
        transform(total)(jnp.asarray(BAD))
    assert caught.value.diff[0] == ("x", "values", (0, 1), 7)


def sharded(mesh, x):
    return jax.device_put(x, jax.NamedSharding(mesh, P("data")))


def test_a_shard_map_without_jit_raises_at_once(auto_mesh):
    mapped = jax.shard_map(jax.vmap(total), mesh=auto_mesh, in_specs=P("data"), out_specs=P("data"))
    with pytest.raises(jm.MismatchError, match="element 0 of vmap's 1, in the shard at data=2"):
        mapped(sharded(auto_mesh, BAD))


def with_later_collectives(x):
    total(x)
    return (x - x.mean(axis=0, keepdims=True)).std(axis=0)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("way", ["argument", "set_mesh", "in_shardings", "vmap"])
def test_every_device_fails_so_that_none_waits(axis_type, way):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)
    step, place, words = jax.jit(lambda x: with_later_collectives(x)), sharded, WHOLE
    if way == "in_shardings":
        step = jax.jit(step, in_shardings=jax.NamedSharding(mesh, P("data")))
        place = lambda _, x: x  # noqa: E731
    elif way == "vmap":
        step, words = jax.jit(summed(total)), f"{ROW}, in element 2 of vmap's 4"
    with counting_callbacks() as calls, jax.set_mesh(mesh if way == "set_mesh" else None):
        jax.block_until_ready(step(place(mesh, GOOD)))
        assert not calls
        with failing_with(words):
            jax.block_until_ready(step(place(mesh, BAD)))
        assert len(calls) == 8


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("options", "shard"),
    [
        ({}, "data=2"),
        ({"check_vma": False}, "data=2, model=0"),
        ({"axis_names": {"data"}}, "data=2"),
    ],
)
def test_one_bad_shard_fails_a_shard_map(axis_type, options, shard):
    if "axis_names" in options and jax.__version_info__ < (0, 10, 2):
        pytest.skip("this JAX cannot lower a callback in one shard_map within another")
    mesh = jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)
    body = lambda x: jax.lax.psum(total(x), "data")  # noqa: E731
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=P(), **options)
    step = jax.jit(jax.grad(mapped))
    with counting_callbacks() as calls, jax.set_mesh(mesh):
        np.testing.assert_array_equal(step(sharded(mesh, GOOD)), 2 * GOOD)
        assert not calls
        with failing_with(f"1 of 2 outside: first 7.0 at [0, 1], in the shard at {shard}"):
            jax.block_until_ready(step(sharded(mesh, BAD)))
        assert len(calls) == 8


def test_the_report_is_that_of_a_check_outside_jit(x64):
    wide = "64" if x64 else "32"
    quant = jm.QuantParams(scale=np.float32([0.5, 2]), axis=0)
    cases = {
        "bool": (T((2,), "bool", bounds=(1, 1)), [1, 0]),
        "int4": (T((2,), "int4", bounds=(-1, 1)), [0, -2]),
        "int": (T((), f"int{wide}", bounds=(0, None)), -(2 ** (int(wide) - 1))),
        "float": (T((1, 1, 2), f"float{wide}", bounds=(0, 0.1)), [[[0, 1 / 3]]]),
        "bfloat16": (T((2,), "bfloat16"), [0, -INF]),
        "complex": (T((2,), "complex128" if x64 else "complex64"), [0, complex(1 / 3, NAN)]),
        "by element": (T((2, 2), "float32", bounds=([0, 5], [1, 6])), [[0, 5], [0, 0]]),
        "quantized": (T((2,), "int8", quant=quant, bounds=(0, 3)), [2, 2]),
        "good": (T((2,), "float32"), [0, 1]),
        "empty": (T((0,), "float32"), []),
    }
    metas = {name: meta for name, (meta, _) in cases.items()}
    arrays = {name: np.array(values, meta.dtype) for name, (meta, values) in cases.items()}
    report = str(jm.diff(metas, arrays, values=True))
    assert report.startswith("8 of 10 tensors")
    step = jax.jit(lambda arrays: (jm.check(metas, arrays, values=True), arrays["good"] + 1))
    with failing_with(report):
        jax.block_until_ready(step(arrays))


def test_the_error_gives_the_line_of_the_check():
    line = total.__code__.co_firstlineno + 1
    with failing_with(f"in the check at {__file__}:{line}, the tensor does not match\n  {WHOLE}"):
        jax.block_until_ready(jax.jit(total)(BAD))


@pytest.mark.parametrize(("x", "part", "path"), [(0.75, "result", "return"), (2, "arguments", "x")])
def test_checked_names_the_function(x, part, path):
    def double(x):
        return 2 * x

    unit = T((), "float32", bounds=(0, 1))
    step = jax.jit(jm.checked({"x": unit}, returns=unit, values=True)(double))
    assert step(0.5) == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"{part} of \S*double.*\n  {path} "):
        jax.block_until_ready(step(float(x)))


def test_shapes_and_values_on_the_host_are_checked_while_tracing():
    with pytest.raises(jm.MismatchError, match="dtype"):
        jax.make_jaxpr(total)(GOOD.astype("float16"))
    with pytest.raises(jm.MismatchError, match=re.escape(WHOLE)):
        jax.make_jaxpr(lambda: total(BAD))()


def test_a_branch_that_is_not_taken_checks_nothing():
    step = jax.jit(lambda x, is_taken: jax.lax.cond(is_taken, total, jnp.sum, x))
    assert step(BAD, False) == BAD.sum()
    with failing_with(WHOLE):
        jax.block_until_ready(step(BAD, True))


def test_a_vmap_over_nothing_passes():
    assert jax.jit(jax.vmap(total))(GOOD[:0]).shape == (0,)


def test_a_checked_function_can_be_planned_with_named_dims():
    rows = T(("b", "n"), "float32")
    assert jm.eval_meta(jax.vmap(total), rows).shape == ("b",)
    assert jm.eval_meta(total, rows).shape == ()
