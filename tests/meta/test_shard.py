import jax
import numpy as np
import pytest
from hypothesis import given
from jax import NamedSharding, P
from jax.sharding import AbstractMesh

import jaxmeta as jm
from jaxmeta import TensorMeta, TreeMeta, strategies

PLAN = AbstractMesh((4, 2), ("data", "model"))


def meta(*shape, **fields):
    return TensorMeta(shape, "float32", **fields)


def specs(tree):
    return {path: leaf.sharding.spec for path, leaf in tree.items()}


def test_the_base_spec_is_the_first_that_applies():
    had = NamedSharding(PLAN, P(None, "model"))
    tree = TreeMeta(
        {name: meta("n", 8, sharding=had) for name in ("ruled", "named")}
        | {"kept": meta(8, 8, sharding=had), "bare": meta(8)}
    )
    rules = [("rul*", P("model")), ("ruled", P("data"))]
    assert specs(tree.shard(PLAN, rules=rules, axes={"n": "data"})) == {
        "ruled": P("model"),
        "named": P("data"),
        "kept": P(None, "model"),
        "bare": P(),
    }


@pytest.mark.parametrize(
    ("shape", "rule", "fsdp", "spec"),
    [
        ((8, 16), None, "data", P(None, "data")),
        ((8, 8), None, "data", P("data")),
        ((8, 18), None, "data", P("data")),
        ((8, 12), None, ("data", "model"), P(("data", "model"))),
        ((8, 16), P(None, "model"), "data", P("data", "model")),
        ((8, 16), P("data"), "data", P("data")),
        ((8, 16), P("model"), ("data", "model"), P("model", "data")),
        ((2048, 2048), P(), "data", P()),
        ((0, 3), None, "data", P()),
        ((), None, "data", P()),
    ],
)
def test_fsdp_splits_the_largest_unsplit_dim_that_it_divides(shape, rule, fsdp, spec):
    rules = [] if rule is None else [("*", rule)]
    assert meta(*shape).shard(PLAN, rules=rules, fsdp=fsdp).sharding.spec == spec


@pytest.mark.parametrize(
    ("leaf", "options", "message"),
    [
        (meta(8), {"rules": [("w", P())]}, "'w' matches no tensor"),
        (meta(8), {"axes": {"batch": "data"}}, "'batch'.*shard before binding"),
        (
            meta(17, 2),
            {"rules": [("*", P(("data", "model")))]},
            r"a/w: dim 0 of \[17,2\].*'data'.* 8 ways",
        ),
        (meta(8), {"rules": [("*", P(None, None))]}, "a/w: .*more entries"),
        (meta(8), {"rules": [("*", P("tensor"))]}, "a/w: .*no axis 'tensor'"),
        (meta(8), {"fsdp": "fsdp"}, "no axis 'fsdp'"),
        (meta("d", "d"), {"axes": {"d": "model"}}, "a/w: .*twice"),
        (meta(..., "d"), {"axes": {"d": "model"}}, "a/w: .*after ..."),
        (meta("d", 8), {"fsdp": "data"}, "a/w: .*bind"),
        (meta(1025, 1025), {"fsdp": "data"}, "a/w: .*4.0 MiB exceed max_replicated"),
        (meta("b", 2**22 + 1), {"axes": {"b": "model"}, "fsdp": "data"}, "max_replicated"),
        (meta(3), {"fsdp": "data", "max_replicated": 11}, "max_replicated"),
    ],
)
def test_what_would_drop_a_sharding_is_refused(leaf, options, message):
    with pytest.raises(jm.MetaError, match=message):
        TreeMeta({"a": {"w": leaf}}).shard(PLAN, **options)


def test_an_uneven_split_is_refused_when_the_dim_is_bound():
    with pytest.raises(jm.MetaError, match="x: dim 0"):
        TreeMeta({"x": meta("n")}).shard(PLAN, axes={"n": "data"}).bind(n=6)


def test_a_plan_moves_to_a_real_mesh_with_its_memory_kinds(mesh):
    on_host = NamedSharding(PLAN, P(), memory_kind="pinned_host")
    tree = TreeMeta(
        {"w": meta(8, 4), "m": meta(8, 4, sharding=on_host), "note": TensorMeta((), "string")}
    )
    plan = tree.shard(PLAN, fsdp="data")
    with pytest.raises(jm.MetaError, match=r"\.shard\(mesh\) with a real mesh"):
        jm.zeros(plan)
    real = plan.shard(mesh)
    arrays = jm.zeros(real)
    assert jm.describe(arrays) == real
    assert arrays["m"].sharding.memory_kind == "pinned_host"
    assert not jm.diff(plan, arrays)
    assert jm.from_data(real["m"], range(32)).sharding == arrays["m"].sharding


@given(
    strategies.tree_metas(
        strategies.tensor_metas(
            dtypes=strategies.dtypes().filter(lambda d: d.isbuiltin == 1),
            shapes=strategies.shapes(max_size=8),
        )
    )
)
def test_bytes_per_device_are_what_a_device_holds(auto_mesh, tree):
    tree = tree.shard(auto_mesh, fsdp="data")
    held = [
        np.asarray(x.addressable_shards[0].data).nbytes for x in jax.tree.leaves(jm.zeros(tree))
    ]
    assert tree.nbytes_per_device == sum(held)
