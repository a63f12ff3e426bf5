import itertools
import json
import os
import signal
import threading
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.ports import assert_same_bits
from jax import NamedSharding, P
from safetensors import safe_open
from safetensors.numpy import load_file

import jaxmeta as jm
from jaxmeta import Rule, TensorMeta
from jaxmeta._port.saving import shards, writer

W = np.arange(48, dtype=np.float32).reshape(8, 6)
THREE = {name: W + index for index, name in enumerate("abc")}
INDEX = "model.safetensors.index.json"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_strided_arrays_are_written_rightly(tmp_path):
    arrays = {
        "transposed": W.T,
        "reversed": W[::-1, ::-2],
        "broadcast": np.broadcast_to(W[0], (3, 6)),
        "column": W[:, 1],
        "swapped": W.astype(">f4").T,
        "narrow": W.astype("float16").T[1:],
        "scalar": np.float32(3),
        "empty": W[:0],
    }
    jm.save(arrays, tmp_path / "m.safetensors")
    expected = {key: np.array(x, x.dtype.newbyteorder("=")) for key, x in arrays.items()}
    assert_same_bits(load_file(tmp_path / "m.safetensors"), expected)


def test_names_are_the_users_keys_joined_by_dots(tmp_path):
    key = jax.random.key(7)
    jm.save({"h": [{"w": W}], "a/b": W, "c.d": 3, "é": key, "mode": "train"}, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() == {"h.0.w", "a/b", "c.d", "é"}
    assert (stored["c.d"], stored["é"].tolist()) == (3, [0, 7])


def test_a_folder_is_laid_out_as_hugging_face_does(tmp_path):
    arrays = {f"h.{index}": W for index in range(11)} | {"large": np.ones(1000, "i1"), "z": W[0]}
    jm.save(arrays, tmp_path / "new" / "er", max_file_bytes=5 * W.nbytes, metadata={"step": "7"})
    folder = tmp_path / "new" / "er"
    shards = [f"model-0000{number}-of-00005.safetensors" for number in range(1, 6)]
    assert names_in(folder) == [*shards, INDEX]
    index = json.loads((folder / INDEX).read_text())
    assert index["metadata"] == {"total_size": jm.describe(arrays).nbytes}
    assert [index["weight_map"][key] for key in ("h.4", "h.5", "h.10", "large", "z")] == shards
    with safe_open(folder / shards[0], "numpy") as file:
        assert file.metadata() == {"format": "pt", "step": "7"}


def test_each_tensor_is_aligned_in_its_file(tmp_path):
    arrays = {dtype: np.ones(3, dtype) for dtype in ("i1", "i2", "i4", "i8")}
    jm.save(arrays, tmp_path)
    content = (tmp_path / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for key, array in arrays.items():
        assert (start + header[key]["data_offsets"][0]) % array.itemsize == 0


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e2m3fn"])
@pytest.mark.parametrize("box_bytes", [1, 5, 33])
def test_packed_elements_may_be_cut_within_a_byte(tmp_path, monkeypatch, dtype, box_bytes):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", box_bytes)
    arrays = dict.fromkeys("vw", (W % 5).reshape(16, 3).astype(dtype))
    jm.save(arrays, tmp_path)
    assert_same_bits(jm.load(arrays, tmp_path, xp=np), arrays)


def test_shards_may_share_a_byte(tmp_path, auto_mesh, monkeypatch):
    monkeypatch.setattr("jaxmeta._port.saving.schedule.MAX_WAVE_BYTES", 1)
    arrays = {"w": (W[0] % 5).astype("float4_e2m1fn")}
    jm.save(jax.device_put(arrays, NamedSharding(auto_mesh, P("model"))), tmp_path)
    assert_same_bits(jm.load(arrays, tmp_path, xp=np), arrays)


@pytest.mark.parametrize("spec", [P(), P("model"), P(None, "data")], ids=str)
def test_only_a_waves_part_leaves_an_accelerator(tmp_path, auto_mesh, monkeypatch, spec):
    stacked = np.stack([W + layer for layer in range(4)])
    fetched, fetch = [], shards.fetch
    monkeypatch.setattr(shards, "platform_of", lambda _: "gpu")
    monkeypatch.setattr(shards, "fetch", lambda x: (fetched.append(x.nbytes), fetch(x))[1])
    monkeypatch.setattr("jaxmeta._port.saving.schedule.MAX_WAVE_BYTES", W.nbytes)
    arrays = {"w": jax.device_put(stacked, NamedSharding(auto_mesh, spec))}
    with jax.transfer_guard("disallow"):
        jm.save(arrays, tmp_path, rules=[Rule("w.{l}", "w", "o i -> l o i")])
    assert (sum(fetched), max(fetched) <= W.nbytes) == (stacked.nbytes, True)
    expected = {f"w.{layer}": W + layer for layer in range(4)}
    assert_same_bits(load_file(tmp_path / "model.safetensors"), expected)


def test_like_gives_names_dtypes_and_unpadded_sizes(tmp_path):
    stored = {"m/e.w": W[:5].astype("float16"), "ids": np.int64([1, 2]), "mask": W}
    jm.save(stored, tmp_path / "old")
    rules = [Rule("m.e/w", "e", "v d -> (v + _) d"), Rule("mask", None)]
    model = jm.load({"e": W, "ids": TensorMeta((2,), "int32")}, tmp_path / "old", rules=rules)
    jm.save(model, tmp_path / "new", rules=rules, like=jm.read(tmp_path / "old"))
    del stored["mask"]
    assert_same_bits(load_file(tmp_path / "new/model.safetensors"), stored)
    with pytest.raises(jm.MismatchError, match="size of v, _.*pass like="):
        jm.save(model, tmp_path / "other", rules=rules)
    with pytest.raises(jm.MismatchError, match="mask  extra"):
        jm.save(model, tmp_path / "other", rules=rules[:1], like=jm.read(tmp_path / "old"))
    assert names_in(tmp_path) == ["new", "old"]


@pytest.mark.parametrize("spec", [P(), P(None, "model"), P(None, "data")], ids=str)
@pytest.mark.parametrize(
    ("rule", "key"),
    [(Rule("a", "b"), "a"), (Rule("b", "b", "d k -> d (2 k)"), "b")],
    ids=["tied", "repeated"],
)
def test_copies_that_have_diverged_are_an_error(tmp_path, auto_mesh, rule, key, spec):
    whole = np.tile(W[:, :4], 2)
    sharding = NamedSharding(auto_mesh, spec)
    jm.save({"a": whole, "b": jax.device_put(whole, sharding)}, tmp_path, rules=[rule])
    before = (tmp_path / "model.safetensors").read_bytes()
    for place in [(0, 0), (7, 7)]:
        other = jax.device_put(jnp.asarray(whole).at[place].add(1), sharding)
        with pytest.raises(jm.MetaError, match=f"^{key}: .*copies in .*b.* have diverged"):
            jm.save({"a": whole, "b": other}, tmp_path, rules=[rule], overwrite=True)
    assert names_in(tmp_path) == ["model.safetensors"]
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    "array",
    [
        np.array([-8, 7], "int4"),
        np.complex128([1j]),
        np.ones(2, "float8_e3m4"),
        np.ones(3, "float4_e2m1fn"),
    ],
    ids=lambda array: str(array.dtype),
)
def test_a_dtype_that_safetensors_lacks_is_refused_with_a_fix_that_works(tmp_path, array):
    with pytest.raises(jm.MetaError, match="^w: safetensors") as caught:
        jm.save({"w": array}, tmp_path)
    jm.save({"w": array.astype(str(caught.value).split('"')[1])}, tmp_path)
    assert_same_bits(jm.load({"w": array}, tmp_path, xp=np), {"w": array})


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        (W, {}, "needs a name"),
        ({"__metadata__": W}, {}, "cannot hold this name"),
        ({"w": jm.describe(W)}, {}, "w: save takes arrays"),
        ({"w": np.array(["text"])}, {}, "only numbers"),
        ({"a.b": W, "a": {"b": -W}}, {}, "diverged"),
        ({"a": W, "b": W.T}, {"rules": [Rule("a", "b")]}, "both named a"),
        (
            {"a": W, "b": W.astype("f2")},
            {"rules": [Rule("w", ["a", "b"], "(x + x) y -> x y")]},
            "both named w",
        ),
        ({"a": W}, {"rules": [Rule("w", ["a", "b"], "(x + x) y -> x y")]}, "such as b"),
        ({"h": {0: W, 2: W}}, {"rules": [Rule("w", "h/{l}", "l ... -> ...")]}, "such as h/1"),
        ({"w": W * 1e4}, {"like": {"w": TensorMeta((8, 6), "f16")}}, "w: .*beyond float16"),
        ({"w": W}, {"max_file_bytes": 0}, "positive"),
    ],
)
def test_what_cannot_be_saved_leaves_nothing_behind(tmp_path, arrays, options, cause):
    with pytest.raises(jm.MetaError, match=cause):
        jm.save(arrays, tmp_path, **options)
    assert not names_in(tmp_path)


def test_bad_paths_and_arguments(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "folder.safetensors").mkdir()
    for path, cause in [
        (tmp_path / "notes.txt", "is a file"),
        (tmp_path / "notes.txt" / "below", "cannot write"),
        (tmp_path / "folder.safetensors", "is a folder"),
        ("hf://org/model", "local file or folder"),
    ]:
        with pytest.raises(jm.MetaError, match=cause):
            jm.save(THREE, path, overwrite=True)
    for options in (
        {"metadata": {"step": 7}},
        {"progress": "yes"},
        {"overwrite": "no"},
    ):
        with pytest.raises(TypeError):
            jm.save(THREE, tmp_path, **options)
    with pytest.raises(jm.MetaError, match="w: a tracer"):
        jax.jit(lambda x: jm.save({"w": x}, tmp_path))(W)


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("new", [1, 2, 3])
@pytest.mark.parametrize("old", [1, 2, 3])
def test_weights_are_replaced_only_when_asked_and_then_wholly(
    tmp_path, old, new, has_links, monkeypatch
):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    others = {"config.json": b"{}", "adapter_model.safetensors": b"mine"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    jm.save(THREE, tmp_path, max_file_bytes=(4 - old) * W.nbytes)
    loaded = jm.load(THREE, tmp_path, adapter=())
    doubled = jax.tree.map(lambda x: 2 * x, loaded)
    with pytest.raises(jm.MetaError, match="overwrite=True") as caught:
        jm.save(doubled, tmp_path)
    assert isinstance(caught.value, FileExistsError)
    jm.save(doubled, tmp_path, max_file_bytes=(4 - new) * W.nbytes, overwrite=True)
    assert_same_bits(jm.load(THREE, tmp_path, adapter=()), doubled)
    assert_same_bits(loaded, THREE)
    assert len(names_in(tmp_path)) == len(others) + new + (new > 1)
    assert all((tmp_path / name).read_bytes() == content for name, content in others.items())


def test_an_old_indexs_shards_go_and_what_they_link_to_stays(tmp_path):
    jm.save(THREE, tmp_path / "blob.safetensors")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "part.safetensors").symlink_to(tmp_path / "blob.safetensors")
    (folder / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys("abc", "part.safetensors")})
    )
    jm.save({"w": W}, folder, overwrite=True)
    assert names_in(folder) == ["model.safetensors"]
    assert_same_bits(load_file(tmp_path / "blob.safetensors"), THREE)


def test_an_old_index_cannot_have_other_files_removed(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": "notes.txt"}}))
    jm.save({"w": W}, tmp_path, overwrite=True)
    assert names_in(tmp_path) == ["model.safetensors", "notes.txt"]


def test_saving_streams(tmp_path, auto_mesh):
    stacked = jax.device_put(
        np.ones((16, 1024, 1024), "f4"), NamedSharding(auto_mesh, P(None, "data"))
    )
    tracemalloc.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jaxmeta._port.moving.threads.MAX_THREADS", 2)
            jm.save({"w": stacked}, tmp_path, rules=[Rule("w.{l}", "w", "o i -> l i o")])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < stacked.nbytes / 4
    assert jm.read(tmp_path).nbytes == stacked.nbytes


def test_python_numbers_keep_their_digits_and_their_type(tmp_path):
    state = {"time": 1766000000.123, "step": 2**40, "w": np.ones(2, "float32")}
    jm.save(state, tmp_path)
    blank = {"time": 0.0, "step": 0, "w": state["w"]}
    for metas, source in itertools.product(
        [blank, jm.describe(blank, scalars=False)], [tmp_path, state]
    ):
        loaded = jm.load(metas, source)
        assert [(type(loaded[key]), loaded[key]) for key in ("time", "step")] == [
            (float, state["time"]),
            (int, state["step"]),
        ]
    assert jm.load(jm.describe(blank, scalars=False), {"w": state["w"]})["step"] == 0


def test_an_equinox_model_keeps_its_settings(tmp_path):
    eqx = pytest.importorskip("equinox")

    def make():
        return eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=jax.random.key(0))

    model = make()
    jm.save(model, tmp_path)
    for metas in (model, jm.eval_meta(make)):
        assert eqx.tree_equal(jm.load(metas, tmp_path), model, typematch=True)


@pytest.mark.parametrize("nothing", [None, {}, {"mode": "train"}])
def test_a_checkpoint_is_not_replaced_by_nothing(tmp_path, nothing):
    jm.save({"w": np.ones(2)}, tmp_path)
    with pytest.raises(jm.MetaError, match="no tensor to save"):
        jm.save(nothing, tmp_path, overwrite=True)
    assert list(jm.read(tmp_path)) == ["w"]


def test_a_folders_single_file_replaces_its_shards_and_keeps_their_mode(tmp_path):
    arrays, single = {key: np.ones(4, "float32") for key in "ab"}, tmp_path / "model.safetensors"
    jm.save(arrays, tmp_path, max_file_bytes=16)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    with pytest.raises(FileExistsError):
        jm.save(arrays, single)
    jm.save(arrays, single, max_file_bytes=16, overwrite=True)
    assert list(tmp_path.iterdir()) == [single]
    assert single.stat().st_mode & 0o777 == 0o600


def test_the_rule_that_left_a_tensor_out_saves_what_was_loaded(tmp_path):
    meta, rules = jm.TensorMeta((1,), "float32"), [jm.Rule(None, "b")]
    loaded = jm.load({"a": meta, "b": meta}, {"a": np.ones(1, "float32")}, rules=rules)
    jm.save(loaded, tmp_path, rules=rules)
    assert list(jm.read(tmp_path)) == ["a"]
    with pytest.raises(jm.MismatchError, match="matches no path"):
        jm.save(loaded, tmp_path / "other", rules=[jm.Rule(None, "c")])


def test_an_interrupt_leaves_no_thread_waiting_for_its_turn(tmp_path, monkeypatch):
    arrays = {f"w{number}": W for number in range(40)}
    jm.save(THREE, tmp_path)
    move, main, once = writer.Writer.move, threading.main_thread(), threading.Lock()

    def interrupted(self, numbered_job, scratch):
        is_due = threading.current_thread() is main or numbered_job[0] == 30
        if is_due and once.acquire(blocking=False):
            time.sleep(0.05)  # The other threads take later jobs meanwhile.
            signal.pthread_kill(main.ident, signal.SIGUSR1)
        return move(self, numbered_job, scratch)

    monkeypatch.setattr(writer.Writer, "move", interrupted)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jm.save(arrays, tmp_path, overwrite=True)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert names_in(tmp_path) == ["model.safetensors"]
    assert list(jm.read(tmp_path)) == list(THREE)
