import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from models import LIBRARIES, train_state

import jaxmeta as jm
from jaxmeta import TensorMeta

ocp = pytest.importorskip("orbax.checkpoint")


def save(folder, state):
    ocp.PyTreeCheckpointer().save(folder, state)
    return folder


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_saved_state_agrees_with_itself_and_restores(library, tmp_path):
    state = train_state(library)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        stored = jm.read(tmp_path / "state")
        restored = checkpointer.restore(tmp_path / "state", jm.abstract(jm.describe(state)))
    assert not jm.diff(state, stored, ignore=["sharding"])
    assert not jm.diff(stored, state, ignore=["sharding"])
    assert list(stored["params"]) == sorted(jm.describe(state["params"]))
    assert not jm.diff(state, restored)
    assert all(map(np.array_equal, *(jax.tree.leaves(x["params"]) for x in (state, restored))))


def test_what_differs_is_listed(tmp_path):
    stored = jm.read(
        save(tmp_path / "c", {"a": [jnp.ones(2, "int32"), jnp.ones(2)], "b": jnp.ones(1)})
    )
    model = {"a": [jnp.ones(2)], "b": jnp.ones(1), "c": jnp.ones(1)}
    assert [m[:2] for m in jm.diff(model, stored)] == [
        ("a/0", "dtype"),
        ("c", "missing"),
        ("a/1", "extra"),
    ]


def test_python_scalars_and_a_key_called_value(tmp_path, x64):
    state = {
        "step": 3,
        "tokens": 2**40,
        "rate": 0.1,
        "on": True,
        "tag": "x",
        "v": {"value": np.ones(1)},
    }
    stored = jm.read(save(tmp_path / "c", state))
    assert stored["step"] == jm.describe(3, name="step")
    assert not jm.diff(state, stored)


def test_shardings_come_back_on_an_abstract_mesh_with_no_backend(tmp_path, mesh, run_python):
    sharding = NamedSharding(mesh, P(("data", "model"), None))
    folder = save(tmp_path / "c", {"w": jm.zeros(TensorMeta((8, 2), "bf16", sharding=sharding))})
    text = run_python("-m", "jaxmeta", "show", folder, "--json", JAX_PLATFORMS="none")
    abstract = NamedSharding(mesh.abstract_mesh, sharding.spec)
    found = jm.from_json(text)["w"].sharding
    assert (found.spec, found.mesh.shape, found.mesh.axis_types) == (
        P(("data", "model")),
        abstract.mesh.shape,
        mesh.axis_types,
    )


def test_a_managers_root_gives_its_latest_finished_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (9, 10, 11):
            items = {
                "state": ocp.args.StandardSave({"w": jnp.ones(step)}),
                "notes": ocp.args.JsonSave({}),
            }
            manager.save(step, args=ocp.args.Composite(**items))
    np.savez("run/stats.npz", loss=1.0)
    shutil.copytree("run/11", "run/12.orbax-checkpoint-tmp")
    record = tmp_path / "run/11/_CHECKPOINT_METADATA"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    assert [jm.read(path)["w"].size for path in ("run", "run/9", "run/9/state")] == [10, 9, 9]
    for path in ("run/11", "run/12.orbax-checkpoint-tmp"):
        with pytest.raises(jm.ReadError, match="not finished"):
            jm.read(path)
    shutil.copytree("run/9/state", "run/9/other")
    assert list(jm.read("run/9")) == ["other/w", "state/w"]


@pytest.mark.parametrize("name", ["_METADATA", "manifest.ocdbt", "_sharding"])
def test_a_damaged_checkpoint_is_a_read_error(tmp_path, name):
    file = save(tmp_path / "damaged", {"w": jnp.ones(2)}) / name
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(jm.ReadError, match="damaged"):
        jm.read(file.parent)
