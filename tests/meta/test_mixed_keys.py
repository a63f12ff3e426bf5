"""JAX cannot flatten a dict whose keys do not sort, and does not say where that dict is."""

import collections

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import strategies

META, ARRAY = jm.TensorMeta((2,), "float32"), np.zeros(2, "float32")
FRESH = [jm.Rule(None, "*")]


def mixed(leaf):
    return {"a": [{0: leaf, "w": leaf}]}


def plain(leaf):
    return {"a": [{"0": leaf, "w": leaf}]}


def identity(tree):
    return tree


CALLS = {
    "TreeMeta": lambda: jm.TreeMeta(mixed(META)),
    "map": lambda: jm.TreeMeta([META]).map(mixed),
    "like": lambda: jm.TreeMeta([META]).shard(jax.make_mesh((1,), ("x",)), like=mixed(META)),
    "describe": lambda: jm.describe(mixed(ARRAY)),
    "abstract": lambda: jm.abstract(mixed(META)),
    "shardings": lambda: jm.shardings(mixed(META)),
    "zeros": lambda: jm.zeros(mixed(META)),
    "ones": lambda: jm.ones(mixed(META)),
    "full": lambda: jm.full(mixed(META), 2),
    "refill": lambda: jm.refill(mixed(ARRAY)),
    "sample": lambda: jm.sample(mixed(META), jax.random.key(0)),
    "from_data's metas": lambda: jm.from_data(mixed(META), plain(ARRAY)),
    "from_data's data": lambda: jm.from_data(plain(META), mixed(ARRAY)),
    "collate": lambda: jm.collate(mixed(META.batched("b")), []),
    "check's metas": lambda: jm.check(mixed(META), plain(ARRAY)),
    "check's arrays": lambda: jm.check(plain(META), mixed(ARRAY)),
    "check of a tree of arrays": lambda: jm.check(plain(ARRAY), mixed(ARRAY), values=True),
    "checked's metas": lambda: jm.checked({"tree": mixed(META)})(identity)(plain(ARRAY)),
    "checked's argument": lambda: jm.checked({"tree": plain(META)})(identity)(mixed(ARRAY)),
    "checked's result": lambda: jm.checked({}, returns=plain(META))(mixed)(ARRAY),
    "diff's expected": lambda: jm.diff(mixed(META), plain(ARRAY)),
    "diff's found": lambda: jm.diff(plain(ARRAY), mixed(ARRAY), values=True),
    "summary": lambda: jm.summary(mixed(META)),
    "to_json": lambda: jm.to_json(mixed(META)),
    "eval_meta's argument": lambda: jm.eval_meta(identity, mixed(META)),
    "eval_meta's result": lambda: jm.eval_meta(mixed, META),
    "trace's argument": lambda: jm.trace(identity, mixed(META)),
    "trace's result": lambda: jm.trace(mixed, META),
    "step_memory's argument": lambda: jm.step_memory(identity, mixed(META)),
    "step_memory's result": lambda: jm.step_memory(mixed, META),
    "save": lambda: jm.save(mixed(ARRAY), "saved"),
    "save's like": lambda: jm.save(plain(ARRAY), "saved", like=mixed(META)),
    "load's metas": lambda: jm.load(mixed(META), plain(ARRAY)),
    "load's source": lambda: jm.load(plain(META), mixed(ARRAY)),
    "init as a tree": lambda: jm.load(plain(META), {}, rules=FRESH, init=mixed(ARRAY)),
    "init's result": lambda: jm.load(plain(META), {}, rules=FRESH, init=lambda: mixed(ARRAY)),
    "draft_rules": lambda: jm.draft_rules(mixed(META), plain(ARRAY)),
    "record's argument": lambda: jm.record(identity, mixed(ARRAY)),
    "record's result": lambda: jm.record(mixed, ARRAY),
    "compare": lambda: jm.compare(jm.record(jnp.sin, ARRAY), identity, mixed(ARRAY)),
    "strategies.arrays": lambda: hypothesis.find(strategies.arrays(mixed(META)), bool),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_error_gives_the_dicts_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jm.MetaError, match="a/0: JAX cannot sort .* dict, such as 0 and 'w'"):
        CALLS[name]()


@pytest.mark.parametrize(
    "node",
    [
        collections.defaultdict(int, {0: META, "w": META}),
        {b"w": META, "w": META},
        {1j: META, 2j: META},
        {(0,): META, ("w",): META},
    ],
)
def test_any_keys_that_do_not_sort_are_found_and_the_advice_works(node):
    with pytest.raises(jm.MetaError, match="^b: JAX cannot sort"):
        jm.TreeMeta({"a": collections.OrderedDict(node), "b": node})
    assert len(jm.TreeMeta(collections.OrderedDict(node))) == 2
    assert len(jm.TreeMeta({str(key): meta for key, meta in node.items()})) == 2


def test_a_containers_own_error_is_left_as_it_is():
    class Broken:
        pass

    def flatten(_):
        raise ValueError("its own")

    jax.tree_util.register_pytree_node(Broken, flatten, lambda *_: Broken())
    with pytest.raises(ValueError, match="^its own$"):
        jm.describe({"a": Broken()})
