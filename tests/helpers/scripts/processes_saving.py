"""One of several JAX processes that save: python processes_saving.py PORT INDEX FOLDER [COUNT]"""

import collections
import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from safetensors.numpy import load_file

import jaxmeta as jm
from jaxmeta._port.saving import writer

sys.path.append(str(Path(__file__).parents[2]))
from helpers.stores import object_store

address, index, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), Path(sys.argv[3])
count = int(sys.argv[4]) if len(sys.argv) > 4 else 2
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, count, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

random = np.random.default_rng(0)
STORED = {f"h.{layer}.w": random.random((12, 24), "f4") for layer in range(6)}
STORED |= {"odd": random.integers(99, size=(6, 3), dtype="i1"), "step": np.int64(7)}
RULES = [jm.Rule("h.{l}.w", "w", "o i -> l i o")]
mesh = Mesh(np.reshape(jax.devices(), (count, 2)), ("host", "chip"))

opened = collections.Counter()


def count_writers(event, arguments):
    is_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_for_writing and ".weights-" in str(arguments[0]):
        opened[str(arguments[0])] += 1


sys.addaudithook(count_writers)


def arrays_for(*spec):
    model = {
        "odd": jm.TensorMeta((6, 3), "int8", sharding=NamedSharding(mesh, P("host"))),
        "w": jm.TensorMeta((6, 24, 12), "float32", sharding=NamedSharding(mesh, P(*spec))),
    }
    return jm.load(model, STORED, rules=RULES, subset=True) | {"step": 7}


@contextlib.contextmanager
def in_small_parts():
    with (
        mock.patch("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", 500),
        mock.patch("jaxmeta._port.saving.schedule.MAX_WAVE_BYTES", 1500),
        mock.patch("jaxmeta._meta.processes.MAX_EXCHANGE_BYTES", 128 * count),
    ):
        yield


SPECS = [("host",), (None, "chip", "host"), (None, ("chip", "host")), ("chip",)]
cases = itertools.product(SPECS, [contextlib.nullcontext, in_small_parts], [2500, 10**6])
for number, (spec, sizes, max_file_bytes) in enumerate(cases):
    saved, arrays = folder / str(number), arrays_for(*spec)
    opened.clear()
    with sizes(), jax.set_mesh(mesh):
        jm.save(arrays, saved, rules=RULES, max_file_bytes=max_file_bytes)
    files, found = sorted(saved.glob("*.safetensors")), {}
    for file in files:
        found |= load_file(file)
    np.testing.assert_equal(found, STORED)
    # The files are dealt out, and each is opened once in all.
    assert list(opened.values()) == [1] * len(files[index::count]), opened

# An array may lie on the devices of just one process, as a stage of a pipeline does.
stages = arrays_for("host")
for process, devices in enumerate(mesh.devices):
    stage = NamedSharding(Mesh(devices, ("chip",)), P("chip"))
    stages[f"stage{process}"] = jax.make_array_from_callback(
        (12, 24), stage, STORED[f"h.{process}.w"].__getitem__, "float32"
    )
jm.save(stages, folder / "stages", rules=RULES)
found = load_file(folder / "stages" / "model.safetensors")
np.testing.assert_equal(found, STORED | {f"stage{n}": STORED[f"h.{n}.w"] for n in range(count)})

# A failure in any round, in any process, is raised in all, and leaves the old checkpoint.
options = {"rules": RULES, "max_file_bytes": 2500}
before = json.dumps(sorted(os.listdir(folder / "0")))
for process, failing_call in itertools.product(range(count), [1, 5]):
    calls, fill_box = itertools.count(1), writer.fill_box

    def failing(*arguments):
        if index == process and next(calls) == failing_call:  # noqa: B023
            raise OSError(28, "disk full")
        return fill_box(*arguments)  # noqa: B023

    with (
        in_small_parts(),
        mock.patch.object(writer, "fill_box", failing),
        pytest.raises(OSError, match="disk full"),
    ):
        jm.save(arrays_for(None, "host"), folder / "0", overwrite=True, **options)
jm.save(arrays_for("host"), folder / "last", rules=RULES)
assert json.dumps(sorted(os.listdir(folder / "0"))) == before

# Each process has a disk of its own. That matters only if it has a file to write.
own, arrays = folder / f"disk-{index}", arrays_for("host")
with pytest.raises(OSError, match="the processes do not share the folder"):
    jm.save(arrays, own, rules=RULES, max_file_bytes=2500)
assert not list(own.glob("*"))
jm.save(arrays, own, rules=RULES)
assert [file.name for file in own.glob("*")] == ["model.safetensors"] * (index == 0)

# A store's files appear when they are closed, and none may be left after a failure.
with contextlib.ExitStack() as stack:
    if index == 0:
        server = stack.enter_context(object_store())
    port = multihost_utils.broadcast_one_to_all(server.server_port if index == 0 else 0)
    url = f"bucket://{port}/run"
    for _ in range(2):
        jm.save(arrays, url, overwrite=True, **options)
    if index == 0:
        np.testing.assert_equal(jm.load(STORED, url, xp=np), STORED)
        kept = dict(server.objects)
        server.fault = lambda method, key: method == "PART" and "00003-of" in key and "before"
    with in_small_parts(), pytest.raises(OSError, match="a request failed"):
        jm.save(arrays, url, overwrite=True, **options)
    assert index or server.objects == kept
    multihost_utils.sync_global_devices("the store is no longer needed")
print("done")
