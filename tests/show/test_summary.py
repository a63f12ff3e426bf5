import collections
import re

import pytest
from helpers.flattens import CountingNode
from jax import NamedSharding, P
from jax.sharding import AbstractMesh
from rich.console import Console

import jaxmeta as jm
from jaxmeta import TensorMeta

MESH = AbstractMesh((4,), ("data",))


def placed(shape, dtype, *spec, **options):
    return TensorMeta(shape, dtype, sharding=NamedSharding(MESH, P(*spec), **options))


STATE = {
    "layers": [{"w": placed((1024, 256), "float32", "data"), "b": placed((256,), "bf16")}] * 2,
    "moment": placed((1024, 1024), "float32", "data", memory_kind="pinned_host"),
    "table": placed((512, 2), "float32"),
}


def rows(table):
    lines = [re.split(r"\s{2,}", line.strip()) for line in str(table).splitlines()]
    return {cells[0]: cells[1:] for cells in lines}


def test_each_tensor_and_the_totals():
    table = rows(jm.summary(STATE))
    assert table["layers/1/w"] == [
        "float32",
        "[1024,256]",
        "P('data')",
        "262,144",
        "1.0 MiB",
        "256.0 KiB",
    ]
    assert table["bfloat16"] == ["2 tensors", "512", "1.0 KiB", "1.0 KiB"]
    assert table["total"] == ["6 tensors", "1,574,400", "6.0 MiB", "1.5 MiB"]
    assert table["on devices"][-1] == "517.0 KiB"
    assert table["offloaded to host"][-2:] == ["4.0 MiB", "1.0 MiB"]
    assert (
        "Largest of 3 replicated: table (4.0 KiB), layers/0/b (512 B), layers/1/b (512 B)." in table
    )


def test_depth_folds_subtrees():
    table = rows(jm.summary(STATE, depth=1))
    assert table["layers/*"] == ["mixed", "4 tensors", "mixed", "524,800", "2.0 MiB", "513.0 KiB"]
    assert table["table"][1] == "[512,2]"
    assert rows(jm.summary(STATE, depth=0))["*"][1] == "6 tensors"
    with pytest.raises(jm.MetaError, match="negative"):
        jm.summary(STATE, depth=-1)


def labels(table):
    return [line.split()[0] for line in re.split(r"\n-[- ]+\n", str(table))[1].splitlines()]


def test_rows_are_in_the_trees_order_with_layer_2_before_layer_10():
    model = collections.namedtuple("Model", "stem blocks head")
    meta = placed((4,), "f32")
    tree = model(meta, {f"block_{n}": {"w": meta} for n in (1, 2, 10)}, meta)
    paths = ["stem", *(f"blocks/block_{n}/w" for n in (1, 2, 10)), "head"]
    assert labels(jm.summary(tree)) == paths
    assert labels(jm.summary(tree, depth=2)) == [path.replace("/w", "/*") for path in paths]
    assert re.findall(r"(\S+):", repr(jm.TreeMeta(tree))) == paths


def test_fold_joins_only_rows_that_are_alike_and_keeps_the_totals():
    weights = [placed((1024,), "f32", "data")] * 9 + [placed((1024,), "f32")] * 2
    tree = {"h": [{"w": meta} for meta in [*weights, placed((8,), "f32", "data")]]}
    folded = jm.summary(tree, fold=True)
    assert labels(folded) == ["h/{0..8}/w", "h/{9..10}/w", "h/11/w"]
    sizes = ["9,216", "36.0 KiB", "9.0 KiB"]
    assert rows(folded)["h/{0..8}/w"] == ["float32", "9 × [1024]", "P('data')", *sizes]
    assert rows(folded)["total"] == rows(jm.summary(tree))["total"]
    by_layer = rows(jm.summary(tree, depth=2, fold=True))
    assert by_layer["h/{0..8}/*"] == ["float32", "9 tensors", "P('data')", *sizes]


def test_sort_puts_the_largest_row_first():
    tree = {"a": TensorMeta(("n",), "f32"), "big": TensorMeta((5,), "f32")}
    tree |= {f"h{n}": TensorMeta((8,), "int8") for n in (1, 2, 10)}
    assert labels(jm.summary(tree, sort="bytes")) == ["big", "h1", "h2", "h10", "a"]
    assert labels(jm.summary(tree, sort="bytes", fold=True)) == ["h{1..2,10}", "big", "a"]
    with pytest.raises(jm.MetaError, match="sort is \"bytes\" or None, found 'size'"):
        jm.summary(tree, sort="size")


def test_a_graphs_operations_fold_and_sort():
    operations = []
    for layer in range(12):
        for name, size in (("norm", 2), ("dense", 8)):
            outputs = [TensorMeta((size,), "int8", name=f"{name}{layer}")]
            options = {"name": f"h{layer}/{name}", "order": len(operations), "flops": size}
            operations.append(jm.OperationMeta([], outputs, type=name, **options))
    graph = jm.GraphMeta({}, {}, operations)
    folded = jm.summary(graph, fold=True)
    assert labels(folded) == ["0,", "1,"]
    assert rows(folded)["1, ..."] == ["h{0..11}/dense", "12 × dense", "int8[8]", "96 B", "96"]
    assert labels(jm.summary(graph, fold=True, sort="bytes")) == ["1,", "0,"]
    assert labels(jm.summary(graph, sort="bytes"))[:3] == ["1", "3", "5"]
    scopes = rows(jm.summary(graph, depth=1, fold=True))
    assert scopes["0-1, ..."] == ["h{0..11}/*", "12 × 2 operations", "120 B", "120"]


def test_unknown_sizes_are_never_zero():
    tree = {
        "a": TensorMeta(("n",), "f32"),
        "s": TensorMeta((2,), "string"),
        "w": TensorMeta((4,), "f32"),
    }
    table = rows(jm.summary(tree))
    assert table["a"][-3:] == ["?", "?", "?"]
    assert table["s"][-3:] == ["2", "?", "?"]
    assert table["total"][-3:] == ["6 + ?", "16 B + ?", "16 B + ?"]
    assert rows(jm.summary({}))["total"] == ["0 tensors", "0", "0 B", "0 B"]


def test_names_stay_text():
    name = "<script>[bold]\x1b[2J\n" + "long" * 50
    table = jm.summary({name: placed((4,), "f32")})
    console = Console(width=400, record=True)
    console.print(table)
    for text in (str(table), console.export_text()):
        assert "<script>[bold]\\x1b[2J\\n" + "long" * 50 in text
    assert "<script>" not in table._repr_html_()
    assert table._repr_html_().count("&lt;script&gt;") == 2


def test_a_tree_is_flattened_once():
    tree = CountingNode(jm.TensorMeta((2,), "int8"))
    assert "value" in str(jm.summary(tree))
    assert tree.total == 1
