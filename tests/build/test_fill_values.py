import fractions
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta import TensorMeta, strategies

WAYS = {
    "eager": jm.full,
    "jit": lambda meta, value: jax.jit(lambda: jm.full(meta, value))(),
    "numpy": lambda meta, value: jm.full(meta, value, xp=np),
    "refill": lambda meta, value: jm.refill(jm.ones(meta), value),
}


@pytest.fixture(params=WAYS)
def full(request):
    return WAYS[request.param]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (300, "uint8"),
        (-1, "uint8"),
        (np.int64(300), "uint8"),
        (np.uint64(2**63), "int32"),
        (9, "int4"),
        (-3, "int2"),
        (2**31, "int32"),
        (2.0**31, "int32"),
        (10**400, "int32"),
        (1.5, "int32"),
        (fractions.Fraction(1, 2), "int32"),
        (math.nan, "int32"),
        (math.inf, "int32"),
        (2, "bool"),
        (0.5, "bool"),
        (-1e9, "float16"),
        (65520, "float16"),
        (1e39, "float32"),
        (10**400, "float32"),
        (1e39j, "complex64"),
        (1j, "float32"),
        (-math.inf, "float8_e4m3fn"),
        (500, "float8_e4m3fn"),
        (7, "float4_e2m1fn"),
        (math.inf, "float4_e2m1fn"),
        (math.nan, "float4_e2m1fn"),
        (0, "float8_e8m0fnu"),
        (-2, "float8_e8m0fnu"),
    ],
    ids=lambda x: str(x)[:16],
)
def test_a_value_that_would_change_is_refused_with_its_path(full, value, dtype):
    with pytest.raises(jm.MetaError, match="^w: "):
        full({"w": TensorMeta((2,), dtype)}, value)


def test_zeros_of_a_type_without_zero_is_refused():
    with pytest.raises(jm.MetaError, match="does not exist in float8_e8m0fnu"):
        jm.zeros(TensorMeta((2,), "float8_e8m0fnu"))


def test_a_concrete_jax_scalar_is_checked_too():
    assert jm.full(TensorMeta((), "uint8"), jnp.int32(200)) == 200
    with pytest.raises(jm.MetaError, match="300"):
        jm.full(TensorMeta((), "uint8"), jnp.int32(300))


@pytest.mark.parametrize("value", ["1", None, object(), b"1"])
def test_what_is_no_number_is_a_type_error(full, value):
    with pytest.raises(TypeError, match="expected numbers"):
        full(TensorMeta((2,), "float32"), value)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int64", -(2**63), 2**63 - 1), ("uint64", 0, 2**64 - 1)]
)
def test_64_bit_limits_are_exact(full, dtype, low, high):
    meta = TensorMeta((1,), dtype)
    with jax.enable_x64(True):
        for value in (low, high, high - 1):
            assert full(meta, value).tolist() == [value]
        for value in (low - 1, high + 1, float(high)):
            with pytest.raises(jm.MetaError, match="outside"):
                full(meta, value)


@pytest.mark.parametrize("size", [2, 100_000])
def test_negative_zero_is_not_zero(full, size):
    meta = TensorMeta((size,), "float32")
    signs = [np.signbit(np.asarray(full(meta, value))).all() for value in (0.0, -0.0, 0, -0.0)]
    assert signs == [False, True, False, True]


@settings(max_examples=60)
@given(data=st.data())
def test_every_value_of_a_dtype_is_filled_bit_for_bit(x64, full, data):
    dtype = data.draw(strategies.dtypes(kinds=("int", "float", "complex")))
    bits = 8 * dtype.itemsize if dtype.itemsize > 1 else jax.dtypes.itemsize_bits(dtype)
    raw = data.draw(st.integers(0, 2**bits - 1)).to_bytes(dtype.itemsize, "little")
    expected = np.frombuffer(raw * 3, dtype)
    found = np.asarray(full(TensorMeta((3,), dtype), expected[0].item()))
    assert found.dtype == dtype
    with np.errstate(invalid="ignore"):
        if np.isnan(expected[0].item()):
            assert np.isnan(found[0].item())
        else:
            assert found.tobytes() == expected.tobytes()


@given(st.floats(-6e4, 6e4), st.sampled_from(["float16", "bfloat16", "float32", "float8_e5m2"]))
def test_floats_round_as_in_numpy(value, dtype):
    found = jm.full(TensorMeta((2,), dtype), value)
    assert np.asarray(found).tobytes() == np.full(2, value, jm.as_dtype(dtype)).tobytes()


def test_an_array_broadcasts_over_one_meta(full):
    meta = TensorMeta((2, 3), "int8")
    for value in ([1, 2, 3], np.array([[1.0], [2.0]]), jnp.arange(6).reshape(2, 3)):
        np.testing.assert_array_equal(full(meta, value), np.broadcast_to(value, (2, 3)))
    with pytest.raises(jm.MetaError, match=r"300 at index \[1\]"):
        full(meta, [1, 300, 3])
    with pytest.raises(jm.MetaError, match="does not broadcast"):
        full(meta, [1, 2])
    with pytest.raises(jm.MetaError, match="scalar"):
        full([meta], [1, 2, 3])


def test_large_ints_beside_floats_keep_their_digits():
    found = jm.full(TensorMeta((2,), "int64"), [2**62 + 1, 1.0], xp=np)
    assert found.tolist() == [2**62 + 1, 1]


def test_a_tracer_is_cast_unchecked_to_a_strong_type():
    found = jax.jit(lambda value: jm.full([TensorMeta((), "int8"), TensorMeta((), "f32")], value))(
        1.5
    )
    assert found == [1, 1.5]
    assert not found[1].weak_type
