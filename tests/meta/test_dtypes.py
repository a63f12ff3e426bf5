import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import jaxmeta as jm
from jaxmeta import strategies

ALL_KINDS = ("bool", "int", "float", "complex", "key", "float0", "string")


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("bf16", jnp.bfloat16),
        ("FP16", np.float16),
        ("F32", np.float32),
        ("f16", np.float16),
        ("I32", np.int32),
        ("u16", np.uint16),
        ("torch.float16", np.float16),
        ("torch.float", np.float32),
        ("torch.long", np.int64),
        ("jnp.bfloat16", jnp.bfloat16),
        ("<f4", np.float32),
        (">i8", np.int64),
        ("Double", np.float64),
        ("F8_E4M3", jnp.float8_e4m3fn),
        ("float8_e4m3", jnp.float8_e4m3),
        ("f8E5M2", jnp.float8_e5m2),
        ("float6_e2m3fn", ml_dtypes.float6_e2m3fn),
        ("UINT4", jnp.uint4),
        ("str", np.dtypes.StringDType()),
        (str, np.dtypes.StringDType()),
        (np.dtype("U7"), np.dtypes.StringDType()),
        (np.dtype(">f4"), np.float32),
        (np.longlong, np.int64),
        (bool, np.bool_),
        (jnp.int4, jnp.int4),
        (jax.dtypes.float0, jax.dtypes.float0),
        (np.zeros(1, "int16"), np.int16),
        (jm.TensorMeta((), "c64"), np.complex64),
        (16, jnp.bfloat16),
    ],
)
def test_dtypes_are_read_as_people_write_them(spelling, expected):
    assert jm.as_dtype(spelling) == np.dtype(expected)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("i8", "int8", "int64"),
        ("U8", "uint8", "uint64"),
        ("i4", "int4", "int32"),
        ("f4", "float4", "float32"),
        ("f8", "float8", "float64"),
        ("float", "float32", "float64"),
    ],
)
def test_a_name_with_two_meanings_is_refused_with_both(name, first, second):
    with pytest.raises(jm.MetaError, match=f"{first}.*{second}"):
        jm.as_dtype(name)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(jm.MetaError, match="did you mean 'float32'"):
        jm.as_dtype("flaot32")


@pytest.mark.parametrize("bad", [object, np.dtype("M8[s]"), np.dtype("V2"), "<x9", "os.int32", 99])
def test_dtypes_that_jax_lacks_are_refused(bad):
    with pytest.raises(jm.MetaError):
        jm.as_dtype(bad)


@pytest.mark.parametrize("bad", [None, 1.5, True, [1]])
def test_what_is_no_dtype_is_a_type_error(bad):
    with pytest.raises(TypeError):
        jm.as_dtype(bad)


def test_python_types_follow_jax(x64):
    assert jm.as_dtype(float) == jnp.zeros((), float).dtype
    assert jm.as_dtype(int) == jnp.zeros((), int).dtype


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_key_dtypes_are_jaxs_own(impl):
    key = jax.random.key(0, impl=impl)
    assert jm.as_dtype(key) == jm.as_dtype(str(key.dtype)) == key.dtype
    assert jm.describe(key).nbytes == jax.random.key_data(key).nbytes


def test_every_dtype_in_jax_numpy_is_known():
    types = {x for x in vars(jnp).values() if type(x) is type(jnp.float32)}
    assert len(types) > 25
    for scalar_type in types:
        assert jm.as_dtype(scalar_type) == jm.as_dtype(scalar_type.dtype.name) == scalar_type


@given(strategies.dtypes(kinds=ALL_KINDS, buildable=False))
def test_a_metas_repr_names_its_dtype(dtype):
    assert jm.as_dtype(repr(jm.TensorMeta((), dtype)).split("'")[1]) == dtype


def test_onnx_codes_agree_with_onnx():
    onnx = pytest.importorskip("onnx")
    for name, code in onnx.TensorProto.DataType.items():
        if name not in ("UNDEFINED", "STRING"):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
            assert jm.as_dtype(code) == dtype
            assert jm.convert_dtype(dtype, "onnx") == code
    assert jm.convert_dtype("string", "onnx") == onnx.TensorProto.STRING


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_torch_and_safetensors_dtypes_agree_with_theirs(torch, tmp_path, name):
    from safetensors import safe_open
    from safetensors.torch import save_file

    theirs = getattr(torch, name)
    assert jm.convert_dtype(name, "torch") is theirs
    assert jm.as_dtype(theirs).name == name
    save_file({"x": torch.empty(2, dtype=theirs)}, tmp_path / "x.safetensors")
    with safe_open(tmp_path / "x.safetensors", "pt") as file:
        assert jm.convert_dtype(name, "safetensors") == file.get_slice("x").get_dtype()


@pytest.mark.parametrize(
    ("dtype", "to"),
    [("int4", "safetensors"), ("key<fry>", "numpy"), ("float0", "onnx"), ("f32", "tf")],
)
def test_a_conversion_that_does_not_exist_is_refused(dtype, to):
    with pytest.raises(jm.MetaError, match=to):
        jm.convert_dtype(dtype, to)
