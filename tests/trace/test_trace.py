import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.flattens import CountingNode
from helpers.models import equinox_model, linen_model, nnx_model
from jax import NamedSharding, P, lax

import jaxmeta as jm
from jaxmeta import TensorMeta

X = TensorMeta((2, 3), "float32")


def types(graph):
    return [operation.type for operation in graph.operations]


def assert_well_formed(graph, names=None):
    """Every name is unique, and every tensor is made before it is read, with one meta."""
    names = set() if names is None else names
    known = {
        meta.name: meta for tree in (graph.inputs, graph.constants) for _, meta in tree.items()
    }
    for order, operation in enumerate(graph.operations):
        assert operation.order == order
        assert all(known[meta.name] == meta for meta in operation.inputs)
        for name in (operation.name, *(meta.name for meta in operation.outputs)):
            assert name not in names
            names.add(name)
        known.update({meta.name: meta for meta in operation.outputs})
        for body in operation.subgraphs:
            assert_well_formed(body, names)
    assert all(known[meta.name] == meta for _, meta in graph.outputs.items())


def test_names_carry_parameters_paths_and_scopes(count_compiles):
    table = np.ones((1, 3), np.float32)

    def model(params, x, *rest, rate):
        with jax.named_scope("block"):
            y = lax.sin(lax.sin(x * params["w"][0]))
        return {"y": y * table * rate + rest[0], "x": x, "rate": rate}

    with count_compiles() as compiles:
        graph = jm.trace(model, {"w": [X]}, X, X, rate=0.5)
    assert not compiles
    assert graph == jm.trace(model, {"w": [X]}, X, X, rate=0.5)
    assert list(graph.inputs) == ["params/w/0", "x", "rest/0"]
    assert [op.name for op in graph.operations[:3]] == ["block/mul", "block/sin", "block/sin_1"]
    assert graph.operation("block/sin_1").inputs == (graph.tensor("block/sin"),)
    assert [(meta.shape, meta.const) for _, meta in graph.constants.items()] == [
        ((1, 3), True),
        ((), True),
    ]
    assert (graph.name, graph.outputs["x"].name, graph.outputs.tree["rate"]) == ("model", "x", 0.5)
    assert_well_formed(graph)


def test_calls_are_opened_in_place():
    @jax.custom_vjp
    def double(x):
        return lax.exp(x)

    double.defvjp(lambda x: (double(x), None), lambda _, g: (g,))
    table = np.ones((2, 3), np.float32)
    shared = jax.jit(lambda x: x * table)

    def model(x):
        return shared(shared(jax.checkpoint(lax.sin)(double(jax.nn.relu(x)))))

    graph = jm.trace(model, X)
    assert types(graph) == ["max", "exp", "sin", "mul", "mul"]
    assert graph.operations[-1].inputs[1] == graph.operations[-2].inputs[1]
    assert_well_formed(graph)
    assert_well_formed(jm.trace(jax.grad(lambda x: model(x).sum()), X))


def test_control_flow_keeps_its_bodies(auto_mesh):
    def model(x):
        x = lax.scan(lambda carry, row: (carry, lax.sin(row)), None, x)[1]
        x = lax.while_loop(lambda x: x[0, 0] < 1, lax.exp, x)
        x = lax.cond(x[0, 0] > 0, lax.cos, lax.tan, x)
        return jax.shard_map(lax.log, mesh=auto_mesh, in_specs=P("model"), out_specs=P("model"))(x)

    graph = jm.trace(model, X)
    bodies = {
        op.type: [types(body)[-1] for body in op.subgraphs]
        for op in graph.operations
        if op.subgraphs
    }
    assert bodies == {
        "scan": ["sin"],
        "while": ["lt", "exp"],
        "cond": ["tan", "cos"],
        "shard_map": ["log"],
    }
    assert graph.tensor("shard_map/body/log").shape == (1, 3)
    assert "0.0.0" in str(jm.summary(graph))
    assert_well_formed(graph)


def test_effects_tokens_refs_and_unused_outputs():
    def model(x, key):
        jax.debug.print("{}", x)
        lax.create_token()
        total = jax.new_ref(x)
        total[...] += jax.random.normal(key, x.shape)
        return lax.top_k(total[...], 1)[0]

    graph = jm.trace(model, X, jax.random.key(0))
    assert graph.tensor("create_token").shape is None
    assert graph.operation("top_k").num_outputs == 2
    assert_well_formed(graph)


def test_named_dims_and_explicit_shardings_flow_through(explicit_mesh):
    graph = jm.trace(jnp.ravel, TensorMeta(("b", 3), "float32"))
    assert graph.outputs.bind(b=8).tree.shape == (24,)
    assert graph.operations[0].outputs[0].shape == ("3*b",)
    rows = X.replace(sharding=NamedSharding(explicit_mesh, P("model")))
    assert jm.trace(lax.sin, rows).tensor("sin") == rows.replace(name="sin:0")


@pytest.mark.parametrize("library", ["nnx", "linen", "equinox"])
def test_real_models(library):
    if library == "linen":
        model, variables = linen_model()
        graph = jm.trace(model.apply, variables, X)
        assert (
            graph.operation("Net/hidden/dot_general").inputs[1].name
            == "variables/params/hidden/kernel"
        )
    elif library == "nnx":
        graph = jm.trace(lambda model, x: model(x), nnx_model(), X)
        assert graph.operation("Net/Linear/dot_general").inputs[1].name == "model/hidden/kernel"
        assert graph.operation("Net/relu/max")
    else:
        graph = jm.trace(lambda model, x: jax.vmap(model)(x), equinox_model(), X)
        assert graph.tensor("model/layers/0/weight").shape == (4, 3)
    assert types(graph).count("dot_general") == 2
    assert graph.outputs.tree.shape == (2, 2)
    assert_well_formed(graph)


def test_nnx_scopes_survive_jit_and_grad():
    def loss(model, x):
        return jax.jit(lambda model, x: model.out(x))(model, x).sum()

    graph = jm.trace(jax.grad(loss, argnums=1), nnx_model(), TensorMeta((2, 4), "float32"))
    products = [op.name for op in graph.operations if op.type == "dot_general"]
    assert [name.count("Linear/") for name in products] == [1, 1]


def test_a_whole_train_step():
    optax = pytest.importorskip("optax")
    (model, variables), optimizer = linen_model(), optax.adam(1e-3)

    def step(variables, moments, x):
        grads = jax.grad(lambda v: model.apply(v, x).var())(variables)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(variables, updates), moments

    moments = jm.eval_meta(optimizer.init, variables)
    graph = jm.trace(step, variables, moments, X)
    assert not jm.diff((variables, moments), graph.outputs, strict=True)
    assert any(op.name.startswith("transpose(jvp(Net))/hidden") for op in graph.operations)
    assert_well_formed(graph)


def test_eval_meta_flattens_the_argument_and_the_result_once():
    argument, result = CountingNode(np.zeros(2)), CountingNode(np.zeros(3))
    assert list(jm.eval_meta(lambda x: result, argument)) == ["value"]
    assert (argument.total, result.total) == (1, 1)


def test_trace_flattens_the_users_own_objects_once():
    argument, result = CountingNode(np.zeros(2)), CountingNode(np.zeros(3))
    assert list(jm.trace(lambda x: result, argument).inputs) == ["x/value"]
    assert (argument.own, result.own) == (1, 1)
