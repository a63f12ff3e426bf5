import asyncio
import dataclasses
import gc
import inspect
import itertools
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import TensorMeta, TreeMeta, strategies

BATCH = TreeMeta(
    {"inputs": TensorMeta(("batch", "seq"), "int32"), "label": TensorMeta(("batch",), "int32")}
)


def ints(*shape):
    return np.zeros(shape, np.int32)


def meta(*shape, **fields):
    return TensorMeta(shape, "int32", **fields)


def failure(*args, **kwargs):
    with pytest.raises(jm.MismatchError) as caught:
        jm.check(*args, **kwargs)
    return caught.value


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, jm.describe, jm.abstract])
@pytest.mark.parametrize("metas", [BATCH, BATCH.tree], ids=["TreeMeta", "dict"])
def test_names_take_their_sizes(metas, convert):
    batch = {"inputs": convert(ints(32, 128)), "label": convert(ints(32))}
    assert jm.check(metas, batch) == {"batch": 32, "seq": 128}


def test_torch_tensors_are_checked(torch):
    batch = {"inputs": torch.zeros(2, 5, dtype=torch.int32), "label": torch.zeros(2).int()}
    assert jm.check(BATCH, batch) == {"batch": 2, "seq": 5}
    assert ".to(torch.int32)" in str(failure(BATCH, batch | {"label": torch.zeros(2)}))


def test_every_mismatch_is_reported_with_the_origin_of_its_size():
    error = failure(BATCH, {"inputs": np.zeros((32, 8), np.int64), "label": ints(31)})
    assert str(error) == (
        "2 of 2 tensors do not match\n"
        "  label   shape  expected [batch=32], found [31]   (batch was set by inputs, axis 0)\n"
        '  inputs  dtype  expected int32, found int64   (cast it with .astype("int32"))'
    )
    assert list(error.diff) == [
        ("label", "shape", ("batch",), (31,)),
        ("inputs", "dtype", np.int32, np.int64),
    ]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, jm.describe])
def test_two_fields_that_disagree_on_a_name_are_both_named(convert):
    error = failure(BATCH, {"inputs": convert(ints(3, 1)), "label": convert(ints(4))})
    assert "label" in str(error)
    assert "set by inputs" in str(error)


def test_thousands_of_mismatches_print_short():
    error = failure([meta(size) for size in range(4, 3004)], [ints(3)] * 3000)
    assert len(error.diff) == 3000
    assert len(str(error).splitlines()) == 22
    assert str(error).endswith("... and 2,980 more: 2,980 shape")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_expressions_are_checked_in_any_order(order):
    metas = [meta("2*a + b"), meta("a"), meta("b//2", "b")]
    for first, agrees in [(11, True), (12, False)]:
        values = [ints(first), ints(3), ints(2, 5)]
        found = jm.diff([metas[i] for i in order], [values[i] for i in order])
        assert (not found) == agrees


@pytest.mark.parametrize(
    ("shape", "found", "sizes"),
    [
        (("2*n",), (6,), {"n": 3}),
        (("2*n",), (7,), None),
        (("n*n",), (49,), {"n": 7}),
        (("n*n",), (50,), None),
        (("n + 1", "2*n"), (4, 8), None),
        (("n//2",), (3,), {}),
        (("h*w", "h*w"), (6, 6), {}),
        (("h*w", "h*w"), (6, 7), None),
        (("n", "4//n"), (0, 1), None),
        (("n", "n - 1"), (0, 0), None),
        (("n", "n"), (2, 3), None),
        ((..., "n"), (5,), {"n": 5}),
        (("n", ..., "n"), (5, 1, 2, 5), {"n": 5}),
        (("n", ..., "n"), (5,), None),
        ((None, 2), (9, 2), {}),
        ((None, 2), (2,), None),
        (None, (1, 2, 3), {}),
        ((), (1,), None),
    ],
)
def test_each_kind_of_dim(shape, found, sizes):
    expected = TensorMeta(shape, "int32")
    for metas in (expected, [expected]):
        value = ints(*found) if metas is expected else [ints(*found)]
        if sizes is None:
            assert [m.field for m in failure(metas, value).diff] == ["shape"]
        else:
            assert jm.check(metas, value) == sizes


def test_given_dims_are_held_to_and_chain():
    sizes = jm.check(BATCH, {"inputs": ints(2, 5), "label": ints(2)})
    assert jm.check(meta("seq"), ints(5), dims=sizes) == sizes
    assert "seq was given in dims=" in str(failure(meta("seq"), ints(6), dims=sizes))
    with pytest.raises(jm.MetaError, match="n as None, which is an unknown dim"):
        jm.check(meta("n"), ints(1), dims={"n": None})


def test_a_misspelt_name_in_dims_is_refused():
    with pytest.raises(jm.MetaError, match="did you mean 'batch'.* leave it out"):
        jm.check(meta("batch"), ints(3), dims={"bacth": 4})
    with pytest.raises(jm.MetaError, match="no dim is named 'm'"):
        jm.checked({"x": meta("n")}, dims={"m": 4})


def test_checking_adds_nothing_to_a_program():
    def step(batch):
        jm.check(BATCH, batch)
        return batch

    assert not jax.make_jaxpr(step)({"inputs": ints(2, 3), "label": ints(2)}).eqns


def test_symbolic_sizes_come_back_usable():
    def flatten(x, y):
        sizes = jm.check([meta("n", "m"), meta("2*n")], [x, y])
        return x.reshape(sizes["n"] * sizes["m"])

    assert jm.eval_meta(flatten, meta("b", 3), meta("2*b")).shape == ("3*b",)
    with pytest.raises(jm.MismatchError, match=r"expected \[2\*n=2\*b\], found \[b\]"):
        jm.eval_meta(flatten, meta("b", 3), meta("b"))


def test_a_dataclass_matches_a_dict_by_path():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Batch:
        label: object
        inputs: object

    batch = Batch(ints(2), ints(2, 3))
    assert jm.check(BATCH, batch) == {"batch": 2, "seq": 3}
    assert list(failure(BATCH, batch, strict=True).diff) == [("", "structure", "dict", "Batch")]


def test_sharding_is_compared_where_both_sides_have_one(mesh):
    rows = meta("n", 2, sharding=NamedSharding(mesh, P("data")))
    put = lambda *spec: jax.device_put(ints(8, 2), NamedSharding(mesh, P(*spec)))  # noqa: E731
    for value in (ints(8, 2), put("data", None), put(("data",)), meta(8, 2)):
        assert jm.check(rows, value) == {"n": 8}
    for value in (put(), put("model"), jnp.asarray(ints(8, 2)), jm.describe(put())):
        assert [m.field for m in failure(rows, value).diff] == ["sharding"]
    with jax.set_mesh(mesh):
        for value in (ints(8, 2), put("data")):
            jax.jit(lambda x: jm.check(rows, x))(value)


def test_a_tracer_is_held_to_its_explicit_sharding(explicit_mesh):
    rows = meta(8, sharding=NamedSharding(explicit_mesh, P("data")))
    wrong = jax.device_put(ints(8), NamedSharding(explicit_mesh, P("model")))
    with pytest.raises(jm.MismatchError, match="sharding"):
        jax.jit(lambda x: jm.check(rows, x))(wrong)


def test_checking_moves_no_data_and_compiles_nothing(count_compiles, auto_mesh):
    rows = meta(8, sharding=NamedSharding(auto_mesh, P("data")))
    array = jm.zeros(rows)
    with count_compiles() as compiles, jax.transfer_guard("disallow_explicit"):
        assert not jm.diff(rows, array, strict=True)
        assert jm.check(rows, array) == {}
    assert not compiles


@pytest.mark.parametrize("value", [None, "text", [1, 2], {"a": ints(2)}, len])
def test_what_is_no_array_does_not_match(value):
    assert failure(meta(2), value).diff


@given(
    st.data(),
    strategies.tree_metas(strategies.tensor_metas(shapes=strategies.shapes(static=False))),
)
def test_drawn_arrays_match_and_the_quick_route_agrees_with_the_full_one(data, metas):
    arrays = data.draw(strategies.arrays(metas))
    assert jm.check(metas, arrays, strict=True) == jm.check(metas.tree, arrays, strict=True)
    assert not jm.diff(metas, metas, strict=True)
    longer = jax.tree.map(lambda x: x[None], arrays)
    if metas:
        assert {m.path for m in failure(metas, longer).diff} == set(metas)


@jm.checked({"x": meta("n", "d"), "bias": meta("d"), "mask": meta("n")}, returns=meta("n"))
def project(x: np.ndarray, bias=ints(3), *, mask=None, keep=slice(None)) -> np.ndarray:  # noqa: B008
    """Sums the rows."""
    return (x + bias[None]).sum(axis=1, dtype=np.int32)[keep]


def test_checked_keeps_the_function_as_it_was():
    assert (project.__name__, project.__doc__) == ("project", "Sums the rows.")
    assert inspect.signature(project).parameters["x"].annotation is np.ndarray
    assert project(ints(2, 3)).shape == project(x=ints(2, 4), bias=ints(4), mask=ints(2)).shape
    assert jax.jit(project)(ints(2, 3)).shape == (2,)
    with pytest.raises(TypeError, match="missing 1 required"):
        project()


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((ints(2, 4),), {}, r"arguments of project(.|\n)*bias .* \(d was set by x, axis 1\)"),
        ((ints(2, 3), ints(4)), {}, "bias"),
        ((ints(2, 3),), {"mask": ints(3)}, "mask"),
        ((ints(2, 3), None), {}, "bias  missing"),
        ((ints(2, 3),), {"keep": slice(1)}, r"result of project(.|\n)*return .*set by x, axis 0"),
    ],
)
def test_checked_binds_names_across_arguments_and_result(args, kwargs, message):
    with pytest.raises(jm.MismatchError, match=message):
        project(*args, **kwargs)


def test_a_remembered_pass_hides_no_later_fault(auto_mesh):
    rows = meta(8, sharding=NamedSharding(auto_mesh, P("data")))
    for _ in range(2):
        jm.check(BATCH, {"inputs": ints(2, 3), "label": ints(2)}).clear()
        assert jm.check(BATCH, {"inputs": ints(2, 3), "label": ints(2)}) == {"batch": 2, "seq": 3}
        assert failure(BATCH, {"inputs": ints(2, 3), "label": ints(2)}, dims={"seq": 4})
        assert failure(BATCH, {"inputs": ints(2, 3), "labels": ints(2)})
        jm.check(rows, jm.zeros(rows))
        assert failure(rows, jnp.asarray(ints(8)))
        project(ints(2, 3))
        with pytest.raises(jm.MismatchError, match="result"):
            project(ints(2, 3), keep=slice(1))


def test_checked_takes_methods_and_every_kind_of_parameter():
    pair = jm.checked({"x": meta("n"), "rest": (meta("n"),), "named": {"x": meta("n")}})

    class Model:
        @pair
        def method(self, x, /, *rest, **named):
            return len(x)

        @jm.checked({"x": meta(2)})
        @staticmethod
        def static(x):
            return len(x)

        @jm.checked({"x": meta("n")}, returns=meta("n"), dims={"n": 2})
        async def later(self, x):
            return x

    assert Model().method(ints(2), ints(2), x=ints(2)) == Model().static(ints(2)) == 2
    assert asyncio.run(Model().later(ints(2))).shape == (2,)
    with pytest.raises(jm.MismatchError, match="named/x"):
        Model().method(ints(2), ints(2), x=ints(3))
    with pytest.raises(jm.MismatchError, match="dims="):
        asyncio.run(Model().later(ints(3)))


def test_checked_refuses_a_name_that_is_no_parameter():
    with pytest.raises(jm.MetaError, match="no parameter 'imput'; did you mean 'input'"):
        jm.checked({"imput": meta()})(lambda input: input)
    with pytest.raises(TypeError, match="takes a dict"):
        jm.checked(len)


def test_ever_new_dicts_of_metas_are_not_all_kept():
    first = meta(0)
    kept = weakref.ref(first)
    jm.check({"x": first}, {"x": ints(0)})
    del first
    for length in range(1, 300):
        jm.check({"x": meta(length)}, {"x": ints(length)})
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("is_decorated", [False, True], ids=["check", "checked"])
def test_ever_new_lengths_take_no_more_and_more_memory(is_decorated):
    meta = TensorMeta(("n",), "int8")
    check = jm.checked({"x": meta})(lambda x: x) if is_decorated else lambda x: jm.check(meta, x)
    data = np.zeros(5000, "int8")
    tracemalloc.start()
    try:
        for length in range(len(data)):
            check(data[:length])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 500_000


def test_only_a_number_that_does_not_fit_is_called_out_of_range():
    small = TensorMeta((), "int8")
    assert "300 is outside the range of int8" in str(failure(small, 300))
    assert "outside the range" not in str(failure(small, 3, strict=True))


def test_in_one_process_a_part_is_the_whole_and_need_not_be_placed(auto_mesh):
    rows = jm.TensorMeta(("n", 3), "float32")
    sharded = rows.shard(auto_mesh, axes={"n": "data"})
    assert jm.check(sharded, jnp.ones((8, 3)), local=True) == {"n": 8}
    with pytest.raises(jm.MismatchError, match="shape"):
        jm.check(sharded, jnp.ones((8, 2)), local=True)
    planned = rows.shard(auto_mesh.abstract_mesh, axes={"n": "data"})
    for metas, words in [(rows, "needs a sharding"), (planned, "needs a mesh of devices")]:
        with pytest.raises(jm.MetaError, match=words):
            jm.check(metas, jnp.ones((8, 3)), local=True)
