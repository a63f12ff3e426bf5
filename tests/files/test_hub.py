"""Loading through the real huggingface_hub, from a hub that is served here."""

import hashlib
import http.server
import json
import re
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta._files.places.hub import _HubFile

pytest.importorskip("huggingface_hub")
COMMIT = "1" * 40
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
    """A server of the models in a folder, which notes each file that is fetched whole."""
    jm.save(STORED, tmp_path / "org/sharded", max_file_bytes=1)
    jm.save(STORED, tmp_path / "org/single")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/([^?]+))?\??", self.path)
            parts = listing or re.fullmatch(r"/(\w+/\w+)/resolve/([^/]+)/(.+)", self.path)
            if not parts or (listing and parts[1] == "org/mirrored"):
                return self.refuse(404, "EntryNotFound")
            if parts[1] == "org/gated":
                return self.refuse(403, "GatedRepo")
            if not (file := tmp_path / parts[1]).exists():
                return self.refuse(401, "RepoNotFound")
            if parts[2] not in (None, "main", COMMIT, "refs%2Fpr%2F1"):
                return self.refuse(404, "RevisionNotFound")
            commit = COMMIT
            if server.downloads and parts[2] == "main" and (tmp_path / "pushed").exists():
                # Someone pushes to the branch right after the first download.
                file, commit = tmp_path / "pushed", "2" * 40
            if listing:
                files = [
                    {"rfilename": str(x.relative_to(file))} for x in file.rglob("*") if x.is_file()
                ]
                content = json.dumps({"id": parts[1], "sha": commit, "siblings": files}).encode()
            elif (file := file / parts[3]).exists():
                content = file.read_bytes()
            else:
                return self.refuse(404, "EntryNotFound")
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if asked else 200)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            if asked:
                start, size = int(asked[1]), len(content)
                content = content[start : int(asked[2]) + 1]
                last = start + len(content) - 1
                self.send_header("Content-Range", f"bytes {start}-{last}/{size}")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)
                if not asked and file.suffix == ".safetensors":
                    server.downloads.append(file.name)
            return None

        do_GET = do_HEAD

        def refuse(self, status, code):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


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
    assert hub.downloads == ["model-00002-of-00002.safetensors", "model.safetensors"]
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
        request_start=lambda _, count: (old[:count], len(old)),
        download=lambda _: tmp_path / "new.safetensors",
    )
    file = _HubFile(revision, "model.safetensors", "hf://org/model/model.safetensors")
    with pytest.raises(jm.ReadError, match="changed on the hub"), file.open():
        pass
