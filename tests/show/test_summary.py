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
