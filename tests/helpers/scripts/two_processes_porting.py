"""One of two JAX processes that load and save: python two_processes_porting.py PORT INDEX FOLDER"""

import os
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh
from safetensors.numpy import load_file

import jaxmeta as jm
from jaxmeta._files import raw
from jaxmeta._meta.processes import Team

address, index, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), Path(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

SOURCE = folder / "source.safetensors"
STORED = load_file(SOURCE)
WHOLE = np.stack([STORED[f"h.{layer}.w"].T for layer in range(4)])
RULES = [jm.Rule("h.{l}.w", "w", "o i -> l i o")]


def metas(mesh, *spec):
    return {"w": jm.TensorMeta(WHOLE.shape, WHOLE.dtype, sharding=NamedSharding(mesh, P(*spec)))}


def in_one_process(process, target, error):
    """A context in which `target` fails in only one of the two."""
    return mock.patch(target, side_effect=error) if index == process else mock.patch.dict({})


for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("host", "chip"), axis_types=(axis_type,) * 2)
    # The stored tensors' rows are short, so a process that has a part of each reads them whole.
    for spec, share in [
        (("host",), 1 / 2),
        ((None, "chip", "host"), 1 / 2),
        ((None, None, ("chip", "host")), 1 / 2),
        ((None, "host"), 1),
        (("chip",), 1),
    ]:
        with mock.patch.object(raw, "read_exactly", wraps=raw.read_exactly) as reads:
            arrays = jm.load(metas(mesh, *spec), SOURCE, rules=RULES)
        assert sum(call.args[2].nbytes for call in reads.call_args_list) == share * WHOLE.nbytes
        assert jm.describe(arrays) == jm.TreeMeta(metas(mesh, *spec))
        for shard in arrays["w"].addressable_shards:
            np.testing.assert_array_equal(shard.data, WHOLE[shard.index])
        jm.save(
            arrays | {"step": 7},
            folder / "saved",
            rules=RULES,
            max_file_bytes=2**16,
            overwrite=True,
        )
        np.testing.assert_equal(
            jm.load(STORED | {"step": 0}, folder / "saved", xp=np), STORED | {"step": 7}
        )

# Two new layers and a new head, from each kind of `init`.
GROWN = np.concatenate([WHOLE, np.full((2, *WHOLE.shape[1:]), 3, "f4")])
GROWING = [jm.Rule("h.{l}.w", "w", "o i -> (l + _) i o", grow=True), jm.Rule(None, "head")]
meta = jm.TensorMeta(GROWN.shape, "f32", sharding=NamedSharding(mesh, P(None, "host", "chip")))
grown_model = {"w": meta, "head": meta.replace(dtype="float16")}
on_other_shards = jm.full(meta.replace(sharding=NamedSharding(mesh, P("host"))), 3)
for init in (
    3,
    {"w": np.full_like(GROWN, 3), "head": np.full_like(GROWN, 3)},
    {"w": on_other_shards, "head": on_other_shards},
    lambda: dict.fromkeys(grown_model, jax.numpy.full(GROWN.shape, 3.0)),
):
    arrays = jm.load(grown_model, SOURCE, rules=GROWING, init=init)
    assert jm.describe(arrays) == jm.TreeMeta(grown_model)
    for shard, head in zip(*(arrays[x].addressable_shards for x in ("w", "head")), strict=True):
        np.testing.assert_array_equal(shard.data, GROWN[shard.index])
        np.testing.assert_array_equal(head.data, 3)
jm.save(arrays, folder / "grown", rules=GROWING, like=jm.read(SOURCE))
np.testing.assert_array_equal(jm.load(jm.read(folder / "grown"), folder / "grown")["h"][5]["w"], 3)
with pytest.raises(jm.MetaError, match="beyond float16"):
    jm.load(grown_model, SOURCE, rules=GROWING, init=1e9 * index)

before = sorted(os.listdir(folder / "saved"))
model = metas(mesh, None, "host")
arrays = jm.load(model, SOURCE, rules=RULES)

for process in range(2):
    with pytest.raises(jm.ReadError, match="absent.safetensors"):
        jm.load(model, folder / "absent.safetensors" if index == process else SOURCE, rules=RULES)
    with (
        in_one_process(process, "jaxmeta._files.raw.read_exactly", OSError(5, "bad sector")),
        pytest.raises(jm.ReadError, match="bad sector"),
    ):
        jm.load(model, SOURCE, rules=RULES)

# Metas that have no sharding are replicated over the current mesh, and so span both processes.
with jax.set_mesh(mesh), pytest.raises(jm.ReadError, match="absent.safetensors"):
    jm.load(jm.describe(STORED), folder / "absent.safetensors" if index else SOURCE)

# A first exchange soon gives up waiting, so it must come before the planning, which may be slow.
with mock.patch.object(Team, "_gather", autospec=True, side_effect=Team._gather) as exchanges:
    exchanges_before_planning = []

    def rules_when_asked():
        exchanges_before_planning.append(exchanges.call_count)
        yield from RULES

    jm.load(model, SOURCE, rules=rules_when_asked())
assert exchanges_before_planning == [1]

with pytest.raises(jm.MetaError, match="overwrite=True"):
    jm.save(arrays, folder / "saved", rules=RULES)
with pytest.raises(jm.MetaError, match="different tensors"):
    jm.save(arrays, folder / "saved", rules=RULES * index, overwrite=True)
with pytest.raises(jm.MetaError, match="different values for step"):
    jm.save(arrays | {"step": index}, folder / "saved", overwrite=True)
with pytest.raises(jm.MetaError, match="other processes hold"):
    jm.load(metas(mesh, "host"), arrays)

# Each process holds one of the two copies.
halves = jm.TensorMeta((2, 4), "float32", sharding=NamedSharding(mesh, P("host")))
repeated = [jm.Rule("k", "k", "d -> 2 d")]
with pytest.raises(jm.MetaError, match="diverged"):
    jm.save({"k": jm.from_data(halves, range(8))}, folder / "saved", rules=repeated, overwrite=True)
jm.save({"k": jm.ones(halves)}, folder / "repeated", rules=repeated)
assert sorted(os.listdir(folder / "saved")) == before

# What one process holds whole, it saves and loads without the other.
if index == 1:
    jm.save({"own": jax.numpy.ones(2)}, folder / "own")
    assert jm.load(jm.read(folder / "own"), folder / "own")["own"].sum() == 2
print("done")
