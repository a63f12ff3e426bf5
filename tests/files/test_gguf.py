import struct
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmeta as jm
from jaxmeta.__main__ import main
from jaxmeta._files.encodings import ggml
from jaxmeta._files.formats.gguf import read_file
from jaxmeta._files.opening import open_path
from jaxmeta._files.source import ReadOptions

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
BLOCK_TYPES = [kind for kind, (length, _) in gguf.GGML_QUANT_SIZES.items() if length > 1]
WEIGHT = np.random.default_rng(0).normal(size=(8, 96)).astype("float32")


def write(path, tensors, add_metadata=lambda writer: None, **options):
    """A tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, "test", **options)
    add_metadata(writer)
    writer.add_array("tokens", ["a", "", "bc"])
    writer.add_array("nested", [[1, 2], [3]])
    for key, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(values, kind):
    return gguf.quantize(values, kind), kind


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_tensors_come_in_numpys_order(tmp_path, order):
    tensors = {x: np.arange(24).reshape(2, 3, 4).astype(x) for x in ("f2", "f4", "f8", "i1", "i8")}
    path = write(tmp_path / "no_suffix", tensors, endianess=order)
    assert not jm.diff(tensors, jm.read(path))
    np.testing.assert_equal(jm.load(jm.read(path), path, xp=np), tensors)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [None, 1, 8, 4096])
@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_tensors_are_found_where_ggufs_own_reader_finds_them(tmp_path, order, alignment, version):
    def add_metadata(writer):
        if alignment:
            writer.add_custom_alignment(alignment)
        for kind in gguf.GGUFReader.gguf_scalar_to_np:
            writer.add_key_value(kind.name, 1, kind)
            writer.add_key_value(f"{kind.name}s", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)
        writer.add_array("merges", [["é", "b"], ["c"]])

    dtypes = ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
    tensors = {dtype: np.arange(15).reshape(3, 1, 5).astype(dtype) for dtype in dtypes}
    tensors |= {"scalar": np.array(2, "f4"), "empty": np.ones((0, 3), "f4"), "é": WEIGHT}
    tensors["blocks"] = quantized(WEIGHT, Type.Q4_1)
    path = write(tmp_path / "m.gguf", tensors, add_metadata, endianess=order)
    data = path.read_bytes()
    path.write_bytes(data[:4] + version.to_bytes(4, order.name.lower()) + data[8:])

    found = read_file(path, ReadOptions()).tensors
    for ours, theirs in zip(found, gguf.GGUFReader(path).tensors, strict=True):
        assert (ours.key, ours.meta.shape) == (theirs.name, theirs.data.shape)
        assert ours.meta.dtype == theirs.data.dtype.newbyteorder("=")
        assert ours.encoding == ("Q4_1" if ours.key == "blocks" else None)
        if ours.encoding and order == gguf.GGUFEndian.BIG:
            with pytest.raises(jm.ReadError, match="m.gguf: 'blocks' is Q4_1 in a big-endian"):
                ours.data.open()
            continue
        values = np.empty(ours.meta.shape, ours.meta.dtype)
        with ours.data.open() as read:
            read(tuple((0, size) for size in values.shape), values)
        np.testing.assert_array_equal(values, theirs.data)


def test_bfloat16_keeps_its_dtype_and_is_not_guessed_at_in_a_big_endian_file(tmp_path):
    tensors = {"w": quantized(WEIGHT, Type.BF16)}
    path = write(tmp_path / "m.gguf", tensors)
    loaded = jm.load(jm.read(path), path, xp=np)["w"]
    assert loaded.tobytes() == WEIGHT.astype(ml_dtypes.bfloat16).tobytes()
    write(path, tensors, endianess=gguf.GGUFEndian.BIG)
    metas = jm.read(path)
    with pytest.raises(jm.ReadError, match="'w' is BF16 in a big-endian file"):
        jm.load(metas, path)


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_blocks_have_their_real_shape_their_stored_bytes_and_ggufs_values(tmp_path, kind):
    length, nbytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (3, 2 * nbytes), np.uint8)
    path = write(tmp_path / "m.gguf", {"w": (data, kind)})
    metas = jm.read(path)
    assert (metas["w"].shape, metas.nbytes) == ((3, 2 * length), data.nbytes)
    try:
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(data, kind)
    except NotImplementedError:
        with pytest.raises(
            jm.ReadError, match=f"m.gguf: 'w' is {kind.name}, which the gguf package cannot"
        ):
            jm.load(metas, path, xp=np)
    else:
        np.testing.assert_array_equal(jm.load(metas, path, xp=np)["w"], expected, strict=True)


def test_a_part_may_cut_through_blocks(tmp_path, auto_mesh):
    stored = quantized(WEIGHT, Type.Q4_0)
    path, expected = write(tmp_path / "m.gguf", {"w": stored}), gguf.dequantize(*stored)
    sharding = NamedSharding(auto_mesh, P("data", "model"))
    model = {"k": jm.TensorMeta((96, 8), "bfloat16", sharding=sharding)}
    rules = [jm.Rule("w", "k", "o i -> i o")]
    assert not jm.diff(model, jm.read(path), rules=rules)
    loaded = jm.load(model, path, rules=rules)["k"]
    assert jax.device_get(loaded).tobytes() == expected.T.astype(ml_dtypes.bfloat16).tobytes()
    part = np.empty((2, 40), "float32")
    with ggml.decode(open_path(path)).tensors[0].data.open() as read:
        read(((1, 3), (30, 70)), part)
    np.testing.assert_array_equal(part, expected[1:3, 30:70])


def test_blocks_are_shown_compared_and_dropped_by_a_cast(tmp_path, capsys):
    four, eight, plain = (
        str(write(tmp_path / f"{kind.name}.gguf", {"w": quantized(WEIGHT, kind)}))
        for kind in (Type.Q4_0, Type.Q8_0, Type.F32)
    )
    assert main(["show", four]) == 0
    assert "[8,96] Q4_0(18B/32) unplaced 768 432 B 432 B" in " ".join(
        capsys.readouterr().out.split()
    )
    pairs = (four, four), (four, eight), (four, plain), (plain, four)
    assert [main(["diff", *pair]) for pair in pairs] == [0, 1, 1, 1]
    metas = jm.read(four)
    assert jm.from_json(jm.to_json(metas)) == metas
    assert not jm.diff(metas, jm.load(metas, four, xp=np))
    assert metas.cast_floats("float32") == jm.read(plain)


def test_a_large_tensor_is_decoded_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", 2**16)
    stored = quantized(np.resize(WEIGHT, (2048, 2048)), Type.Q8_0)
    path = write(tmp_path / "m.gguf", {"w": stored})
    tracemalloc.start()
    loaded = jm.load(jm.read(path), path, xp=np)["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.9 * loaded.nbytes
    np.testing.assert_array_equal(loaded, gguf.dequantize(*stored))


def test_any_file_of_a_split_model_stands_for_all(tmp_path):
    tensors = {key: WEIGHT + at for at, key in enumerate("abc")}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    first, second, third = files = sorted(tmp_path.iterdir())
    for path in files:
        np.testing.assert_equal(jm.load(jm.read(path), path, xp=np), tensors)
    third.write_bytes(second.read_bytes())
    with pytest.raises(jm.ReadError, match="00003.gguf is misnamed .* part 2 of 3"):
        jm.read(first)
    with pytest.raises(jm.ReadError, match="must end in -00002-of-00003.gguf"):
        jm.read(second.rename(tmp_path / "alone.gguf"))
    with pytest.raises(jm.ReadError, match="m-00002-of-00003.gguf is missing"):
        jm.read(first)


def test_a_split_model_has_each_of_its_tensors_once(tmp_path):
    write(tmp_path / "m.gguf", {"one": WEIGHT, "two": WEIGHT}, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    second.write_bytes(second.read_bytes().replace(b"two", b"one"))
    with pytest.raises(jm.ReadError, match=f"'one' is in both {first.name} and {second.name}"):
        jm.read(first)


@pytest.mark.parametrize(
    ("key", "value", "kind", "cause"),
    [
        ("general.alignment", 0, "UINT32", "power of two, found 0"),
        ("general.alignment", 48, "UINT32", "power of two, found 48"),
        ("general.alignment", 32, "UINT64", "must be a uint32"),
        ("split.count", "2", "STRING", "split.count is no integer"),
        ("split.count", True, "BOOL", "split.count is no integer"),
        ("split.no", -1, "INT32", "its split.no is -1"),
        ("split.count", 10**6, "UINT32", "limit is 100,000"),
        ("split.tensors.count", 2, "INT32", "counts 2 tensors, and 1 are there"),
    ],
)
def test_wrong_metadata_is_refused(tmp_path, key, value, kind, cause):
    def add_metadata(writer):
        writer.add_key_value(key, value, gguf.GGUFValueType[kind])

    path = write(tmp_path / "m.gguf", {"w": WEIGHT}, add_metadata)
    with pytest.raises(jm.ReadError, match=f"m.gguf: .*{cause}"):
        jm.read(path)


def test_the_limit_of_bytes_holds_for_the_header_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmeta._files.formats.gguf_header.MAX_HEADER_BYTES", 1000)
    assert jm.read(write(tmp_path / "m.gguf", {"w": WEIGHT})).nbytes > 1000
    write(tmp_path / "m.gguf", {}, lambda writer: writer.add_token_list(["a" * 100] * 10))
    with pytest.raises(jm.ReadError, match="header is over the limit of 1,000 bytes"):
        jm.read(tmp_path / "m.gguf")


def test_arrays_that_nest_too_deep_are_refused(tmp_path):
    nested = [1]
    for _ in range(64):
        nested = [nested]
    path = write(tmp_path / "m.gguf", {}, lambda writer: writer.add_array("deep", nested))
    with pytest.raises(jm.ReadError, match="nests over 64 deep"):
        jm.read(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"nested", b"tokens", "has the key 'tokens' twice"),
        (b"two", b"one", "lists 'one' twice"),
        (b"two", b"\xffwo", "is not UTF-8"),
        (struct.pack("<QQ", 3, 0), struct.pack("<QQ", 2**63, 0), "'two' has the shape"),
    ],
    ids=["key", "tensor", "name", "shape"],
)
def test_a_wrong_name_or_shape_is_refused(tmp_path, old, new, cause):
    path = write(tmp_path / "m.gguf", {"one": WEIGHT, "two": np.ones((0, 3), "f4")})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(jm.ReadError, match=f"m.gguf: its header is wrong: .*{cause}"):
        jm.read(path)


def test_every_truncation_is_refused(tmp_path):
    whole = write(tmp_path / "m.gguf", {"w": np.ones(8, "float32")}).read_bytes()
    for size in range(4, len(whole)):
        (tmp_path / "m.gguf").write_bytes(whole[:size])
        with pytest.raises(jm.ReadError, match="m.gguf: it is truncated"):
            jm.read(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("after", "skipped", "lie", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims .* tensors or keys"),
        (b"tokens", 8, struct.pack("<Q", 2**60), "calls for"),
        (b"tokens", 4, struct.pack("<IQ", 0, 2**60), "calls for"),
        (b"tokens", 16, struct.pack("<Q", 2**63), "calls for"),
        (b"tokens", 0, struct.pack("<I", 13), "13 is not a valid type"),
        (b"nested", 8, struct.pack("<Q", 2**60), "calls for"),
        (b"last", 0, struct.pack("<I", 2**31), "2,147,483,648 dims"),
        (b"last", 12, struct.pack("<I", Type.Q8_0), "rows of 8 elements, and Q8_0 needs"),
        (b"last", 4, struct.pack("<Q", 2**40), "calls for"),
        (b"last", 12, struct.pack("<I", 999), "999.* is not a valid"),
        (b"last", 16, struct.pack("<Q", 0), "overlaps"),
        (b"last", 16, struct.pack("<Q", 2**64 - 32), "header is wrong"),
        (b"", 0, b"version https://git-lfs", "Git LFS pointer"),
        (b"", 0, b"ggml", "does not start as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_lies_is_refused(tmp_path, after, skipped, lie, cause):
    path = write(tmp_path / "m.gguf", dict.fromkeys(["first", "last"], np.ones(8, "float32")))
    data = path.read_bytes()
    at = data.index(after) + len(after) + skipped
    path.write_bytes(data[:at] + lie + data[at + len(lie) :])
    with pytest.raises(jm.ReadError, match=f"m.gguf: .*{cause}"):
        jm.read(path)


@pytest.mark.parametrize("name", ["dummy.gguf", "test-le-v3.gguf"])
def test_third_party_files_load_as_gguf_reads_them(third_party, name):
    path = third_party[0].parent / "checkpoints/gguf" / name
    expected = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    np.testing.assert_equal(jm.load(jm.read(path), path, xp=np), expected)
