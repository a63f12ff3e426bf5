import copy
import dataclasses
import pickle

import jax
import pytest

import jaxmeta as jm
from jaxmeta import GraphMeta, OperationMeta, QuantParams, TensorMeta

X = TensorMeta(("n", 4), "float32", name="x")
W = TensorMeta((4, 2), "int8", name="w", quant=QuantParams(0.5), const=True)
H = TensorMeta((8, 2), "float32", name="dense/out:0")
Y = TensorMeta((8, 2), "float16", name="y")
DENSE = OperationMeta([X, W, None], [H], name="dense/matmul", type="Gemm", order=0)
CAST = OperationMeta([H], [Y], name="cast", type="Cast", order=1)
GRAPH = GraphMeta({"input": X}, {"y": Y}, [CAST, DENSE], constants={"w": W}, name="net")


def test_an_operation_shows_both_sides():
    assert (DENSE.num_inputs, DENSE.num_outputs) == (3, 1)
    assert str(CAST) == "1 cast = Cast(dense/out:0: float32[8,2]) -> (y: float16[8,2])"


def test_operations_and_tensors_are_found_by_name():
    assert GRAPH.operations == (DENSE, CAST)
    assert GRAPH.operation("cast") is CAST
    assert [GRAPH.tensor(name) for name in ("x", "input", "w", "dense/out")] == [X, X, W, H]
    with pytest.raises(jm.MetaError, match="did you mean 'dense/matmul'"):
        GRAPH.operation("dense/matmull")
    with pytest.raises(KeyError, match="did you mean 'input'"):
        GRAPH.tensor("imput")


def test_a_graphs_metas_make_and_feed_its_input():
    assert jm.zeros(GRAPH.inputs.bind(n=1))["input"].shape == (1, 4)
    assert jm.from_data(GRAPH.tensor("input"), range(8)).shape == (2, 4)


@pytest.mark.parametrize("value", [DENSE, GRAPH])
def test_they_are_immutable_pytrees(value):
    copies = [copy.copy(value), copy.deepcopy(value), pickle.loads(pickle.dumps(value))]
    assert len({value, *copies, jax.jit(lambda x: x)(value)}) == 1
    assert {float(leaf) for leaf in jax.tree.leaves(value)} == {0.5, 0}
    assert jax.tree.map(lambda leaf: 2 * leaf, value) != value
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.name = "other"


def test_bad_parts_are_refused():
    with pytest.raises(TypeError, match="inputs cannot hold"):
        OperationMeta([(2, 3)], [], name="a", type="A", order=0)
    with pytest.raises(jm.MetaError, match="two operations are named 'cast'"):
        GraphMeta({}, {}, [CAST, CAST])


def test_the_summary_lists_operations_and_folds_them_by_scope():
    def lines(**options):
        return [" ".join(line.split()) for line in str(jm.summary(GRAPH, **options)).splitlines()]

    assert lines()[2:4] == [
        "0 dense/matmul Gemm float32[n,4], int8[4,2], - float32[8,2] 64 B",
        "1 cast Cast float32[8,2] float16[8,2] 32 B",
    ]
    assert lines(depth=0)[2] == "0-1 * 2 operations float32[n,4] float16[8,2] 96 B"
    assert lines(depth=1)[2].startswith("0-0 dense/* 1 operation ")
