import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import jaxmeta as jm


def shape_of(*dims):
    return jm.TensorMeta(dims, "float32").shape


def test_every_kind_of_dim_is_stored_in_its_normal_form():
    assert shape_of(np.int64(3), -1, None, " batch ", "b*2", ..., 2**70, "4") == (
        (3, None, None, "batch", "2*b", ..., 2**70, 4)
    )
    assert type(shape_of(np.uint8(3))[0]) is int
    assert jm.TensorMeta(np.array([2, 3]), "float32").shape == (2, 3)


@pytest.mark.parametrize(
    ("spellings", "normal"),
    [
        (["a+b", "b + a", "2*a+b-a"], "a + b"),
        (["(n+1)*(n-1)", "n*n-1"], "n*n - 1"),
        (["(n+1)//2", "floordiv(1 + n, 2)"], "(n + 1)//2"),
        (["min(128,n)", "min(n, 128)"], "min(n, 128)"),
        (["4*n//2", "n+n"], "2*n"),
        (["(n//2)*2"], "2*(n//2)"),
        (["class*in"], "class*in"),
        (["größe"], "größe"),
        (["n - n", "2*n % 2"], 0),
    ],
)
def test_equal_expressions_are_spelled_alike(spellings, normal):
    assert set(shape_of(*spellings)) == {normal}


EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "2", "7"]),
    lambda parts: st.builds(
        str.format,
        st.sampled_from(
            [
                "({}+{})",
                "({}-{})",
                "{}*{}",
                "{}//({})",
                "{}%({})",
                "min({},{})",
                "max({},{})",
                "(-{}+{})",
            ]
        ),
        parts,
        parts,
    ),
    max_leaves=7,
)


@settings(max_examples=400)
@given(EXPRESSIONS, st.integers(0, 9), st.integers(0, 9))
def test_binding_agrees_with_pythons_arithmetic(text, a, b):
    try:
        expected = eval(text, {"a": a, "b": b})
    except ZeroDivisionError:
        reject()
    meta = jm.TensorMeta(("a", "b", f"{text} + 10000000"), "float32")
    assert meta.replace(shape=meta.shape) == meta
    assert meta.bind(a=a, b=b).shape[2] == expected + 10000000
    assert meta.bind(b=b).bind(a=a).shape[2] == expected + 10000000


@pytest.mark.parametrize("dim", [1.0, True, np.float32(2), np.True_, b"n", (1,)])
def test_a_dim_of_the_wrong_type_is_refused(dim):
    with pytest.raises(TypeError, match="a dim is"):
        shape_of(dim)


@pytest.mark.parametrize(
    "dim",
    [
        -2,
        "",
        "1-2",
        "a b",
        "a/2",
        "a**2",
        "2^3",
        "1.5",
        "a.b",
        "(a",
        "a//0",
        "min(a)",
        "f(a, b)",
        "__import__('os')",
        "a" * 1001,
        "(" * 400 + "a" + ")" * 400,
        "-" * 900 + "a",
        "a" + "//b" * 300,
        "*".join(f"(a{i}+b{i})" for i in range(40)),
    ],
    ids=lambda dim: str(dim)[:20],
)
def test_a_bad_dim_is_refused(dim):
    with pytest.raises(jm.MetaError, match="dim"):
        shape_of(dim)


@pytest.mark.parametrize("shape", ["batch", 3, {1, 2}, b"ab"])
def test_what_is_no_sequence_of_dims_is_refused(shape):
    with pytest.raises(TypeError, match="tuple of dims"):
        jm.TensorMeta(shape, "float32")


def test_a_second_ellipsis_is_refused():
    with pytest.raises(jm.MetaError, match="at most one"):
        shape_of(..., 2, ...)


def test_binding_is_partial_and_may_rename():
    meta = jm.TensorMeta(("b", "b*s"), "float32")
    assert meta.bind({"b": 2}).shape == (2, "2*s")
    assert meta.bind(b="s", s="b").shape == ("s", "b*s")
    assert jm.TensorMeta(("mapping", "self"), "bool").bind(mapping=1, self=2).shape == (1, 2)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"bacth": 1}, "no dim is named 'bacth'.*did you mean 'batch'"),
        ({"batch": -1}, "cannot bind batch"),
        ({"batch": 1}, "'batch - 2' comes to -1"),
        ({"batch": 2, "n": 0}, "divides by zero"),
    ],
)
def test_a_bad_binding_is_refused(dims, message):
    with pytest.raises(jm.MetaError, match=message):
        jm.TensorMeta(("batch - 2", "8//n"), "float32").bind(dims)
