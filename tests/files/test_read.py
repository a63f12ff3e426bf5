import json
import pickle
import struct
import zipfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmeta as jm
from jaxmeta import TensorMeta
from jaxmeta._meta.dtypes import BY_SAFETENSORS

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def ones(*shape):
    return np.ones(shape, np.float32)


def raw_safetensors(header, size):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


@pytest.fixture
def sharded(tmp_path):
    weight_map = {}
    for index in range(2):
        weight_map[f"h.{index}.w"] = f"model-0000{index + 1}-of-00002.safetensors"
        save_file({f"h.{index}.w": ones(2, 3)}, tmp_path / weight_map[f"h.{index}.w"])
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def test_dotted_names_are_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({f"h.{i}.attn.weight": ones(2) for i in range(11)}, "m.safetensors")
    tree = jm.read("m.safetensors")
    assert tree == jm.read(Path("m.safetensors")) == jm.read(".")
    assert not jm.diff({"h": [{"attn": {"weight": ones(2)}}] * 11}, tree, strict=True)
    assert not jm.diff(tree, load_file("m.safetensors"))
    assert not jm.diff(load_file("m.safetensors"), tree)
    assert tree.items()[-1] == (
        "h/10/attn/weight",
        TensorMeta((2,), "f32", name="h.10.attn.weight"),
    )
    assert "h/10/*" in str(jm.summary(tree, depth=2))


def test_no_name_is_lost(tmp_path):
    names = [
        "w",
        "w.absmax",
        "w.absmax.x",
        "x.w",
        "x.w.y",
        "a.b",
        "a/b",
        "a..b",
        ".a",
        "",
        "c/d.e",
        "c.d/e",
    ]
    save_file({name: ones(1) for name in names}, tmp_path / "m.safetensors")
    tree = jm.read(tmp_path / "m.safetensors")
    assert sorted(meta.name for _, meta in tree.items()) == sorted(names)
    assert len(set(tree)) == len(names)
    assert (tree["w"].name, tree["w/absmax"].name, tree["x/w/y"].name) == ("w", "w.absmax", "x.w.y")


@pytest.mark.parametrize("code", BY_SAFETENSORS)
def test_every_safetensors_dtype(tmp_path, code):
    meta = TensorMeta((2, 4), BY_SAFETENSORS[code], name="x")
    header = {"x": {"dtype": code, "shape": [2, 4], "data_offsets": [0, meta.nbytes]}}
    (tmp_path / "m.safetensors").write_bytes(raw_safetensors(header, meta.nbytes))
    assert jm.read(tmp_path / "m.safetensors")["x"] == meta


def test_shards_are_read_by_index_or_folder(sharded):
    tree = jm.read(sharded)
    assert not jm.diff({"h": [{"w": ones(2, 3)}] * 2}, tree)
    sharded.write_bytes(b"\xef\xbb\xbf" + sharded.read_bytes() + b"\r\n")
    assert jm.read(sharded.parent) == tree
    sharded.unlink()
    assert jm.read(sharded.parent) == tree


def test_a_missing_shard_is_named(sharded):
    sharded.with_name("model-00002-of-00002.safetensors").unlink()
    for _ in ("with the index", "without"):
        with pytest.raises(jm.ReadError, match="model-00002-of-00002.safetensors is missing"):
            jm.read(sharded.parent)
        sharded.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        *[
            ({"w": shard}, "outside its folder")
            for shard in ("../x", "/x", "a/../../x", "..\\x", "C:x")
        ],
        ({"other": "model-00001-of-00002.safetensors"}, "does not hold it"),
        ({"w": 1}, "weight_map"),
        ([], "weight_map"),
    ],
)
def test_a_bad_index_is_refused(sharded, weight_map, cause):
    sharded.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(jm.ReadError, match=f"index.json: .*{cause}"):
        jm.read(sharded)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *[
            (f"m.{suffix}", LFS, "Git LFS pointer")
            for suffix in ("safetensors", "npy", "npz", "onnx", "json")
        ],
        ("m.safetensors", b"", "empty"),
        ("m.safetensors", b"abc", "truncated"),
        ("m.safetensors", raw_safetensors({"x": ENTRY}, 7), "truncated"),
        ("m.safetensors", raw_safetensors({"x": ENTRY | {"shape": [3]}}, 8), "header is wrong"),
        ("m.safetensors", struct.pack("<Q", 2**60) + b"{}", "header claims"),
        ("m.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "header is truncated"),
        ("m.npy", b"\x93NUMPY\x01\x00\x04\x00((( ", "header is truncated"),
        ("m.npz", b"PK\3\4 cut short", "truncated"),
        ("m.json", b"[" * 10**5, "nests over"),
        ("m.json", b'{"model_type": "gpt2"}', "not jaxmeta's"),
        ("m.pkl", pickle.dumps(1), "never opened"),
        ("m.txt", b"hello", "unknown format"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jm.ReadError, match=f"{name}: .*{cause}"):
        jm.read(tmp_path / name)


def test_folders_and_paths_that_hold_no_one_model(tmp_path):
    for path, cause in [
        (tmp_path, "holds no"),
        (tmp_path / "x", "No such"),
        ("nowhere://a/b", "local path|remote"),
    ]:
        with pytest.raises(jm.ReadError, match=cause):
            jm.read(path)
    for name in "ab":
        save_file({"w": ones(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(jm.ReadError, match="2 models; name one"):
        jm.read(tmp_path)
    with pytest.raises(jm.ReadError, match="no graph"):
        jm.read_graph(tmp_path / "a.safetensors")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_read_without_unpickling(tmp_path, save):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    known = {"a.b": np.ones((2, 3), ">i2", order="F"), "text": np.array(["x"]), "scalar": 1.0}
    lost = {
        "objects": np.array([Marker()]),
        "halves": np.ones(1, ml_dtypes.bfloat16),
        "eighths": np.ones(1, ml_dtypes.float8_e5m2),
    }
    save(tmp_path / "m.npz", **known, **lost)
    assert {
        path: str(meta.replace(name=None)) for path, meta in jm.read(tmp_path / "m.npz").items()
    } == {
        "a/b": "int16[2,3]",
        "text": "string[1]",
        "scalar": "float64[]",
        **dict.fromkeys(lost, "unknown[1]"),
    }
    assert not (tmp_path / "unpickled").exists()


def test_npy_and_its_truncation(tmp_path):
    np.save(tmp_path / "x.npy", ones(4, 5))
    assert not jm.diff(ones(4, 5), jm.read(tmp_path / "x.npy"))
    cut = (tmp_path / "x.npy").read_bytes()[:-1]
    (tmp_path / "x.npy").write_bytes(cut)
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("w.npy", cut)
    for name in ("x.npy", "x.npz"):
        with pytest.raises(jm.ReadError, match="calls for 80 bytes, and 79 follow"):
            jm.read(tmp_path / name)


def test_an_onnx_models_constants(tmp_path):
    onnx = pytest.importorskip("onnx")
    weight = onnx.numpy_helper.from_array(ones(2, 3), "conv.weight")
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight])),
        tmp_path / "m.onnx",
    )
    assert not jm.diff({"conv": {"weight": ones(2, 3)}}, jm.read(tmp_path / "m.onnx"))


def test_third_party_files(third_party):
    folder, expected = third_party
    for name in ("numpy/test.npy", "numpy/test.npz", "safetensors/jfk-codes.safetensors"):
        listed = expected[name].get("tensors", [expected[name]])
        assert [meta for _, meta in jm.read(folder / name).items()] == [
            TensorMeta(entry["shape"], entry["dtype"], name=entry.get("name")) for entry in listed
        ]


def test_each_array_that_was_saved_to_one_npy_is_seen(tmp_path):
    arrays = [ones(2), np.array(["text"]), np.arange(6, dtype="int8").reshape(2, 3).T]
    with (tmp_path / "x.npy").open("wb") as file:
        for array in arrays:
            np.save(file, array)
    assert not jm.diff(arrays, jm.read(tmp_path / "x.npy"))
    loaded = jm.load({"2": arrays[2]}, tmp_path / "x.npy", subset=True)
    assert np.array_equal(loaded["2"], arrays[2])


@pytest.mark.parametrize(
    "name",
    [
        "model-0000{}-of-000002.safetensors",
        "model-{}-of-2.safetensors",
        "model.safetensors-0000{}-of-00002.safetensors",
        "unet-0000{}-of-00002.fp16.SAFETENSORS",
        "part_{}_of_2.safetensors",
    ],
)
def test_shards_are_known_by_any_of_their_usual_names(tmp_path, name):
    save_file({"b": ones(1)}, tmp_path / name.format(2))
    with pytest.raises(jm.ReadError, match=f"{name.format(1)} is missing"):
        jm.read(tmp_path)
    save_file({"a": ones(1)}, tmp_path / name.format(1))
    assert list(jm.read(tmp_path)) == ["a", "b"]


def test_a_single_file_beats_a_stale_index_and_not_a_whole_one(sharded):
    save_file({"new": ones(1)}, sharded.with_name("model.safetensors"))
    with pytest.raises(jm.ReadError, match="model.safetensors, model.safetensors.index.json"):
        jm.read(sharded.parent)
    sharded.with_name("model-00002-of-00002.safetensors").unlink()
    assert list(jm.read(sharded.parent)) == ["new"]


def test_the_index_says_which_of_two_tensors_counts(sharded):
    for number, size in ((1, 5), (2, 7)):
        tensors = {"h.0.w": ones(size), "h.1.w": ones(size)}
        save_file(tensors, sharded.with_name(f"model-0000{number}-of-00002.safetensors"))
    assert [x.size for x in jax.tree.leaves(jm.load(jm.read(sharded), sharded))] == [5, 7]
    sharded.unlink()
    with pytest.raises(jm.ReadError, match="is in both"):
        jm.read(sharded.parent)


def test_a_suffix_in_capitals_is_found_in_a_folder(tmp_path):
    save_file({"w": ones(1)}, tmp_path / "M.SAFETENSORS")
    assert list(jm.read(tmp_path)) == ["w"]


def test_a_hub_name_without_its_scheme_is_told_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jm.ReadError, match=r"No such file.*hf://Qwen/Qwen2\.5-0\.5B$"):
        jm.read("Qwen/Qwen2.5-0.5B")
    (tmp_path / "runs").mkdir()
    for local in ("runs/absent", "absent/model.safetensors", "./absent/model"):
        with pytest.raises(jm.ReadError, match=r"No such file or directory$"):
            jm.read(local)


def test_a_tensor_that_the_index_leaves_out_is_still_seen(sharded):
    tensors = {"h.0.w": ones(2, 3), "unlisted": ones(1)}
    save_file(tensors, sharded.with_name("model-00001-of-00002.safetensors"))
    assert list(jm.read(sharded)) == ["h/0/w", "h/1/w", "unlisted"]


def test_shards_of_two_models_do_not_make_one(tmp_path):
    save_file({"a": ones(1)}, tmp_path / "base-00001-of-00002.safetensors")
    save_file({"b": ones(1)}, tmp_path / "tuned-00002-of-00002.safetensors")
    with pytest.raises(jm.ReadError, match="2 models; name one"):
        jm.read(tmp_path)


def test_an_index_may_list_the_file_that_it_is_named_after(tmp_path):
    weight_map = {"a": "model.safetensors", "b": "extra.safetensors"}
    for key, shard in weight_map.items():
        save_file({key: ones(1)}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert list(jm.read(tmp_path)) == ["a", "b"]
