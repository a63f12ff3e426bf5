"""Folders as other tools leave them: variants, adapters, runs, pipelines, ranks, stale indexes."""

import json
import re
import runpy
import sys
import warnings

import jax
import numpy as np
import pytest
from helpers.packing import write_model
from helpers.ports import assert_same_bits
from safetensors.numpy import save_file

import jaxmeta as jm
from jaxmeta._files.formats import registry
from jaxmeta._files.headers import read_shards
from jaxmeta._files.places.folder import OutOfReachError
from jaxmeta._files.places.local import LocalFolder
from jaxmeta._files.source import ReadOptions, Source, StoredTensor

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
HALF_SHARDS = [name.replace("model", "model.fp16") for name in SHARDS]
EYE = np.eye(2, dtype="float32")


def write(folder, *names):
    """Each file has one tensor, whose name is the file's path."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({name: EYE}, folder / name)


def write_index(path, shards):
    path.write_text(json.dumps({"weight_map": {shard: shard for shard in shards}}))


def write_adapter(folder, strength=1):
    folder.mkdir(exist_ok=True)
    factors = {"lora_A": EYE, "lora_B": EYE * strength}
    tensors = {f"base_model.model.fc.{name}.weight": value for name, value in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def names_in(source, **options):
    return sorted(meta.name for _, meta in jm.read(source, **options).items())


def advice_for(path, pattern):
    """The value of the Python that an error advises, as a user would paste it."""
    with pytest.raises(jm.ReadError, match=pattern) as caught:
        jm.read(path)
    return eval(re.search(pattern, str(caught.value))[1], {"path": path})


@pytest.fixture(params=["disk", "store"])
def place(request, tmp_path):
    """Gives the address of what is in `tmp_path` now, on the disk or as a copy in a store."""
    if request.param == "disk":
        yield lambda: str(tmp_path)
        return
    store = pytest.importorskip("fsspec").filesystem("memory")
    copies = []

    def copied():
        copies.append(f"/layout{len(copies)}")
        store.put(str(tmp_path), copies[-1], recursive=True)
        return f"memory:/{copies[-1]}"

    yield copied
    store.rm(copies, recursive=True)


@pytest.mark.parametrize(
    ("taken", "others"),
    [
        (["diffusion_pytorch_model.safetensors"], ["diffusion_pytorch_model.fp16.safetensors"]),
        (["diffusion_pytorch_model.safetensors"], ["diffusion_pytorch_model.non_ema.bin"]),
        (SHARDS, HALF_SHARDS),
        (SHARDS, ["model-00001-of-00001.fp16.safetensors"]),
        (HALF_SHARDS, []),
        (["model.fp16.safetensors"], ["pytorch_model.fp16.bin", "pytorch_model.bin.index.json"]),
        (["adapter_model.safetensors"], ["adapter_model.bin", "stats.npz", "best.pt"]),
    ],
)
def test_a_variant_or_an_adapter_counts_only_alone(tmp_path, place, taken, others):
    write(tmp_path, *taken, *others)
    assert names_in(place()) == taken


def test_the_choice_between_sharded_variants_names_their_indexes(tmp_path):
    write(tmp_path, *HALF_SHARDS, "model.bf16.safetensors")
    write_index(index := tmp_path / "model.safetensors.index.fp16.json", HALF_SHARDS)
    with pytest.raises(jm.ReadError, match=f"model.bf16.safetensors, {index.name}$"):
        jm.read(tmp_path)
    assert names_in(index) == HALF_SHARDS


@pytest.mark.parametrize("shard_bytes", [100, 10**6])
def test_pytorchs_plain_file_is_taken_as_transformers_takes_it(torch, tmp_path, shard_bytes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=4)
    plain, variant = transformers.GPT2Model(config), transformers.GPT2Model(config)
    variant.save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_bytes)
    assert not jm.diff(variant.state_dict(), jm.read(tmp_path))
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    write(tmp_path, "value_head.safetensors")
    taken = transformers.GPT2Model.from_pretrained(tmp_path).state_dict()
    assert not jm.diff(taken, jm.load(taken, tmp_path), values=True)
    write_adapter(tmp_path)
    with pytest.warns(UserWarning, match="adapter="):
        assert not jm.diff(taken, jm.load(taken, tmp_path), values=True)


@pytest.mark.parametrize("name", ["model.safetensors", "model.fp16.safetensors"])
@pytest.mark.parametrize("step", ["", "checkpoint-5"])
def test_a_model_beside_an_adapter_is_given_alone_with_a_warning(tmp_path, place, name, step):
    model = {"fc.weight": EYE}
    write_adapter(tmp_path / step)
    save_file(model, tmp_path / step / name)
    path = place()
    with pytest.warns(UserWarning, match="adapter="):
        assert names_in(path) == ["fc.weight"]
    with pytest.warns(UserWarning, match="adapter=") as caught:
        assert_same_bits(jm.load(model, path), model)
    assert [warning.filename for warning in caught] == [__file__]
    advised = re.search("adapter='(.*?)'", str(caught[0].message))[1]
    assert advised == f"{path}/{step}".rstrip("/")
    assert_same_bits(jm.load(model, path, adapter=advised), {"fc.weight": 2 * EYE})
    assert_same_bits(jm.load(model, path, adapter=()), model)
    assert names_in(f"{advised}/{name}") == ["fc.weight"]


@pytest.mark.parametrize("prefix", ["checkpoint-", "step_", "global_step", "epoch=", ""])
def test_a_run_gives_its_last_step_unless_it_has_a_final_model(tmp_path, place, prefix):
    last = f"{prefix}1000/model.safetensors"
    write(tmp_path, f"{prefix}500/model.safetensors", last, "tmp-checkpoint-1500/model.safetensors")
    (tmp_path / "training_args.bin").write_bytes(b"stray")
    assert names_in(place()) == [last]
    write(tmp_path, "model.safetensors")
    assert names_in(place()) == ["model.safetensors"]


def test_the_trainers_last_file_marks_a_finished_step(tmp_path, place):
    write(tmp_path, "checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors")
    (tmp_path / "checkpoint-500/trainer_state.json").write_text("{}")
    assert names_in(place()) == ["checkpoint-500/model.safetensors"]
    (tmp_path / "checkpoint-1000/trainer_state.json").write_text("{}")
    (tmp_path / "checkpoint-1000/model.safetensors").write_bytes(b"")
    with pytest.raises(jm.ReadError, match="checkpoint-1000/model.safetensors: the file is empty"):
        jm.read(place())


def test_a_half_written_step_is_passed_over_and_a_damaged_one_is_not(tmp_path, place):
    write(tmp_path, "step_1/model.safetensors", f"step_2/{SHARDS[0]}", "step_3/model.safetensors")
    (tmp_path / "step_4").mkdir()
    (tmp_path / "step_4/config.json").write_text("{}")
    last = tmp_path / "step_3/model.safetensors"
    whole = last.read_bytes()
    for size in (0, 5, 20, len(whole) - 1):
        last.write_bytes(whole[:size])
        assert names_in(place()) == ["step_1/model.safetensors"]
    last.write_bytes(b"version https://git-lfs")
    with pytest.raises(jm.ReadError, match="step_3/model.safetensors: it is a Git LFS pointer"):
        jm.read(place())


def test_a_half_written_archive_is_passed_over(torch, tmp_path):
    for step in (1, 2):
        (tmp_path / f"step_{step}").mkdir()
        torch.save({"step": step}, last := tmp_path / f"step_{step}/state.pt")
    assert jm.load({"step": 0}, tmp_path) == {"step": 2}
    last.write_bytes(last.read_bytes()[:-30])
    assert jm.load({"step": 0}, tmp_path) == {"step": 1}


@pytest.mark.parametrize("file", [f"step_1/{SHARDS[0]}", "tmp-checkpoint-1/model.safetensors"])
def test_a_run_with_no_finished_step_says_so(tmp_path, file):
    write(tmp_path, file)
    with pytest.raises(jm.ReadError, match="no finished step"):
        jm.read(tmp_path)


def test_a_step_is_decoded_by_its_own_config(tmp_path, place):
    write_model(tmp_path / "checkpoint-1", "fp8 blocks")
    weights = write_model(tmp_path / "checkpoint-2", "gptq 4")
    (tmp_path / "config.json").write_text("{}")
    assert_same_bits(jm.load(weights, place(), decode=True), weights)


def test_a_run_of_adapters_is_its_last_adapter(tmp_path, place):
    for step in (2, 10):
        write_adapter(tmp_path / f"checkpoint-{step}", strength=step)
    run = place()
    assert jm.read(run) == jm.read(tmp_path / "checkpoint-10")
    model = {"fc.weight": EYE}
    assert_same_bits(jm.load(model, model, adapter=run), {"fc.weight": 11 * EYE})


@pytest.mark.parametrize(
    ("parts", "marker", "what"),
    [
        (["text_encoder", "text_encoder_2"], "model_index.json", "diffusers pipeline"),
        (["fold_0", "fold_1"], "notes.txt", "no model of its own"),
    ],
)
def test_folders_that_are_no_steps_are_offered_as_sources(tmp_path, place, parts, marker, what):
    for part in parts:
        jm.save({"w": EYE}, tmp_path / part)
    (tmp_path / "scheduler").mkdir()
    for name in (marker, "scheduler/scheduler_config.json"):
        (tmp_path / name).write_text("{}")
    sources = advice_for(place(), f"{what}.* with ({{name.*}})")
    model = {f"{part}.w": EYE for part in parts}
    assert_same_bits(jm.load(model, sources), model)


@pytest.mark.parametrize("name", ["consolidated.{:02}.pth", "model_rank_{}.pt"])
def test_ranks_are_offered_as_sources_in_their_order(torch, tmp_path, name):
    whole = np.arange(22, dtype="float32").reshape(11, 2)
    for rank, row in enumerate(whole):
        torch.save({"w": torch.tensor(row[None])}, tmp_path / name.format(rank))
    ranks = advice_for(tmp_path, r"11 ranks; pass (\[.*\]),")
    rule = jm.Rule(*advice_for(tmp_path, r"as Rule(\(.*\)) does"))
    assert_same_bits(jm.load({"w": whole}, ranks, rules=[rule]), {"w": whole})


def test_a_distributed_checkpoint_loads_once_converted_as_advised(torch, tmp_path, monkeypatch):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    state = {"a": torch.ones(2), "b": torch.zeros(2)}
    folder = tmp_path / "run/step_1"
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save(state, checkpoint_id=folder, no_dist=True)
    torch.save({"iteration": 1}, folder / "common.pt")
    for path in (folder.parent, folder, folder / ".metadata", folder / "__0_0.distcp"):
        with pytest.raises(jm.ReadError, match="PyTorch distributed checkpoint") as caught:
            jm.read(path)
    module, *arguments = str(caught.value).partition("python -m ")[2].split()
    monkeypatch.chdir(tmp_path)
    folder.rename("FOLDER")
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    with warnings.catch_warnings(action="ignore"):
        runpy.run_module(module, run_name="__main__")
    assert not jm.diff(state, jm.load(state, arguments[-1]), values=True)


def test_whole_shards_beat_an_index_whose_own_are_all_gone(tmp_path, place):
    listed = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    write_index(index := tmp_path / "model.safetensors.index.json", listed)
    write(tmp_path, *HALF_SHARDS)
    with pytest.raises(jm.ReadError, match=f"{listed[0]} is missing"):
        jm.read(place())
    write(tmp_path, *SHARDS)
    assert names_in(place()) == SHARDS
    write(tmp_path, listed[0])
    with pytest.raises(jm.ReadError, match=f"{listed[1]} is missing.*remove the index and all"):
        jm.read(place())
    (tmp_path / listed[0]).unlink()
    index.write_text(json.dumps({"weight_map": {"old": SHARDS[0]}}))
    with pytest.raises(jm.ReadError, match="if the index is older than its shards, remove it"):
        jm.read(place())
    index.unlink()
    assert names_in(place()) == SHARDS


def test_equinoxs_leaves_are_a_list(tmp_path):
    equinox = pytest.importorskip("equinox")
    model = equinox.nn.MLP(2, 3, 4, 1, key=jax.random.key(0))
    equinox.tree_serialise_leaves(path := tmp_path / "model.eqx", model)
    leaves = jax.tree.leaves(equinox.filter(model, equinox.is_array_like))
    assert not jm.diff(leaves, jm.load(leaves, tmp_path), values=True)
    equinox.tree_serialise_leaves(path, [EYE])
    np.testing.assert_array_equal(jm.load([EYE], path), [EYE])
    path.write_bytes(b'{"width": 4}\n' + path.read_bytes())
    with pytest.raises(jm.ReadError, match="read that line.*tree_deserialise_leaves"):
        jm.read(path)
    with path.open("rb") as file:
        file.readline()
        np.testing.assert_array_equal(equinox.tree_deserialise_leaves(file, 0 * EYE), EYE)


def test_a_format_for_any_place_is_known_by_its_first_bytes(tmp_path, place, monkeypatch):
    def read_size(file):
        return Source([StoredTensor("w", jm.TensorMeta((file.size,), "int8"))])

    entry = registry.Format("sized", is_start=b"SIZED".__eq__, read_anywhere=read_size)
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, entry])
    (tmp_path / "weights").write_bytes(b"SIZED")
    assert jm.read(f"{place()}/weights")["w"].shape == (5,)


def test_a_shard_that_is_out_of_reach_is_not_dropped(tmp_path):
    class PartlyCached(LocalFolder):
        def file(self, name):
            if name == SHARDS[1]:
                raise OutOfReachError(name)
            return super().file(name)

    write(tmp_path, *SHARDS)
    with pytest.raises(OutOfReachError, match=SHARDS[1]):
        read_shards(PartlyCached(tmp_path), SHARDS, ReadOptions(), weight_map={})
