"""The memory that loaded arrays take, and how shards that are split by columns share it."""

import json
import mmap
import sys

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta._port.moving import loader

# Each array is smaller than a large page, so that neighbours share one.
ARRAY_BYTES, COUNT = 3 * 2**19, 64
MEASURING = """
import gc, json, mmap, pathlib, re, sys, time, weakref
import jax, numpy as np
import jaxmeta as jm

def memory(field):
    gc.collect()  # JAX lets go of the host's arrays at a collection, or at its next call.
    return 1024 * int(re.search(field + r":\\s*(\\d+)", status.read_text())[1])

# A step's result comes from malloc, whose own pages would blur what a donation gives back.
mappings, map_pages = weakref.WeakSet(), mmap.mmap

def counting(*arguments):
    mappings.add(pages := map_pages(*arguments))
    return pages

def mapped(at_most=float("inf")):
    # JAX's own threads may hold an array for a moment after its result is ready.
    for _ in range(100):
        gc.collect()
        if sum(map(len, mappings)) <= at_most:
            break
        time.sleep(0.02)
    return sum(map(len, mappings))

mmap.mmap = counting
status = pathlib.Path("/proc/self/status")
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
places = [jax.devices("cpu")[0]]
places += [jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P(None, "x"))]
model = jm.read(sys.argv[1])
step = jax.jit(lambda x: x + 1, donate_argnums=0)
figures = []
for place in places:
    # This first call starts the threads, and compiles.
    step(jm.load(model, sys.argv[1], device=place)["w0"]).block_until_ready()
    start = memory("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    arrays = list(jm.load(model, sys.argv[1], device=place).items())
    peak, loaded = memory("VmHWM"), memory("VmRSS")
    arrays[10][1].delete()
    deleted, before = memory("VmRSS"), mapped()
    step(arrays[20][1]).block_until_ready().delete()
    after = mapped(at_most=before - arrays[20][1].nbytes)
    assert arrays[20][1].is_deleted()
    for key, array in arrays:
        assert array.is_deleted() or (np.asarray(array) == int(key[1:])).all()
    figures.append([peak - start, loaded - deleted, before - after])
    del arrays, array
print(json.dumps(figures))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_load_takes_its_results_memory_and_each_array_gives_its_own_back(tmp_path, run_python):
    stored = {f"w{n}": np.full((384, 1024), n, "f4") for n in range(COUNT)}
    jm.save(stored, tmp_path)
    figures = json.loads(run_python("-c", MEASURING, tmp_path, JAX_PLATFORMS="cpu"))
    assert len(figures) == 3
    for peak, freed_by_deleting, freed_by_donating in figures:
        assert 0.9 < peak / (COUNT * ARRAY_BYTES) < 1.1
        assert 0.8 < freed_by_deleting / ARRAY_BYTES < 1.2
        assert freed_by_donating == ARRAY_BYTES


@pytest.mark.parametrize("system", ["not Linux", "no large pages"])
def test_a_load_needs_no_large_pages(monkeypatch, system):
    if system == "not Linux":
        monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    else:
        monkeypatch.setattr(mmap, "MADV_HUGEPAGE", -1, raising=False)
    stored = np.arange(2**16, dtype="f4")
    model = {"w": jm.TensorMeta((2**17,), "f32")}
    loaded = jm.load(model, {"w": stored}, rules=[jm.Rule("w", "w", "n -> (n + _)")])
    np.testing.assert_array_equal(loaded["w"], np.pad(stored, (0, 2**16)))


W = np.arange(16 * 24, dtype="i4").reshape(16, 24)
PADDED = np.pad(W.T, [(0, 0), (0, 8)])


@pytest.mark.parametrize(
    ("pattern", "sizes", "expected", "copies"),
    [
        ("a b -> a b", {}, W, 1),
        ("a b -> b a", {}, W.T, 1),
        ("a (k h) -> a (h k)", {"k": 3}, W.reshape(16, 3, 8).swapaxes(1, 2).reshape(W.shape), 1),
        ("a b -> a (r b)", {"r": 4}, np.tile(W, 4), 1),
        # In these the shards' edges cut through the outermost axis, or it ends before they do.
        ("a (k h) -> a (h k)", {"h": 2}, W.reshape(16, 12, 2).swapaxes(1, 2).reshape(W.shape), 4),
        ("a b -> b (a + _)", {}, PADDED, 3),
    ],
)
def test_shards_by_columns_are_filled_by_one_copy_where_they_can_be(
    monkeypatch, pattern, sizes, expected, copies
):
    made, transfer = [], loader.transfer
    monkeypatch.setattr(loader, "transfer", lambda *x, **y: made.append(transfer(*x, **y)))
    sharding = NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",)), P(None, "x"))
    model = {"w": jm.TensorMeta(expected.shape, "int32", sharding=sharding)}
    loaded = jm.load(model, {"w": W}, rules=[jm.Rule("w", "w", pattern, sizes=sizes)])["w"]
    np.testing.assert_array_equal(loaded, expected)
    assert loaded.sharding == sharding
    assert len(made) == copies
