"""Where an ONNX model keeps its weights, and loading them."""

import tracemalloc

import numpy as np
import pytest
from helpers.onnx_models import helper, numpy_helper, onnx, parse
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta._meta.dtypes import BY_ONNX

# Large enough to be left in the file when that is parsed.
W = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)


@pytest.fixture
def save(tmp_path):
    def to_file(model, **options):
        (tmp_path / "model").mkdir(exist_ok=True)
        onnx.save(model, tmp_path / "model/m.onnx", **options)
        return tmp_path / "model/m.onnx"

    return to_file


def holding(*tensors):
    return helper.make_model(helper.make_graph([], "g", [], [], tensors))


def loaded(path):
    """Every tensor's values, by the file's name for it."""
    metas = {meta.name: meta for _, meta in jm.read(path).items()}
    return jm.load(metas, path, xp=np)


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def test_weights_are_found_wherever_a_model_keeps_them(save):
    def branch(values):
        inner = helper.make_graph([constant("deep", values + 1)], "inner", [], [])
        nodes = [helper.make_node("Loop", [], [], "loop", body=inner)]
        return helper.make_graph(nodes, "b", [], [], [numpy_helper.from_array(values, "w")])

    parts = numpy_helper.from_array(np.float32([5, 6]), "sparse"), np.int64([[0, 1], [1, 2]])
    sparse = helper.make_sparse_tensor(parts[0], numpy_helper.from_array(parts[1]), [2, 3])
    nodes = [
        helper.make_node("If", ["c"], [], "if", else_branch=branch(W), then_branch=branch(-W)),
        constant("table", np.arange(100)),
        helper.make_node("Constant", [], ["listed"], value_floats=[1.0, 2.0]),
        helper.make_node("Op", [], [], "op", domain="own", bias=numpy_helper.from_array(W[0])),
        helper.make_node("Scaler", ["c"], [], "scaler", domain="ai.onnx.ml", scale=[3.0, 4.0]),
    ]
    graph = helper.make_graph(nodes, "g", [], [], sparse_initializer=[sparse])
    function = helper.make_function("own", "Fn", [], ["k"], [constant("k", 2 * W)], [])
    model = helper.make_model(graph, functions=[function])
    model.training_info.add().algorithm.initializer.append(numpy_helper.from_array(W[1], "moment"))
    expected = {
        "sparse": np.float32([[0, 5, 0], [0, 0, 6]]),
        "table": np.arange(100),
        "listed": np.float32([1, 2]),
        "op/bias": W[0],
        "scaler/scale": np.float32([3, 4]),
        "w": W,
        "deep": W + 1,
        "if/1/w": -W,
        "if/1/loop/0/deep": 1 - W,
        "Fn/k": 2 * W,
        "training/algorithm/moment": W[1],
    }
    path = save(model)
    np.testing.assert_equal(loaded(path), expected)
    graph = jm.read_graph(path)
    assert list(graph.constants) == list(expected)
    assert graph.constants.nbytes == jm.read(path).nbytes == jm.describe(expected).nbytes
    assert [list(body.constants) for body in graph.operation("if").subgraphs] == [["w"], ["w"]]


def test_a_scale_counts_once(save):
    text = """g () => () {
        alias = Identity(s)
        y = DequantizeLinear <axis = 0> (w, alias, z)
        x = DequantizeLinear(v, one, zero)
    }"""
    stored = {
        "w": np.ones((4096, 2), np.int8),
        "s": np.arange(1, 4097, dtype=np.float32),
        "z": np.ones(4096, np.int8),
        "v": np.ones(3, np.int8),
        "one": np.array(1, np.float32),
        "zero": np.array(0, np.int8),
    }
    path = save(parse(text, **stored))
    graph = jm.read_graph(path)
    assert jm.read(path).nbytes == graph.constants.nbytes == jm.describe(stored).nbytes
    assert graph.constants["w"].quant == jm.QuantParams(stored["s"], stored["z"], axis=0)
    assert graph.tensor("s").shape == (4096,)
    np.testing.assert_equal(loaded(path), stored)


@pytest.mark.parametrize("count", [5, 40_001])
@pytest.mark.parametrize("is_raw", [True, False])
def test_every_dtype_loads_as_onnx_reads_it(save, count, is_raw):
    tensors = []
    for code, dtype in BY_ONNX.items():
        if dtype.kind != "T" and code in onnx.TensorProto.DataType.values():
            values = (np.arange(count) % 3).clip(dtype.name.endswith("fnu"), None).astype(dtype)
            tensors.append(
                numpy_helper.from_array(values, dtype.name)
                if is_raw
                else helper.make_tensor(dtype.name, code, [count], values)
            )
    found = loaded(save(holding(*tensors)))
    assert len(found) > 15
    for tensor in tensors:
        assert found[tensor.name].tobytes() == numpy_helper.to_array(tensor).tobytes(), tensor.name


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_are_read_in_parts_into_their_shards(save, auto_mesh, is_external):
    large = np.zeros(2**23, np.float32)
    tensors = numpy_helper.from_array(large, "large"), numpy_helper.from_array(W, "dense.weight")
    path = save(holding(*tensors), save_as_external_data=is_external)
    model = {"k": jm.TensorMeta((128, 64), "f32", sharding=NamedSharding(auto_mesh, P("data")))}
    rules = [jm.Rule("dense.weight", "k", "o i -> i o")]
    tracemalloc.start()
    try:
        arrays = jm.load(model, path, rules=rules, subset=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    jm.check(model, arrays)
    np.testing.assert_array_equal(arrays["k"], W.T)
    assert peak < large.nbytes / 2


def external(location, **more):
    tensor = onnx.TensorProto(name="w", dims=W.shape, data_type=1, data_location=1)
    for key, value in {"location": location, **more}.items():
        tensor.external_data.add(key=key, value=str(value))
    return holding(tensor)


def test_external_weights_must_be_within_the_folder(save, tmp_path):
    W.tofile(tmp_path / "outside")
    folder = save(external("link")).parent
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    for location in ("../outside", tmp_path / "outside", "link", "up/outside", "", "a\0"):
        path = save(external(location))
        assert jm.read(path)["w"].shape == W.shape
        with pytest.raises(jm.ReadError, match="m.onnx: .*not a file within its folder"):
            loaded(path)
    (folder / "sub").mkdir()
    W.tofile(folder / "sub/data")
    np.testing.assert_array_equal(loaded(save(external("sub/data")))["w"], W)


def test_a_model_and_its_weights_may_both_be_links_as_in_the_hubs_cache(save, tmp_path):
    blob = save(external("weights"))
    W.tofile(blob.with_name("hash"))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to(blob)
    (tmp_path / "snapshot/weights").symlink_to(blob.with_name("hash"))
    np.testing.assert_array_equal(loaded(tmp_path / "snapshot")["w"], W)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (external("absent"), "absent: No such file"),
        (external("."), "not a regular file"),
        (external("data", offset=4), "data: it is truncated"),
        (external("data", offset=-4), "offset of w.* must be a number of bytes, found '-4'"),
        (external("data", length=8), "takes 32,768 bytes, but the file has 8 for it"),
        (holding(onnx.TensorProto(name="w", dims=[9], data_type=1, raw_data=b"1234")), "damaged"),
        (
            holding(onnx.TensorProto(name="w", dims=[9], data_type=1, raw_data=W.tobytes())),
            "takes 36 bytes, but the file has 32,768 for it",
        ),
    ],
    ids=range(7),
)
def test_values_that_are_not_there_are_a_read_error(save, model, message):
    path = save(model)
    W.tofile(path.with_name("data"))
    with pytest.raises(jm.ReadError, match=message):
        loaded(path)


def test_a_cut_or_a_damaged_header_around_large_weights_is_a_read_error(save):
    path = save(holding(numpy_helper.from_array(W, "w")))
    whole = path.read_bytes()
    for size in (*range(1, 40), len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:size])
        with pytest.raises(jm.ReadError, match="truncated"):
            jm.read(path)
    refused = 0
    for index in range(whole.index(W.tobytes())):
        for byte in (b"\xff", b"\0"):
            path.write_bytes(whole[:index] + byte + whole[index + 1 :])
            try:
                jm.read(path)
            except jm.ReadError:
                refused += 1
    assert refused > 20


def test_third_party_weights(third_party):
    checked = 0
    for path in third_party[0].glob("onnx/*.onnx"):
        found = loaded(path)
        for tensor in onnx.load(path).graph.initializer:
            np.testing.assert_array_equal(found[tensor.name], numpy_helper.to_array(tensor))
            checked += 1
    assert checked


def test_a_subgraphs_weight_does_not_take_a_name_of_the_main_graph(save):
    body = helper.make_graph([], "b", [], [], [numpy_helper.from_array(W, "y")])
    nodes = [helper.make_node("Loop", [], ["y"], "loop", body=body)]
    path = save(helper.make_model(helper.make_graph(nodes, "g", [], [])))
    np.testing.assert_equal(loaded(path), {"loop/0/y": W})


def test_nodes_without_names_each_keep_their_own_weights(save):
    biases = [numpy_helper.from_array(row) for row in W[:2]]
    nodes = [helper.make_node("Op", [], [], domain="own", bias=bias) for bias in biases]
    path = save(helper.make_model(helper.make_graph(nodes, "g", [], [])))
    np.testing.assert_equal(loaded(path), {"Op_0/bias": W[0], "Op_1/bias": W[1]})
