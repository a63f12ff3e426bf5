"""A check passes only if some sizes give the shapes, and `check` and `diff` never disagree."""

import collections
import contextlib
import itertools
import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta import QuantParams as Q
from jaxmeta import TensorMeta as T


def passes(metas, value, **options):
    try:
        jm.check(metas, value, **options)
    except jm.MismatchError:
        return False
    return True


def empty(*shape, dtype="int8"):
    return np.broadcast_to(np.zeros((), dtype), shape)


RISING = ["a", "a//2", "a//2 + 1", "(a + 1)//2", "a*b", "2*a*b", "a + b", "2*a + 2*b", "a*a + b*b"]
RISING += ["max(a, b)", "min(a, 3)", "min(a, b) + a//3"]
OTHERS = ["a % 3", "a - b", "5 - a", "a//b", "a % b", "a*b - a"]


@pytest.mark.parametrize("forms", [RISING, RISING + OTHERS], ids=["rising", "any"])
def test_sizes_are_found_as_brute_force_finds_them(forms):
    generator, values = random.Random(0), collections.defaultdict(dict)
    grid = list(itertools.product(range(24), repeat=2))
    for form, (a, b) in itertools.product(forms, grid):
        with contextlib.suppress(ZeroDivisionError):
            values[form][a, b] = eval(form)
    for _ in range(300):
        dims = generator.sample(forms, generator.randint(1, 3))
        point = generator.randint(0, 3), generator.randint(1, 3)
        shape = [min(abs(values[x][point] + generator.choice([0, 0, 1])), 6) for x in dims]
        exists = any([values[x].get(at) for x in dims] == shape for at in grid)
        if exists or forms is RISING:
            assert passes(T(dims, "int8"), empty(*shape)) == exists, (dims, shape)


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        (("n//2", "n//2+1"), (3, 9)),
        (("h*w", "2*h*w"), (3, 9)),
        (("h*w", "2*h*w"), (10**6, 2 * 10**6 + 2)),
        (("h*w", "h + w"), (1009, 1000)),
        (("n % 3",), (3,)),
        (("10 - n",), (11,)),
        (("a - b", "b - a"), (1, 1)),
    ],
)
def test_a_shape_that_no_sizes_give_is_refused(dims, shape):
    with pytest.raises(jm.MismatchError, match="no size"):
        jm.check(T(dims, "int8"), empty(*shape))


@pytest.mark.parametrize("dim", ["n", None])
@pytest.mark.parametrize(
    ("quant", "layout", "sizes"),
    [
        (Q([0.5, 0.25, 1.0], axis=1), None, [3]),
        (Q(T((3,), "float16"), axis=-1), None, [3]),
        (Q(np.ones((1, 2)), axis=1, block_size=3), None, [4, 5, 6]),
        (Q([0.5, 0.25, 1.0], axis=1), "NC4", [4]),
    ],
)
def test_the_number_of_scales_fixes_a_dim(dim, quant, layout, sizes):
    meta = T((2, dim), "int8", quant=quant, layout=layout)
    for size in range(1, 9):
        array = empty(2, size)
        assert passes(meta, array) == (not jm.diff(meta, array)) == (size in sizes)
        for make in (jm.from_data, lambda meta, x: jm.load({"w": meta}, {"w": x})):
            is_refused = size not in sizes
            with pytest.raises(jm.MismatchError) if is_refused else contextlib.nullcontext():
                make(meta, array)


def test_scales_bind_a_name_for_the_other_tensors():
    metas = {"w": T(("n", 2), "int8", quant=Q([0.5, 0.25, 1.0], axis=0)), "b": T(("n",), "int8")}
    assert jm.check(metas, {"w": empty(3, 2), "b": empty(3)}) == {"n": 3}
    assert "axis 0 has 3 scale" in str(jm.diff(metas, {"w": empty(5, 2), "b": empty(5)}))


@pytest.mark.parametrize(
    ("expected", "number", "agrees"),
    [
        (jm.describe(0), 2**40, False),
        (0, -(2**31) - 1, False),
        (0.0, 1e39, False),
        (T((), "uint8"), -1, False),
        (T((), "float32"), 3, False),
        (T((), "int32"), 3.0, False),
        (T((), "int64"), 3, True),
        (T((), "uint64"), 2**63, True),
        (T((), "float64"), 0.1, True),
        (0.0, math.inf, True),
        (2**40, 0, True),
        (1e39, 1e39, True),
    ],
)
def test_a_python_number_agrees_with_a_dtype_that_holds_it(expected, number, agrees):
    assert passes({"x": expected}, {"x": number}) == agrees


def test_strict_sees_whatever_is_traced_again(auto_mesh, explicit_mesh):
    narrow = jax.make_mesh((1, 8), ("one", "all"))
    host = np.zeros(8, "float32")
    places = [
        jax.devices()[0],
        *(
            jax.NamedSharding(m, jax.P(x))
            for m in (auto_mesh, explicit_mesh)
            for x in ("data", None)
        ),
        *(jax.NamedSharding(narrow, jax.P(x)) for x in ("one", None)),
    ]
    arrays = [host, jnp.zeros(8), jnp.full(8, 0.0), jax.new_ref(jnp.zeros(8))]
    arrays += [jax.device_put(host, place) for place in places]
    retraced = 0
    for first, second in itertools.product(arrays, repeat=2):
        traces = []
        step = jax.jit(lambda _, traces=traces: traces.append(1))
        step(first)
        step(second)
        found = jm.diff(first, second, strict=True)
        if len(traces) == 2 or first is second:
            assert bool(found) == (len(traces) == 2), (first, second)
        retraced += len(traces) == 2
    assert retraced > len(arrays)
    assert not jm.diff(host, arrays[1], strict=True)


STEPS = {"obs": T(("*batch", 3), "int8"), "reward": T(("*batch",), "int8")}


@pytest.mark.parametrize("batch", [(), (4,), (2, 5)])
def test_a_named_ellipsis_binds_a_tuple(batch):
    arrays = {"obs": empty(*batch, 3), "reward": empty(*batch)}
    assert jm.check(STEPS, arrays) == jm.check(STEPS, arrays, dims={"batch": batch})
    assert jm.check(STEPS, jm.describe(arrays)) == {"batch": batch}
    assert jm.TreeMeta(STEPS).bind(jm.check(STEPS, arrays)) == jm.describe(arrays)
    assert not passes(STEPS, arrays, dims={"batch": (7,)})
    assert not jm.diff(arrays, jm.load(STEPS, arrays))
    assert jm.checked(STEPS, returns=STEPS["reward"])(lambda obs, reward: reward)(**arrays).size
    with pytest.raises(jm.MismatchError, match="in the result"):
        jm.checked(STEPS, returns=STEPS["reward"])(lambda obs, reward: obs)(**arrays)


def test_a_named_ellipsis_says_where_it_was_set():
    found = jm.diff(STEPS, {"obs": empty(2, 5, 3), "reward": empty(2)})
    assert "expected [*batch=(2, 5)], found [2]   (batch was set by obs, axis 0)" in str(found)
    assert not passes([T(("*n",), "int8"), T(("n",), "int8")], [empty(2), empty(2)])
    data = {"obs": np.zeros((2, 1, 3), "int8"), "reward": [1, 2]}
    assert jm.from_data(STEPS, data)["reward"].shape == (2, 1)


def test_a_named_ellipsis_is_stored_as_version_two():
    text = jm.to_json(STEPS)
    assert '"version": 2' in text
    assert jm.from_json(text) == jm.TreeMeta(STEPS)
    assert '"version": 1' in jm.to_json(T((..., "n"), "int8"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T(("*a", ...), "int8"), "at most one"),
        (lambda: T(("2 + *a",), "int8"), "bad dim"),
        (lambda: STEPS["obs"].bind(batch=2), r"bind it to a tuple, as \(2,\)"),
        (lambda: T(("n",), "int8").bind(n=(2,)), "n is one dim"),
        (lambda: jm.zeros(STEPS), r"call .bind\(batch="),
        (lambda: jm.abstract(STEPS), "rank"),
        (lambda: STEPS["obs"].replace(layout="NC"), "does not fit"),
    ],
)
def test_a_named_ellipsis_is_no_single_dim(call, message):
    with pytest.raises(jm.MetaError, match=message):
        call()


SHAPES = [(), (2,), ("n",), ("n", "n"), ("n + 1",), ("2*m",), (None,), (..., "n"), ("*b",), None]
EXPECTED = [
    *(T(shape, dtype) for shape in SHAPES for dtype in ("int32", None)),
    T((), "int32", weak_type=True),
    T((2,), "int32", sharding=jax.devices("cpu")[1]),
    T(("n",), "int32", quant=Q([1.0, 2.0], axis=0)),
    *("train", True, len, None, 3, np.zeros(2, "int32"), jnp.zeros(2, "int32")),
    jax.device_put(np.zeros(2, "int32"), jax.devices("cpu")[1]),
]
FOUND = [
    *(empty(*shape, dtype="int32") for shape in [(), (1,), (2,), (3,), (2, 2), (2, 3)]),
    *EXPECTED[-8:],
    *(2**40, 0.5, np.int32(1), jnp.zeros(2), jnp.full((), 0), jax.new_ref(jnp.zeros(2, "int32"))),
    *(jax.ShapeDtypeStruct((2,), "int32"), T((2,), "int32"), [empty(2)], re.compile("")),
]
AGREEING = [(a, b) for a in EXPECTED for b in FOUND if not jm.diff({"x": a}, {"x": b})]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(AGREEING), max_size=2),
    st.sampled_from(EXPECTED),
    st.lists(st.sampled_from(FOUND), min_size=1, max_size=3),
    st.booleans(),
)
def test_check_raises_exactly_when_diff_is_not_empty(others, last, candidates, strict):
    plain = dict(zip("xyz", [*(a for a, _ in others), last], strict=False))
    for metas in (plain, jm.TreeMeta(plain), jm.describe(plain, scalars=False)):
        guarded = jm.checked({"value": metas}, strict=strict)(lambda value: None)
        for candidate in candidates * 2:
            value = dict(zip("xyz", [*(b for _, b in others), candidate], strict=False))
            assert passes(metas, value, strict=strict) != bool(jm.diff(metas, value, strict=strict))
            if isinstance(metas, jm.TreeMeta):
                differs = jm.diff(metas, value, strict=strict)
                with pytest.raises(jm.MismatchError) if differs else contextlib.nullcontext():
                    guarded(value)
