"""An array is held to the same rules, by whichever argument it comes in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import QuantParams as Q
from jaxmeta import TensorMeta as T

PLAIN, QUANTIZED = T((1, 2), "float32", layout="NC"), T((1, 2), "int8", quant=Q(0.5))
DOORS = {
    "from_data": lambda x: jm.from_data(PLAIN, x),
    "rows": lambda x: jm.from_data(PLAIN, list(x)),
    "full": lambda x: jm.full(PLAIN, x),
    "full of rows": lambda x: jm.full(PLAIN.batched(2), [[[0, 0]], list(x)])[1],
    "refill": lambda x: jm.refill(jnp.zeros((1, 2)), x),
    "to_bytes": lambda x: jm.from_data(PLAIN, jm.to_bytes(PLAIN, x)),
    "quantize": lambda x: jm.quantize(QUANTIZED, x) / 2,
    "quantize rows": lambda x: jm.quantize(QUANTIZED, list(x)) / 2,
    "dequantize": lambda x: jm.dequantize(
        T((1, 2), "int16", quant=Q(1.0)), x.astype(f"{x.dtype.byteorder}i2")
    ),
    "fake_quant": lambda x: jm.fake_quant(QUANTIZED, x),
    "calibrate": lambda x: jm.calibrate(x, "int2", axis=(0, 1)).quant.scale,
    "scale": lambda x: Q(x, axis=(0, 1)).scale,
    "relayout": lambda x: jax.jit(lambda: jm.relayout(PLAIN, x, "CN"))().T,
    "load": lambda x: jm.load({"w": PLAIN}, {"w": x})["w"],
}


@pytest.mark.parametrize("door", DOORS)
def test_either_byte_order_comes_in_and_a_masked_element_does_not(door):
    for same in (np.array([[1, 2]], ">f4"), np.ma.array([[1, 2]], "f4", mask=False)):
        assert DOORS[door](same).tolist() == [[1, 2]]
    with pytest.raises(jm.MetaError, match="masked"):
        DOORS[door](np.ma.array([[1, 9]], "f4", mask=[[0, 1]]))


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("float32", [1, np.ma.masked]),
        ("float32", np.array([1, np.ma.masked], object)),
        ("string", np.ma.array(["a", "b"], mask=[0, 1])),
    ],
)
def test_a_masked_element_is_seen_among_others(dtype, data):
    with pytest.raises(jm.MetaError, match="masked"):
        jm.from_data(T((2,), dtype), data)


@pytest.mark.parametrize("shape", [None, (2,)])
@pytest.mark.parametrize("convert", [list, np.int8, lambda x: jnp.array(x, "int8")])
def test_stored_values_are_held_to_their_bits(shape, convert):
    with pytest.raises(jm.MetaError, match="100 is outside the stored range"):
        jm.from_data(T((None,), "int8", quant=Q(0.5, bits=4)), convert([100, 1]), shape=shape)


@pytest.mark.parametrize(
    ("dtype", "rows", "message"),
    [
        ("int32", [[1, 2], [3, 4], [5]], r"row \[2\] has length 1, and row \[0\] has length 2"),
        ("int32", [np.int32([1]), np.int32([2, 3])], r"row \[1\] has length 2, and .* length 1"),
        ("int32", [[[1], [2]], [[3], 4]], r"row \[1, 1\] is a single value, and row \[0, 0\] has"),
        ("string", [["a"], ["b", "c"]], r"row \[1\] has length 2"),
    ],
)
def test_ragged_rows_are_named(dtype, rows, message):
    with pytest.raises(jm.MetaError, match=f"^ids: .*{message}"):
        jm.from_data({"ids": T((...,), dtype)}, {"ids": rows})


def test_pytorch_rows_are_as_good_as_a_tensor(torch):
    row = torch.tensor([1, 2], dtype=torch.bfloat16, requires_grad=True)
    assert jm.from_data(T((2, 2), "bf16"), [row, row]).tolist() == [[1, 2]] * 2
    assert jm.quantize(QUANTIZED, [row]).tolist() == [[2, 4]]
    assert Q(row, axis=0).scale.dtype == jnp.bfloat16
    with pytest.raises(jm.MismatchError, match="dtype"):
        jm.from_data(T((2, 2), "float32"), [row, row])
    with pytest.raises(jm.MetaError, match="sparse"):
        jm.from_data(T((2,), "float32"), torch.ones(2).to_sparse())
