"""`values=True`, and `cast=True`."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxmeta as jm
from jaxmeta import TensorMeta as T
from jaxmeta.__main__ import main

NAN, INF = float("nan"), float("inf")
BATCH = jm.TreeMeta({"ids": T(("b", 2), "int32", bounds=(0, 50256)), "x": T(("b",), "bfloat16")})


@pytest.fixture(params=["numpy", "jax", "auto", "explicit"])
def put(request, auto_mesh, explicit_mesh):
    meshes = {"auto": auto_mesh, "explicit": explicit_mesh}
    place = jax.NamedSharding(meshes[request.param], P("data")) if request.param in meshes else None
    return (lambda x: x) if request.param == "numpy" else lambda x: jax.device_put(x, place)


def test_a_mismatch_gives_the_bound_the_count_and_the_first(put):
    good = {"ids": np.full((4, 2), 50256, "int32"), "x": np.zeros(4, jnp.bfloat16)}
    bad = jax.tree.map(np.copy, good)
    bad["ids"][2:, 1], bad["x"][3] = (50257, -1), NAN
    for _ in range(2):
        assert jm.check(BATCH, put(good), values=True) == jm.check(BATCH, put(bad)) == {"b": 4}
        with pytest.raises(jm.MismatchError) as caught:
            jm.check(BATCH, put(bad), values=True)
    assert str(caught.value).splitlines()[1:] == [
        "  ids  values  expected values from 0 to 50256, "
        "found 2 of 8 outside: first 50257 at [2, 1]",
        "  x    values  expected finite values, found 1 of 4 outside: first nan at [3]",
    ]
    assert caught.value.diff[0] == ("ids", "values", (0, 50256), 50257)
    assert not jm.diff(BATCH, put(bad), values=True, ignore="values")


@pytest.mark.parametrize("convert", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("dtype", "bounds", "good", "bad"),
    [
        ("float32", (0, INF), [0, INF], [0, NAN]),
        ("float32", (0, None), [0, 3e38], [0, INF]),
        ("float16", (-INF, 0.1), [-INF, 0.1], [0, 0.101]),
        ("float8_e5m2", None, [0, 1], [0, -INF]),
        ("float32", ([0, 5], [1, 6]), [1, 5], [0, 0]),
        ("uint32", (0, 2**32 - 2), [0, 2**32 - 2], [0, 2**32 - 1]),
        ("int4", (-1, 1), [-1, 1], [0, 2]),
        ("bool", (1, 1), [1, 1], [1, 0]),
        ("complex64", None, [0, 3e38 + 3e38j], [0, complex(0, NAN)]),
    ],
)
def test_each_kind_of_bound(convert, dtype, bounds, good, bad):
    meta = T((2,), dtype, bounds=bounds)
    jm.check(meta, convert(np.array(good, dtype)), values=True)
    with pytest.raises(jm.MismatchError, match=r"1 of 2 outside: .* at \[1\]"):
        jm.check(meta, convert(np.array(bad, dtype)), values=True)


def test_numbers_empty_arrays_and_other_faults_go_together():
    metas = {
        "n": T((), "int64", bounds=(0, 2**62)),
        "e": T((0,), "f32"),
        "s": T((2,), "f32"),
        "u": T((1,), None),
    }
    value = {"n": 2**62 + 1, "e": jnp.ones(0), "s": np.full(3, NAN, "f4"), "u": np.array([INF])}
    found = jm.diff(metas, value, values=True)
    assert [x[:2] for x in found] == [("s", "shape"), ("n", "values"), ("u", "values")]


def test_a_whole_tree_takes_one_wait(auto_mesh):
    arrays = [jnp.ones(size) for size in (1, 2, 5000)]
    arrays.append(jax.device_put(jnp.ones(8), jax.NamedSharding(auto_mesh, P("data"))))
    for expected in (jm.describe(arrays), arrays):
        with mock.patch("jax.device_get", wraps=jax.device_get) as waits:
            assert not jm.diff(expected, arrays, values=True)
        (fetched,) = [x for call in waits.call_args_list if (x := jax.tree.leaves(call.args))]
        assert all(np.ndim(x) == 0 for x in fetched)


def test_small_arrays_on_a_cpu_compile_nothing(count_compiles):
    shapes = [(), (0, 3), (37,), (5, 41)]
    arrays = jax.device_put([np.ones(shape, "float32") for shape in shapes], jax.devices("cpu")[0])
    metas = jm.describe(arrays)
    with count_compiles() as compiles:
        jm.check(metas, arrays, values=True)
    assert not compiles


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("at", [0, 511, 512, 513])
def test_a_fault_among_many_small_arrays_is_found(dtype, at):
    arrays = [jnp.ones(2, dtype)] * 514
    metas = jm.TreeMeta([T((2,), dtype, bounds=(0, 1))] * 514)
    jm.check(metas, arrays, values=True)
    arrays[at] = jnp.array([1, 2 if dtype == "int8" else NAN], dtype)
    with pytest.raises(jm.MismatchError) as caught:
        jm.check(metas, arrays, values=True)
    assert [x[:2] for x in caught.value.diff] == [(str(at), "values")]


@pytest.mark.parametrize("at", range(4))
def test_small_arrays_of_both_libraries_are_checked_together(at):
    for last in (np.ones(2, "f4"), np.ones(4, "f4")[::2]):
        arrays = [jnp.ones(2), np.float32(1), np.ones((2, 2), "f4"), last]
        metas = jm.describe(arrays)
        jm.check(metas, arrays, values=True)
        arrays[at] = arrays[at] * np.float32(NAN)
        with pytest.raises(jm.MismatchError) as caught:
            jm.check(metas, arrays, values=True)
        assert [x.path for x in caught.value.diff] == [str(at)]


def test_a_deleted_array_among_small_ones_is_named():
    arrays = {"kept": jnp.ones(2), "given": jnp.ones(2) + 1}
    metas = jm.describe(arrays)
    arrays["given"].delete()
    with pytest.raises(jm.MetaError, match="given.*deleted"):
        jm.check(metas, arrays, values=True)


@pytest.mark.parametrize("size", [4, 5000])
@pytest.mark.parametrize("bad", [NAN, -1, 2])
def test_a_strided_array_is_read_whole_and_no_further(size, bad):
    meta, wide = T((size,), "float32", bounds=(0, 1)), np.ones((size, 2), "float32")
    wide[-1, 1] = bad
    jm.check(meta, wide[:, 0], values=True)
    with pytest.raises(jm.MismatchError, match=rf"at \[{size - 1}\]"):
        jm.check(meta, wide[:, 1], values=True)


@pytest.mark.parametrize("way", ["good", "bad", "diff"])
def test_many_sharded_arrays_behind_a_slow_one_do_not_deadlock(way, auto_mesh):
    shapes = [(2**14, 384)] + [(384, 384)] * 100
    metas = jm.TreeMeta([T(shape, "float32", bounds=(0, 1)) for shape in shapes])
    metas = metas.shard(auto_mesh, fsdp=("data", "model"))
    state = jm.full(metas, 2 if way == "bad" else 1)
    for _ in range(3):
        found = jm.diff(state if way == "diff" else metas, state, values=True)
        assert len(found) == (len(shapes) if way == "bad" else 0)


@pytest.mark.parametrize("way", ["good", "bad", "diff"])
def test_offloaded_state_comes_to_the_devices_a_part_at_a_time(way, auto_mesh, monkeypatch):
    monkeypatch.setattr("jaxmeta._check.values.pacing.MAX_COPIED_BYTES", 3 * 16)
    on_host = jax.NamedSharding(auto_mesh, P("data"), memory_kind="pinned_host")
    values = [np.full(16, 1 if way == "good" else NAN, "float32")] * 10
    state = jax.device_put(values, on_host)
    put, get, events = jax.device_put, jax.device_get, []

    def copying(array, sharding):
        events.append("copy" if getattr(array, "sharding", None) == on_host else "")
        return put(array, sharding)

    monkeypatch.setattr(jax, "device_put", copying)
    monkeypatch.setattr(jax, "device_get", lambda x: (events.append(" "), get(x))[1])
    found = jm.diff(values if way == "diff" else jm.describe(state), state, values=True)
    assert len(found) == (10 if way == "bad" else 0)
    assert max(run.count("copy") for run in "".join(events).split()) == (1 if way == "diff" else 3)


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
)
def test_subnormals_meet_bounds_as_in_numpy(dtype):
    least = float(jnp.finfo(dtype).smallest_subnormal)
    values = (np.array([2, 1, 0, -0.0, -1, -2]) * least).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        for bounds, count in [((0, 1), 2), ((None, 0), 2), ((least, 1), 4), ((-least, least), 2)]:
            # Small arrays on a CPU are read by NumPy.
            meta, many = T((6000,), dtype, bounds=bounds), np.tile(values, 1000)
            report = str(jm.diff(meta, jnp.asarray(many), values=True))
            assert report == str(jm.diff(meta, many, values=True))
            assert f"found {count},000 of" in report


@pytest.mark.parametrize(
    ("left", "right"),
    [("float32",) * 2, ("float32", "float64"), ("bfloat16", "float32"), ("complex64",) * 2],
)
def test_subnormals_differ_as_in_numpy(left, right):
    least, normal = 2.0**-133, 2.0**-126
    a, b = np.meshgrid(*[[0, least, -least, 9 * least, normal, normal + least, 1]] * 2)
    for rtol, atol in [(0, 0), (0.01, 0), (0, 2 * least), (0, 0.5)]:
        count = np.sum(~np.isclose(b, a, rtol, atol))
        options = {"values": True, "rtol": rtol, "atol": atol, "ignore": "dtype"}
        found = jm.diff(jnp.asarray(a.astype(left)), b.astype(right), **options)
        assert f" {count} of 49" in str(found)
    found = jm.diff(jnp.asarray(np.array(least, left)), np.array(0, right), **options | {"atol": 0})
    assert "most by 9.18e-41" in str(found)


def test_checked_sees_arguments_and_results():
    unit = T((), "f32", bounds=(0, 1))
    double = jm.checked({"x": unit}, returns=unit, values=True)(lambda x: 2 * x)
    assert double(np.float32(0.5)) == double(0.5) == 1
    for x, part in [(0.75, "result"), (2, "arguments")]:
        with pytest.raises(jm.MismatchError, match=f"in the {part}"):
            double(jnp.float32(x))


def test_diff_of_values_is_refused_under_a_trace():
    with pytest.raises(jm.MetaError, match="outside jit"):
        jax.jit(lambda x: jm.diff(x, x, values=True))(0.5)


def test_a_transposed_square_weight_is_found(put):
    weight = np.arange(1, 17, dtype="float32").reshape(4, 4)
    assert not jm.diff(weight, put(weight), values=True)
    assert str(jm.diff(weight, put(weight.T), values=True)).endswith(
        "12 of 16 differ: most by 9 at [0, 3] (expected 4.0, found 13.0), "
        "and relatively by 2.25 at [0, 3]"
    )


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_floats_are_as_close_as_numpy_finds_them(convert):
    values = np.float32([0, 1, 1.25, -1, 3e38, -3e38, INF, -INF, NAN])
    a, b = np.meshgrid(values, values)
    for rtol, atol in [(0, 0), (0.2, 0), (0, 1), (0.25, 0.5)]:
        with np.errstate(all="ignore"):
            count = np.sum(~np.isclose(b, a, rtol, atol, equal_nan=True))
        assert f" {count} of 81" in str(jm.diff(convert(a), b, values=True, rtol=rtol, atol=atol))


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.int64(2**62), np.int64(2**62 + 1), "most by 1 "),
        (np.int64(-1), np.uint64(2**64 - 1), "most by 18,446,744,073,709,551,616"),
        (jnp.int32(-(2**31)), jnp.int32(2**31 - 1), "most by 4,294,967,295"),
        (jnp.int32(0), np.int64(2**32), "most by 4,294,967,296"),
        (2**53, 2**53 + 1, "most by 1 "),
        (jax.random.key(0), jax.random.key(1), "1 of 2 differ"),
        (np.array(["a", "b"]), np.array(["a", "c"]), "first at [1], expected 'b', found 'c'"),
    ],
)
def test_integers_keys_and_text_compare_exactly(a, b, words):
    assert words in str(jm.diff({"x": a}, {"x": b}, values=True, rtol=0.5, ignore="dtype"))
    assert not jm.diff({"x": b}, {"x": b}, values=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": True}, "^w: values=True needs arrays"),
        ({"atol": 1}, "pass values=True"),
        ({"values": True, "rtol": -1}, "not negative"),
        ({"values": True, "rules": [jm.Rule("w", "w")]}, "only headers"),
    ],
)
def test_what_cannot_be_compared_is_refused(options, message):
    with pytest.raises(jm.MetaError, match=message):
        jm.diff({"w": np.ones(1)}, jm.describe({"w": np.ones(1)}), **options)


def test_the_command_line_tells_which_weights_changed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", 256)
    monkeypatch.chdir(tmp_path)
    old = {"same": np.full(40, NAN, "f4"), "w": np.ones((9, 20), "f4"), "none": np.ones(0, "f4")}
    new = {"same": old["same"], "v": old["w"].copy(), "none": old["none"]}
    new["v"][0, 3], new["v"][7, 18] = 1.25, 1.5
    jm.save(old, "old")
    np.savez_compressed("new.npz", **new)
    command = ["diff", "old", "new.npz", "--rename", "v=w"]
    assert [
        main([*command, *more]) for more in ([], ["--values", "--rtol", "0.5"], ["--values"])
    ] == [0, 0, 1]
    assert capsys.readouterr().out.endswith(
        "1 of 3 tensors does not match\n  w  values  2 of 180 differ: most by 0.5 at [7, 18] "
        "(expected 1.0, found 1.5), and relatively by 0.5 at [7, 18]\n"
    )
    (tmp_path / "old.json").write_text(jm.to_json(jm.read("old")))
    assert main(["diff", "old", "old.json", "--values"]) == main([*command, "--atol", "1"]) == 2


def test_cast_takes_what_loaders_give():
    batch = {"ids": np.int64([[1, 2]]), "x": [np.float64([0.1])[0]]}
    assert jm.from_data(BATCH, batch, cast=True)["ids"].tolist() == [[1, 2]]
    rows = [np.float64([0.1]), jnp.float32(np.array([3]))]
    assert jm.from_data(T((2, 1), "bf16"), rows, cast=True).tolist() == [[0.10009765625], [3]]
    with pytest.raises(jm.MismatchError, match="cast=True"):
        jm.from_data(BATCH, batch)
    for dtype, data, message in [
        ("int32", np.int64([2**40]), "^x: the value 1099511627776 at index"),
        ("float16", np.float32([1e5]), "greatest value"),
        ("int32", np.float32([1]), "dtype"),
        ("float32", np.int32([1]), "dtype"),
    ]:
        with pytest.raises(jm.MetaError, match=message):
            jm.from_data({"x": T((1,), dtype)}, {"x": data}, cast=True)
