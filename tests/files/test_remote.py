"""fsspec's URLs: its memory file system, and a server that is run here."""

import http.server
import re
import threading

import numpy as np
import pytest

import jaxmeta as jm

fsspec = pytest.importorskip("fsspec")

STORED = {
    "a": np.arange(64 * 2048, dtype="f4").reshape(64, 2048),
    "b": np.arange(4 * 6 * 4096, dtype="i4").reshape(4, 6, 4096),
    "n": np.int8(3),
}


@pytest.fixture
def folder(tmp_path):
    jm.save(STORED, tmp_path / "model", max_file_bytes=600_000)
    return tmp_path / "model"


@pytest.fixture
def in_memory(folder):
    store = fsspec.filesystem("memory")
    store.put(str(folder), "/model", recursive=True)
    yield store
    store.rm("/model", recursive=True)


def assert_loads(source, metas=STORED):
    loaded = jm.load(metas, source)
    assert all(np.array_equal(loaded[key], STORED[key]) for key in STORED)


def test_a_folder_an_index_and_a_file(in_memory, folder, auto_mesh):
    metas = jm.describe(STORED).shard(auto_mesh, fsdp="data")
    for url in ("memory://model", "memory://model/", "memory://model/model.safetensors.index.json"):
        assert jm.read(url) == jm.read(folder)
        assert_loads(url, metas)
    in_memory.rm("/model/model.safetensors.index.json")
    assert_loads("memory://model")
    in_memory.rm("/model/model-00002-of-00002.safetensors")
    assert list(jm.read("memory://model/model-00001-of-00002.safetensors")) == ["a"]
    with pytest.raises(jm.ReadError, match="00002-of-00002.safetensors is missing"):
        jm.read("memory://model")


@pytest.mark.parametrize("least_gap", [2**20, 2**15])
def test_a_part_of_short_rows_takes_few_requests(in_memory, monkeypatch, least_gap):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.LEAST_REMOTE_GAP_BYTES", least_gap)
    requests, cat_file = [], type(in_memory).cat_file

    def counted(store, path, **ends):
        requests.append(ends)
        return cat_file(store, path, **ends)

    monkeypatch.setattr(type(in_memory), "cat_file", counted)
    rules = [jm.Rule("b", "b", "x y (_ + z + _) -> x y z", sizes={"_": 1536})]
    part = jm.load(
        {"b": jm.TensorMeta((4, 6, 1024), "i32")}, "memory://model", rules=rules, subset=True
    )
    assert np.array_equal(part["b"], STORED["b"][..., 1536:2560])
    assert 0 < len(requests) <= 10


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.safetensors", b"", "empty"),
        ("m.safetensors", b"abc", "truncated"),
        ("m.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("m.safetensors", None, "no such file"),
        ("m.npz", b"PK", "only safetensors"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(in_memory, name, content, cause):
    if content is not None:
        in_memory.pipe(f"/model/{name}", content)
    with pytest.raises(jm.ReadError, match=f"^cannot read memory://model/{name}: .*{cause}"):
        jm.read(f"memory://model/{name}")


def test_a_store_that_needs_another_package_says_so(monkeypatch):
    known = {"class": "absent_package.FileSystem", "err": "Please install absent_package"}
    monkeypatch.setitem(
        fsspec.available_protocols.__globals__["known_implementations"], "odd", known
    )
    with pytest.raises(jm.MetaError, match="install absent_package"):
        jm.read("odd://bucket/model")


@pytest.fixture
def server(folder, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content, status = (folder / self.path[1:]).read_bytes(), 200
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                start, stop = int(asked[1]), int(asked[2]) + 1
                status, content = 206, content[start:stop]
                if stop - start > 1000:
                    status, content = served.fault(content)
                served.sent.append(len(content))
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", served.version)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.sent, served.version, served.fault = [], "1", lambda content: (206, content)
        served.url = f"http://127.0.0.1:{served.server_port}/model.safetensors.index.json"
        served.handle_error = lambda *_: None
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_only_the_ranges_that_are_needed_are_fetched_side_by_side(server):
    assert list(jm.read(server.url)) == list(STORED)
    assert 0 < sum(server.sent) < 1000
    both = threading.Barrier(2, timeout=20)
    server.fault = lambda content: (both.wait(), (206, content))[1]
    assert_loads(server.url)
    assert sum(server.sent) < jm.describe(STORED).nbytes + 2000


def test_a_short_read_is_continued(server):
    server.fault = lambda content: (206, content[:100_001])
    assert_loads(server.url)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda _, content: (503, b""), "a request failed"),
        (lambda _, content: (206, b""), "shrank"),
        (lambda _, content: (200, bytes(8) + content), "more than the range"),
        (lambda server, content: (setattr(server, "version", "2") or 206, content), "changed"),
    ],
)
def test_a_failed_request_is_an_error(server, fault, cause):
    server.fault = lambda content: fault(server, content)
    with pytest.raises(jm.ReadError, match=f"of-00002.safetensors: .*{cause}"):
        jm.load(STORED, server.url)


def test_orbax_is_read_by_the_paths_that_it_has_for_object_stores(tmp_path, monkeypatch):
    ocp = pytest.importorskip("orbax.checkpoint")
    epath = pytest.importorskip("etils.epath")
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(
            3, args=ocp.args.StandardSave({key: np.asarray(x) for key, x in STORED.items()})
        )
    monkeypatch.setattr("jaxmeta._files.places.remote._ORBAX_SCHEMES", ("file://",))
    monkeypatch.setattr(
        epath, "Path", lambda url, make=epath.Path: make(str(url).removeprefix("file://"))
    )
    assert_loads(tmp_path.as_uri())


def test_a_change_is_seen_in_a_store_that_remembers_its_files(in_memory, monkeypatch):
    kind, remembered, reads = type(in_memory), {}, []
    info, cat_file = kind.info, kind.cat_file

    def remembering(store, path, **options):
        return remembered.setdefault(path, info(store, path, **options) | {"ETag": len(reads) + 1})

    def overwritten(store, path, start=None, end=None):
        if end - start > 1000:
            reads.append(path)
        return cat_file(store, path, start, end)

    monkeypatch.setattr(kind, "info", remembering)
    monkeypatch.setattr(kind, "cat_file", overwritten)
    monkeypatch.setattr(kind, "invalidate_cache", lambda _, path=None: remembered.pop(path, None))
    with pytest.raises(jm.ReadError, match="changed while it was being read"):
        jm.load({"a": STORED["a"]}, "memory://model/model-00001-of-00002.safetensors")
