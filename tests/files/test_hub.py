"""Loading through the real huggingface_hub, from a hub that is served here."""

import functools
import json
import re
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from helpers.servers import COMMIT, Reply, models_in, serving

import jaxmeta as jm
from jaxmeta._files.opening import open_path
from jaxmeta._files.places import retries
from jaxmeta._files.places.blocks import BlockCache
from jaxmeta._files.places.hub_file import HubFile

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")
STORED = {name: np.full((64, 1024), index, "f4") for index, name in enumerate("ab")}
LOAD = """
import json, sys, numpy as np, jaxmeta as jm
for address, shapes in json.loads(sys.argv[1]):
    try:
        model = {name: jm.TensorMeta(shape, "bf16") for name, shape in shapes.items()}
        found = jm.load(model, address, subset=True, xp=np) if shapes else jm.read(address)
        print(*(float(x[0, 0]) for x in found.values()))
    except jm.MetaError as error:
        print(type(error).__name__, str(error).splitlines()[0])
"""
A, B = ({name: STORED[name].shape} for name in "ab")


@pytest.fixture
def hub(tmp_path):
    """A server of the models in a folder."""
    jm.save(STORED, tmp_path / "org/sharded", max_file_bytes=1)
    jm.save(STORED, tmp_path / "org/single")

    with serving(models_in(tmp_path)) as server:
        yield server


def is_download(request):
    return request.method == "GET" and not request.span and request.path.endswith(".safetensors")


def downloads_from(hub):
    return [request.path.rpartition("/")[2] for request in hub.requests if is_download(request)]


@pytest.fixture
def run(hub, run_python, tmp_path):
    def run(*calls, offline):
        return run_python(
            "-c",
            LOAD,
            json.dumps(calls),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=str(tmp_path / "cache"),
            HF_HUB_CACHE=str(tmp_path / "cache/hub"),
            HF_HUB_OFFLINE=str(int(offline)),
            HF_HUB_DISABLE_TELEMETRY="1",
            NO_PROXY="127.0.0.1",
        ).splitlines()

    return run


def test_only_the_shards_that_are_needed_are_fetched_and_then_load_offline(hub, run):
    sharded, single = "hf://org/sharded", "hf://org/single"
    assert run((sharded, {"a": (2, 2)}), (sharded, B), (single, A | B), offline=False) == [
        "MismatchError 1 of 2 tensors does not match",
        "1.0",
        "0.0 1.0",
    ]
    assert downloads_from(hub) == ["model-00002-of-00002.safetensors", "model.safetensors"]
    calls = (
        (sharded, B),
        (str(Path(single)), B),
        (f"{single}/model.safetensors", B),
        (sharded, A),
        (sharded, {}),
    )
    *loaded, lacking, unread, absent = run(*calls, ("hf://org/other", A), offline=True)
    assert loaded == ["1.0"] * 3
    assert lacking == unread
    assert re.fullmatch(
        "ReadError .* model-00001-of-00002.safetensors is not in its cache", lacking
    )
    assert absent.startswith("ReadError cannot read hf://org/other: the hub is out of reach")


def test_all_shards_are_of_one_commit_though_the_branch_moves_on(run, tmp_path):
    jm.save({name: x + 7 for name, x in STORED.items()}, tmp_path / "pushed", max_file_bytes=1)
    assert run(("hf://org/sharded", A | B), offline=False) == ["0.0 1.0"]


def test_a_run_on_the_hub_downloads_only_its_last_finished_step(hub, run, tmp_path):
    for step in (1, 2, 3):
        folder = tmp_path / f"org/trained/checkpoint-{step}"
        jm.save({"b": STORED["b"] * step}, folder)
        jm.save({"b": STORED["a"]}, folder / "model.fp16.safetensors")
        if step < 3:
            (folder / "trainer_state.json").write_text("{}")
    for offline in (False, True):
        assert run(("hf://org/trained", B), offline=offline) == ["2.0"]
    assert downloads_from(hub) == ["model.safetensors"]


def test_the_hub_follows_a_folders_rules_and_words_its_refusals(run, tmp_path):
    jm.save(STORED, tmp_path / "org/parts/text/encoder", max_file_bytes=1)
    jm.save(STORED, tmp_path / "org/mirrored", max_file_bytes=1)
    np.savez(tmp_path / "org/parts/text/weights.npz", **STORED)
    np.savez(tmp_path / "org/single/other.npz", b=STORED["a"])
    stale = tmp_path / "org/single/model.safetensors.index.json"
    stale.write_text(json.dumps({"weight_map": {"b": "gone.safetensors"}}))
    onnx = pytest.importorskip("onnx")
    graph = onnx.helper.make_graph(
        [], "g", [], [], [onnx.numpy_helper.from_array(STORED["b"], "b")]
    )
    options = {"save_as_external_data": True, "location": "values.raw"}
    onnx.save(onnx.helper.make_model(graph), tmp_path / "org/single/m.onnx", **options)
    jm.save(STORED, tmp_path / "org/run/export.safetensors")
    (tmp_path / "org/run/10").mkdir()
    (tmp_path / "org/run/10/_METADATA").write_text("{}")
    outcomes = {
        "org/single/m.onnx": "1.0",
        "org/run": "10, export.safetensors",
        "models/org/single": "1.0",
        "org/single@refs/pr/1": "1.0",
        "org/mirrored": "1.0",
        "org/parts@refs%2Fpr%2F1/text/encoder/": "1.0",
        "org/parts/text/encoder/model.safetensors.index.json": "1.0",
        "org/parts/text/weights.npz": "1.0",
        "org/parts/text": "1.0",
        "org/parts": "the folder holds no model",
        "org/parts/txet": "no such file or folder",
        "org/typo": "the hub has no such model",
        "org/gated": "the model is gated",
        "org/single@v9": "no revision 'v9'",
    }
    lines = run(*((f"hf://{address}", B) for address in outcomes), offline=False)
    for line, outcome in zip(lines, outcomes.values(), strict=True):
        assert outcome in line


def test_a_download_of_the_same_size_with_another_header_is_refused(tmp_path):
    jm.save({"a": STORED["a"]}, tmp_path / "old.safetensors")
    jm.save({"a": STORED["a"].view("i4")}, tmp_path / "new.safetensors")
    old = (tmp_path / "old.safetensors").read_bytes()
    assert len(old) == (tmp_path / "new.safetensors").stat().st_size
    revision = types.SimpleNamespace(
        request_range=lambda _, start, stop: (old[start:stop], len(old)),
        download=lambda _: tmp_path / "new.safetensors",
    )
    file = HubFile(revision, "model.safetensors", "hf://org/model", BlockCache(1024))
    with pytest.raises(jm.ReadError, match="changed on the hub"), file.open():
        pass


@pytest.fixture
def near_hub(hub, tmp_path, monkeypatch):
    """The hub, for this process. The library has read its variables already."""
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": 2,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url).model_info)
    assets = functools.partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", assets)
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    assert huggingface_hub.hf_hub_url("org/model", "file").startswith(hub.url)
    return hub


def assert_loads(address, stored=STORED, **options):
    loaded = jm.load(stored, address, xp=np, **options)
    assert all(np.array_equal(loaded[key], stored[key]) for key in stored)


def test_a_cached_model_loads_while_the_hub_is_busy_or_stalls(near_hub, monkeypatch):
    assert_loads("hf://org/sharded")
    for is_spared in (lambda path: False, lambda path: path.startswith("/api")):
        near_hub.fault = lambda request, _, f=is_spared: not f(request.path) and Reply(429, {})
        near_hub.requests.clear()
        assert_loads("hf://org/sharded")
        assert len(near_hub.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    over, answered = threading.Event(), []
    near_hub.fault = lambda *_: answered.append(over.wait(20))
    assert_loads("hf://org/sharded")
    assert not answered
    over.set()


@pytest.mark.parametrize("name", ["listed", "mirrored"])
def test_a_revision_downloads_small_files_and_the_shards_that_it_copies(near_hub, tmp_path, name):
    jm.save(STORED, tmp_path / "org" / name, max_file_bytes=1)
    files = {"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"}
    (tmp_path / "org" / name / "1_Pooling").mkdir()
    for file, text in files.items():
        (tmp_path / "org" / name / file).write_text(text)
    # A mirror may say that a file is absent without the hub's own headers.
    near_hub.fault = lambda _, reply: Reply(404, {}) if reply.status == 404 else None
    rules = [jm.Rule("b", None)]
    jm.save({"a": STORED["a"]}, tmp_path / "new", rules=rules, like=f"hf://org/{name}")
    assert downloads_from(near_hub) == ["model-00002-of-00002.safetensors"]
    assert {file: (tmp_path / "new" / file).read_text() for file in files} == files
    assert_loads(tmp_path / "new")


def test_a_cached_commit_takes_no_request(near_hub, tmp_path):
    np.savez(tmp_path / "org/sharded/other.npz", **STORED)
    assert_loads("hf://org/sharded/other.npz")
    huggingface_hub.hf_hub_download("org/single", "model.safetensors")
    near_hub.requests.clear()
    assert_loads(f"hf://org/sharded@{COMMIT}/other.npz")
    assert_loads(f"hf://org/single@{COMMIT}")
    assert not near_hub.requests


def test_shards_download_side_by_side_from_a_hub_that_is_busy_at_first(near_hub, tmp_path):
    stored = {f"w{index}": np.full(4, index, "f4") for index in range(6)}
    jm.save(stored, tmp_path / "org/six", max_file_bytes=1)
    together, seen = threading.Barrier(6, timeout=20), set()

    def fault(request, reply):
        if is_download(request):
            together.wait()
        elif request.method == "GET" and "index" not in request.path and request not in seen:
            seen.add(request)
            return Reply(503, {})
        return reply

    near_hub.fault = fault
    assert_loads("hf://org/six", stored)
    assert len(downloads_from(near_hub)) == 6


def test_settings_download_nothing_and_take_no_request_once_cached(near_hub, tmp_path):
    stored = {"a": STORED["a"]} | {f"s{index}": np.uint8([index]) for index in range(100)}
    jm.save(stored, tmp_path / "org/settings")
    for most_requests in (3, 1):
        near_hub.requests.clear()
        for tensor in open_path("hf://org/settings").tensors:
            if tensor.key != "a":
                assert tensor.data.peek() == stored[tensor.key]
        assert len(near_hub.requests) <= most_requests
        assert not downloads_from(near_hub)
        assert_loads("hf://org/settings", stored)


def test_another_range_from_the_hub_is_refused(near_hub):
    marked = {"Content-Range": "bytes 8-65543/600000"}
    near_hub.fault = lambda request, reply: request.span and reply._replace(headers=marked)
    with pytest.raises(jm.ReadError, match="another range"):
        jm.read("hf://org/single")


@pytest.mark.parametrize("name", ["listed", "mirrored"])
def test_what_loaded_online_loads_offline(near_hub, tmp_path, monkeypatch, name):
    base, adapter = tmp_path / "org" / name, tmp_path / f"org/{name}_lora"
    jm.save({"q.weight": np.ones((2, 2), "f4")}, base)
    stale = {"weight_map": {"q.weight": "gone.safetensors"}}
    (base / "model.safetensors.index.json").write_text(json.dumps(stale))
    shapes = {"A": (1, 2), "B": (2, 1)}
    factors = {f"base_model.model.q.lora_{x}.weight": np.ones(shapes[x], "f4") for x in shapes}
    jm.save(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["q"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    merged = {"q.weight": np.full((2, 2), 3, "f4")}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        near_hub.requests.clear()
        assert_loads(f"hf://org/{name}", merged, decode=True, adapter=f"hf://org/{name}_lora")
    assert not near_hub.requests
