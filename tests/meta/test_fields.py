"""No field of any meta is lost on any way round. A new field fails here until it has an example."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import jaxmeta as jm

X = jm.TensorMeta((2, 2), "int8")
OPERATION = jm.OperationMeta([X], [X], name="a", type="Neg", order=0)
GRAPH = jm.GraphMeta([X], [X], [OPERATION])
# A plain value of each class, and for each field another value than that one's.
EXAMPLES = {
    X: {
        "shape": ("n", ...),
        "dtype": None,
        "name": "x",
        "sharding": jax.NamedSharding(AbstractMesh((2,), ("d",)), jax.P("d")),
        "layout": "NC",
        "quant": jm.QuantParams(0.5),
        "weak_type": True,
        "const": True,
        "bounds": (-1, None),
    },
    jm.QuantParams([0.5, 0.25], axis=0): {
        "scale": np.float32([1, 2]),
        "zero_point": np.int32([1, 2]),
        "bits": 4,
        "axis": 1,
        "block_size": 2,
        "narrow": True,
        "rounding": "half_away",
    },
    OPERATION: {
        "inputs": (None,),
        "outputs": (),
        "name": "b",
        "type": "Abs",
        "order": 1,
        "subgraphs": (GRAPH,),
        "flops": "2*n",
    },
    GRAPH: {
        "inputs": jm.TreeMeta({"x": X}),
        "outputs": jm.TreeMeta(()),
        "operations": (),
        "constants": jm.TreeMeta({"w": X}),
        "name": "g",
    },
}
WAYS_ROUND = {
    "deepcopy": copy.deepcopy,
    "replace": dataclasses.replace,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "json": lambda value: jm.from_json(jm.to_json(value)),
    "pytree": lambda value: jax.tree.map(lambda leaf: leaf, value),
}
CASES = [
    pytest.param(plain, field.name, id=f"{type(plain).__name__}.{field.name}")
    for plain in EXAMPLES
    for field in dataclasses.fields(plain)
]


@pytest.mark.parametrize(("plain", "field"), CASES)
def test_a_field_counts_and_comes_back(plain, field):
    other = EXAMPLES[plain][field]
    value = dataclasses.replace(plain, **{field: other})
    assert value != plain
    for way, go_round in WAYS_ROUND.items():
        back = go_round(value)
        assert np.all(getattr(back, field) == other), way
        assert (back, hash(back)) == (value, hash(value)), way
    if plain is not GRAPH:
        assert repr(value) != repr(plain)


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(X)])
def test_a_tensors_field_outlives_changes_to_the_others(field):
    value = X.replace(**{field: EXAMPLES[X][field]})
    tree = jm.TreeMeta({"x": value})
    assert value.replace() == value.canonical() == value.bind() == value
    assert tree.cast_floats("bf16")["x"] == jax.tree.map(lambda leaf: leaf, tree)["x"] == value
