"""What a folder's files are called, and that its own tool never goes on opening older weights."""

import os
import re

import numpy as np
import pytest
from helpers.saves import arrays_of, files_in, loaded_version, save

import jaxmeta as jm

PEFT = ("adapter_model", "adapter_config.json")
DIFFUSERS = ("diffusion_pytorch_model", "config.json")
LORA = ("pytorch_lora_weights", "README.md")
VLLM = ("consolidated", "params.json")
TRANSFORMERS = ("model", "config.json")
OTHER = {"other": np.ones(2)}


def make(folder, stem, config, files=1):
    save(1, folder, files, name=stem)
    (folder / config).write_text("{}")


def test_name_is_the_stem_of_every_file(tmp_path):
    for version in (1, 2):
        save(version, tmp_path, 2, name="unet.v2", overwrite=True)
    shards = [f"unet.v2-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert sorted(os.listdir(tmp_path)) == [*shards, "unet.v2.safetensors.index.json"]
    assert loaded_version(tmp_path) == 2


def test_an_adapter_has_no_shards(tmp_path):
    save(1, tmp_path, 3, name="adapter_model")
    assert os.listdir(tmp_path) == ["adapter_model.safetensors"]


@pytest.mark.parametrize(
    "name", ["", ".x", "..", "a/b", "a\\b", "a\0", "\ud800", "é" * 51, "m.safetensors", "m-1-of-2"]
)
def test_a_name_that_is_no_stem_is_refused(tmp_path, name):
    with pytest.raises(jm.MetaError, match="name is the stem"):
        save(1, tmp_path, name=name)
    assert not os.listdir(tmp_path)


def test_a_stem_of_likes_that_will_not_do_calls_for_a_name(tmp_path):
    save(1, like := tmp_path / ".hidden.safetensors")
    with pytest.raises(jm.MetaError, match="like's files will not do, so pass name="):
        save(2, tmp_path / "new", like=like)
    save(2, tmp_path / "new", like=like, name="model")
    assert loaded_version(tmp_path / "new") == 2


def test_a_name_is_text_and_is_for_a_folder(tmp_path):
    with pytest.raises(TypeError, match="name is a str"):
        save(1, tmp_path, name=3)
    with pytest.raises(jm.MetaError, match="is one file; leave out name"):
        save(1, tmp_path / "x.safetensors", name="y")


@pytest.mark.parametrize(("old", "new"), [(1, 1), (1, 3), (3, 1)])
@pytest.mark.parametrize("tool", [PEFT, DIFFUSERS, LORA], ids=["peft", "diffusers", "lora"])
def test_the_same_tensors_take_the_folders_own_stem(tmp_path, tool, old, new):
    make(tmp_path, *tool, old)
    with pytest.raises(FileExistsError, match=f"{tool[0]}.*overwrite=True"):
        save(2, tmp_path, new)
    save(2, tmp_path, new, like=jm.read(tmp_path), overwrite=True)
    weights = set(os.listdir(tmp_path)) - {tool[1]}
    assert all(name.startswith(tool[0]) for name in weights)
    assert len(weights) == (4 if (tool, new) == (DIFFUSERS, 3) else 1)
    assert loaded_version(tmp_path) == 2


@pytest.mark.parametrize(
    ("tool", "arrays", "name"),
    [
        (PEFT, OTHER, None),
        (PEFT, arrays_of(2), "model"),
        (DIFFUSERS, OTHER, None),
        (DIFFUSERS, arrays_of(2), "model"),
        (LORA, arrays_of(2) | OTHER, None),
        (TRANSFORMERS, arrays_of(2), "tuned"),
        (TRANSFORMERS, arrays_of(2) | OTHER, "diffusion_pytorch_model"),
        ((DIFFUSERS[0], "notes.txt"), arrays_of(2), "tuned"),
        (VLLM, OTHER, None),
        (VLLM, OTHER, "model"),
    ],
)
def test_weights_that_the_folders_tool_would_pass_over_are_refused(tmp_path, tool, arrays, name):
    make(tmp_path, *tool)
    before, old = files_in(tmp_path), tmp_path / f"{tool[0]}.safetensors"
    with pytest.raises(jm.MetaError, match=f"would still open {re.escape(str(old))}") as caught:
        jm.save(arrays, tmp_path, name=name, overwrite=True)
    assert files_in(tmp_path) == before
    if advised := re.search('pass name="(.*)" and overwrite=True', str(caught.value)):
        name = advised[1]
    else:
        old.unlink()
    jm.save(arrays, tmp_path, name=name, overwrite=True)
    assert not jm.diff(arrays, jm.read(tmp_path))


def test_a_stray_copy_that_load_would_prefer_is_refused(tmp_path):
    make(tmp_path, *PEFT)
    save(2, tmp_path / "model.safetensors")
    with pytest.raises(jm.MetaError, match="still open .*model.safetensors.*; choose another"):
        save(3, tmp_path, overwrite=True)


def test_a_diffusers_lora_and_a_model_may_share_a_folder(tmp_path):
    make(tmp_path / "lora", *LORA)
    jm.save(OTHER, tmp_path / "model")
    save(2, tmp_path / "model", like=tmp_path / "lora")
    jm.save(OTHER, tmp_path / "lora")
    for folder in tmp_path.iterdir():
        assert {"model.safetensors", f"{LORA[0]}.safetensors"} <= set(os.listdir(folder))


def test_other_weights_may_lie_beside_a_model(tmp_path):
    make(tmp_path, *TRANSFORMERS)
    jm.save(OTHER | {"a": np.ones(2)}, tmp_path, name="adapter_model")
    (tmp_path / "adapter_config.json").write_text("{}")
    jm.save({"head": np.ones(2)}, tmp_path, name="value_head")
    save(0, tmp_path / "backup.safetensors")
    before = files_in(tmp_path)
    save(2, tmp_path, overwrite=True)
    changed = [name for name, content in files_in(tmp_path).items() if content != before[name]]
    assert changed == ["model.safetensors"]


@pytest.mark.parametrize("stem", ["adapter_model", "diffusion_pytorch_model", "consolidated"])
def test_without_its_config_a_folder_is_no_tools(tmp_path, stem):
    save(1, tmp_path, name=stem)
    save(2, tmp_path)
    assert loaded_version(tmp_path / f"{stem}.safetensors") == 1
    assert loaded_version(tmp_path / "model.safetensors") == 2


@pytest.mark.parametrize("name", ["model.npz", "x.pt", "X.BIN", "m.gguf", "m.msgpack", "m.h5"])
def test_a_folder_that_is_named_like_a_file_gets_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match="a folder of safetensors, and no .* file") as caught:
        save(1, tmp_path / name)
    assert [warning.filename for warning in caught] == [save.__code__.co_filename]
    assert loaded_version(tmp_path / name) == 1
    save(1, tmp_path / "llama-3.1")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("is_safetensors", [True, False])
def test_peft_opens_what_is_saved_over_its_folder(torch, tmp_path, is_safetensors):
    peft = pytest.importorskip("peft")

    def base():
        return torch.nn.Sequential(torch.nn.Linear(4, 4))

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["0"]))
    model.save_pretrained(tmp_path, safe_serialization=is_safetensors)
    like = jm.read(tmp_path)
    jm.save(jm.full(like, 7.0), tmp_path, like=like, max_file_bytes=1, overwrite=True)
    opened = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base(), tmp_path))
    assert [weight.unique().tolist() for weight in opened.values()] == [[7.0], [7.0]]
