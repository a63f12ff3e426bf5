import array as stdlib_array
import struct

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import TensorMeta, strategies
from jaxmeta._meta.dtypes import BY_NAME


def meta(*shape, **fields):
    return TensorMeta(shape, "int32", **fields)


def aligned(count, offset=0):
    """int32 values at `offset` bytes past a multiple of 64."""
    memory = np.zeros(4 * count + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    return memory[start : start + 4 * count].view(np.int32)


FLAT_FORMS = [list, np.int32, jnp.int32, lambda values: np.int32(values).tobytes()]


@pytest.mark.parametrize("form", FLAT_FORMS)
@pytest.mark.parametrize(
    ("shape", "count", "result"),
    [
        ((None, 3), 6, (2, 3)),
        ((None, 3), 0, (0, 3)),
        ((2, "n"), 6, (2, 3)),
        (("n", "n"), 9, (3, 3)),
        (("n", "2*n"), 8, (2, 4)),
        ((), 1, ()),
    ],
)
def test_flat_data_fills_row_major(shape, count, result, form):
    array = jm.from_data(meta(*shape), form(list(range(count))))
    np.testing.assert_array_equal(
        array, np.arange(count, dtype=np.int32).reshape(result), strict=True
    )


@pytest.mark.parametrize(
    ("shape", "data", "message"),
    [
        ((None, 3), range(7), "multiple of 3 values, found 7"),
        ((2, 3), range(12), "takes 6 values, found 12"),
        ((None, 0), range(2), "takes 0 values, found 2"),
        (("n", "n"), range(8), "come to 8 values"),
        ((None, None), range(6), "shape="),
        (("a", "b"), range(6), "shape="),
        ((None, 0), [], "shape="),
        (None, range(6), "shape="),
        ((..., 3), range(6), "shape="),
        ((1,), [2**32], "outside int32"),
        ((1,), [1.5], "not a whole number"),
        ((2, 2), [[1, 2], [3]], "do not form an array"),
        ((2,), np.arange(2), r'found int64 .*astype\("int32"\)'),
        ((2, 3), np.zeros((3, 2), np.int32), r"expected \[2,3\], found \[3,2\]"),
        ((2, 3), [[1, 2]] * 3, r"expected \[2,3\], found \[3,2\]"),
        ((2, 3), bytes(23), "takes 24 bytes, found 23"),
        ((None,), bytes(7), "multiple of 4 bytes, found 7"),
        ((2,), memoryview(np.ones(2, np.float32)), "found float32"),
        ((2, 1), [np.int32([1]), np.int64([2])], "found int64"),
        ((1,), stdlib_array.array("q", [1]), "found int64"),
        ((4,), memoryview(np.ones(4, np.int8)), "found int8"),
        ((2,), np.ma.array(np.int32([1, 2]), mask=[0, 1]), "masked"),
    ],
)
def test_data_that_does_not_fit_is_refused(shape, data, message):
    with pytest.raises(jm.MetaError, match=message):
        jm.from_data(TensorMeta(shape, "int32"), data)


def test_shape_settles_what_the_count_cannot_and_must_agree():
    assert jm.from_data(meta(None, None), range(6), shape=(3, 2)).shape == (3, 2)
    assert jm.from_data(TensorMeta(None, "int32"), [7], shape=()).shape == ()
    assert jm.from_data(TensorMeta(None, "int32"), [[1, 2]]).shape == (1, 2)
    with pytest.raises(jm.MetaError, match="does not agree"):
        jm.from_data(meta(None, 3), range(6), shape=(3, 2))
    with pytest.raises(jm.MetaError, match="takes 9 values, found 6"):
        jm.from_data(meta(None, 3), range(6), shape=(3, 3))


def test_python_numbers_convert_and_wider_arrays_do_not():
    floats = TensorMeta((2,), "float32")
    assert jm.from_data(floats, [1, 0.1]).tolist() == [1, np.float32(0.1)]
    for dtype in (np.int64, np.float64):
        with pytest.raises(jm.MismatchError, match='astype\\("float32"\\)'):
            jm.from_data(floats, np.ones(2, dtype))


@pytest.mark.parametrize("xp", [None, np])
def test_any_memory_order_gives_the_right_values(xp):
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    frozen = np.frombuffer(values.tobytes(), np.int32).reshape(2, 3)
    strided = np.repeat(values, 2, axis=1)[:, ::2]
    for source in (values.astype(">i4"), np.asfortranarray(values), strided, frozen):
        np.testing.assert_array_equal(jm.from_data(meta(2, 3), source, xp=xp), values, strict=True)
        assert jm.to_bytes(meta(2, 3), source) == struct.pack("<6i", *range(6))


def test_narrow_elements_are_packed():
    assert jm.from_data(TensorMeta((4,), "int4"), b"\x21\x43").tolist() == [1, 2, 3, 4]
    assert jm.from_data(TensorMeta((None, 2), "int4"), b"\x21\x43").shape == (2, 2)
    odd = TensorMeta((3,), "int4")
    assert jm.to_bytes(odd, np.array([1, -2, -1], ml_dtypes.int4)) == b"\xe1\x0f"
    assert jm.from_data(TensorMeta((5,), "uint2"), b"\xe4\x01").tolist() == [0, 1, 2, 3, 1]
    with pytest.raises(jm.MetaError, match="more than one way"):
        jm.from_data(TensorMeta((None,), "int4"), b"\x21\x03")
    with pytest.raises(jm.MetaError, match="0 or 1"):
        jm.from_data(TensorMeta((1,), "bool"), b"\x02")


@pytest.mark.parametrize("name", sorted(BY_NAME.keys() - {"string", "bool"}))
@pytest.mark.parametrize("shape", [(), (0, 2), (8, 3)])
def test_bytes_round_trip_on_the_host_in_every_dtype(name, shape):
    described = TensorMeta(shape, name)
    data = np.random.default_rng(0).bytes(described.nbytes) if shape else bytes(described.nbytes)
    array = jm.from_data(described, data, xp=np)
    assert jm.describe(array) == described
    assert jm.to_bytes(described, array) == data


KINDS = ("bool", "int", "float", "complex", "key", "float0", "string")


@given(st.data())
def test_arrays_round_trip_through_bytes(x64, data):
    described = data.draw(strategies.tensor_metas(dtypes=strategies.dtypes(kinds=KINDS)))
    array = data.draw(strategies.arrays(described))
    for source in (jm.to_bytes(described, array), array):
        back = jm.from_data(described, source)
        assert jm.describe(back) == described.replace(name=None)
        if described.dtype != jax.dtypes.float0:
            assert np.all(back == array)


def test_strings_survive_and_use_the_lite_layout():
    text = TensorMeta((None,), "string")
    packed = bytes.fromhex("03000000 14000000 16000000 16000000 19000000 6162 78797a")
    assert jm.to_bytes(text, jm.from_data(text, ["ab", "", "xyz"])) == packed
    for words in (["", "żółw 🐢", "end\0"], []):
        assert jm.from_data(text, jm.to_bytes(text, jm.from_data(text, words))).tolist() == words
    assert jm.from_data(TensorMeta((), "string"), "one").item() == "one"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        struct.pack("<i", -1),
        struct.pack("<2i", 2**31 - 1, 8),
        struct.pack("<3i", 1, 0, 13) + b"a",
        struct.pack("<3i", 1, 12, 99) + b"a",
        struct.pack("<3i", 1, 12, 12) + b"a",
        struct.pack("<4i", 2, 16, 18, 17) + b"a",
        struct.pack("<3i", 1, 12, 13) + b"\xff",
    ],
)
def test_bad_string_bytes_are_refused(data):
    with pytest.raises(jm.MetaError, match="offsets|UTF-8"):
        jm.from_data(TensorMeta((None,), "string"), data)


def test_a_tree_is_matched_by_path_and_shares_its_names():
    metas = {"a": meta("batch", "seq"), "b": (meta("batch"),), "note": "kept"}
    made = jm.from_data(metas, {"b": [[7, 8]], "a": list(range(6))})
    assert (made["a"].shape, made["b"][0].tolist(), made["note"]) == ((2, 3), [7, 8], "kept")
    with pytest.raises(jm.MismatchError, match="b/0  missing(.|\n)*c    extra"):
        jm.from_data(metas, {"a": [1], "c": np.ones(1)})
    with pytest.raises(jm.MetaError, match=r"b/0: int32\[1\] takes 1 values, found 2"):
        jm.from_data(metas, {"a": [[1, 2]], "b": [[1, 2]]})


@pytest.mark.parametrize("form", FLAT_FORMS)
@pytest.mark.parametrize("weak_type", [False, True])
def test_the_result_is_placed_as_the_meta_says(mesh, form, weak_type):
    rows = meta(None, 2, sharding=NamedSharding(mesh, P("data", "model")), weak_type=weak_type)
    data = form(list(range(16)))
    for array in (jm.from_data(rows, data), jax.jit(lambda: jm.from_data(rows, data))()):
        assert not jm.diff(rows, array, strict=True)
        assert np.asarray(array).ravel().tolist() == list(range(16))
    assert jm.from_data(rows, data, device="cpu:3").devices() == {jax.devices("cpu")[3]}
    with pytest.raises(jm.MetaError, match="cannot split 4 ways"):
        jm.from_data(rows, form(list(range(6))))


def test_a_tracer_is_reshaped_and_placed(mesh):
    rows = meta(8, 2, sharding=NamedSharding(mesh, P("data")))
    assert not jm.diff(
        rows, jax.jit(lambda x: jm.from_data(rows, x))(np.arange(16, dtype=np.int32))
    )


@pytest.mark.parametrize("options", [{}, {"xp": np}, {"device": "cpu:1"}])
def test_changing_the_source_never_changes_the_result(options):
    for wrap in (lambda x: x, lambda x: memoryview(x).cast("B")):
        source = aligned(2**16)
        array = jm.from_data(meta(None), wrap(source), **options)
        source[:] = 1
        assert not np.asarray(array).any()


def test_a_jax_source_can_be_deleted_afterwards(auto_mesh):
    for sharding in (None, jax.devices("cpu")[0], NamedSharding(auto_mesh, P())):
        source = jnp.arange(4)
        array = jm.from_data(meta(4, sharding=sharding), source)
        jm.refill(source, 9).block_until_ready()
        assert array.tolist() == [0, 1, 2, 3]


def test_without_copy_the_memory_is_shared_or_it_raises():
    source = aligned(16)
    shared = jm.from_data(meta(4, 4), source, copy=False, device="cpu")
    assert shared.unsafe_buffer_pointer() == source.ctypes.data
    assert np.shares_memory(jm.from_data(meta(4, 4), source, copy=False, xp=np), source)
    assert jm.from_data(meta(4, 4), shared, copy=False) is shared
    for data, xp in [(aligned(16, 4), None), ([0] * 16, np), (source.astype(">i4"), np)]:
        with pytest.raises(ValueError, match="cannot share"):
            jm.from_data(meta(16), data, copy=False, xp=xp)
        assert jm.from_data(meta(16), data, copy=None, xp=xp).shape == (16,)


def test_torch_goes_in_and_out(torch):
    halves = TensorMeta((None, 2), "bfloat16")
    source = torch.arange(4, dtype=torch.bfloat16).requires_grad_()
    assert jm.from_data(halves, source).tolist() == [[0, 1], [2, 3]]
    back = jm.from_data(halves, jm.to_bytes(halves, source.reshape(2, 2)), xp=torch)
    assert torch.equal(back, source.reshape(2, 2))
    assert jm.from_data(halves, source, xp=torch, copy=False).data_ptr() == source.data_ptr()
    assert jm.from_data(halves, source, xp=torch).data_ptr() != source.data_ptr()


def test_to_bytes_checks_first():
    with pytest.raises(jm.MismatchError, match="dtype"):
        jm.to_bytes(meta(2), np.ones(2, np.float32))
    with pytest.raises(jm.MetaError, match="tracer"):
        jax.jit(lambda x: jm.to_bytes(meta(), x))(1)
    assert jm.to_bytes(meta(), 258) == b"\x02\x01\0\0"


def test_to_bytes_changes_no_value():
    gap = np.array(["a", None], np.dtypes.StringDType(na_object=None))
    for described, value, message in [
        (TensorMeta((), "float32"), 1e300, "outside the range of float32"),
        (meta(2), np.ma.array(np.int32([1, 2]), mask=[0, 1]), "masked"),
        (TensorMeta((2,), "string"), gap, "found None"),
        (meta(2), [1, 2], "found a list"),
    ]:
        with pytest.raises(jm.MetaError, match=message):
            jm.to_bytes(described, value)


def test_no_data_is_dropped():
    state = jm.describe({"w": np.int32([0]), "step": 0, "f": len}, scalars=False)
    assert jm.from_data(state, {"w": [1], "step": 500, "f": len})["step"] == 500
    for extra in (["x"], range(2), bytearray(1)):
        with pytest.raises(jm.MismatchError, match="extra"):
            jm.from_data(state, {"w": [1], "more": extra})


def test_an_object_array_converts_like_a_list():
    assert jm.from_data(TensorMeta((1,), "string"), np.array(["a"], object)).tolist() == ["a"]


def test_jax_data_comes_from_any_place(mesh):
    on_host = NamedSharding(mesh, P("data"), memory_kind="pinned_host")
    values = np.arange(8, dtype=np.int32)
    for sharding in (NamedSharding(mesh, P("data")), on_host):
        made = jm.from_data(meta(8, sharding=sharding), jax.device_put(values, on_host))
        assert made.sharding == sharding
        assert jax.device_put(made, NamedSharding(mesh, P())).tolist() == list(range(8))
    grid = meta(2, 4, sharding=NamedSharding(mesh, P("model")))
    split = jax.device_put(values, NamedSharding(mesh, P("data")))
    single = jax.device_put(values, jax.devices("cpu")[1])
    with jax.set_mesh(mesh):
        for made in (
            jm.from_data(grid, split),
            jax.jit(jm.from_data)(grid, split),
            jm.from_data(grid, single),
        ):
            assert np.asarray(made).tolist() == values.reshape(2, 4).tolist()


def test_a_device_or_numpy_overrides_a_split_that_would_not_fit(auto_mesh):
    rows = meta(None, sharding=NamedSharding(auto_mesh, P("data")))
    assert (
        jm.from_data(rows, range(6), device="cpu").shape
        == jm.from_data(rows, range(6), xp=np).shape
    )
