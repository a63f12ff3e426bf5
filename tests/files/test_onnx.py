import numpy as np
import pytest
from helpers.onnx_models import helper, onnx, parse

import jaxmeta as jm
from jaxmeta import QuantParams, TensorMeta


@pytest.fixture
def read(tmp_path):
    def save_and_read(model):
        onnx.save(model, tmp_path / "model.onnx")
        return jm.read_graph(tmp_path / "model.onnx")

    return save_and_read


def test_nodes_shapes_and_initializers(read):
    text = """net (float[batch, 40] x, float[40, 50] w) => (float[batch, ?] y) {
        [dense] h = MatMul(x, w)
        [dense] c = Clip(h, , high)
        found = NonZero(c)
        y = Relu(c)
    }"""
    graph = read(parse(text, w=np.ones((40, 50), np.float32), high=np.array(6, np.float32)))
    assert [(op.order, op.name, op.type) for op in graph.operations] == [
        (0, "dense", "MatMul"),
        (1, "dense_1", "Clip"),
        (2, "NonZero_2", "NonZero"),
        (3, "Relu_3", "Relu"),
    ]
    assert (list(graph.inputs), list(graph.constants)) == (["x"], ["w", "high"])
    high = TensorMeta((), "float32", name="high", const=True)
    assert graph.operations[1].inputs == (
        TensorMeta(("batch", 50), "float32", name="h"),
        None,
        high,
    )
    assert (graph.tensor("found").shape, graph.outputs["y"].shape) == ((2, None), ("batch", 50))


def test_every_kind_of_dim_and_value(read):
    dims = ["a b", "a_b", "batch-size", "a_b + 1", "?", "3d", None, 0, -1]
    values = [
        helper.make_tensor_value_info("dims", 1, dims),
        helper.make_tensor_value_info("any_rank", 1, None),
        helper.make_tensor_value_info("scalar", 1, []),
        helper.make_tensor_sequence_value_info("sequence", 1, [2]),
        helper.make_empty_tensor_value_info("untyped"),
    ]
    node = helper.make_node("Custom", ["scalar"], ["made"], domain="elsewhere")
    inputs = read(helper.make_model(helper.make_graph([node], "g", values, []))).inputs
    assert inputs["dims"].shape == (
        "a_b_1",
        "a_b",
        "batch_size",
        "a_b + 1",
        None,
        "dim_3d",
        None,
        0,
        None,
    )
    assert (inputs["any_rank"].shape, inputs["scalar"].shape) == (None, ())
    assert [inputs[name].replace(name=None) for name in ("sequence", "untyped")] == [
        TensorMeta(None, None)
    ] * 2


def test_subgraphs_see_the_outer_tensors(read):
    text = """g (bool c, float[n] x) => (float[n] y) {
        y = If <then_branch = a () => (float[n] t) { inner = Relu(x) t = Neg(inner) },
                else_branch = b () => (float[n] e) { e = Abs(x) }> (c)
    }"""
    graph = read(parse(text))
    then, otherwise = graph.operations[0].subgraphs
    assert then.operations[0].inputs == otherwise.operations[0].inputs == (graph.tensor("x"),)
    assert graph.tensor("inner").shape == ("n",)


def test_stored_scales_become_quant_params(read):
    text = """g (float[2, 4] x, float late) => (float[2, 4] y) {
        alias = Identity(rows)
        q = QuantizeLinear <axis = 0> (x, alias, points)
        y = DequantizeLinear <axis = 0> (q, rows, points)
        half = Constant <value = float {0.5}> ()
        plain = QuantizeLinear(x, half)
        tiles = DequantizeLinear <axis = 1, block_size = 2> (w, blocks)
        unknown = QuantizeLinear(x, late)
        product = MatMulInteger(plain, v_quantized)
    }"""
    rows, points, blocks = np.float32([1, 2]), np.int8([3, 4]), np.ones((40, 50), np.float32)
    weights = {"w": np.ones((40, 100), np.int8), "v_quantized": np.ones((4, 2), np.int8)}
    graph = read(
        parse(
            text,
            rows=rows,
            points=points,
            blocks=blocks,
            v_scale=rows,
            v_zero_point=points,
            **weights,
        )
    )
    assert graph.tensor("q").quant == QuantParams(rows, points, axis=0)
    assert graph.tensor("plain").quant == QuantParams(0.5)
    assert graph.constants["w"].quant == QuantParams(blocks, axis=1, block_size=2)
    assert graph.constants["v_quantized"].quant == QuantParams(rows, points, axis=-1)
    assert graph.tensor("unknown").quant is None


def test_external_weights_may_be_missing(tmp_path):
    text = "g () => (float[64] y) { y = DequantizeLinear <axis = 0> (w, s) }"
    model = parse(text, w=np.ones(64, np.int8), s=np.ones(64, np.float32))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    (tmp_path / "data").unlink()
    assert jm.read_graph(tmp_path / "m.onnx").tensor("w") == TensorMeta(
        (64,), "int8", name="w", const=True
    )


def test_every_truncation_and_wrong_file_is_a_read_error(tmp_path):
    whole = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    path = tmp_path / "broken.onnx"
    for content in [
        *(whole[:size] for size in range(len(whole))),
        b"<html>404</html>",
        b"PK\3\4" * 9,
    ]:
        path.write_bytes(content)
        with pytest.raises(jm.ReadError, match=r"broken.onnx: .*(empty|truncated)"):
            jm.read_graph(path)
    with pytest.raises(jm.ReadError, match="absent.onnx: No such file"):
        jm.read_graph(tmp_path / "absent.onnx")


def test_nodes_out_of_order_are_sorted(read):
    text = """g (bool c, float[2] x) => (float[?] y) {
        y = If <then_branch = a () => (float[2] t) { t = Neg(late) },
                else_branch = b () => (float[2] e) { e = Abs(x) }> (c)
        late = Relu(early)
        early = Exp(x)
    }"""
    graph = read(parse(text))
    assert [op.type for op in graph.operations] == ["Exp", "Relu", "If"]
    assert graph.tensor("late").shape == (2,)
    with pytest.raises(jm.ReadError, match="cycle"):
        read(parse("g () => (float y) { y = Relu(z) z = Relu(y) }"))


def test_weights_in_constant_nodes_are_constants(read):
    text = """g () => (float[2, 1] y) {
        w = Constant <value = float[2] {1, 2}> ()
        shape = Constant <value = int64[2] {2, 1}> ()
        y = Reshape(w, shape)
    }"""
    assert list(read(parse(text)).constants) == ["w"]


def test_any_damaged_byte_reads_or_is_a_read_error(tmp_path):
    text = """g (float[n] x) => (float[n] y) {
        [named] q = QuantizeLinear(x, s)
        y = DequantizeLinear(q, s)
    }"""
    whole, refused = parse(text, s=np.array(2, np.float32)).SerializeToString(), 0
    for index in range(len(whole)):
        for byte in (b"\xff", b"\0", b"\x7f"):
            (tmp_path / "m.onnx").write_bytes(whole[:index] + byte + whole[index + 1 :])
            try:
                graph = jm.read_graph(tmp_path / "m.onnx")
            except jm.ReadError:
                refused += 1
            else:
                assert jm.from_json(jm.to_json(graph)) == graph
    assert len(whole) < refused < 3 * len(whole)


def assert_as_listed(tree, listed):
    assert list(tree) == [entry["name"] for entry in listed]
    for entry in listed:
        meta, shape = tree[entry["name"]], entry.get("shape")
        if "kind" in entry:
            assert meta.dtype is meta.shape is None
        else:
            assert jm.convert_dtype(meta, "onnx") == getattr(onnx.TensorProto, entry["dtype"])
            assert meta.shape == (None if shape is None else tuple(shape))


def test_third_party_files(third_party):
    folder, expected = third_party
    files = {name: entry for name, entry in expected.items() if name.endswith(".onnx")}
    assert len(files) == len(list(folder.glob("onnx/*.onnx"))) > 0
    scales_checked = 0
    for name, entry in files.items():
        graph = jm.read_graph(folder / name)
        assert_as_listed(graph.inputs, entry["inputs"])
        assert_as_listed(graph.outputs, entry["outputs"])
        initializers, stored = entry["initializers"], jm.read(folder / name)
        by_name = {meta.name: meta for _, meta in stored.items()}
        assert_as_listed({x["name"]: by_name[x["name"]] for x in initializers}, initializers)
        assert [op.type for op in graph.operations] == entry["ops"]
        assert sum(len(op.subgraphs) for op in graph.operations) == entry["subgraph_count"]
        for use in (use for use in entry["quant"] if "scale" in use):
            quant = graph.tensor(
                use["outputs" if use["op"] == "QuantizeLinear" else "inputs"][0]
            ).quant
            # One file has a scale of rank 2 and no block size, which describes nothing.
            is_valid = use["scale"] and (np.ndim(use["scale"]) < 2 or "block_size" in use["attrs"])
            assert (quant and quant.scale.tolist()) == (use["scale"] if is_valid else None), name
            scales_checked += bool(is_valid)
    assert scales_checked


@pytest.mark.parametrize(
    ("inputs", "node", "flops"),
    [
        ("float[b,5,3] x, float[3,4] w", "MatMul(x, w)", "120*b"),
        ("float[5,?] x, float[3] w", "MatMul(x, w)", 30),
        ("float[?,3] x, float[3,4] w", "MatMul(x, w)", None),
        ("float[3,5] x, float[4,3] w", "Gemm <transA = 1, transB = 1> (x, w)", 120),
        ("uint8[5,3] x, float s, uint8 z, uint8[3,4] w", "QLinearMatMul(x,s,z,w,s,z,s,z)", 120),
        ("float[b,6,8,8] x, float[4,3,3,3] w", "Conv <group = 2> (x, w)", f"{2 * 36 * 108}*b"),
        ("float[1,4,5,5] x, float[4,3,2,2] w", "ConvTranspose <strides = [2, 2]> (x, w)", 2400),
        ("float[b,1,5,3] x, float[2,3,4] w", 'Einsum <equation="...ij,...jk"> (x, w)', "240*b"),
        ("float[5,3] x, float[3,4] w", 'Einsum <equation = "ij,jk->k"> (x, w)', 24),
        ("float[3,3] x", 'Einsum <equation = "ii->i"> (x)', 0),
        ("float[3,3] x", 'Einsum <equation = "ij,jk,kl->il"> (x, x, x)', None),
        ("float[t,2,3] x, float[1,16,3] w, float[1,16,4] r", "LSTM(x, w, r)", "448*t"),
        ("float[5,32] x, uint8[4,1,16] w", "com.microsoft.MatMulNBits <K=32, N=4> (x, w)", 1280),
        ("float[2] x", "com.microsoft.Gelu(x)", 0),
        ("float[2] x", "elsewhere.MatMul(x, x)", None),
        ("float[2] x", "Novel(x)", None),
        ("float[2] x", "MatMul(x)", None),
        ("float[?] x", "Relu(x)", 0),
    ],
)
def test_flops_of_a_node(read, inputs, node, flops):
    assert read(parse(f"g ({inputs}) => () {{ y = {node} }}")).flops == flops


def test_flops_of_attention(read):
    model = parse("g (float[b,4,5,8] q, float[b,2,7,8] k) => () { y = Attention(q, k, k) }")
    model.opset_import[0].version = 23
    assert read(model).flops == f"{2 * 2 * 4 * 5 * 7 * 8}*b"


def test_flops_of_control_flow(read):
    def loop(trips, condition):
        return f"""Loop <body = b (int64 i, bool go, float[3,3] v) => (bool on, float[3,3] o) {{
            on = {condition} o = MatMul(v, x) }}> ({trips}, yes, x)"""

    text = f"""g (bool c, int64 n, float[3,3] x, float[3,t,3] rows) => () {{
        a = If <then_branch = t () => (float[3,3] t2) {{ t1 = MatMul(x, x) t2 = MatMul(t1, x) }},
                else_branch = e () => (float[3,3] e1) {{ e1 = MatMul(x, x) }}> (c)
        s = Scan <num_scan_inputs = 1, scan_input_axes = [1],
                  body = b (float[3,3] r) => (float[3,3] p) {{ p = MatMul(r, x) }}> (rows)
        fixed = {loop("five", "Identity(go)")}
        early = {loop("five", "Not(go)")}
        open = {loop("n", "Identity(go)")}
    }}"""
    graph = read(parse(text, five=np.array(5), yes=np.array(True)))
    assert [op.flops for op in graph.operations] == [108, "54*t", 270, None, None]


def test_flops_of_a_models_own_functions(read):
    header = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    model = parse(f"""g (float[b,3] x, float[3,3] w, bool c) => () {{
        y = own.Twice(x, w)
        z = If <then_branch = t () => (float[3,3] t) {{ t = own.Dense(w, w) }},
                else_branch = e () => (float[3,3] e) {{ e = Neg(w) }}> (c)
    }}
    {header} Dense (x, w) => (y) {{ h = MatMul(x, w) y = Relu(h) }}
    {header} Twice (x, w) => (y) {{ h = own.Dense(x, w) y = own.Dense(h, w) }}""")
    assert [(op.type, op.flops) for op in read(model).operations] == [("Twice", "36*b"), ("If", 54)]


@pytest.mark.parametrize("unknown", [-1, "-1", "None", "?", "unknown"])
def test_a_placeholder_is_an_unknown_dim_and_gives_no_size(read, unknown):
    x = helper.make_tensor_value_info("x", 1, [unknown, unknown, 4])
    rows = helper.make_tensor_sequence_value_info("rows", 1, [unknown, unknown, 4])
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"], axis=2),
        helper.make_node("SequenceAt", ["rows", "at"], ["row"]),
        helper.make_node("Flatten", ["row"], ["flat_row"], axis=2),
    ]
    at = helper.make_tensor_value_info("at", 7, [])
    graph = read(helper.make_model(helper.make_graph(nodes, "g", [x, rows, at], [])))
    assert graph.tensor("flat").shape == graph.tensor("flat_row").shape == (None, 4)
    assert not jm.diff(graph.inputs["x"], np.zeros((2, 3, 4), np.float32))
