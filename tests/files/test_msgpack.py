import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmeta as jm
from jaxmeta.__main__ import main

msgpack = pytest.importorskip("msgpack")
serialization = pytest.importorskip("flax.serialization")
WEIGHT = np.arange(48, dtype="float32").reshape(8, 6)


def write(path, tree):
    path.write_bytes(serialization.msgpack_serialize(tree))
    return path


def array(shape, dtype, data):
    return msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))


@pytest.mark.parametrize("name", ["flax_model.msgpack", "checkpoint_7", "model.ckpt"])
def test_arrays_and_scalars_come_back_bit_for_bit(tmp_path, name):
    dtypes = bool, "int64", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4
    tree = {
        "arrays": [(WEIGHT % 7).astype(dtype) for dtype in dtypes],
        "scalar": np.float16(1.5),
        "empty": np.ones((0, 3), "int8"),
        "long": np.arange(2**15, dtype="int32"),
    }
    path = write(tmp_path / name, tree)
    assert not jm.diff(tree, jm.read(path))
    loaded = jm.load(jm.read(path), path, xp=np)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), tree, loaded))


def test_a_train_state_gives_its_arrays_and_numbers(tmp_path, capsys):
    state = {"w": WEIGHT, "step": 3, "rate": 0.1, "done": True, "phase": 1j, "by_id": {7: WEIGHT}}
    others = {"note": "x" * 10**5, "blob": b"\xc7", "nothing": None, "empty": {}}
    path = write(tmp_path / "a", state | others)
    metas = jm.read(path)
    assert dict(metas.items()).keys() == {"w", "step", "rate", "phase", "by_id/7"}
    assert not jm.diff(state, metas)
    assert jm.load(metas, path)["step"] == 3
    np.testing.assert_equal(jm.load(state | {"step": 0, "rate": 0.0}, path, xp=np), state)
    other = write(tmp_path / "b", state | {"w": WEIGHT.T})
    assert [main(["diff", str(path), str(x)]) for x in (path, other)] == [0, 1]
    assert "expected [8,6], found [6,8]" in capsys.readouterr().out


@pytest.mark.parametrize("is_lone", [False, True])
def test_chunks_are_joined_under_any_sharding(tmp_path, monkeypatch, auto_mesh, is_lone):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    path = write(tmp_path / "m", WEIGHT if is_lone else {"w": WEIGHT})
    assert b"chunked" in path.read_bytes()
    sharding = NamedSharding(auto_mesh, P("data", "model"))
    metas = jm.read(path).map(lambda meta: meta.replace(sharding=sharding))
    np.testing.assert_array_equal(*jax.tree.leaves(jm.load(metas, path)), WEIGHT)


def test_only_what_is_asked_for_is_read(tmp_path):
    path = write(tmp_path / "m", {"large": np.ones(2**23, "int8"), "w": WEIGHT})
    tracemalloc.start()
    loaded = jm.load({"w": jm.read(path)["w"]}, path, subset=True, xp=np)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * 2**23
    np.testing.assert_array_equal(loaded["w"], WEIGHT)


def test_every_truncation_is_refused(tmp_path):
    path = write(tmp_path / "m.msgpack", {"a": [WEIGHT[0], 1e9], "name": "text", "z": 1j})
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(jm.ReadError, match="m.msgpack: it is truncated"):
            jm.read(path)


CHUNKED = {"__msgpack_chunked_array__": True, "shape": {"0": 2}}
BYTE = array([1], "int8", b"x")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"<html>", "5 bytes follow"),
        (b"\xc1", "Flax did not write it"),
        (b"\xdf\xff\xff\xff\xff", "calls for"),
        (b"\x81\xa1w\xc9\xff\xff\xff\xff\x01", "calls for"),
        (b"\x91" * 1000 + b"\0", "nests over 64"),
        (b"\x82\xa1w\0\xa1w\0", "'w' twice"),
        ({"a": {"b": 1}, "a/b": 2}, "have the name 'a/b'"),
        ({"w": array([2**40], "int8", b"x")}, "takes 1,099,511,627,776 bytes, and has 1"),
        ({"w": array([-1], "int8", b"x")}, "gives the shape"),
        ({"w": array([1], "int8", 1)}, "not a shape, a dtype and bytes"),
        ({"w": msgpack.ExtType(1, BYTE.data + b"x")}, "length that it claims"),
        ({"w": msgpack.ExtType(9, b"x")}, "extension type 9"),
        ({"w": "//GDAPlaceholder:w"}, "kept in other files"),
        (CHUNKED | {"chunks": {"0": BYTE}}, "takes 2 bytes, and has 1"),
        (CHUNKED | {"chunks": {"0": BYTE, "2": BYTE}}, "lacks its shape or some chunks"),
        (CHUNKED | {"chunks": {"0": BYTE, "1": array([1], "uint8", b"x")}}, "one known dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "m.msgpack"
    path.write_bytes(content if isinstance(content, bytes) else msgpack.packb(content))
    with pytest.raises(jm.ReadError, match=f"m.msgpack: .*{cause}"):
        jm.read(path)


def test_a_third_party_checkpoint_loads_as_flax_reads_it(third_party):
    path = third_party[0].parent / "checkpoints/msgpack/checkpoint_loss_100"
    expected = serialization.msgpack_restore(path.read_bytes())
    assert not jm.diff(expected, jm.read(path))
    np.testing.assert_equal(jm.load(expected, path, xp=np), expected)
    assert jm.load(jm.read(path), path)["step"] == 100
