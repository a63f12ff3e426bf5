"""fsspec's URLs: its memory file system, and a server that is run here."""

import contextlib
import os
import tarfile
import threading
import time
import traceback
import types

import numpy as np
import pytest
from helpers.servers import Reply, files_in, serving

import jaxmeta as jm
from jaxmeta._files.opening import open_path
from jaxmeta._files.places import blocks, retries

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
    with serving(files_in(folder.parent)) as served:
        served.index = f"{served.url}/model/model.safetensors.index.json"
        yield served


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, which take no time."""
    asked = []
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(sleep=asked.append, time=time.time))
    return asked


def is_for_values(request):
    return request.span is not None and request.span[1] - request.span[0] > 2**18


def test_only_the_ranges_that_are_needed_are_fetched_side_by_side(server):
    assert list(jm.read(server.index)) == list(STORED)
    assert all(request.span[1] <= 2**18 for request in server.requests)
    both = threading.Barrier(2, timeout=20)
    server.fault = lambda request, reply: is_for_values(request) and (both.wait(), reply)[1]
    assert_loads(server.index)
    assert len(list(filter(is_for_values, server.requests))) == 2


def moved(reply, start, count):
    size = reply.headers["Content-Range"].rpartition("/")[2]
    marked = {"Content-Range": f"bytes {start}-{start + count - 1}/{size}"}
    return Reply(206, reply.headers | marked, reply.body[:count])


def test_a_short_read_is_continued(server):
    server.fault = lambda request, reply: (
        len(reply.body) > 100_001 and moved(reply, request.span[0], 100_001)
    )
    assert_loads(server.index)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda reply: Reply(503, {}), "answered 503"),
        (lambda reply: Reply(429, {"Retry-After": "3600"}), "a wait of 3,600 s"),
        (lambda reply: Reply(200, {}, b"<html>Please sign in</html>"), "not with that range"),
        (lambda reply: Reply(200, {}, reply.body), "not with that range"),
        (lambda reply: moved(reply, 1, len(reply.body)), "another range"),
        (lambda reply: reply._replace(body=reply.body[8:]), "another range"),
        (lambda reply: reply._replace(body=bytes(8) + reply.body), "another range"),
        (lambda reply: reply._replace(headers=reply.headers | {"ETag": "2"}), "changed"),
    ],
)
def test_a_wrong_answer_is_an_error(server, waits, fault, cause):
    server.fault = lambda request, reply: is_for_values(request) and fault(reply)
    with pytest.raises(jm.ReadError, match=f"of-00002.safetensors: .*{cause}"):
        jm.load(STORED, server.index)
    assert len(waits) <= 2 * 4


def test_a_change_is_seen_by_last_modified_alone(server, folder):
    tensor = open_path(server.index).tensors[0]
    os.utime(folder / "model-00001-of-00002.safetensors", (0, 0))
    with pytest.raises(jm.ReadError, match="changed"), tensor.open() as read:
        read(((0, 64), (0, 2048)), np.empty((64, 2048), "f4"))


@pytest.mark.parametrize(
    "refusal",
    [Reply(429, {"Retry-After": "7"}), Reply(503, {}), Reply(206, {"Content-Length": 9}, b"")],
)
@pytest.mark.parametrize("name", ["model", "model/model.safetensors.index.json"])
def test_any_request_may_fail_once(server, waits, refusal, name):
    seen = set()

    def fail_once(request, reply):
        is_new = request not in seen
        seen.add(request)
        return is_new and refusal

    server.fault = fail_once
    if refusal.status == 206:
        server.fault = lambda request, reply: request.span and fail_once(request, reply)
    assert_loads(f"{server.url}/{name}")
    assert min(waits) >= int(refusal.headers.get("Retry-After", 0))


@pytest.mark.parametrize("name", ["model", "model/model.safetensors.index.json"])
def test_a_query_goes_with_each_request_and_into_no_error(server, folder, name):
    query = "Credential=a%2Fb/c&Signature=SECRET%3D"
    url = f"{server.url}/{name}?{query}"
    server.fault = lambda request, _: (request[::2] != ("GET", query)) and Reply(403, {})
    assert_loads(url)
    server.fault = lambda request, _: Reply(302, {"Location": f"{request.path}?{query}"})
    with pytest.raises(jm.ReadError, match="TooManyRedirects") as caught:
        jm.read(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_lists_no_folder_gives_the_model_and_its_config(server, folder):
    (folder / "config.json").write_text("{}")
    server.fault = lambda request, _: request.span is None and Reply(403, {})
    for url in (server.index, f"{server.url}/model"):
        source = open_path(url)
        assert [source.read_beside(x) for x in ("config.json", "other.json")] == [b"{}", None]
        assert_loads(url)


SMALL = {f"t{index}": np.full(60, index, "f4") for index in range(200)}


def test_small_tensors_share_their_requests(server, in_memory, tmp_path, monkeypatch):
    jm.save(SMALL, tmp_path / "small")
    in_memory.put(str(tmp_path / "small"), "/model/small", recursive=True)
    calls = []
    for name in ("ls", "info", "cat_file"):
        call = getattr(type(in_memory), name)
        monkeypatch.setattr(
            type(in_memory), name, lambda *x, call=call, **y: (calls.append(x), call(*x, **y))[1]
        )
    for url, made in (("memory://model/small", calls), (f"{server.url}/small", server.requests)):
        loaded = jm.load(SMALL, url)
        assert all(np.array_equal(loaded[key], SMALL[key]) for key in SMALL)
        assert 0 < len(made) <= 10


def test_the_cache_of_blocks_is_bounded(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_CACHE_BYTES", 8)
    cache, content, fetched = blocks.BlockCache(4), bytes(range(14)), []

    def fetch(start, stop):
        fetched.append(start)
        return content[start:stop]

    for start, stop in ((1, 6), (0, 2), (9, 14), (3, 4)):
        assert cache.read("file", start, stop, fetch) == content[start:stop]
    assert fetched == [0, 4, 8, 12, 0]


def test_threads_take_turns_at_a_store_that_has_one_stream(folder, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        archive.add(folder, "model")
    kind, turn = fsspec.get_filesystem_class("tar"), threading.Lock()

    def alone(store, path, cat_file=kind.cat_file, **ends):
        assert turn.acquire(blocking=False)
        time.sleep(0.02)
        turn.release()
        return cat_file(store, path, **ends)

    monkeypatch.setattr(kind, "cat_file", alone)
    with (tmp_path / "model.tar").open("rb") as stream:
        monkeypatch.setitem(fsspec.config.conf, "tar", {"fo": stream})
        assert_loads("tar://model")


@pytest.mark.parametrize("changes", [False, True])
def test_reads_that_overlap_share_one_look_at_the_version(in_memory, monkeypatch, changes):
    tensor = open_path("memory://model/model-00001-of-00002.safetensors").tensors[0]
    looks, info = [], type(in_memory).info

    def watched(store, path, **options):
        looks.append(path)
        return info(store, path, **options) | ({"ETag": "new"} if changes else {})

    monkeypatch.setattr(type(in_memory), "info", watched)
    outcome = pytest.raises(jm.ReadError, match="changed") if changes else contextlib.nullcontext()
    # The stream that closes last has read nothing itself.
    with outcome, tensor.open():
        for _ in range(3):
            with tensor.open() as read:
                read(((0, 64), (0, 2048)), np.empty((64, 2048), "f4"))
    assert len(looks) == 1


def test_a_change_is_seen_in_a_store_that_remembers_its_files(in_memory, monkeypatch):
    kind, remembered, reads = type(in_memory), {}, []
    info, cat_file = kind.info, kind.cat_file

    def remembering(store, path, **options):
        return remembered.setdefault(path, info(store, path, **options) | {"ETag": len(reads) + 1})

    def overwritten(store, path, start=None, end=None):
        if end - start > 2**18:
            reads.append(path)
        return cat_file(store, path, start, end)

    monkeypatch.setattr(kind, "info", remembering)
    monkeypatch.setattr(kind, "cat_file", overwritten)
    monkeypatch.setattr(kind, "invalidate_cache", lambda _, path=None: remembered.pop(path, None))
    with pytest.raises(jm.ReadError, match="changed while it was being read"):
        jm.load({"a": STORED["a"]}, "memory://model/model-00001-of-00002.safetensors")
