"""The GGML encoding, on sources that no file is behind."""

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta._files.encodings import ggml
from jaxmeta._files.formats.preloaded import PreloadedTensor
from jaxmeta._files.source import Source, StoredTensor

gguf = pytest.importorskip("gguf")
Q8_0 = gguf.GGMLQuantizationType.Q8_0
PACKED = gguf.quantize(np.random.default_rng(0).normal(size=(2, 5, 96)).astype("float32"), Q8_0)
PACKED_META = jm.TensorMeta(PACKED.shape, "uint8")


def test_only_tensors_of_ggml_blocks_are_replaced():
    others = [StoredTensor("a", PACKED_META), StoredTensor("b", PACKED_META, encoding="other")]
    plain = Source(others)
    assert ggml.decode(plain) is plain
    decoded = ggml.decode(Source([StoredTensor("w", PACKED_META, encoding="Q8_0"), *others]))
    weight = jm.TensorMeta((2, 5, 96), "float32", layout="Q8_0(34B/32)")
    assert decoded.tensors == [StoredTensor("w", weight), *others]


@pytest.mark.parametrize("columns", [(0, 96), (32, 64), (0, 33), (31, 64), (30, 70), (95, 96)])
@pytest.mark.parametrize("elements_at_once", [32, 128, 2**17])
def test_any_box_has_ggufs_values(monkeypatch, columns, elements_at_once):
    monkeypatch.setattr(ggml, "_ELEMENTS_AT_ONCE", elements_at_once)
    stored = StoredTensor("w", PACKED_META, PreloadedTensor(PACKED), "Q8_0")
    (weight,) = ggml.decode(Source([stored])).tensors
    expected = gguf.dequantize(PACKED, Q8_0)[:, 1:4, slice(*columns)]
    values = np.full(expected.shape, np.nan, "float32")
    with weight.data.open() as read:
        read(((0, 2), (1, 4), columns), values)
    np.testing.assert_array_equal(values, expected)
