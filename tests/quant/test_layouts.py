import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import QuantParams, TensorMeta, strategies

IMAGE = TensorMeta((2, 3, 5, 7), "float32", layout="NCHW")
PLAIN = st.permutations("NCHW").map("".join)
ANY = PLAIN | st.sampled_from(["NHWC4", "NC4HW4", "NC8HW8"])
RANK_4 = strategies.shapes(min_rank=4, max_rank=4)


@pytest.mark.parametrize(
    ("layout", "stored"),
    [
        *[
            (name, (3,) * len(name))
            for name in [
                "NCHW",
                "nhwc",
                "HWKC",
                "HWCK",
                "KCHW",
                "CKHW",
                "KHWC",
                "CHWK",
                "HW",
                "NC",
                "NCDHW",
                "NDHWC",
                "NWC",
                "NCW",
                "HWIO",
            ]
        ],
        ("NHWC4", (3, 3, 3, 4)),
        ("HW4", (3, 4)),
        ("NC4", (3, 4)),
        ("NC4HW4", (3, 1, 3, 3, 4)),
        ("nc8hw8", (3, 1, 3, 3, 8)),
    ],
)
def test_every_named_layout(layout, stored):
    meta = TensorMeta((3,) * sum(map(str.isalpha, layout)), "int8", layout=layout)
    assert (meta.layout, meta.storage_shape) == (layout.upper(), stored)
    assert jm.zeros(meta).shape == jm.abstract(meta).shape == stored
    assert meta.nbytes == np.prod(stored)
    assert jm.ones(meta).sum(dtype=int) == jm.ones(meta, xp=np).sum() == meta.size


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IMAGE.replace(layout="NHW"), "does not fit"),
        (lambda: IMAGE.replace(layout="NHHC"), "distinct"),
        (lambda: IMAGE.replace(layout="NCHW4"), "bad layout"),
        (lambda: IMAGE.with_layout("HWIO"), "other letters"),
        (lambda: IMAGE.replace(layout=None).with_layout("NCHW"), "no layout"),
        (lambda: IMAGE.replace(layout="HWIO").channels, "no C axis"),
        (lambda: jm.relayout(IMAGE, np.zeros((2, 5, 7, 3), np.float32), "NHWC"), "shape"),
        (lambda: jm.check(IMAGE, IMAGE.replace(layout="NHWC")), "layout"),
        (lambda: jm.check(TensorMeta((1, "c"), "f32", layout="NC4"), jnp.ones((1, 5))), "shape"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(jm.MetaError, match=message):
        call()


def test_names_splits_and_scales_follow_their_axes(mesh):
    quant = QuantParams([1.0, 2.0, 3.0], axis=1)
    meta = TensorMeta(
        ("n", 3, 2, "w"),
        "int8",
        layout="NCHW",
        quant=quant,
        sharding=NamedSharding(mesh, P("data", None, "model")),
    )
    moved = meta.with_layout("NHWC4")
    assert (moved.shape, moved.channels, moved.quant.axis) == (("n", 2, "w", 3), 3, 3)
    assert moved.sharding.spec == P("data", "model")
    assert moved.with_layout("NCHW") == meta
    assert jm.check(moved, jm.relayout(meta, jm.zeros(meta.bind(n=4, w=1)), "NHWC4")) == {
        "n": 4,
        "w": 1,
    }


def test_blocks_hold_neighbouring_channels_and_then_zeros():
    x = np.arange(1, 11, dtype=np.int32).reshape(1, 5, 1, 2)
    blocked = jm.relayout(jm.describe(x).replace(layout="NCHW"), x, "NC4HW4")
    assert blocked.tolist() == [[[[[1, 3, 5, 7], [2, 4, 6, 8]]], [[[9, 0, 0, 0], [10, 0, 0, 0]]]]]


@given(st.data(), strategies.tensor_metas(shapes=RANK_4), PLAIN)
def test_plain_layouts_are_transposes(data, meta, layout):
    x = data.draw(strategies.arrays(meta))
    expected = np.asarray(x).transpose(["NCHW".index(letter) for letter in layout])
    for source in (x, np.asarray(x)):
        found = jm.relayout(meta.replace(layout="NCHW"), source, layout)
        np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


@given(st.data(), st.booleans(), ANY)
def test_a_round_trip_is_exact(data, quantized, layout):
    meta = data.draw(strategies.tensor_metas(shapes=RANK_4, quantized=quantized, layouts=True))
    x = data.draw(strategies.arrays(meta))
    there = jm.relayout(meta, x, layout)
    assert jm.to_bytes(
        meta, jm.relayout(meta.with_layout(layout), there, meta.layout)
    ) == jm.to_bytes(meta, x)


@given(st.data(), strategies.tensor_metas(shapes=RANK_4, quantized=True, layouts=True), ANY)
def test_dequantizing_commutes_with_relayout(data, meta, layout):
    stored = data.draw(strategies.arrays(meta))
    first = jm.dequantize(meta.with_layout(layout), jm.relayout(meta, stored, layout))
    np.testing.assert_array_equal(first, jm.relayout(meta, jm.dequantize(meta, stored), layout))


def test_padding_is_the_real_value_zero():
    meta = TensorMeta((1, 3), "uint8", layout="NC4", quant=QuantParams(0.5, 100))
    assert jm.ones(meta).tolist() == jax.jit(jm.ones)(meta).tolist() == [[102, 102, 102, 100]]
    assert jm.full(meta.replace(quant=None), [1, 2, 3]).tolist() == [[1, 2, 3, 0]]


def test_an_axis_from_the_end_comes_back_as_it_was():
    meta = TensorMeta((2, 3), "int8", layout="NC", quant=QuantParams([1.0, 2.0, 3.0], axis=-1))
    assert meta.with_layout("CN").quant.axis == -2
    assert meta.with_layout("CN").with_layout("NC") == meta
