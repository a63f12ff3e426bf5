import collections
import json
import pickle

import jax
import numpy as np
import pytest
from helpers.models import LIBRARIES, train_state
from helpers.paths import DATA
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P
from jax.sharding import AbstractMesh, AxisType

import jaxmeta as jm
from jaxmeta import GraphMeta, OperationMeta, QuantParams, TensorMeta, TreeMeta, strategies

VERSION_1 = DATA / "version1.json"


def version_1_graph():
    """What tests/data/version1.json holds. Neither may ever change."""
    mesh = AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit, AxisType.Auto))
    sharding = NamedSharding(mesh, P(None, ("data", "model")), memory_kind="pinned_host")
    quant = QuantParams(
        np.float16([[0.1], [3]]),
        np.int8([[1], [-2]]),
        bits=4,
        axis=1,
        block_size=4,
        narrow=True,
        rounding="half_away",
    )
    w = TensorMeta(
        (2, 4), "int8", name="w", sharding=sharding, layout="NC4", quant=quant, const=True
    )
    x = TensorMeta(("batch", "2*seq + 1", None, ...), "bfloat16", name="żółw")
    cache = TensorMeta(("n", 8), "int4", quant=QuantParams(TensorMeta(("n",), "float32"), axis=0))
    body = GraphMeta([TensorMeta(None, None)], (), [])
    operation = OperationMeta(
        [x, None, w], [cache], name="op", type="Loop", order=0, subgraphs=[body]
    )
    carried = jm.describe(["text", True, 3, 0.5, float("inf"), 1j, QuantParams(0.3)], scalars=False)
    return GraphMeta(
        collections.OrderedDict(x=x, key=TensorMeta((), "key<fry>")),
        {
            "cache": (cache, None),
            "step": {7: TensorMeta((), "int32", weak_type=True)},
            "carried": carried,
        },
        [operation],
        constants={"w": w},
        name="net",
    )


def test_version_1_reads_for_good_and_is_what_is_written():
    assert jm.from_json(VERSION_1.read_text()) == jm.read_graph(VERSION_1) == version_1_graph()
    assert jm.to_json(version_1_graph()) == VERSION_1.read_text()
    assert list(jm.read(VERSION_1)) == ["w"]


ALL_DTYPES = strategies.dtypes(
    kinds=("bool", "int", "float", "complex", "key", "float0", "string"), buildable=False
)
METAS = strategies.tensor_metas(
    dtypes=ALL_DTYPES, shapes=strategies.shapes(static=False)
) | strategies.tensor_metas(quantized=True, layouts=True)


@given(METAS | strategies.tree_metas(METAS))
def test_every_field_round_trips(meta):
    text = jm.to_json(meta)
    assert jm.from_json(text) == meta
    assert jm.to_json(jm.from_json(text)) == text


@given(st.data())
def test_a_real_mesh_comes_back_abstract(mesh, data):
    meta = data.draw(strategies.tensor_metas(mesh=mesh))
    assert jm.from_json(jm.to_json(meta)) == pickle.loads(pickle.dumps(meta))


@pytest.mark.parametrize("library", LIBRARIES)
def test_custom_containers_come_back_with_the_same_paths(library):
    tree = jm.describe(train_state(library))
    assert dict(jm.from_json(jm.to_json(tree)).items()) == dict(tree.items())


def test_the_given_tree_is_flattened_once():
    flattened = []

    @jax.tree_util.register_pytree_node_class
    class Layer:
        def __init__(self, weight):
            self.weight = weight

        def tree_flatten(self):
            flattened.append(self)
            return [self.weight], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    layer = Layer(np.ones(2))
    assert list(jm.from_json(jm.to_json({"layer": layer}))) == ["layer/0"]
    # The other is a copy that holds metas, which is opened for its keys.
    assert [node is layer for node in flattened] == [True, False]


def test_a_traced_graph_round_trips():
    graph = jm.trace(lambda x: jax.lax.map(jax.numpy.sin, x * 2), TensorMeta(("n", 2), "f32"))
    assert jm.from_json(jm.to_json(graph)) == graph


def test_the_order_of_keys_does_not_matter():
    assert (
        jm.from_json(json.dumps(json.loads(VERSION_1.read_text()), sort_keys=True))
        == version_1_graph()
    )


def test_one_changed_tensor_is_one_changed_line():
    before, after = (jm.to_json({"b": np.ones(1), "a": np.ones(n)}).splitlines() for n in (2, 3))
    assert sum(left != right for left, right in zip(before, after, strict=True)) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "g.json").write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert jm.read_graph(tmp_path / "g.json") == jm.from_json("\ufeff" + VERSION_1.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3, "novel": 0', "version 3.*upgrade"),
        ('"version": 1', '"version": "1"', "version must be an integer"),
        ('"version": 1', '"version": 1, "version": 1', "occurs twice"),
        (
            '"layout"',
            '"layuot"',
            "constants/w|inputs/2: tensor has no field 'layuot'; did you mean 'layout'",
        ),
        ('"const": true', '"const": 1', "const must be true or false, found 1"),
        ('"shape": [2, 4]', '"shape": [2.0, 4]', "each of shape must be"),
        ('"dtype": "int4"', '"dtype": "os.system"', "unknown dtype"),
        ('"2*seq + 1"', '"__import__(1)"', "bad dim"),
        ('"tuple"', '"pickle"', "a node has one key of"),
        ("[1, -2]", "[1, 300]", "outside int8"),
        ('["data", "model"]]', '["data", "data"]]', "once"),
    ],
)
def test_a_fault_is_named(old, new, message):
    assert old in VERSION_1.read_text()
    with pytest.raises(jm.ReadError, match=message):
        jm.from_json(VERSION_1.read_text().replace(old, new))


def test_any_wrong_value_anywhere_reads_or_is_a_read_error():
    document = json.loads(VERSION_1.read_text())

    def places(node):
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(len(node)):
                yield node, key
                yield from places(node[key])

    refused = tried = 0
    for node, key in list(places(document)):
        kept = node[key]
        for node[key] in (None, -1, 10**30, 1.5, "x", True, [[]], {}):
            tried += 1
            try:
                jm.from_json(json.dumps(document))
            except jm.ReadError:
                refused += 1
        node[key] = kept
    assert refused > 0.8 * tried


def test_what_could_not_be_read_back_is_not_written():
    deep = TensorMeta((), "f32")
    for _ in range(99):
        deep = [deep]
    assert jm.from_json(jm.to_json(deep)) == TreeMeta(deep)
    with pytest.raises(jm.MetaError, match="nests over 100"):
        jm.to_json([deep])
    with pytest.raises(jm.ReadError, match="nests over 100"):
        jm.from_json(
            jm.to_json(deep).replace('"tree": {', '"tree": {"list": [{').replace("\n  }\n}", "]}}}")
        )
    with pytest.raises(jm.MetaError, match="traced scale"):
        jax.jit(jm.to_json)(QuantParams(1.0))
