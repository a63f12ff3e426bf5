import collections
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers.paths import SCRIPTS
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from jax.sharding import AbstractMesh, NamedSharding

import jaxmeta as jm
from jaxmeta._build.data.collating.rows import MAX_JOINED_SIZE

TOKENS = jm.TensorMeta(("b", "seq"), "int32")
PAIRS = jm.TreeMeta({"tokens": TOKENS, "labels": TOKENS})
LABELLED = jm.TreeMeta({"tokens": TOKENS, "label": jm.TensorMeta(("b",), "int8")})
collate = functools.partial(jm.collate, xp=np)


def as_lists(tree):
    return jax.tree.map(lambda array: array.tolist(), tree)


def padded_by_numpy(arrays, shape, dtype, fill, side):
    rows = [np.full(shape[1:], fill, dtype)] * shape[0]
    for row, array in enumerate(arrays):
        gaps = np.subtract(shape[1:], array.shape, dtype=int, casting="unsafe")
        widths = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
        wide = np.pad(array.astype(float), widths, constant_values=fill) if widths else array
        rows[row] = wide.astype(dtype)
    return np.array(rows, dtype).reshape(shape)


def widened(array):
    return array.astype(np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else np.int64)


FORMS = [
    np.ndarray.tolist,
    np.asarray,
    widened,
    np.asfortranarray,
    lambda array: widened(array).astype(widened(array).dtype.newbyteorder()),
    lambda array: list(array) if array.ndim else array[()],
    jax.device_put,
]
DTYPES = ["int32", "uint8", "int4", "bool", "float32", "bfloat16"]


@settings(max_examples=max(75, settings().max_examples))
@given(st.data())
def test_the_batch_and_masks_are_those_of_a_plain_padder(data):
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    count, side = data.draw(st.integers(0, 5)), data.draw(st.sampled_from(["right", "left"]))
    fields = st.tuples(
        st.lists(st.sampled_from(["h", "w", 2]), max_size=3), st.sampled_from(DTYPES)
    )
    metas = {}
    for number, (dims, dtype) in enumerate(data.draw(st.lists(fields, min_size=1, max_size=3))):
        metas[f"f{number}"] = jm.TensorMeta(("b", *dims), jm.as_dtype(dtype))
    names = {dim for meta in metas.values() for dim in meta.shape[1:]} - {2}
    # A list shows no dims within an empty one, so only a last dim is ever 0.
    inner = {dim for meta in metas.values() for dim in meta.shape[:-1]}
    lengths = {name: random.integers(int(name in inner), 6, count) for name in sorted(names)}

    sizes, expected_sizes = {}, {2: 2}
    for name in ["b", *lengths]:
        longest = count if name == "b" else max(lengths[name], default=0)
        buckets = data.draw(st.sampled_from([None, (5,), (0, 2, 3, 300)]))
        expected_sizes[name] = min(size for size in buckets or [longest] if size >= longest)
        if buckets:
            sizes[name] = buckets
    arrays, columns = {}, {}
    for path, meta in metas.items():
        forms = data.draw(st.lists(st.sampled_from(FORMS), min_size=1, max_size=2))
        arrays[path], columns[path] = [], []
        for row in range(count):
            shape = [2 if dim == 2 else lengths[dim][row] for dim in meta.shape[1:]]
            array = np.array(random.integers(7, size=shape), float).astype(meta.dtype)
            form = forms[row % len(forms)]
            arrays[path].append(array)
            columns[path].append(array if form is np.asfortranarray and not shape else form(array))
    examples = columns
    if data.draw(st.booleans()):
        examples = [{path: columns[path][row] for path in metas} for row in range(count)]
    fill = data.draw(st.sampled_from([0, 1]))

    xp = data.draw(st.sampled_from([np, None]))
    batch, masks = jm.collate(metas, examples, sizes=sizes, fill=fill, side=side, xp=xp)
    for path, meta in metas.items():
        shape = [expected_sizes[dim] for dim in meta.shape]
        expected = padded_by_numpy(arrays[path], shape, meta.dtype, fill, side)
        np.testing.assert_array_equal(np.asarray(batch[path]), expected, strict=True)
    assert masks.keys() == {"b", *names}
    np.testing.assert_array_equal(masks["b"], np.arange(expected_sizes["b"]) < count, strict=True)
    for name in names:
        shape = expected_sizes["b"], expected_sizes[name]
        expected = padded_by_numpy(map(np.ones, lengths[name]), shape, bool, 0, side)
        np.testing.assert_array_equal(masks[name], expected, strict=True)


@pytest.mark.parametrize("length", [255, 256, MAX_JOINED_SIZE, MAX_JOINED_SIZE + 1, 2**16])
@pytest.mark.parametrize("side", ["right", "left"])
def test_long_rows_are_cast_and_masked(length, side):
    rows = [np.arange(length), -np.arange(length)]
    batch, masks = collate(TOKENS, rows, side=side)
    np.testing.assert_array_equal(batch, np.array(rows, np.int32), strict=True)
    assert masks["seq"].all()
    rows[1][-1] = 2**31
    with pytest.raises(jm.MetaError, match=rf"example 1: .* at index \[{length - 1}\] is outside"):
        collate(TOKENS, rows)


def test_an_epoch_traces_once_for_each_bucket(mesh):
    metas = LABELLED.shard(mesh, axes={"b": "data", "seq": "model"})
    traced = []

    @jax.jit
    def step(batch, masks):
        traced.append(batch["tokens"].shape)
        return (batch["tokens"] * masks["seq"]).sum() + masks["b"].sum()

    lengths = [1] * 8 + [9] * 8 + [4] * 8 + [16, 0, 2]
    examples = [{"tokens": [1] * length, "label": 0} for length in lengths]
    total = 0
    for start in [0, 8, 16, 24, 32]:
        part = examples[start : start + 8]
        total += step(*jm.collate(metas, part, sizes={"b": 8, "seq": (4, 16)}, fill=7))
    assert traced == [(8, 4), (8, 16)]
    assert total == sum(lengths) + len(lengths)


def test_free_dims_are_rounded_up_and_masks_are_sharded_alike(mesh):
    metas = {
        "a": jm.TensorMeta(("b", "seq"), "int32", sharding=NamedSharding(mesh, P())),
        "x": jm.TensorMeta(("b", 3, "seq"), "bf16").shard(mesh, axes={"b": "data", "seq": "model"}),
    }
    batch, masks = jm.collate(metas, [{"a": [1] * 5, "x": np.ones((3, 5))}])
    assert jm.check(metas, batch, strict=True) == {"b": 4, "seq": 6}
    assert masks["b"].sharding == NamedSharding(mesh, P("data"))
    assert masks["seq"].sharding == NamedSharding(mesh, P("data", "model"))
    assert np.asarray(masks["seq"]).sum(axis=1).tolist() == [5, 0, 0, 0]


def test_device_overrides_the_metas_for_masks_and_rounding_too(auto_mesh):
    by_row = NamedSharding(auto_mesh, P("data"), memory_kind="pinned_host")
    for array in jax.tree.leaves(jm.collate(TOKENS, [[1]], device=by_row)):
        assert (len(array), array.sharding) == (4, by_row)
    sharded = TOKENS.shard(auto_mesh, axes={"b": "data"})
    for array in jax.tree.leaves(jm.collate(sharded, [[1]], device="cpu:3")):
        assert (len(array), array.devices()) == (1, {jax.devices("cpu")[3]})


def test_settings_are_followed_from_call_to_call(auto_mesh):
    assert not jm.collate(TOKENS, [[1]])[0].committed
    with jax.set_mesh(auto_mesh), jax.transfer_guard("disallow"):
        for array in jax.tree.leaves(jm.collate(TOKENS, [[1]])):
            assert array.sharding == NamedSharding(auto_mesh, P())
    wide = TOKENS.replace(dtype="int64")
    with jax.enable_x64():
        assert jm.collate(wide, [[2**40]])[0].tolist() == [[2**40]]
    with pytest.raises(jm.MetaError, match="x64"):
        jm.collate(wide, [[2**40]])


def test_nothing_compiles_and_the_batch_is_a_copy(auto_mesh, count_compiles):
    column = np.ones((4, 16), np.int32)
    with count_compiles() as compiles:
        batch, _ = jm.collate(TOKENS.shard(auto_mesh, axes={"b": "data"}), column, local=True)
    column[:] = 0
    assert not compiles
    assert np.asarray(batch).all()


def test_a_split_that_may_be_dropped_is(auto_mesh):
    strict = TOKENS.shard(auto_mesh, axes={"b": "data"})
    lenient = TOKENS.shard(auto_mesh, axes={"b": "data"}, uneven="replicate")
    for array in jax.tree.leaves(jm.collate(lenient, [[1]], sizes={"b": 3})):
        assert array.is_fully_replicated
    with pytest.raises(jm.MetaError, match="sizes has b=3: .* cannot split 4 ways"):
        jm.collate(strict, [[1]], sizes={"b": (3, 8)})


Pair = collections.namedtuple("Pair", "tokens labels")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    tokens: object
    labels: object


@pytest.mark.parametrize("container", [dict, Pair, Record, collections.UserDict])
@pytest.mark.parametrize("of_metas", [dict, Pair, Record])
def test_examples_and_columns_are_matched_by_path(of_metas, container):
    metas = of_metas(tokens=TOKENS, labels=TOKENS)
    rows = [container(tokens=[1, 2], labels=[3, 4]), container(tokens=[5], labels=[6])]
    columns = container(tokens=[[1, 2], [5]], labels=np.array([[3, 4], [6]], object))
    expected = of_metas(tokens=[[1, 2], [5, 0]], labels=[[3, 4], [6, 0]])
    for examples in (rows, tuple(rows), collections.deque(rows), columns):
        assert as_lists(collate(metas, examples)[0]) == expected


def test_a_list_holds_examples_and_a_tuple_like_the_metas_holds_columns():
    values = ([[1], [2]], [[3], [4]])
    assert as_lists(collate((TOKENS, TOKENS), list(values))[0]) == ([[1], [3]], [[2], [4]])
    assert as_lists(collate((TOKENS, TOKENS), values)[0]) == values


def test_other_fields_need_subset():
    metas = {"text": {"ids": TOKENS}, "split": "train", "unused": None}
    example = {"text": {"ids": [1], "raw": "a"}, "note": None}
    with pytest.raises(jm.MismatchError, match=r"(?s)example 1: .*text/raw +extra.*subset=True"):
        collate(metas, [{"text/ids": [2]}, example])
    batch, _ = collate(metas, [example], subset=True)
    assert (batch["text"]["ids"].tolist(), batch["split"]) == ([[1]], "train")
    with pytest.raises(jm.MismatchError, match=r"(?s)example 0: .*text/ids +missing"):
        collate(metas, [{"text": 3}], subset=True)


def test_fields_that_share_a_dim_must_agree_within_an_example():
    examples = [{"tokens": [1, 2], "labels": [1, 2]}, {"tokens": [1], "labels": [1, 2]}]
    message = r"(?s)example 1: .*tokens +shape +expected \[seq=2\], found \[1\].*set by labels"
    with pytest.raises(jm.MismatchError, match=message) as caught:
        collate(PAIRS, examples)
    assert [(mismatch.path, mismatch.field) for mismatch in caught.value.diff] == [
        ("tokens", "shape")
    ]


def test_a_dim_may_be_an_expression():
    mesh = AbstractMesh((4,), ("x",))
    shifted = jm.TensorMeta(("b", "n + 1"), "int8", sharding=NamedSharding(mesh, P(None, "x")))
    batch, masks = collate(shifted, [[1, 2], [3, 4, 5, 6, 7]])
    assert batch.shape == (2, 8)
    assert (masks["n"].shape, masks["n"].sum(axis=1).tolist()) == ((2, 7), [1, 4])
    halves = {"x": jm.TensorMeta(("b", "n"), "int8"), "y": jm.TensorMeta(("b", "n//2"), "int8")}
    batch, _ = collate(halves, [{"x": [1, 2, 3], "y": [4]}], sizes={"n": 4}, side="left")
    assert as_lists(batch) == {"x": [[0, 1, 2, 3]], "y": [[0, 4]]}
    with pytest.raises(jm.MismatchError, match="example 0"):
        collate(halves, [{"x": [1, 2, 3], "y": [4, 5]}])
    with pytest.raises(jm.MetaError, match="do not tell the size of n"):
        collate(halves["y"], [[4]])


@pytest.mark.parametrize("empty", [[], np.array([]), np.zeros((0, 2), "int8")])
def test_an_empty_value_needs_no_inner_dims_and_no_dtype(empty):
    metas = {
        "boxes": jm.TensorMeta(("b", "n", "d"), "f32"),
        "size": jm.TensorMeta(("b", "d"), "f32"),
    }
    examples = [{"boxes": empty, "size": [1, 1]}, {"boxes": [[3, 4]], "size": [2, 2]}]
    batch, masks = collate(metas, examples, fill={"boxes": -1}, side="left")
    assert batch["boxes"].tolist() == [[[-1, -1]], [[3, 4]]]
    assert masks["n"].tolist() == [[False], [True]]


def test_the_first_glob_that_matches_gives_the_fill():
    metas = {"tokens": TOKENS, "labels": TOKENS, "weights": TOKENS.replace(dtype="bf16")}
    examples = [dict.fromkeys(metas, (1,))]
    batch, _ = collate(metas, examples, sizes={"seq": 2}, fill={"labels": -100, "*ts": -np.inf})
    assert as_lists(batch) == {"tokens": [[1, 0]], "labels": [[1, -100]], "weights": [[1, -np.inf]]}
    batch, _ = collate(PAIRS, [], sizes={"b": 1, "seq": 1}, fill={"l*": jnp.int32(3), "*": 4})
    assert as_lists(batch) == {"labels": [[3]], "tokens": [[4]]}


def test_text_and_bytes():
    metas = {"name": jm.TensorMeta(("b",), "string"), "data": TOKENS.replace(dtype="uint8")}
    examples = [{"name": "é", "data": b"ab"}, {"name": "", "data": bytearray(b"c")}]
    batch, masks = jm.collate(metas, examples, sizes={"b": 3})
    assert as_lists(batch) == {"name": ["é", "", ""], "data": [[97, 98], [99, 0], [0, 0]]}
    words = [["a", "b"], np.array(["c"])]
    batch, masks = collate(TOKENS.replace(dtype="string"), words, fill="<pad>")
    assert batch.tolist() == [["a", "b"], ["c", "<pad>"]]
    assert masks["seq"].tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("dtype", "bad", "message"),
    [
        ("int32", [2**31], "outside int32"),
        ("int32", np.array([2**31]), "outside int32"),
        ("uint8", [-1], "outside uint8"),
        ("uint64", [-1], "outside uint64"),
        ("int4", [8], "outside int4"),
        ("int32", [1.5], "not a whole number"),
        ("int32", np.array([1.0]), "expected int32, found float64"),
        ("float32", np.array([1]), "expected float32, found int64"),
        ("float16", [1e9], "beyond float16"),
        ("float16", np.array([1e9]), "beyond float16"),
        ("bool", [2], "outside bool"),
        ("bool", np.array([2]), "outside bool"),
        ("int32", np.ma.masked_array(np.int32([1]), [True]), "masked"),
        ("int32", b"abcd", "np.frombuffer"),
        ("int32", [[1]], r"expected \[seq\], found \[1,1\]"),
        ("int32", 1, r"expected \[seq\], found \[\]"),
        ("int32", [[1], [1, 2]], "do not form an array"),
    ],
)
def test_a_bad_value_is_refused_with_its_example_and_path(dtype, bad, message):
    good = np.zeros(0, bad.dtype) if isinstance(bad, np.ndarray) else [1]
    with pytest.raises(jm.MetaError, match=f"(?s)example 1: .*ids.*{message}"):
        collate({"ids": TOKENS.replace(dtype=dtype)}, {"ids": [good, bad]})


@pytest.mark.parametrize("bad", [None, "12", [None]])
def test_a_value_that_is_no_number_is_a_type_error(bad):
    with pytest.raises(TypeError, match="example 1: ids: expected numbers"):
        collate({"ids": TOKENS}, [{"ids": [1]}, {"ids": bad}])


ONE = [{"tokens": [1, 2, 3], "label": 1}]


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (ONE, {"sizes": {"seq": (1, 2)}}, "example 0 has seq=3, and sizes allows at most 2"),
        (ONE * 3, {"sizes": {"b": 2}}, "there are 3 examples, and sizes allows at most b=2"),
        (ONE, {"sizes": {"sequ": 4}}, "no dim is named 'sequ'.*did you mean 'seq'"),
        (ONE, {"sizes": {"seq": (8, 4)}}, "ascending"),
        (ONE, {"sizes": {"seq": ()}}, "ascending"),
        (ONE, {"sizes": {"seq": -1}}, "0 or more"),
        (ONE, {"sizes": {"seq": 2**50}}, "the arrays need"),
        (ONE, {"fill": 300}, "fill: label: the value 300 is outside int8.*give each its own"),
        (ONE, {"fill": {"token": 1}}, "'token' matches no tensor; did you mean 'tokens'"),
        (ONE, {"side": "top"}, "side is"),
        (ONE, {"local": True}, "local=True needs a sharding"),
        (ONE, {"local": True, "xp": np}, "numpy cannot hold"),
        (ONE[0], {}, "label: a column is .* put a single example in a list"),
        ({"tokens": [[1]], "label": [1, 2]}, {}, "'label' has 2 examples and 'tokens' has 1"),
        ([{"tokens": [1], "label": [1]}], {}, r"(?s)example 0: .*expected \[\], found \[1\]"),
    ],
)
def test_bad_arguments_are_refused(examples, options, message):
    with pytest.raises(jm.MetaError, match=message):
        jm.collate(LABELLED, examples, **options)


@pytest.mark.parametrize(
    ("examples", "options"),
    [(iter(ONE), {}), (ONE, {"sizes": 4}), (ONE, {"sizes": {"b": 4.0}}), (ONE, {"fill": [1]})],
)
def test_arguments_of_the_wrong_type_are_refused(examples, options):
    with pytest.raises(TypeError, match="found"):
        collate(LABELLED, examples, **options)


@pytest.mark.parametrize(
    ("metas", "message"),
    [
        (TOKENS.bind(b=2), "the first dim must be the batch's name.*sizes="),
        ([TOKENS, jm.TensorMeta(("n",), "int8")], "b for '0' and n for '1'"),
        (TOKENS.replace(shape=("b", "b")), "only the first dim"),
        (TOKENS.replace(shape=("b", None)), "give it a size, or a name"),
        (TOKENS.replace(shape=("b", ...)), "rank"),
        (TOKENS.replace(shape=("b", "9 - n")), "may shrink"),
        (TOKENS.replace(dtype="int8", quant=jm.QuantParams(0.5)), "collate its real values"),
        (jm.TensorMeta(("b",), jax.random.key(0).dtype), "PRNG keys"),
        ({}, "no tensor"),
    ],
)
def test_metas_that_describe_no_batch_are_refused(metas, message):
    with pytest.raises(jm.MetaError, match=message):
        jm.collate(metas, [])


def test_a_dim_with_a_size_is_not_padded():
    with pytest.raises(jm.MismatchError, match=r"(?s)example 1: .*expected \[2\], found \[1\]"):
        collate(TOKENS.bind(seq=2), [[1, 2], [3]])


def test_it_is_refused_under_a_trace():
    with pytest.raises(jm.MetaError, match="outside jit"):
        jax.jit(lambda: jm.collate(TOKENS, [[1]]))()


def test_with_numpy_no_backend_starts(run_python, auto_mesh):
    # A worker gets its metas by pickle, which leaves them on an abstract mesh.
    pickled = pickle.dumps(PAIRS.shard(auto_mesh, axes={"b": "data"}))
    program = f"""
import pickle, numpy as np, jaxmeta as jm
examples = [{{"tokens": [1, 2], "labels": np.arange(2)}}]
batch, masks = jm.collate(pickle.loads({pickled}), examples, sizes={{"seq": (4, 8)}}, xp=np)
print(batch["tokens"].shape, type(masks["b"]).__name__)
"""
    assert run_python("-c", program, JAX_PLATFORMS="absent") == "(4, 4) ndarray\n"


def test_pytorchs_tensors_go_in_and_come_out(torch):
    metas = {"x": jm.TensorMeta(("b", "n"), "bf16"), "y": jm.TensorMeta(("b",), "int32")}
    examples = [
        {"x": torch.ones(2, requires_grad=True), "y": torch.tensor(3)},
        {"x": torch.ones(1, dtype=torch.bfloat16), "y": torch.tensor(4)},
    ]
    expected = {"x": [[1, 1], [1, 0]], "y": [3, 4]}
    batch, _ = jm.collate(metas, examples)
    assert (as_lists(batch), batch["x"].dtype) == (expected, ml_dtypes.bfloat16)
    batch, masks = jm.collate(metas, examples, xp=torch)
    assert as_lists(batch) == expected
    assert (batch["x"].dtype, masks["n"].dtype) == (torch.bfloat16, torch.bool)
    batch, _ = collate(metas, {"x": torch.ones(2, 1), "y": torch.tensor([3, 4])})
    assert as_lists(batch) == {"x": [[1], [1]], "y": [3, 4]}


def test_it_serves_the_workers_of_a_pytorch_loader(torch, run_python):
    output = run_python(SCRIPTS / "loader_workers.py", "torch", JAX_PLATFORMS="absent")
    assert output == "[(4, 4), (4, 8), (4, 16)] 10 45\n"


def test_it_serves_the_workers_of_a_grain_loader(run_python):
    pytest.importorskip("grain")
    output = run_python(SCRIPTS / "loader_workers.py", "grain", JAX_PLATFORMS="absent")
    assert output == "[(4, 4), (4, 8), (4, 16)] 10 45\n"
