import shutil

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import TensorMeta
from jaxmeta.__main__ import main

tf = pytest.importorskip("tensorflow")


@pytest.fixture
def frozen(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (None, 3), name="x")
        anything = tf.compat.v1.placeholder(tf.string, name="anything")
        hidden = tf.matmul(x, tf.constant(1.0, shape=(3, 4), name="w"), name="dense")
        tf.math.top_k(hidden, 2, name="top")
        tf.io.write_file(str(tmp_path / "ran"), anything)
    definition = graph.as_graph_def()
    # A file need not list its nodes in executing order.
    definition.node.reverse()
    (tmp_path / "frozen.pb").write_bytes(definition.SerializeToString())
    return tmp_path / "frozen.pb"


def test_a_frozen_graph_has_inferred_shapes(frozen):
    graph = jm.read_graph(frozen)
    assert graph.tensor("dense") == TensorMeta((None, 4), "float32", name="dense:0")
    assert graph.tensor("top:1") == TensorMeta((None, 2), "int32", name="top:1")
    assert graph.tensor("anything") == TensorMeta(None, "string", name="anything:0")
    assert (set(graph.inputs), list(graph.outputs)) == ({"x:0", "anything:0"}, ["top:0", "top:1"])
    assert graph.constants["w:0"].const
    assert (
        graph.operation("x").order < graph.operation("dense").order < graph.operation("top").order
    )
    assert jm.from_data(graph.tensor("x"), range(6)).shape == (2, 3)
    assert not (frozen.parent / "ran").exists()


def test_a_saved_model_is_read_by_signature(tmp_path):
    module = tf.Module()
    module.kernel = tf.Variable(tf.ones((3, 4)), name="kernel")
    spec = [tf.TensorSpec((None, 3), name="features")]
    project = tf.function(
        lambda features: {"scores": tf.matmul(features, module.kernel, name="mm")}, spec
    )
    count = tf.function(lambda features: {"rows": tf.shape(features)[0]}, spec)
    tf.saved_model.save(module, tmp_path, signatures={"serving_default": project, "count": count})

    graph = jm.read_graph(tmp_path)
    assert graph == jm.read_graph(tmp_path / "saved_model.pb", signature="serving_default")
    assert (
        graph.tensor("features")
        == graph.tensor("serving_default_features")
        == graph.inputs["features"]
    )
    assert graph.outputs["scores"].shape == graph.tensor("mm").shape == (None, 4)
    assert graph.constants["kernel"].shape == (3, 4)
    assert jm.read_graph(tmp_path, signature="count").outputs["rows"].shape == ()
    with pytest.raises(jm.ReadError, match=r"one of \['count', 'serving_default'\]"):
        jm.read_graph(tmp_path, signature="__saved_model_init_op")


@pytest.mark.parametrize("name", ["broken.pb", "saved_model.pb"])
def test_a_broken_file_is_a_read_error(frozen, name):
    whole = frozen.read_bytes()
    path = frozen.with_name(name)
    for content in (
        b"",
        whole[:50],
        whole[:-9],
        b"<html>404</html>",
        whole.replace(b"MatMul", b"NoSuch"),
    ):
        path.write_bytes(content)
        with pytest.raises(jm.ReadError, match=name):
            jm.read_graph(path)


def assert_as_listed(meta, entry):
    dtype = None if entry["dtype"] == "resource" else entry["dtype"]
    assert meta.replace(const=False) == TensorMeta(entry["shape"], dtype, name=entry["name"])


def test_third_party_files(third_party):
    folder, expected = third_party
    files = {name: entry for name, entry in expected.items() if name.startswith("tf/")}
    assert len(files) == len(list(folder.glob("tf/*"))) > 0
    for name, entry in files.items():
        graph = jm.read_graph(folder / name)
        if "meta_graphs" in entry:
            (meta_graph,) = entry["meta_graphs"]
            sides = meta_graph["signatures"]["serving_default"]
            listed = meta_graph["object_graph_variables"]
            assert sorted(graph.constants) == sorted(variable["name"] for variable in listed)
        else:
            sides = {side: {x["name"]: x for x in entry[side]} for side in ("inputs", "outputs")}
            listed = entry["tensors"]
            assert len(graph.operations) == entry["node_count"]
            assert sum(op.num_outputs for op in graph.operations) == entry["tensor_count"]
        for side, tensors in sides.items():
            assert sorted(getattr(graph, side)) == sorted(tensors)
            for key, tensor in tensors.items():
                assert_as_listed(getattr(graph, side)[key], tensor)
        for tensor in listed:
            assert_as_listed(graph.tensor(tensor["name"]), tensor)


def test_tensorflows_tensors_are_tensors():
    tree = {"c": tf.ones((2, 3), tf.bfloat16), "v": tf.Variable([1]), "s": tf.TensorSpec([None, 2])}
    assert list(map(str, jm.describe(tree).values())) == [
        "bfloat16[2,3]",
        "float32[?,2]",
        "int32[1]",
    ]
    assert jm.describe(tf.TensorSpec(None, tf.string)) == jm.TensorMeta(None, "string")
    assert jm.from_data(jm.TensorMeta((1,), "int32"), tree["v"]).tolist() == [1]


def graph_of(tmp_path, fn, *shapes):
    traced = tf.function(fn, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))
    (tmp_path / "g.pb").write_bytes(traced.graph.as_graph_def().SerializeToString())
    return jm.read_graph(tmp_path / "g.pb")


def with_gradient(fn):
    return lambda x, w: tf.gradients(fn(x, w), [x, w])


@pytest.mark.parametrize(
    ("fn", "shapes", "flops"),
    [
        (lambda x, w: tf.matmul(x, w, True, True), [(3, 5), (4, 3)], 120),
        (tf.matmul, [(2, 5, 3), (1, 3, 4)], 240),
        (tf.matmul, [(None, 3), (3, 4)], None),
        (lambda x, w: tf.einsum("bij,jk->bik", x, w), [(2, 5, 3), (3, 4)], 240),
        (
            with_gradient(lambda x, w: tf.nn.conv2d(x, w, 2, "SAME")),
            [(1, 8, 8, 2), (3, 3, 2, 4)],
            3 * 2304,
        ),
        (
            with_gradient(lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID")),
            [(1, 6, 6, 2), (3, 3, 2, 4)],
            3 * 2304,
        ),
        (lambda x: tf.function(tf.matmul)(x, x), [(3, 3)], 54),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x), [(3, 3)], 108),
        (lambda x: tf.while_loop(lambda x: x[0, 0] > 0, lambda x: [x @ x], [x]), [(3, 3)], None),
        (lambda x: tf.while_loop(lambda x: x[0, 0] > 0, lambda x: [-x], [x]), [(3, 3)], 0),
        (lambda x: tf.py_function(abs, [x], tf.float32), [(3,)], None),
    ],
)
def test_flops(tmp_path, fn, shapes, flops):
    assert graph_of(tmp_path, fn, *shapes).flops == flops


def test_flops_in_tensorflow_1s_control_flow_are_unknown(tmp_path):
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, (3, 3))
            (x,) = tf.while_loop(lambda x: x[0, 0] > 0, lambda x: [x @ x], [x])
            x = tf.matmul(x, x, name="between")
            x = tf.cond(x[0, 0] > 0, lambda: x @ x, lambda: x)
            tf.matmul(x, x, name="after")
    finally:
        tf.compat.v1.enable_control_flow_v2()
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def(add_shapes=True).SerializeToString())
    operations = jm.read_graph(tmp_path / "g.pb").operations
    assert [op.flops for op in operations if op.type == "MatMul"] == [None, 54, None, 54]


# Large enough to be left in the file when that is parsed.
W = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)


def loaded(path):
    """Every tensor's values, by the file's name for it."""
    return jm.load({meta.name: meta for _, meta in jm.read(path).items()}, path, xp=np)


def test_a_frozen_graphs_constants_load(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (2, 64), name="x")
        tf.matmul(x, tf.constant(W, name="large"), name="y")
        tf.constant(1.5, tf.bfloat16, (2, 3), name="repeated")
        tf.constant(np.int8([1, 2]), tf.qint8, name="quantized")
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    found = loaded(tmp_path / "g.pb")
    np.testing.assert_array_equal(found.pop("large:0"), W)
    assert {name: (x.dtype.name, x.tolist()) for name, x in found.items()} == {
        "repeated:0": ("bfloat16", [[1.5] * 3] * 2),
        "quantized:0": ("int8", [1, 2]),
    }
    graph = jm.read_graph(tmp_path / "g.pb")
    assert (list(graph.inputs), graph.operation("large").type) == (["x:0"], "Const")
    assert graph.constants["large:0"] == TensorMeta(W.shape, "f32", name="large:0", const=True)
    assert graph.flops == 2 * 2 * W.size


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model with two signatures and no default, whose variables have no names of their own."""
    module = tf.Module()
    module.layers = [tf.Variable(W), tf.Variable(tf.ones(3, tf.bfloat16))]
    module.step = tf.Variable(7, dtype=tf.int64)
    spec = [tf.TensorSpec((2, 64))]
    signatures = {
        "project": tf.function(lambda x: {"y": tf.matmul(x, module.layers[0])}, spec),
        "fixed": tf.function(lambda x: {"y": tf.nn.relu(x @ tf.constant(-W, name="held"))}, spec),
    }
    folder = tmp_path_factory.mktemp("exported")
    tf.saved_model.save(module, folder, signatures=signatures)
    return folder


@pytest.fixture
def saved(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "10")


def test_variables_have_their_checkpoints_names_and_load(saved):
    found = loaded(saved)
    (held,) = (name for name in found if name.endswith("/held:0"))
    np.testing.assert_array_equal(found.pop(held), -W)
    assert list(found) == ["layers/0", "layers/1", "step"]
    for name, values in found.items():
        key = f"{name}/.ATTRIBUTES/VARIABLE_VALUE"
        stored = tf.train.load_variable(str(saved / "variables/variables"), key)
        assert (values.dtype, values.tobytes()) == (stored.dtype, stored.tobytes())
    for signature in ("project", "fixed"):
        assert jm.read_graph(saved, signature=signature).flops == 2 * 2 * W.size
    with pytest.raises(jm.ReadError, match=r"one of \['fixed', 'project'\] as signature="):
        jm.read_graph(saved)


def test_a_serving_root_stands_for_its_newest_version(saved):
    root = saved.parent
    (root / "9").mkdir()
    (root / "9/saved_model.pb").write_bytes(b"older")
    assert jm.read(root) == jm.read(saved)
    assert jm.read_graph(root, signature="fixed") == jm.read_graph(saved, signature="fixed")
    (root / "11").mkdir()
    with pytest.raises(jm.ReadError, match="newest version, 11, has no saved_model.pb"):
        jm.read(root)
    (root / "011").mkdir()
    with pytest.raises(jm.ReadError, match="011 and 11 are the same version"):
        jm.read(root)


def test_lost_or_damaged_variables_are_a_read_error(saved):
    (data,), index = saved.glob("variables/*.data-*"), saved / "variables/variables.index"
    whole = data.read_bytes()
    data.write_bytes(whole.replace(W[5].tobytes(), W[6].tobytes()))
    with pytest.raises(jm.ReadError, match="cannot read layers/0.*hecksum"):
        loaded(saved)
    for damage, message in (
        (lambda: data.write_bytes(whole[:100]), "truncated"),
        (data.unlink, "00000-of-00001 is missing"),
        (lambda: index.write_bytes(index.read_bytes()[:-9]), "variables.index: .*cannot open"),
        (index.unlink, "variables.index is missing"),
    ):
        damage()
        with pytest.raises(jm.ReadError, match=message):
            jm.read(saved)
    assert jm.read_graph(saved, signature="project").outputs["y"].shape == (2, 128)


def test_an_unknown_operation_is_named_and_does_not_stop_read(saved, frozen, capsys):
    for path, old, options in (
        (saved / "saved_model.pb", b"Relu", {"signature": "fixed"}),
        (frozen, b"TopK", {}),
    ):
        before = jm.read(path)
        path.write_bytes(path.read_bytes().replace(old, b"Rare"))
        assert jm.read(path) == before
        with pytest.raises(jm.ReadError, match="lacks its operations Rare"):
            jm.read_graph(path, **options)
    assert main(["show", str(frozen)]) == 0
    assert main(["show", str(frozen), "--ops"]) == 2
    assert "lacks its operations Rare" in capsys.readouterr().err


def test_an_old_signature_with_no_dims_takes_the_graphs_shape(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.float32, (None, 1), name="x")
    from tensorflow.core.protobuf import saved_model_pb2

    model = saved_model_pb2.SavedModel()
    entry = model.meta_graphs.add(graph_def=graph.as_graph_def()).signature_def["only"]
    entry.inputs["x"].name = entry.outputs["y"].name = "x:0"
    entry.outputs["y"].tensor_shape.SetInParent()
    (tmp_path / "saved_model.pb").write_bytes(model.SerializeToString())
    assert jm.read_graph(tmp_path).inputs["x"].shape == (None, 1)


def test_third_party_serving_models(third_party):
    folder = third_party[0].parent / "checkpoints/tf"
    if not folder.is_dir():
        pytest.skip("there is no checkpoints folder beside JAXMETA_MODELS")
    half = folder / "saved_model_half_plus_three"
    assert jm.read_graph(half).inputs["x"].shape == (None, 1)
    assert loaded(half) == {"a": 0.5, "b": 3, "c": 3}
    assert loaded(folder / "saved_model_counter/00000123") == {"counter": 0}
