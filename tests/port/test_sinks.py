"""Saving to disks, mounts and stores: what is there wherever a save stops, and beside another."""

import concurrent.futures
import contextlib
import errno
import io
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers.paths import SCRIPTS
from helpers.processes import python_environment
from helpers.saves import (
    INDEX,
    SINGLE,
    arrays_of,
    files_in,
    loaded_version,
    save,
    version_for_transformers,
)

import jaxmeta as jm
from jaxmeta._files import headers
from jaxmeta._port.saving import commit, disk_sink, locking
from jaxmeta._port.saving.like import Like

fsspec = pytest.importorskip("fsspec")
stores = pytest.importorskip("helpers.stores")

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork, links or flock")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(locking, "POLL_SECONDS", 0.001)
    with stores.object_store() as server:
        yield server


@pytest.fixture
def memory(monkeypatch):
    system = fsspec.filesystem("memory")
    monkeypatch.setattr(type(system), "store", {})
    monkeypatch.setattr(type(system), "pseudo_dirs", [""])
    return system


@pytest.fixture(params=["disk", "memory", "copying"])
def place(request, tmp_path, server, memory):
    """The address of a folder that does not exist yet."""
    roots = {"disk": tmp_path, "memory": "memory://runs", "copying": url_of(server, "copying")}
    return f"{roots[request.param]}/run[1]"


def url_of(server, scheme):
    return f"{scheme}://{server.server_port}/run"


def names_at(address):
    system, path = fsspec.core.url_to_fs(address)
    return sorted(name.rpartition("/")[2] for name in system.ls(path, detail=False))


def objects_in(server):
    return {key.removeprefix("run/"): data for key, (data, _) in server.objects.items()}


def before_the_commit(monkeypatch, action):
    """Has the next save do this when its files are written."""
    finish = commit.Commit.finish

    def interrupted(*arguments):
        monkeypatch.setattr(commit.Commit, "finish", finish)
        action()
        finish(*arguments)

    monkeypatch.setattr(commit.Commit, "finish", interrupted)


@pytest.mark.parametrize(("old", "new"), list(itertools.product([1, 3], [1, 2, 3])))
def test_any_place_is_saved_to_and_replaced_only_when_asked(place, old, new):
    save(1, place, old)
    assert names_at(place) == {1: [SINGLE], 3: [*SHARDS, INDEX]}[old]
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(2, place, new)
    assert loaded_version(place) == 1
    save(2, place, new, overwrite=True)
    assert (loaded_version(place), len(names_at(place))) == (2, new + (new > 1))


def test_one_file_at_any_place(place):
    for version, name in itertools.product([1, 2], ["x.safetensors", "y" * 240 + ".safetensors"]):
        save(version, f"{place}/{name}", 3, overwrite=True)
        assert loaded_version(f"{place}/{name}") == version
    assert len(names_at(place)) == 2


@pytest.mark.parametrize(
    "url", ["memory://x.safetensors", "memory://", "simplecache::memory://run"]
)
def test_a_stores_root_and_a_chained_url(memory, url):
    for version in (1, 2):
        save(version, url, 2, overwrite=True)
    assert loaded_version(url.rpartition("::")[2]) == 2


def test_a_lock_from_another_host_is_waited_for_and_then_broken(tmp_path, monkeypatch):
    lock, waits = tmp_path / ".model.saving.lock", []
    lock.write_text("elsewhere\n1")
    monkeypatch.setattr(locking.time, "sleep", waits.append)
    monkeypatch.setattr(locking.time, "monotonic", lambda: sum(waits))
    save(1, tmp_path)
    assert (round(sum(waits)), names_at(tmp_path)) == (locking.STALE_SECONDS, [SINGLE])


def test_a_file_url_is_a_disk(tmp_path):
    for version in (1, 2):
        save(version, f"file://{tmp_path}/new", 3, overwrite=True)
    assert sorted(os.listdir(tmp_path / "new")) == [*SHARDS, INDEX]


def test_what_cannot_be_written_is_a_clear_error(memory, monkeypatch):
    class ReadOnly(fsspec.AbstractFileSystem):
        protocol = "readonly"

        def ls(self, path, **_):
            raise FileNotFoundError(path)

        def _open(self, *_, **__):
            raise NotImplementedError

    fsspec.register_implementation("readonly", ReadOnly, clobber=True)
    memory.pipe_file("/notes", b"mine")
    memory.pipe_file(f"/odd/{SINGLE}/inner", b"mine")
    for path, cause in [
        ("memory://odd", f"{SINGLE} is a folder"),
        ("readonly://run", "cannot write readonly://run: fsspec cannot write"),
        ("unheard-of://run", "cannot write unheard-of://run"),
        ("http://127.0.0.1:1/run?secret", r"run\?\.\.\.'; save to a disk"),
        (pathlib.Path("memory://run"), "a URL is a str"),
        ("memory://notes", "is a file"),
    ]:
        with pytest.raises(jm.MetaError, match=cause):
            save(1, path)


@pytest.mark.parametrize("old", [1, 2])
def test_a_store_that_cannot_copy_refuses_to_put_one_file_over_weights(server, old):
    url = url_of(server, "bucket")
    save(1, url, old)
    before = objects_in(server)
    with pytest.raises(jm.MetaError, match="neither move nor copy.*first remove model"):
        save(2, url, overwrite=True)
    assert objects_in(server) == before
    save(2, url, 3, overwrite=True)
    assert loaded_version(url) == 2


@pytest.mark.parametrize(
    ("scheme", "old", "new", "fault"),
    [
        ("copying", 1, 1, "before"),
        ("copying", 2, 1, "from then on"),
        ("copying", 2, 2, "after"),
        ("bucket", 0, 1, "before"),
        ("bucket", 0, 2, "from then on"),
        ("bucket", 1, 2, "after"),
    ],
)
def test_a_failure_of_any_request_leaves_one_whole_checkpoint(
    server, monkeypatch, scheme, old, new, fault
):
    monkeypatch.setattr(locking, "STALE_SECONDS", 0)
    url, versions = url_of(server, scheme), set()
    if old:
        save(1, url, old)
    start = dict(server.objects)
    for step in itertools.count():
        server.objects, requests = dict(start), itertools.count()

        def fail(method, _, step=step, requests=requests):
            if fault != "before" and method in ("GET", "LIST"):
                return None  # It changes nothing, so it has no "after".
            number = next(requests)
            if fault == "from then on":
                return number >= step and "before"
            return number == step and fault

        server.fault, error = fail, None
        try:
            save(2, url, new, overwrite=True)
        except jm.MetaError as caught:
            error = caught
        server.fault = lambda *_: None
        if next(requests) <= step:
            break
        version = version_for_transformers(objects_in(server))
        assert version == 2 or isinstance(error, OSError)
        if old or version:
            assert loaded_version(url) == version
        versions.add(version)
        if fault != "before":
            save(3, url, new, overwrite=version is not None)
            assert len(server.objects) == new + (new > 1), server.objects.keys()
    assert versions == {1 if old else None, 2}


def test_a_file_that_is_written_in_place_keeps_other_saves_out(server, monkeypatch):
    url = url_of(server, "bucket")

    def second_save():
        with pytest.raises(OSError, match="another save.*remove that file and .model.saving"):
            save(2, url, 2, overwrite=True)

    before_the_commit(monkeypatch, second_save)
    save(1, url)
    assert (loaded_version(url), names_at(url)) == (1, [SINGLE])


@posix_only
def test_a_kill_or_a_failure_at_any_step_leaves_one_whole_checkpoint(run_python, tmp_path):
    counts = json.loads(
        run_python(SCRIPTS / "interrupted_saves.py", tmp_path, JAX_PLATFORMS="none")
    )
    assert len(counts) == 12
    assert all(found["old"] and found["new"] for found in counts.values())


FULL_DISK = """
import errno, os, sys, numpy as np, jaxmeta as jm
folder, old = sys.argv[1], {name: np.ones(2**16, "f4") for name in "ab"}
try:
    jm.save({name: old["a"] for name in "abcd"}, folder, max_file_bytes=1)
except jm.MetaError as error:
    print(error.errno, os.listdir(folder))
jm.save(old, folder, max_file_bytes=1)
names = sorted(os.listdir(folder))
for limit in (1, 10**9):
    try:
        jm.save({key: 2 * old[key] for key in old}, folder, max_file_bytes=limit, overwrite=True)
    except jm.MetaError as error:
        total = jm.load(old, folder, xp=np)["b"].sum()
        print(error.errno, total, sorted(os.listdir(folder)) == names)
# What a killed save wrote may have filled the disk.
with open(f"{folder}/.model.saving.0a1b2c3d.weights-0", "wb", buffering=0) as file:
    file.write(bytes(2**20))
jm.save({"w": np.ones(2)}, folder, overwrite=True)
assert os.listdir(folder) == ["model.safetensors"]
"""


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    mount = 'mount -t tmpfs -o size=900k none "$0" && "$@"'
    mounted = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
    if (
        sys.platform != "linux"
        or subprocess.run([*mounted, "true"], capture_output=True).returncode
    ):
        pytest.skip("a small disk cannot be mounted here")
    output = subprocess.check_output(
        [*mounted, sys.executable, "-c", FULL_DISK, tmp_path], env=python_environment(), text=True
    )
    assert output.splitlines() == [f"{errno.ENOSPC} []", *[f"{errno.ENOSPC} 65536.0 True"] * 2]


@posix_only
@pytest.mark.parametrize(("old", "new"), list(itertools.product([0, 1, 3], [1, 3])))
def test_files_and_folders_reach_the_disk_in_time(tmp_path, monkeypatch, old, new):
    folder = tmp_path / "runs" / "first"
    if old:
        save(1, folder, old)
    flushed, replace, unlink = set(), os.replace, os.unlink

    def watched_replace(source, target):
        assert os.stat(source).st_ino in flushed
        replace(source, target)
        flushed.discard(folder.stat().st_ino)

    def watched_unlink(path):
        assert not str(path).endswith((".safetensors", INDEX)) or folder.stat().st_ino in flushed
        unlink(path)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", watched_replace)
    monkeypatch.setattr(os, "unlink", watched_unlink)
    save(2, folder, new, overwrite=True)
    made = [] if old else [tmp_path, folder.parent]
    assert {path.stat().st_ino for path in [*made, folder, *folder.iterdir()]} <= flushed


@posix_only
def test_a_mount_needs_no_link_chmod_lock_seek_or_reading_back(tmp_path, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    class Upload(io.FileIO):
        """As on gcsfuse, it is written in order. It also takes only a few bytes at a time."""

        seek = truncate = unsupported

        def write(self, data):
            return super().write(data[:7])

    opened, open_path = [], pathlib.Path.open

    def open_on_mount(path, mode="r", *arguments, **options):
        if mode != "xb":
            assert "weights" not in path.name
            return open_path(path, mode, *arguments, **options)
        opened.append(path.name)
        return io.BufferedWriter(Upload(path, mode))

    monkeypatch.setattr(pathlib.Path, "open", open_on_mount)
    for name in ("os.link", "os.chmod", "os.ftruncate", "os.posix_fadvise", "fcntl.flock"):
        monkeypatch.setattr(name, unsupported, raising=False)
    monkeypatch.setattr(disk_sink, "WRITE_BACK_BYTES", 8)
    for version, files in enumerate([3, 3, 2, 1, 1, 3]):
        opened.clear()
        save(version, tmp_path, files, overwrite=True)
        assert loaded_version(tmp_path) == version_for_transformers(files_in(tmp_path)) == version
        assert len(os.listdir(tmp_path)) == files + (files > 1)
        assert sum("weights" in name for name in opened) == files


@posix_only
def test_a_disk_refuses_a_second_save_at_once(tmp_path, monkeypatch):
    def second_save():
        with pytest.raises(jm.MetaError, match="another save is writing it"):
            save(2, tmp_path, 2, overwrite=True)
        save(3, tmp_path / "other.safetensors")

    before_the_commit(monkeypatch, second_save)
    save(1, tmp_path, 3)
    assert names_at(tmp_path) == [*SHARDS, INDEX, "other.safetensors"]
    assert loaded_version(tmp_path) == 1


@posix_only
@pytest.mark.parametrize(("first", "second"), list(itertools.product([1, 3], repeat=2)))
def test_without_a_lasting_lock_the_overtaken_save_gives_up(place, monkeypatch, first, second):
    # Each host has its own locks on gcsfuse.
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    before_the_commit(monkeypatch, lambda: save(2, place, second))
    with pytest.raises(jm.MetaError, match="another save to it began"):
        save(1, place, first)
    assert (loaded_version(place), len(names_at(place))) == (2, second + (second > 1))


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_racing_threads_one_that_succeeds_is_whole(place, overwrite, monkeypatch):
    # A disk then stands for a mount that several hosts have.
    monkeypatch.setattr(disk_sink.DiskSink, "reserve", lambda *_: contextlib.nullcontext(False))
    for race in range(4):
        folder, start = f"{place}/{race}", threading.Barrier(3)

        def run(files, folder=folder, start=start):
            start.wait()
            try:
                save(files, folder, files, overwrite=overwrite)
            except jm.MetaError:
                return None
            return files

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            winners = set(pool.map(run, [1, 2, 3])) - {None}
        files = loaded_version(folder)
        assert files in winners
        assert overwrite or len(winners) == 1
        assert len(names_at(folder)) == files + (files > 1)


@posix_only
def test_of_racing_processes_one_that_succeeds_is_whole(run_python, tmp_path, server):
    script = SCRIPTS / "racing_saves.py"
    output = run_python(script, tmp_path, url_of(server, "copying"), JAX_PLATFORMS="none")
    assert output == "done\n"


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("shard", SHARDS)
def test_a_load_whose_shards_are_replaced_under_it_is_refused(tmp_path, monkeypatch, shard, scheme):
    save(1, tmp_path, 3)
    os.utime(tmp_path / INDEX, (0, 0))
    read_header = headers.read_header

    def overtaken(folder, name, options):
        if name == shard:
            save(2, tmp_path, 3, overwrite=True)
        return read_header(folder, name, options)

    monkeypatch.setattr(headers, "MAX_REQUESTS", 1)
    monkeypatch.setattr(headers, "read_header", overtaken)
    with pytest.raises(jm.ReadError, match="changed while"):
        loaded_version(f"{scheme}{tmp_path}")


@pytest.mark.parametrize("stem", ["model", "mine"])
@pytest.mark.parametrize(("old", "new"), [(1, 3), (3, 1), (3, 3), ("no index", 3)])
def test_a_load_at_any_step_of_an_overwrite_is_of_one_save(tmp_path, monkeypatch, old, new, stem):
    save(1, tmp_path, 1 if old == 1 else 3, name=stem)
    if old == "no index":
        (tmp_path / f"{stem}.safetensors.index.json").unlink()
    seen = []
    for name in ("replace", "link", "unlink"):
        call = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *x, call=call: (call(*x), seen.append(loaded_version(tmp_path)))
        )
    save(2, tmp_path, new, name=stem, overwrite=True)
    assert (seen == sorted(seen), set(seen)) == (True, {1, 2})


def test_unfinished_shards_do_not_hide_a_model_in_another_format(tmp_path, monkeypatch):
    np.savez(tmp_path / "model.npz", **arrays_of(1))
    seen, replace = [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda *x: (replace(*x), seen.append(loaded_version(tmp_path)))
    )
    save(2, tmp_path, 3)
    assert seen == [1] * (len(seen) - 1) + [2]


def test_what_an_earlier_release_left_midway_loads_and_is_cleared(tmp_path):
    save(1, tmp_path, 3)
    for staging in (".model.saving-0a1b2c3d", ".model.saving-99999999"):
        save(2, tmp_path / staging, 3)
    shards = {key: f"{staging}/{shard}" for key, shard in zip("abc", SHARDS, strict=True)}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))
    shutil.copy(tmp_path / shards["a"], tmp_path)
    with pytest.raises(jm.MetaError, match="diverged"):
        jm.save({"a.b": 1, "a": {"b": 2}}, tmp_path, overwrite=True)
    assert loaded_version(tmp_path) == 2
    save(3, tmp_path, 3, overwrite=True)
    assert (names_at(tmp_path), loaded_version(tmp_path)) == ([*SHARDS, INDEX], 3)


@pytest.mark.parametrize("journal", ["", "[]", '{"written": ["notes", "../x.safetensors", 3]}'])
def test_a_damaged_journal_has_no_other_file_removed(tmp_path, journal):
    save(1, tmp_path / "x.safetensors")
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "notes").write_text("mine")
    (folder / ".model.saving").write_text(journal)
    save(2, folder)
    assert sorted(files_in(tmp_path)) == [f"run/{SINGLE}", "run/notes", "x.safetensors"]


def test_small_files_come_before_the_weights_unless_they_replace_others(place, monkeypatch):
    def save_with(version, beside, **options):
        like = Like(beside=beside)
        monkeypatch.setattr("jaxmeta._port.saving.save.open_like", lambda *_: like)
        save(version, place, **options)

    system, path = fsspec.core.url_to_fs(place)
    save_with(1, {"config.json": b"1", "same.txt": b"", "deep/vocab.txt": b"1"})
    assert system.cat_file(f"{path}/deep/vocab.txt") == b"1"
    beside = {"config.json": b"2", "same.txt": b"", "new.txt": b"2"}
    with pytest.raises(FileExistsError, match="config.json exists"):
        save_with(2, beside, name="other", rules=[jm.Rule("other.{x}", "{x}")])
    assert names_at(place) == ["config.json", "deep", SINGLE, "same.txt"]

    puts, put = {}, commit.Commit._put
    monkeypatch.setattr(
        commit.Commit,
        "_put",
        lambda self, name, data: (
            puts.update({name: loaded_version(place)}),
            put(self, name, data),
        ),
    )
    save_with(2, beside, overwrite=True)
    assert puts == {".model.saving": 1, "new.txt": 1, "config.json": 2}
    assert system.cat_file(f"{path}/config.json") == b"2"
