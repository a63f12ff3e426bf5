"""No tensor is taken for a carried leaf."""

import collections
import functools
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import import_nnx

import jaxmeta as jm
from jaxmeta import TensorMeta as T


class Layer:
    def __init__(self, weight):
        self.weight, self.parent = weight, self

    def __call__(self, x):
        return x


class Slotted:
    __slots__ = ("unset", "weight")

    def __init__(self, weight):
        self.weight = weight


class Rows(list):
    pass


def spec(*shape, dtype="float32"):
    return types.SimpleNamespace(shape=shape, dtype=np.dtype(dtype))


HOLDERS = {
    "deque": lambda x: collections.deque([x]),
    "subclass": lambda x: Rows([x]),
    "UserList": lambda x: collections.UserList([x]),
    "set": lambda x: frozenset([jm.describe(x)]),
    "namespace": lambda x: types.SimpleNamespace(w=x),
    "object": lambda x: Layer([Layer(x)]),
    "slots": Slotted,
}
USES = {
    "describe": jm.describe,
    "zeros": jm.zeros,
    "refill": jm.refill,
    "summary": jm.summary,
    "to_json": jm.to_json,
    "diff": lambda tree: jm.diff(tree, tree),
    "check": lambda tree: jm.check(jm.TreeMeta({"l": "train"}), tree),
    "from_data": lambda tree: jm.from_data({"l": {"w": T((2,), "f32")}}, tree),
    "load": lambda tree: jm.load(tree, {}),
    "save": lambda tree: jm.save(tree, "never"),
    "eval_meta": lambda tree: jm.eval_meta(lambda: tree),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_container_that_is_no_pytree_is_refused_everywhere(holder):
    for use in USES.values():
        with pytest.raises(jm.MetaError, match="^l: .* holds tensors, but is no pytree"):
            use({"l": HOLDERS[holder](jnp.ones(2))})


def test_what_holds_no_state_is_still_carried(auto_mesh):
    weight = jnp.ones(2)
    carried = [
        "text",
        auto_mesh,
        jax.NamedSharding(auto_mesh, jax.P()),
        lambda: weight,
        jax.nn.relu,
        functools.partial(jnp.add, weight),
        jax.jit(jnp.negative).lower(weight).compile(),
        np,
        np.float32,
        logging.getLogger(),
        collections.deque([1, 2]),
        Layer(auto_mesh),
        types.SimpleNamespace(rate=np.float32(1)),
    ]
    assert all(a is b for a, b in zip(jm.zeros(carried), carried, strict=True))


@pytest.mark.parametrize("make", [lambda n: jax.new_ref(jnp.ones(n)), spec], ids=["Ref", "spec"])
def test_whatever_has_a_shape_and_a_dtype_is_a_tensor(make):
    assert jm.diff({"x": make(2)}, {"x": make(3)})[0] == ("x", "shape", (2,), (3,))
    assert jm.describe(make(2)).nbytes == jm.describe([make(2)]).nbytes == 8
    assert jm.check(T(("n",), "float32"), make(2)) == {"n": 2}
    assert jm.zeros({"x": make(2)})["x"].tolist() == [0, 0]


def test_a_shape_and_a_dtype_that_describe_nothing_are_refused():
    with pytest.raises(jm.MetaError, match="^x: SimpleNamespace has the shape None"):
        jm.describe({"x": types.SimpleNamespace(shape=None, dtype=None)})
    with pytest.raises(TypeError, match="found SimpleNamespace"):
        jm.refill({"x": spec(2)})
    with pytest.raises(TypeError, match="description"):
        jm.from_data(T((2,), "float32"), spec(2))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_ref_is_checked_and_refilled_in_place(wrap):
    ref = jax.new_ref(jnp.ones(2))

    def step(ref):
        jm.check(T((2,), "float32"), ref)
        assert jm.refill({"r": ref}, 3)["r"] is ref

    wrap(step)(ref)
    assert ref[...].tolist() == [3, 3]


def test_a_refs_values_are_read(tmp_path):
    ref, meta = jax.new_ref(jnp.array([1.0, 2.0])), T((2,), "float32")
    jm.save({"w": ref}, tmp_path)
    found = [
        jm.load({"w": ref}, tmp_path)["w"],
        jm.load({"w": meta}, {"w": ref})["w"],
        jm.from_data(meta, ref),
        jm.from_data(meta, jm.to_bytes(meta, ref)),
        jm.quantize(T((2,), "int8", quant=jm.QuantParams(1.0)), ref),
    ]
    assert [x.tolist() for x in found] == [[1, 2]] * 5


def test_each_kind_of_flax_variable_is_seen_or_refused():
    nnx = import_nnx()
    for kind in (nnx.Param, nnx.BatchStat, nnx.Cache, nnx.Intermediate, nnx.Perturbation):
        assert jm.describe({"v": kind(jnp.ones(2))}).size == 2
    assert jm.describe({"v": nnx.Param(jnp.ones(2), ref=True)}).size == 2
    hijax = {"v": nnx.Param(jnp.ones(2), hijax=True)}
    for use in USES.values():
        with pytest.raises(jm.MetaError, match="hijax=False"):
            use(hijax)
    assert jm.describe(nnx.with_vars(hijax, hijax=False)).size == 2


def test_a_shared_variable_is_refused_with_a_fix_that_keeps_the_tie():
    nnx = import_nnx()

    class Tied(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Embed(10, 4, rngs=nnx.Rngs(0)) for _ in "ab")
            self.b.embedding = self.a.embedding

    model = Tied()
    for use in (jm.describe, jm.zeros, lambda _: jm.eval_meta(Tied)):
        with pytest.raises(jm.MetaError, match="'a/embedding' and 'b/embedding' .* nnx.state"):
            use(model)
    assert jm.describe(nnx.state(model)).size == 40
    blank = nnx.merge(nnx.graphdef(model), jm.zeros(nnx.state(model)))
    assert blank.a.embedding is blank.b.embedding
    for twice in (jnp.ones(40), nnx.state(model), model.a):
        assert jm.describe([twice] * 2).size == 80
    with pytest.raises(jm.MetaError, match="one Variable"):
        jm.describe([model.a, model.b])
