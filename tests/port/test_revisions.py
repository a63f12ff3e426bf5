"""`save` with a path as `like`, and tensors that are stored under several names."""

import json
import warnings

import jax
import numpy as np
import pytest
from helpers.packing import write_model
from safetensors.numpy import load_file, save_file

import jaxmeta as jm
from jaxmeta import Rule
from jaxmeta._files import beside
from jaxmeta._port.moving import cutting
from jaxmeta._port.saving.like import open_like

TABLE = np.arange(1, 25, dtype="float32").reshape(6, 4)
OWN_FILES = {
    "config.json": b'{"model_type": "mine"}',
    "tokenizer.json": b"{}",
    "tokenizer.model": b"\n\0",
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
    "modeling_mine.py": b"import torch",
    "__init__.py": b"",
    "LICENSE": b"Apache",
}


def write(folder, tensors, files=(), name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / name)
    for file, content in dict(files).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)
    return folder


def tensors_in(folder, stem="model"):
    return load_file(folder / f"{stem}.safetensors")


def small_files_in(folder):
    files = {}
    for path in folder.rglob("*"):
        if path.is_file() and path != folder / "model.safetensors":
            files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return files


def test_what_the_rules_leave_out_is_the_originals(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "MAX_BOX_BYTES", 32)
    stored = {"e": TABLE, "qk": -TABLE, "count": np.array(7), "vision.w": TABLE.astype("f2")}
    base = write(tmp_path / "base", stored)
    rules = [
        Rule("e", "e", "(v + _) d -> d v"),
        Rule("qk", ["q", "k"], "(a + a) d -> a d"),
        Rule(["qk", "count", "vision.*"], None),
    ]
    model = {"e": np.full((4, 2), 50, "float32"), "q": np.full((3, 4), 60, "float32")}
    jm.save(model, tmp_path / "new", rules=rules, like=base)
    changed = {"e": np.r_[model["e"].T, TABLE[2:]], "qk": np.r_[model["q"], -TABLE[3:]]}
    np.testing.assert_equal(tensors_in(tmp_path / "new"), stored | changed)
    assert not jm.diff(jm.read(base), jm.read(tmp_path / "new"))

    jm.save({"e": model["e"]}, tmp_path / "plain", rules=rules[::2], like=jm.read(base))
    np.testing.assert_equal(
        tensors_in(tmp_path / "plain"), {"e": np.r_[model["e"].T, 0 * TABLE[2:]]}
    )


def test_a_revision_may_replace_its_original(tmp_path):
    jm.save({"e": TABLE, "kept": -TABLE}, tmp_path, max_file_bytes=1)
    (tmp_path / "config.json").write_bytes(b"{}")
    rules = [Rule("e", "e", "(v + _) d -> v d"), Rule("kept", None)]
    jm.save({"e": 0 * TABLE[:2]}, tmp_path, rules=rules, like=tmp_path, overwrite=True)
    expected = {"e": np.r_[0 * TABLE[:2], TABLE[2:]], "kept": -TABLE}
    np.testing.assert_equal(tensors_in(tmp_path), expected)
    assert small_files_in(tmp_path) == {"config.json": b"{}"}


NEW = np.full((8, 4), -1, "float32")
GROWTHS = {
    "rows before the file's padding": (
        Rule("e", "e", "(v + _) d -> (v + _) d", sizes={"v": 4}, grow=True),
        NEW[:5],
        np.r_[NEW[:5], TABLE[4:]],
    ),
    "rows of trimmed columns": (
        Rule("e", "e", "v (d + _) -> (_ + v) d", grow=True),
        NEW[:, :3],
        np.c_[NEW[:, :3], np.r_[0, 0, TABLE[:, 3]]],
    ),
    "heads that are each trimmed": (
        Rule("e", "e", "(h (k + _)) d -> (h + _) k d", sizes={"h": 2}, grow=True),
        NEW[:6].reshape(3, 2, 4),
        np.r_[NEW[:2], TABLE[2:3], NEW[:2], TABLE[5:], NEW[:2], 0 * NEW[:1]],
    ),
}


@pytest.mark.parametrize("name", GROWTHS)
@pytest.mark.parametrize("box_bytes", [8, 2**10])
def test_trimmed_parts_move_along_as_a_tensor_grows(tmp_path, monkeypatch, name, box_bytes):
    monkeypatch.setattr(cutting, "MAX_BOX_BYTES", box_bytes)
    rule, model, expected = GROWTHS[name]
    base = write(tmp_path / "base", {"e": TABLE}, {"config.json": b"{}"})
    with pytest.warns(UserWarning, match=r"e has grown to \[\d,4\], and config.json") as caught:
        jm.save({"e": model}, tmp_path / "new", rules=[rule], like=base)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(tensors_in(tmp_path / "new")["e"], expected)


def test_trimmed_parts_move_along_as_a_stack_grows(tmp_path):
    base = write(tmp_path / "base", {"h.0": TABLE[0], "h.1": TABLE[1]})
    rule = Rule("h.{l}", "h", "(d + _) -> (_ + l) d", grow=True)
    jm.save({"h": NEW[:3, :3]}, tmp_path / "new", rules=[rule], like=base)
    assert [x[3] for _, x in sorted(tensors_in(tmp_path / "new").items())] == [0, 4, 8]


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("model.safetensors", "model"),
        ("model.fp16.safetensors", "model"),
        ("model-00001-of-00001.safetensors", "model"),
        ("adapter_model.safetensors", "adapter_model"),
        ("diffusion_pytorch_model.fp16-00001-of-00001.safetensors", "diffusion_pytorch_model"),
        ("sd-v1.5.safetensors", "sd-v1.5"),
    ],
)
def test_the_files_keep_their_stem(tmp_path, name, stem):
    base = write(tmp_path / "base", {"e": TABLE}, name=name)
    for number, like in enumerate([base, base / name]):
        jm.save({"e": -TABLE}, tmp_path / str(number), like=like)
        np.testing.assert_equal(tensors_in(tmp_path / str(number), stem), {"e": -TABLE})


@pytest.mark.parametrize(("old", "new"), [("pytorch_model", "model"), ("adapter_model",) * 2])
def test_pytorchs_files_become_safetensors(torch, tmp_path, old, new):
    torch.save({"e": torch.ones(6, 4), "kept": torch.from_numpy(TABLE).T}, tmp_path / f"{old}.bin")
    jm.save({"e": TABLE}, tmp_path / "new", rules=[Rule("kept", None)], like=tmp_path)
    np.testing.assert_equal(tensors_in(tmp_path / "new", new), {"e": TABLE, "kept": TABLE.T})


def test_small_files_come_along_and_nothing_of_old_weights_or_of_the_run(tmp_path):
    others = [
        *("pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "rust_model.ot", "model.onnx"),
        *("pytorch_model.bin.index.json", "model.safetensors.index.fp16.json", "onnx/config.json"),
        *("adapter_model.safetensors", "adapter_config.json", "README.md", ".gitattributes"),
        *("trainer_state.json", "training_args.bin", "optimizer.pt", "eval_results.json"),
    ]
    write(tmp_path / "run/checkpoint-20", {"e": TABLE}, OWN_FILES | dict.fromkeys(others, b"{}"))
    write(tmp_path / "run/checkpoint-3", {"e": TABLE}, {"config.json": b"{}"})
    jm.save({"e": TABLE}, tmp_path / "new", like=tmp_path / "run")
    assert small_files_in(tmp_path / "new") == OWN_FILES


def test_a_named_file_has_only_the_neighbours_that_its_tool_would_open(tmp_path):
    files = {"config.json": b"{}", "adapter_config.json": b"{}", "taxes.json": b"{}"}
    for name in ("model", "adapter_model", "other"):
        write(tmp_path, {"e": TABLE}, files, f"{name}.safetensors")
    assert list(open_like(tmp_path / "model.safetensors", None).beside) == ["config.json"]
    adapter = open_like(tmp_path / "adapter_model.safetensors", None)
    assert list(adapter.beside) == ["adapter_config.json"]
    assert not open_like(tmp_path / "other.safetensors", None).beside


def test_files_past_the_limit_stay_behind_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(beside, "MAX_BESIDE_BYTES", 10)
    files = {"a.txt": b"1234", "b.txt": b"12345", "config.json": b"{}"}
    base = write(tmp_path / "base", {"e": TABLE}, files)
    with pytest.warns(UserWarning, match="the revision lacks b.txt of"):
        jm.save({"e": TABLE}, tmp_path / "new", like=base)
    assert small_files_in(tmp_path / "new").keys() == {"a.txt", "config.json"}


MODULES = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize", "../outside")]
SENTENCE_FILES = {
    "config.json": b"{}",
    "modules.json": json.dumps(MODULES).encode(),
    "1_Pooling/config.json": b'{"mean": true}',
    "2_Dense/config.json": b'{"bias": true}',
    "2_Dense/model.safetensors": b"a layer that is no part of the model",
}


def test_a_store_gives_tensors_and_the_folders_of_sentence_transformers(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    write(tmp_path / "outside", {"e": TABLE}, {"config.json": b"{}"})
    write(tmp_path / "base", {"e": TABLE, "kept": -TABLE}, SENTENCE_FILES)
    memory.put(str(tmp_path), "/revised", recursive=True)
    try:
        for number, like in enumerate(["memory://revised/base", tmp_path / "base"]):
            jm.save({"e": TABLE}, tmp_path / str(number), rules=[Rule("kept", None)], like=like)
            assert small_files_in(tmp_path / str(number)) == SENTENCE_FILES
            np.testing.assert_array_equal(tensors_in(tmp_path / str(number))["kept"], -TABLE)
    finally:
        memory.rm("/revised", recursive=True)


def test_a_tensor_that_cannot_be_kept_is_refused_with_advice_that_works(tmp_path):
    np.savez(tmp_path / "old.npz", e=TABLE, phase=np.ones(2, "complex128"))
    options = {"path": tmp_path / "new", "rules": [Rule("phase", None)]}
    with pytest.raises(jm.MetaError, match=r"phase cannot be copied to safetensors; like=jm\.read"):
        jm.save({"e": TABLE}, like=tmp_path / "old.npz", **options)
    jm.save({"e": TABLE}, like=jm.read(tmp_path / "old.npz"), **options)
    assert list(tensors_in(tmp_path / "new")) == ["e"]


def test_a_new_head_is_not_dropped_without_a_word(tmp_path):
    base = write(tmp_path / "base", {"e": TABLE})
    rules = [Rule(None, ["head", "rngs/*"])]
    model = {"e": TABLE, "head": TABLE, "rngs": {"key": jax.random.key(0), "count": np.uint32(1)}}
    with pytest.warns(UserWarning, match="the revision lacks head, which a rule leaves out"):
        jm.save(model, tmp_path / "a", rules=rules, like=base)
    with warnings.catch_warnings(action="error"):
        jm.save(model | {"head": None}, tmp_path / "b", rules=rules, like=base)


QUANTIZED = ["fp8 blocks of experts", "gpt-oss", "compressed int4", "gptq 4", "nf4", "mlx 3"]


@pytest.mark.parametrize("format", QUANTIZED)
def test_a_revision_in_floats(tmp_path, monkeypatch, format):
    weights = write_model(tmp_path / "base", format)
    tuned = {key: -x for key, x in weights.items() if not key.startswith("h.1.")}
    monkeypatch.setattr(cutting, "MAX_BOX_BYTES", 2**12)
    options = {"rules": [Rule("h.1.*", None)], "like": tmp_path / "base"}
    with pytest.raises(jm.MismatchError, match=r"pass decode=True"):
        jm.save(tuned, tmp_path / "new", **options)
    jm.save(tuned, tmp_path / "new", decode=True, **options)
    expected = weights | tuned
    if format == "gpt-oss":
        expected = {key: x.mT if x.ndim == 3 else x for key, x in expected.items()}
    np.testing.assert_equal(tensors_in(tmp_path / "new"), expected)
    assert "quant" not in str(small_files_in(tmp_path / "new"))


def test_no_part_of_a_config_and_no_other_file_still_says_quantized(tmp_path):
    def nest(_, config):
        settings = config.pop("quantization_config")
        config["text_config"] = {"quantization_config": settings, "hidden_size": 4}
        config["vision_config"] = {"compression_config": settings}

    weights = write_model(tmp_path, "fp8 blocks", edit=nest)
    for name in ("quantize_config.json", "hf_quant_config.json", "recipe.yaml"):
        (tmp_path / name).write_text("{}")
    jm.save(weights, tmp_path / "new", like=tmp_path, decode=True)
    (text,) = small_files_in(tmp_path / "new").values()
    assert json.loads(text)["text_config"] == {"hidden_size": 4}
    assert json.loads(text)["vision_config"] == {}


@pytest.mark.parametrize("is_path", [True, False])
def test_floats_are_not_cast_into_a_weight_that_has_a_scale(tmp_path, is_path):
    weights = write_model(tmp_path, "fp8 blocks")
    like, advice = tmp_path, "pass decode=True"
    if not is_path:
        like, advice = jm.read(tmp_path), "read like with decode=True"
    with pytest.raises(jm.MismatchError, match=f"would be wrong without .*{advice}"):
        jm.save(weights, tmp_path / "new", rules=[Rule("*scale_inv", None)], like=like)


def test_decode_needs_a_like(tmp_path):
    with pytest.raises(jm.MetaError, match="decode=True decodes like"):
        jm.save({"e": TABLE}, tmp_path, decode=True)


@pytest.mark.parametrize("decode", [None, True])
def test_weight_norm_is_saved_as_its_two_tensors_or_refused(tmp_path, decode):
    weights = write_model(tmp_path / "base", "weight norm 0")
    options = {"like": tmp_path / "base", "decode": decode}
    with pytest.raises(jm.MetaError, match=r"h\.0\.weight is stored in weight norm"):
        jm.save(weights, tmp_path / "new", **options)
    parts = {key: 2 * x for key, x in tensors_in(tmp_path / "base").items()}
    jm.save(parts, tmp_path / "new", **options)
    np.testing.assert_equal(tensors_in(tmp_path / "new"), parts)


TIES = {
    "two rules": ("w", [Rule("embed", "w"), Rule("lm_head", "w", "d v -> v d")]),
    "a rule and its own path": ("embed", [Rule("lm_head", "embed", "d v -> v d")]),
}


@pytest.mark.parametrize("name", TIES)
@pytest.mark.parametrize("as_like", [str, jm.read])
def test_a_tied_tensor_is_written_under_each_name_that_like_has(tmp_path, name, as_like):
    path, rules = TIES[name]
    base = write(tmp_path / "base", {"embed": TABLE, "lm_head": TABLE.T.copy()})
    loaded = jm.load({path: TABLE}, base, rules=rules)
    jm.save({path: -loaded[path]}, tmp_path / "new", rules=rules, like=as_like(base))
    np.testing.assert_equal(tensors_in(tmp_path / "new"), {"embed": -TABLE, "lm_head": -TABLE.T})


@pytest.mark.parametrize("name", TIES)
def test_load_refuses_copies_that_differ(name, monkeypatch):
    monkeypatch.setattr(cutting, "MAX_BOX_BYTES", 32)
    path, rules = TIES[name]
    untied = {"embed": TABLE, "lm_head": np.minimum(TABLE.T, 23)}
    with pytest.raises(jm.MismatchError, match=f"differs from what {path} takes"):
        jm.load({path: TABLE}, untied, rules=rules)


def test_a_later_rule_takes_nothing_that_is_anothers_or_is_left_out(tmp_path):
    base = write(tmp_path / "base", {"embed": TABLE, "lm_head": 2 * TABLE, "w": 3 * TABLE})
    later = Rule("lm_head", "w", optional=True)
    rules = [Rule("embed", "w"), later, Rule("lm_head", "head"), Rule("w", None)]
    jm.save({"w": -TABLE, "head": -2 * TABLE}, tmp_path / "new", rules=rules, like=base)
    expected = {"embed": -TABLE, "lm_head": -2 * TABLE, "w": 3 * TABLE}
    np.testing.assert_equal(tensors_in(tmp_path / "new"), expected)


@pytest.mark.parametrize(
    ("config", "head", "old", "follows"),
    [
        ({"tie_word_embeddings": True}, "lm_head.weight", 0 * TABLE, True),
        ({"text_config": {"tie_word_embeddings": True}}, "lm_head.weight", TABLE, True),
        ({}, "cls.predictions.decoder.weight", TABLE, True),
        ({"tie_word_embeddings": False}, "encoder.embed_tokens.weight", TABLE, True),
        ({"tie_word_embeddings": False}, "lm_head.weight", TABLE, False),
        ({}, "lm_head.weight", 2 * TABLE, False),
    ],
)
def test_a_tied_head_that_is_left_out_does_not_go_stale(tmp_path, config, head, old, follows):
    files = {"config.json": json.dumps(config).encode()}
    base = write(tmp_path / "base", {"model.embed_tokens.weight": TABLE, head: old}, files)
    rules = [Rule("model.embed_tokens.weight", "e", "(v + _) d -> d v"), Rule(head, None)]
    jm.save({"e": -TABLE[:4].T}, tmp_path / "new", rules=rules, like=base)
    expected = np.r_[-TABLE[:4], TABLE[4:]] if follows else old
    np.testing.assert_array_equal(tensors_in(tmp_path / "new")[head], expected)


def test_tables_that_only_start_alike_are_not_tied(tmp_path, monkeypatch):
    """Two towers that were tuned from one model still agree on the tokens that are never used."""
    monkeypatch.setattr(cutting, "MAX_BOX_BYTES", 64)
    question = np.arange(160, dtype="float32").reshape(40, 4)
    passage = np.r_[question[:-1], -question[-1:]]
    stored = {
        "question.word_embeddings.weight": question,
        "passage.word_embeddings.weight": passage,
    }
    rules = [Rule("question.word_embeddings.weight", "e"), Rule("passage.*", None)]
    jm.save({"e": question + 1}, tmp_path / "new", rules=rules, like=write(tmp_path / "a", stored))
    saved = tensors_in(tmp_path / "new")
    np.testing.assert_array_equal(saved["passage.word_embeddings.weight"], passage)


def test_a_revision_keeps_the_metadata_that_says_how_to_use_its_tensors(tmp_path):
    base, new = tmp_path / "base.safetensors", tmp_path / "new.safetensors"
    settings = {"format": "mlx", "lora_adapter_metadata": '{"lora_alpha": 8}'}
    save_file({"w": TABLE}, base, {**settings, "sshs_model_hash": "of the old weights"})
    for given in ({}, {"format": "flax", "run": "second"}):
        jm.save({"w": -TABLE}, new, like=base, metadata=given, overwrite=True)
        assert jm.read(new, metadata=True)[1] == settings | given


def test_several_paths_as_like_are_refused_with_advice_that_works(tmp_path):
    paths = {"a": write(tmp_path / "a", {"w": TABLE})}
    with pytest.raises(TypeError, match=r"like=jm.read\(paths\)"):
        jm.save({"a": {"w": TABLE}}, tmp_path / "new", like=paths)
    jm.save({"a": {"w": TABLE}}, tmp_path / "new", like=jm.read(paths))
    assert list(tensors_in(tmp_path / "new")) == ["a.w"]
