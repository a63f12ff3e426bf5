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
DENSE = OperationMeta([X, W, None], [H], name="dense/matmul", type="Gemm", order=0, flops="16*n")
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
        "0 dense/matmul Gemm float32[n,4], int8[4,2], - float32[8,2] 64 B 16*n",
        "1 cast Cast float32[8,2] float16[8,2] 32 B 0",
    ]
    assert lines(depth=0)[2] == "0-1 * 2 operations float32[n,4] float16[8,2] 96 B 16*n"
    assert lines(depth=1)[2].startswith("0-0 dense/* 1 operation ")


def counting(*counts):
    operations = [
        OperationMeta([], [], name=f"op{at}", type="Op", order=at, flops=count)
        for at, count in enumerate(counts)
    ]
    return GraphMeta({}, {}, operations)


@pytest.mark.parametrize(
    ("counts", "flops", "shown"),
    [
        ((), 0, "0"),
        ((1000, 1000, 2**70), 2000 + 2**70, f"{2000 + 2**70:,}"),
        (("n*2", "n", 4), "3*n + 4", "3*n + 4"),
        ((1000, None), None, "1,000 + ?"),
        ((0, None), None, "?"),
    ],
)
def test_flops_add_up(counts, flops, shown):
    graph = counting(*counts)
    assert graph.flops == flops
    total = next(line for line in str(jm.summary(graph)).splitlines() if "total" in line)
    assert total.endswith(f"  {shown}")


def test_a_sum_too_long_for_an_expression_is_unknown_until_it_is_bound():
    names = [f"length_{at}" for at in range(100)]
    assert counting(*names).flops is None
    assert counting(*names).bind(dict.fromkeys(names, 2)).flops == 200


@pytest.mark.parametrize("flops", [-1, "n +", "*n", "1 - 2", 1.5, True, ...])
def test_a_bad_count_is_refused(flops):
    with pytest.raises(jm.MetaError if type(flops) in (int, str) else TypeError):
        counting(flops)


def test_bind_reaches_every_tensor_count_and_subgraph():
    loop = OperationMeta(
        [X, None], [], name="loop", type="Scan", order=0, subgraphs=[GRAPH], flops="16*n*steps"
    )
    graph = GraphMeta([X], [X], [loop], constants={"c": TensorMeta(("m",), "int8")}, name="outer")
    bound = graph.bind({"n": 3}, m="2*k")
    assert (bound.flops, bound.operation("dense/matmul").flops) == ("48*steps", 48)
    assert (bound.name, bound.constants["c"].shape) == ("outer", ("2*k",))
    assert '"n"' not in jm.to_json(bound)
    assert bound.bind(steps=2).flops == 96
    assert graph.bind() == graph
    with pytest.raises(jm.MetaError, match="no dim is named 'step'.*did you mean 'steps'"):
        graph.bind(step=1)
    with pytest.raises(jm.MetaError, match="op0: .*comes to -1"):
        counting("n - 2").bind(n=1)


@pytest.mark.parametrize(("flops", "version"), [(0, 1), (2**70, 2), ("2*n", 2), (None, 2)])
def test_only_a_count_needs_version_2(flops, version):
    outer = OperationMeta([], [], name="a", type="If", order=0, subgraphs=[counting(flops)])
    text = jm.to_json(outer)
    assert f'"version": {version}' in text
    assert text.count("flops") == version - 1
    assert jm.from_json(text) == outer
