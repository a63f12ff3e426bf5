import gc
import json
import shutil
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import LIBRARIES, train_state
from helpers.servers import files_in, serving
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import TensorMeta
from jaxmeta._files.opening import open_path
from jaxmeta._files.places.store import Store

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


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """A manager's step with two items, one of them too large to be held in the tree of keys."""
    root = tmp_path_factory.mktemp("run")
    weights = {"w": np.random.default_rng(0).normal(size=(64, 64)).astype("float32")}
    with ocp.CheckpointManager(root) as manager:
        items = {"params": weights, "opt": {"n": np.ones(1, "int8")}}
        manager.save(
            1, args=ocp.args.Composite(**{k: ocp.args.StandardSave(x) for k, x in items.items()})
        )
    return root / "1"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["9", "10", "backup_20240101"], "10"),
        (["checkpoint_-5", "checkpoint_0.5", "checkpoint_1e-05", "best_7"], "checkpoint_0.5"),
        (["step_0009", "step_0010"], "step_0010"),
        (["9", "10", "10.1"], "10"),
        (["20240101", "ckpt_10"], None),
        (["actor", "critic_1", "critic_2"], None),
        (["actor_100", "critic_100"], None),
        (["010", "10"], None),
        (["5", "checkpoint_9"], None),
    ],
)
def test_a_root_gives_the_step_that_its_tool_would_or_lists_the_choices(
    step, tmp_path, names, chosen
):
    for name in names:
        shutil.copytree(step if name == chosen else step / "opt", tmp_path / name)
    if chosen:
        assert list(jm.read(tmp_path)) == ["opt/n", "params/w"]
        return
    with pytest.raises(jm.ReadError, match=", ".join(names)):
        jm.read(tmp_path)


@pytest.mark.parametrize("names", [["actor", "critic1", "critic2"], ["ema_0.999", "params"]])
def test_items_whose_names_end_in_digits_are_no_steps(step, tmp_path, names):
    for name in names:
        shutil.copytree(step / "opt", tmp_path / name)
    assert list(jm.read(tmp_path)) == [f"{name}/n" for name in names]


def test_an_export_does_not_hide_the_steps(step, tmp_path):
    shutil.copytree(step, tmp_path / "1")
    jm.save({"w": np.ones(1)}, tmp_path / "export.safetensors")
    with pytest.raises(jm.ReadError, match="1, export.safetensors"):
        jm.read(tmp_path)


@pytest.mark.parametrize("lost", ["params", "params/_METADATA", "params/ocdbt.process_0", "*"])
def test_a_step_that_has_lost_a_part_is_refused(step, tmp_path, lost):
    for name in "12":
        shutil.copytree(step, tmp_path / name)
    for path in (tmp_path / "2").glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in (tmp_path, tmp_path / "2", tmp_path / "2/params"):
        with pytest.raises(jm.ReadError):
            jm.read(path)


def test_an_item_of_an_unfinished_step_is_refused(step, tmp_path):
    shutil.copytree(step, tmp_path / "2.orbax-checkpoint-tmp-17")
    (tmp_path / "link").symlink_to(tmp_path / "2.orbax-checkpoint-tmp-17/params")
    for path in (tmp_path / "link", tmp_path):
        with pytest.raises(jm.ReadError, match="finished"):
            jm.read(path)


@pytest.mark.parametrize(("use_ocdbt", "use_zarr3"), [(True, False), (True, True), (False, False)])
def test_it_loads_into_other_shards(tmp_path, auto_mesh, monkeypatch, use_ocdbt, use_zarr3):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", 64)
    values = np.arange(128).reshape(16, 8).astype(jnp.bfloat16)
    state = {"w": jax.device_put(values, NamedSharding(auto_mesh, P("data", "model")))}
    state |= {"l": [{"a.b": np.int8([1, 2])}], "step": 2**40, "key": jax.random.key(3)}
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    ocp.Checkpointer(handler).save(tmp_path / "c", state)
    turned = TensorMeta((8, 16), "f32", sharding=NamedSharding(auto_mesh, P("data")))
    loaded = jm.load(state | {"w": turned}, tmp_path / "c", rules=[jm.Rule("w", "w", "a b -> b a")])
    assert np.array_equal(loaded["w"], values.T)
    assert (loaded["l"][0]["a.b"].tolist(), loaded["step"]) == ([1, 2], 2**40)
    assert loaded["key"] == state["key"]
    if not use_ocdbt:
        (tmp_path / "c/w/1.1").unlink()
        with pytest.raises(jm.ReadError, match="a part of w is lost"):
            jm.read(tmp_path / "c")


@pytest.mark.parametrize("library", LIBRARIES)
def test_what_read_gives_and_the_state_itself_both_load(library, tmp_path):
    state = train_state(library)
    folder = save(tmp_path / "c", state)
    assert not jm.diff(jm.read(folder), jm.load(jm.read(folder), folder))
    loaded = jm.load(jm.describe(state), folder)
    assert not jm.diff(state, loaded, strict=True)
    assert all(map(np.array_equal, *(jax.tree.leaves(x["params"]) for x in (state, loaded))))


def test_an_aggregate_file_holds_the_tree_and_the_small_arrays(tmp_path):
    serialization = pytest.importorskip("flax.serialization")
    item = tmp_path / "ckpt_75/params"
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(
        item, {"w": np.int8([1, 2])}
    )
    for file in item.glob("_*"):
        file.unlink()
    tree = {"big": "PLACEHOLDER://w", "small": {"b": np.float32([3]), "step": 7}}
    (item / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    loaded = jax.tree.map(np.ndarray.tolist, jm.load(jm.read(tmp_path), tmp_path, xp=np))
    assert loaded == {"big": [1, 2], "small": {"b": [3], "step": 7}}
    shutil.copytree(item, item.with_name("ema"), ignore=shutil.ignore_patterns("checkpoint"))
    with pytest.raises(jm.ReadError, match="'ema' of ckpt_75 has lost"):
        jm.read(tmp_path)
    shutil.rmtree(item.with_name("ema"))
    shutil.rmtree(item / "w")
    with pytest.raises(jm.ReadError, match="damaged"):
        jm.read(tmp_path)


@pytest.mark.parametrize(
    ("path", "item"), [("aggregate_some.checkpoint", ""), ("ckpt_75", "params")]
)
def test_older_checkpoints_load_as_orbax_restores_them(third_party, path, item):
    folder = third_party[0].parent / "checkpoints/orbax" / path
    restored = ocp.PyTreeCheckpointer().restore(folder / item)
    loaded = jm.load(jm.read(folder), folder, xp=np)
    assert not jm.diff(restored, jm.read(folder))
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, restored, loaded)))


def test_a_run_that_changed_between_flax_and_orbax_gives_its_last_step(step, tmp_path):
    serialization = pytest.importorskip("flax.serialization")
    shutil.copytree(step / "opt", tmp_path / "checkpoint_10")
    for name, keys in (("checkpoint_9", ["n"]), ("checkpoint_11", ["flax"])):
        (tmp_path / name).write_bytes(serialization.msgpack_serialize({"flax": np.ones(1)}))
        assert list(jm.read(tmp_path)) == keys


def test_an_export_does_not_hide_older_steps_that_have_no_record(step, tmp_path):
    shutil.copytree(step / "opt", tmp_path / "1/opt")
    jm.save({"w": np.ones(1)}, tmp_path / "export.safetensors")
    with pytest.raises(jm.ReadError, match="1, export.safetensors"):
        jm.read(tmp_path)


def test_a_lost_chunk_is_not_read_as_zeros_in_an_older_checkpoint(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False)
    ocp.Checkpointer(handler).save(tmp_path / "c", {"w": np.int8([1, 2])})
    record = json.loads((tmp_path / "c/_METADATA").read_text())
    record.pop("store_array_data_equal_to_fill_value", None)
    (tmp_path / "c/_METADATA").write_text(json.dumps(record))
    (tmp_path / "c/w/0").unlink()
    with pytest.raises(jm.ReadError, match="a part of w is lost"):
        jm.read(tmp_path / "c")


def test_an_arrays_chunks_may_be_read_in_any_order(tmp_path, auto_mesh):
    values = np.arange(16, dtype="int32")
    sharded = jax.device_put(values, NamedSharding(auto_mesh, P(("data", "model"))))
    (tensor,) = open_path(save(tmp_path / "c", {"w": sharded})).tensors
    with tensor.data.open() as read:
        for start in (14, 0, 8, 7):
            out = np.empty(2, "int32")
            read(((start, start + 2),), out)
            np.testing.assert_array_equal(out, values[start : start + 2])


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A folder that fsspec knows as `made-up://bucket`."""
    fsspec = pytest.importorskip("fsspec")
    from fsspec.implementations.dirfs import DirFileSystem

    class MadeUp(DirFileSystem):
        protocol = "made-up"

        def __init__(self):
            super().__init__(str(tmp_path), fsspec.filesystem("file"))

    fsspec.register_implementation("made-up", MadeUp, clobber=True)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "bucket"


@pytest.mark.parametrize(
    ("driver", "use_ocdbt"), [(None, True), (None, False), ("http", True), ("file", False)]
)
def test_a_checkpoint_in_a_store(bucket, tmp_path, auto_mesh, monkeypatch, driver, use_ocdbt):
    values = np.random.default_rng(0).normal(size=(64, 256)).astype("float32")
    state = {"w": jax.device_put(values, NamedSharding(auto_mesh, P("data"))), "step": 3}
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)
    ocp.Checkpointer(handler).save(bucket / "run/7/params", state)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(files_in(tmp_path)) as server:
        # These stand for TensorStore's drivers for Google's and Amazon's stores.
        specs = {
            "http": lambda _, path: {"driver": "http", "base_url": server.url, "path": f"/{path}/"},
            "file": lambda _, path: {"driver": "file", "path": f"{tmp_path}/{path}/"},
        }
        if driver is not None:
            monkeypatch.setattr(Store, "kvstore_spec", specs[driver])
        for name in ("run", "run/7", "run/7/params/"):
            assert jm.read(f"made-up://bucket/{name}") == jm.read(bucket / name)
        loaded = jm.load(state, "made-up://bucket/run")
        assert bool(server.requests) == (driver == "http")
    assert np.array_equal(loaded["w"], values)
    assert loaded["step"] == 3
    gc.collect()
    assert not list((tmp_path / "temporary").glob("*-jaxmeta"))


@pytest.mark.parametrize("protocols", [("gs", "gcs"), ("s3", "s3a")])
def test_tensorstore_is_told_the_bucket_and_the_folder(protocols, monkeypatch):
    fsspec, tensorstore = map(pytest.importorskip, ("fsspec", "tensorstore"))
    for name in ("TENSORSTORE_GCS_BACKEND", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    kind = type("Mock", (fsspec.AbstractFileSystem,), {"protocol": protocols})
    # A spec is only parsed, and opens no connection.
    spec = tensorstore.KvStore.Spec(Store(kind()).kvstore_spec("bucket/my run/7"))
    assert spec.url == f"{protocols[0]}://bucket/my%20run/7/"
    if "s3" in protocols:
        found = Store(kind(endpoint_url="http://127.0.0.1:9")).kvstore_spec("bucket/run")
        assert tensorstore.KvStore.Spec(found).to_json()["endpoint"] == "http://127.0.0.1:9"


@pytest.mark.skipif(not hasattr(ocp.options, "AtomicityOptions"), reason="Orbax is too old")
@pytest.mark.parametrize("mode", ["COMMIT_FILE", "ATOMIC_RENAME"])
def test_a_step_in_progress_is_passed_over_as_orbax_does(bucket, mode):
    atomicity = ocp.options.AtomicityOptions(ocp.options.AtomicityMode[mode])
    options = ocp.CheckpointManagerOptions(atomicity_options=atomicity)
    with ocp.CheckpointManager(bucket, options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.ones(step)}))
        manager.wait_until_finished()
        # The saving is undone, from its last file to its first.
        in_place = ["commit_success.txt", "default/_METADATA", "_CHECKPOINT_METADATA", "default"]
        for name in in_place if mode == "COMMIT_FILE" else in_place[:1]:
            path = bucket / "2" / name
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            manager.reload()
            assert jm.read(bucket)["w"].size == manager.latest_step()
            assert jm.read("made-up://bucket")["w"].size == 1
