import os
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import LIBRARIES, import_nnx, nnx_model, train_state
from jax import NamedSharding, P
from safetensors.numpy import save_file

import jaxmeta as jm
from jaxmeta import Rule, TensorMeta
from jaxmeta._build.placing import Target
from jaxmeta._build.shards import Assembly, boxes_of
from jaxmeta._files import raw
from jaxmeta._meta.dtypes import BY_SAFETENSORS
from jaxmeta._port.moving import loader

W = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)
TRANSPOSED = Rule("w", "t", "a b -> b a")


@pytest.fixture
def path(tmp_path):
    save_file({"w": W}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def reads(monkeypatch):
    """The length of each read of weights."""
    lengths, read = [], raw.read_exactly

    def counting(stream, offset, out):
        lengths.append(out.nbytes)
        read(stream, offset, out)

    monkeypatch.setattr(raw, "read_exactly", counting)
    return lengths


def placed(mesh, *spec, like=W, **options):
    return TensorMeta(like.shape, like.dtype, sharding=NamedSharding(mesh, P(*spec), **options))


def as_numbers(leaf):
    is_key = jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_train_state_comes_back_in_its_own_structure(library, tmp_path):
    state, traces = train_state(library), []
    jm.save(state, tmp_path)
    loaded = jm.load(jm.describe(state), tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    np.testing.assert_equal(*(list(map(as_numbers, jax.tree.leaves(x))) for x in (loaded, state)))
    step = jax.jit(lambda state: traces.append(1))
    step(state), step(loaded)
    assert len(traces) == 1


def test_whole_modules_and_boxes_are_loaded(tmp_path):
    nn, nnx = pytest.importorskip("flax.linen"), import_nnx()
    model = nnx_model()
    box = {"kernel": nn.Partitioned(jnp.ones(2), ("model",))}
    jm.save([model, box], tmp_path)
    loaded, boxed = jm.load([nnx.eval_shape(nnx_model), box], tmp_path)
    np.testing.assert_array_equal(loaded.out(jnp.ones(4)), model.out(jnp.ones(4)))
    assert boxed["kernel"].names == ("model",)


@pytest.mark.parametrize("code", BY_SAFETENSORS)
def test_every_safetensors_dtype_goes_both_ways(code, tmp_path, auto_mesh):
    meta = TensorMeta((8, 12), BY_SAFETENSORS[code])
    data = np.random.default_rng(0).integers(
        2 if code == "BOOL" else 256, size=meta.nbytes, dtype="u1"
    )
    values = jm.from_data(meta, data.tobytes(), xp=np)
    jm.save({"t": values.T}, tmp_path, rules=[TRANSPOSED])
    assert (tmp_path / "model.safetensors").read_bytes().endswith(data.tobytes())
    xp = np if code.startswith("F6") else None
    with jax.enable_x64(True):
        model = {"w": placed(auto_mesh, "model", "data", like=values), "t": values.T}
        loaded = jm.load(model, tmp_path, rules=[TRANSPOSED], xp=xp)
        assert (
            np.asarray(loaded["w"]).tobytes()
            == np.asarray(loaded["t"]).T.tobytes()
            == values.tobytes()
        )


FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2fnuz", "fp4"]


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_floats_are_cast_with_rounding(source, target):
    values = np.array([0, -0.3, 1.26, 5.9]).astype(jm.as_dtype(source))
    loaded = jm.load(TensorMeta((4,), target), values, xp=np)
    assert loaded.tobytes() == values.astype(np.float64).astype(jm.as_dtype(target)).tobytes()


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        (np.float32([1, 7e4]), "float16", "70000.0 is beyond float16"),
        (np.float32([np.nan, -7e4]), "float16", "-70000.0 is beyond float16"),
        (np.float32([3.4e38]), "bfloat16", "beyond bfloat16"),
        (np.array([500], "bfloat16"), "float8_e4m3fn", "beyond float8_e4m3fn"),
        (np.float32([np.inf]), "float8_e4m3fn", "does not exist"),
        (np.float32([7]), "fp4", "beyond float4"),
        (np.float32([0]), "float8_e8m0fnu", "does not exist"),
        (np.complex128([1e39j]), "complex64", "beyond float32"),
        (np.int64([2**31]), "int32", "outside int32"),
        (np.uint64([2**63]), "int64", "outside int64"),
        (np.int8([-1]), "uint32", "outside uint32"),
        (np.int8([8]), "int4", "outside int4"),
    ],
)
def test_a_value_that_a_cast_would_change_is_refused(values, dtype, cause):
    with pytest.raises(jm.MetaError, match=rf"^b \(stored as a\): the value .*{cause}"):
        jm.load(
            {"b": TensorMeta(values.shape, dtype)}, {"a": values}, rules=[Rule("a", "b")], xp=np
        )


@pytest.mark.parametrize("pattern", ["a b -> a b", "a b -> b a"])
def test_every_tie_rounds_to_bfloat16_as_ml_dtypes_has_it(pattern):
    high = np.arange(2**16, dtype="uint32").reshape(-1, 256) << 16
    values = np.concatenate([high + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)])
    values = values.view("float32")
    values[~(abs(values) <= float(jnp.finfo("bfloat16").max))] = 0
    expected = (values if pattern.endswith("b") else values.T).astype("bfloat16")
    loaded = jm.load({"w": expected}, {"w": values}, rules=[Rule("w", "w", pattern)], xp=np)
    assert loaded["w"].tobytes() == expected.tobytes()


def test_values_that_fit_are_kept():
    for values, dtype in [
        (np.float32([np.inf, -np.inf, np.nan, 65519]), "float16"),
        (np.int64([-8, 7]), "int4"),
        (np.array([-8, 7], "int4"), "int64"),
        (np.uint64([2**63 - 1]), "int64"),
        (np.array([1, 2], ">i4"), "int8"),
    ]:
        loaded = jm.load(TensorMeta(values.shape, dtype), values, xp=np)
        assert loaded.tobytes() == values.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("meta", "values", "options"),
    [
        (TensorMeta((1,), "int8"), np.float32([1]), {}),
        (TensorMeta((1,), "float32"), np.int8([1]), {}),
        (TensorMeta((1,), "bool"), np.uint8([1]), {}),
        (TensorMeta((1,), "float32"), np.complex64([1]), {}),
        (TensorMeta((1,), "int8"), np.int8([1]), {"offset": 1}),
        (TensorMeta((1,), "string"), np.array(["a"]), {}),
        (TensorMeta((1,), "float8_e4m3fn", quant=jm.QuantParams(2.0)), np.float32([1]), {}),
    ],
)
def test_dtypes_that_are_never_cast(meta, values, options):
    with pytest.raises(jm.MismatchError, match="w  dtype"):
        jm.load({"w": meta}, {"w": values}, rules=[Rule("w", "w", **options)])


def test_scale_and_offset_are_worked_out_in_float32():
    stored = {"w": np.array([0.001, -0.0], "bfloat16")}
    loaded = jm.load({"w": TensorMeta((2,), "f32")}, stored, rules=[Rule("w", "w", offset=1)])
    assert loaded["w"][0] == stored["w"][0].astype("f4") + 1 != 1
    assert np.signbit(jm.load(stored, stored, rules=[Rule("w", "w", scale=2)])["w"][1])
    with pytest.raises(jm.MetaError, match="overflows"):
        jm.load({"w": W}, {"w": W * 1e30}, rules=[Rule("w", "w", scale=1e10)])


@pytest.mark.parametrize(("stored", "model"), [("f8", "f8"), ("f8", "f4"), ("c16", "c16")])
def test_double_precision_is_scaled_in_double_precision(stored, model):
    values = np.array([1 + 2**-40], np.dtype(stored))
    rule = Rule("w", "w", scale=2, offset=-2)
    meta = TensorMeta((1,), np.dtype(model))
    assert jm.load({"w": meta}, {"w": values}, rules=[rule], xp=np)["w"][0] == 2**-39


@pytest.mark.parametrize("power", [-160, 160])
def test_a_scale_that_float32_cannot_hold_is_applied_exactly(power):
    stored = {"w": np.float32([2.0 ** (-power // 2)])}
    loaded = jm.load(stored, stored, rules=[Rule("w", "w", scale=2.0**power)], xp=np)
    assert loaded["w"][0] == 2.0 ** (power // 2)


def test_a_dtype_that_has_no_zero_is_not_padded():
    model, stored = {"w": TensorMeta((3,), "float8_e8m0fnu")}, {"w": np.ones(2, "float8_e8m0fnu")}
    with pytest.raises(jm.MetaError, match="^w: .*does not exist"):
        jm.load(model, stored, rules=[Rule("w", "w", "d -> (d + _)")], xp=np)


def test_what_cannot_fit_in_memory_is_refused_before_it_is_read(path, reads, monkeypatch):
    monkeypatch.setattr("jaxmeta._build.memory._host_memory", lambda: W.nbytes - 1)
    with pytest.raises(jm.MetaError, match="the arrays need 8.0 KiB .* on the host"):
        jm.load({"w": W}, path, xp=np)
    assert not reads


def test_what_a_meta_says_of_stored_values_holds():
    nibbles = TensorMeta((1, 3), "int8", quant=jm.QuantParams(0.5, bits=4), layout="NC4")
    assert jm.load(nibbles, np.int8([[1, 2, 7, 0]])).shape == (1, 4)
    with pytest.raises(jm.MetaError, match="stored range"):
        jm.load(nibbles, np.int8([[1, 2, 8, 0]]))
    with pytest.raises(jm.MetaError, match="narrow float64"):
        jm.load(np.ones(2), np.ones(2))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpys_files(tmp_path, save, auto_mesh, monkeypatch):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", 512)
    save(tmp_path / "m.npz", a=W.astype(">f8"), b=np.asfortranarray(W))
    np.save(tmp_path / "m.npy", W)
    meta = placed(auto_mesh, "data", "model")
    loaded = jm.load({"a": meta, "b": meta}, tmp_path / "m.npz")
    for array in (*loaded.values(), jm.load(meta.replace(name="any"), tmp_path / "m.npy")):
        np.testing.assert_array_equal(array, W)


def test_damage_and_nameless_dtypes_in_numpys_files_are_refused(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.tile(W, 8))
    damaged = bytearray((tmp_path / "m.npz").read_bytes())
    damaged[40_000] ^= 1
    (tmp_path / "m.npz").write_bytes(damaged)
    with pytest.raises(jm.ReadError, match="m.npz: .*CRC"):
        jm.load({"w": np.tile(W, 8)}, tmp_path / "m.npz")
    np.save(tmp_path / "m.npy", np.ones(2, "bfloat16"))
    with pytest.raises(jm.MismatchError, match="does not say what its bytes are"):
        jm.load(TensorMeta((2,), "bf16"), tmp_path / "m.npy")


def test_keys_take_their_open_dims_from_the_file():
    keys = jax.random.split(jax.random.key(0), 3)
    loaded = jm.load(TensorMeta(("n",), keys.dtype), keys)
    assert (loaded.shape, loaded.dtype) == (keys.shape, keys.dtype)
    np.testing.assert_array_equal(as_numbers(loaded), as_numbers(keys))


def test_a_checkpoint_loads_as_read_describes_it(tmp_path):
    stored = {f"h.{index}.w": W + index for index in range(11)}
    jm.save(stored, tmp_path, max_file_bytes=3 * W.nbytes)
    for source in (tmp_path, tmp_path / "model.safetensors.index.json"):
        np.testing.assert_array_equal(jm.load(jm.read(source), source)["h"][10]["w"], W + 10)


def test_descriptions_hold_nothing_to_load(tmp_path):
    (tmp_path / "m.json").write_text(jm.to_json({"w": W}))
    with pytest.raises(jm.ReadError, match="m.json: it describes 'w', and holds no values"):
        jm.load({"w": W}, tmp_path / "m.json")
    with pytest.raises(TypeError, match="only describes"):
        jm.load({"w": W}, jm.describe({"w": W}))
    with pytest.raises(jm.MetaError, match="outside jit"):
        jax.jit(lambda: jm.load(W, W))()


def test_arrays_in_memory_are_a_source(mesh):
    model = {"t": placed(mesh, "model", "data", like=W.T)}
    sharded = jm.from_data(placed(mesh, "data"), W)
    for source in ({"w": sharded}, types.MappingProxyType({"w": W[::-1].copy()[::-1]})):
        with jax.set_mesh(mesh):
            np.testing.assert_array_equal(jm.load(model, source, rules=[TRANSPOSED])["t"], W.T)
    sharded.delete()
    with pytest.raises(jm.MetaError, match="stored as w.*deleted"):
        jm.load(model, {"w": sharded}, rules=[TRANSPOSED])
    with pytest.raises(jm.MetaError, match="masked"):
        jm.load(W, np.ma.masked_equal(W, 3))


def test_a_state_dict_is_a_source_and_a_result(torch, tmp_path):
    layer = torch.nn.Linear(3, 2).to(torch.bfloat16)
    model = {"kernel": TensorMeta((3, 2), "f32"), "bias": TensorMeta((2,), "bf16")}
    rules = [Rule("weight", "kernel", "o i -> i o")]
    loaded = jm.load(model, layer.state_dict(), rules=rules, xp=torch)
    assert torch.equal(loaded["kernel"], layer.weight.T.float())
    jm.save(loaded, tmp_path, rules=rules, like=jm.describe(layer.state_dict()))
    back = jm.load(layer.state_dict(), tmp_path, xp=torch)
    assert all(torch.equal(back[key], x) for key, x in layer.state_dict().items())


def test_device_overrides_and_memory_kinds_hold(path, auto_mesh):
    assert jm.load({"w": W}, path, device="cpu:3")["w"].devices() == {jax.devices("cpu")[3]}
    assert not jm.load({"w": W}, path)["w"].committed
    meta = placed(auto_mesh, "data", memory_kind="pinned_host")
    assert jm.describe(jm.load({"w": meta}, path)["w"]) == meta


@pytest.mark.parametrize("spec", [(), ("data",), (None, "data"), ("model", "data")], ids=str)
def test_each_byte_is_read_once_for_replicas_and_ties(path, auto_mesh, reads, spec):
    model = {"w": placed(auto_mesh, *spec), "t": placed(auto_mesh, *spec, like=W.T)}
    jm.load(model, path, rules=[TRANSPOSED])
    assert sum(reads) == W.nbytes


def test_each_byte_is_read_once_when_a_tensor_takes_several_jobs(path, reads, monkeypatch):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", W.nbytes // 4)
    jm.load({"w": W}, path)
    assert reads == [W.nbytes // 4] * 4


def test_a_process_fills_no_rows_between_its_shards():
    class EveryOtherShard:
        def addressable_devices_indices_map(self, shape):
            return {"first": (slice(0, 2),), "second": (slice(4, 6),)}

        def shard_shape(self, shape):
            return (2,)

    target = Target((8,), W.dtype, "jax", sharding=EveryOtherShard())
    assert list(boxes_of(target)) == [((0, 2),), ((4, 6),)]


def test_only_the_parts_that_are_wanted_are_read(tmp_path, reads):
    jm.save({"kv": np.ones((4 * 128, 32), "f4"), "other": W}, tmp_path)
    rule = Rule("kv", ["k", "v"], "(h (k + k)) d -> h k d")
    jm.load({"v": TensorMeta((4, 64, 32), "f32")}, tmp_path, rules=[rule], subset=True)
    assert reads == [64 * 32 * 4] * 4


@pytest.mark.parametrize("memory_kind", ["device", "pinned_host"])
def test_the_host_holds_one_wave_of_shards_at_a_time(tmp_path, auto_mesh, monkeypatch, memory_kind):
    jm.save({f"w.{index}": W + index for index in range(16)}, tmp_path)
    stacked = np.stack([W + index for index in range(16)])
    buffers, held, allocate, add = [], [], loader.in_own_pages, Assembly.add

    def watched(*arguments, **options):
        array = allocate(*arguments, **options)
        buffers.append(weakref.ref(array.base))
        held.append(sum(len(ref()) for ref in buffers if ref() is not None))
        return array

    monkeypatch.setattr(loader, "in_own_pages", watched)
    # An accelerator copies what it is given, where the CPU keeps it.
    monkeypatch.setattr(
        Assembly, "add", lambda self, x: add(self, {k: v.copy() for k, v in x.items()})
    )
    monkeypatch.setattr("jaxmeta._port.moving.schedule.MAX_WAVE_BYTES", stacked.nbytes // 4)
    meta = placed(auto_mesh, "data", "model", like=stacked, memory_kind=memory_kind)
    loaded = jm.load({"w": meta}, tmp_path, rules=[Rule("w.{l}", "w", "... -> l ...")])["w"]
    np.testing.assert_array_equal(loaded, stacked)
    assert jm.describe(loaded) == meta
    assert len(held) == 4
    assert max(held) < 0.3 * stacked.nbytes


def test_no_third_wave_is_read_while_the_first_is_on_its_way(monkeypatch):
    on_their_way, counts, add, allocate = set(), [], Assembly.add, loader.in_own_pages

    class SlowTransfer:
        def block_until_ready(self):
            on_their_way.discard(self)

    def add_slowly(assembly, boxes):
        add(assembly, boxes)
        on_their_way.add(transfer := SlowTransfer())
        return [transfer]

    def watched(*arguments, **options):
        counts.append(len(on_their_way))
        return allocate(*arguments, **options)

    monkeypatch.setattr(Assembly, "add", add_slowly)
    monkeypatch.setattr(loader, "in_own_pages", watched)
    monkeypatch.setattr("jaxmeta._port.moving.schedule.MAX_WAVE_BYTES", W.nbytes)
    jm.load([W] * 4, [W] * 4)
    assert counts == [0, 1, 1, 1]
    assert not on_their_way


def test_loading_compiles_nothing(tmp_path, mesh, count_compiles):
    stored = {f"w{rows}": np.ones((8 * rows, 37), "f4") for rows in range(1, 6)}
    jm.save(stored, tmp_path)
    model = jm.describe(stored).cast_floats("bf16").shard(mesh, fsdp="data")
    with count_compiles() as compiles:
        jm.load(model, tmp_path)
    assert not compiles


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_arrays_own_their_memory(path, auto_mesh, is_sharded):
    source = jnp.asarray(W)
    meta = placed(auto_mesh) if is_sharded else jm.describe(W)
    for given in (path, {"w": source}):
        loaded = jm.load({"w": meta, "tied": meta}, given, rules=[Rule("w", "tied")])
        if given is path:
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
            path.unlink()
        jax.block_until_ready(jax.jit(lambda x: x * 0, donate_argnums=0)(loaded["tied"]))
        np.testing.assert_array_equal(loaded["w"], W)
        jm.refill(loaded["w"], 1)
    np.testing.assert_array_equal(source, W)


@pytest.mark.parametrize("change", ["shrank", "changed"])
def test_a_file_that_changes_while_it_is_read(path, monkeypatch, change):
    read = raw.read_exactly

    def changing(*arguments):
        if change == "shrank":
            os.truncate(path, path.stat().st_size - 1)
        os.utime(path, ns=(0, 0))
        read(*arguments)

    monkeypatch.setattr(raw, "read_exactly", changing)
    with pytest.raises(jm.ReadError, match=f"model.safetensors: it {change} while"):
        jm.load({"w": W}, path)


def test_a_failure_in_another_thread_is_raised(path, monkeypatch):
    caller, has_failed = threading.current_thread(), threading.Event()

    def read(*_):
        if threading.current_thread() is not caller:
            has_failed.set()
            raise OSError(5, "bad sector")
        assert has_failed.wait(60)

    monkeypatch.setattr(raw, "read_exactly", read)
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", W.nbytes // 2)
    with pytest.raises(jm.ReadError, match="bad sector"):
        jm.load({"w": W}, path)


def test_a_bar_is_shown_when_asked_for_or_for_long_work_on_a_terminal(path, capsys, monkeypatch):
    def shows(progress):
        jm.load({"w": W}, path, progress=progress)
        return "loading" in capsys.readouterr().err

    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert [shows(True), shows(None)] == [True, False]
    monkeypatch.setattr("jaxmeta._port.moving.progress.PATIENCE", 0)
    assert not shows(None)
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    assert [shows(None), shows(False)] == [True, False]
    monkeypatch.setattr("jaxmeta._port.moving.progress.PATIENCE", 60)
    assert not shows(None)


def test_third_party_files(third_party):
    from safetensors.numpy import load_file

    folder, _ = third_party
    for name, own in (
        ("numpy/test.npz", np.load),
        ("safetensors/jfk-codes.safetensors", load_file),
    ):
        expected = dict(own(folder / name))
        np.testing.assert_equal(jm.load(expected, folder / name, xp=np), expected)


def test_an_unknown_dtype_is_not_chosen_among_several():
    stored = {"h.0": np.ones(1, "float16"), "h.1": np.ones(1, "float32")}
    with pytest.raises(jm.MismatchError, match="its stored tensors differ in dtype"):
        jm.load(
            {"w": jm.TensorMeta((2, 1), None)}, stored, rules=[jm.Rule("h.{l}", "w", "d -> l d")]
        )
