"""The rules for folders hold for every format."""

import json

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta.__main__ import main

WEIGHTS = {"a": np.float32([1, 2]), "b": np.float32([[3], [4]])}


def write_index(folder, single, write):
    stem, _, suffix = single.partition(".")
    shards = {key: f"{stem}-0000{n}-of-00002.{suffix}" for n, key in enumerate(WEIGHTS, 1)}
    for key, shard in shards.items():
        write({key: WEIGHTS[key]}, folder / shard)
    (folder / f"{single}.index.json").write_text(json.dumps({"weight_map": shards}))


def assert_holds_the_weights(folder, tmp_path):
    jm.save(WEIGHTS, tmp_path / "same.safetensors", overwrite=True)
    assert main(["diff", str(folder), str(tmp_path / "same.safetensors"), "--values"]) == 0
    assert not jm.diff(WEIGHTS, jm.load(WEIGHTS, folder), values=True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def test_pytorchs_shards_beside_a_trainers_files(torch, folder, tmp_path):
    def write(arrays, path):
        torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, path)

    write_index(folder, "pytorch_model.bin", write)
    for name in ("training_args.bin", "optimizer.pt"):
        write({"other": WEIGHTS["a"]}, folder / name)
    assert_holds_the_weights(folder, tmp_path)
    jm.save({"first": np.ones(1)}, folder)
    assert list(jm.read(folder)) == ["first"]


def test_flaxs_shards_and_steps(folder, tmp_path):
    serialization = pytest.importorskip("flax.serialization")

    def write(arrays, path):
        path.write_bytes(serialization.msgpack_serialize(arrays))

    for name in ("checkpoint_9", "checkpoint_tmp", "best_99"):
        write({"old": WEIGHTS["a"]}, folder / name)
    write(WEIGHTS, folder / "checkpoint_10")
    assert_holds_the_weights(folder, tmp_path)
    (folder / "checkpoint_10").write_bytes(b"")
    with pytest.raises(jm.ReadError, match="checkpoint_10: the file is empty"):
        jm.read(folder)
    jm.save(WEIGHTS, folder / "export.safetensors")
    with pytest.raises(jm.ReadError, match="checkpoint_10, export.safetensors"):
        jm.read(folder)
    for file in folder.iterdir():
        file.unlink()
    write({"old": WEIGHTS["a"]}, folder / "epoch0.9")
    write(WEIGHTS, folder / "epoch1.1")
    assert_holds_the_weights(folder, tmp_path)
    write_index(folder, "flax_model.msgpack", write)
    for stray in ("optimizer.pt", "best.pt", "stats.npz"):
        (folder / stray).write_bytes(b"stray")
    assert_holds_the_weights(folder, tmp_path)


def test_a_split_gguf(folder, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=1)
    for key, array in WEIGHTS.items():
        writer.add_tensor(key, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "rng_state.pth").write_bytes(b"stray")
    assert_holds_the_weights(folder, tmp_path)
    (folder / "other.pt").write_bytes(b"stray")
    with pytest.raises(jm.ReadError, match="m-00001-of-00002.gguf, other.pt"):
        jm.read(folder)


def test_a_damaged_last_step_is_not_passed_over_under_any_prefix(folder):
    serialization = pytest.importorskip("flax.serialization")
    (folder / "epoch_1").write_bytes(serialization.msgpack_serialize(WEIGHTS))
    (folder / "epoch_2").write_bytes(bytes(100))
    with pytest.raises(jm.ReadError, match="epoch_2: unknown format"):
        jm.read(folder)


def test_a_hyphen_before_a_step_is_no_minus_sign(folder):
    serialization = pytest.importorskip("flax.serialization")
    for name, key in (("model-9", "old"), ("model-10", "new")):
        (folder / name).write_bytes(serialization.msgpack_serialize({key: WEIGHTS["a"]}))
    assert list(jm.read(folder)) == ["new"]
