"""A user's tree is flattened once in a call, and an error names its tensor once."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta import strategies

MESH = jax.sharding.AbstractMesh((2,), ("x",))
META = jm.TensorMeta((4,), "float32")
SHARDED = META.shard(MESH, fsdp="x")


@jax.tree_util.register_pytree_with_keys_class
class Counted:
    """Counts its flattens, and those of the copies that are rebuilt from it."""

    def __init__(self, value, flattens):
        self.value = value
        self.flattens = flattens

    def tree_flatten_with_keys(self):
        self.flattens.count += 1
        return [(jax.tree_util.GetAttrKey("value"), self.value)], self.flattens

    @classmethod
    def tree_unflatten(cls, flattens, children):
        return cls(*children, flattens)


class Flattens:
    count = 0


CALLS = {
    "TreeMeta": jm.TreeMeta,
    "describe": jm.describe,
    "describe with a name": lambda tree: jm.describe(tree, name="model"),
    "abstract": jm.abstract,
    "shardings": jm.shardings,
    "GraphMeta": lambda tree: jm.GraphMeta(tree, META, []),
    "shard": lambda tree: jm.TreeMeta(tree).shard(MESH, fsdp="x"),
    "shard like it": lambda tree: META.replace(name="mu/value").shard(MESH, like=tree),
    "shard like its meta": lambda tree: META.replace(name="value").shard(
        MESH, like=jm.TreeMeta(tree)
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_tree_is_flattened_once(call):
    # Once Flax is imported, the tree is also searched for its boxes.
    pytest.importorskip("flax.linen")
    flattens = Flattens()
    call(Counted(SHARDED, flattens))
    assert flattens.count == 1


@given(st.data())
@settings(max_examples=2)
def test_a_draw_of_arrays_flattens_the_tree_once(data):
    flattens = Flattens()
    data.draw(strategies.arrays(Counted(META, flattens)))
    assert flattens.count == 1


def test_like_may_hold_tree_metas():
    like = {"params": jm.TreeMeta({"w": SHARDED})}
    state = jm.describe({"mu": {"params": {"w": np.zeros(4)}}, "w": np.zeros(4)})
    sharded = state.shard(MESH, like=like)
    assert sharded["mu/params/w"].sharding.spec == jax.P("x")
    assert sharded["w"].sharding.spec == jax.P()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda meta: meta.replace(shape=(-2,)), "w: a dim cannot be negative"),
        (lambda meta: meta.channels, "w: float32[4] has no layout"),
        (lambda meta: jm.as_dtype("i8"), "w: dtype 'i8' can mean"),
        (lambda meta: jm.TensorMeta((-2,), "int8", name="v"), "w: v: a dim cannot be negative"),
    ],
)
def test_an_error_has_the_path_once_when_it_is_the_name_too(fn, message):
    with pytest.raises(jm.MetaError) as caught:
        jm.TreeMeta({"w": META.replace(name="w")}).map(fn)
    assert str(caught.value).startswith(message)
