import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax import NamedSharding, P
from jax.sharding import AbstractMesh

import jaxmeta as jm
from jaxmeta import TensorMeta, strategies

ANY_METAS = strategies.tensor_metas(
    dtypes=strategies.dtypes(
        kinds=("bool", "int", "float", "complex", "key", "float0", "string"), buildable=False
    ),
    shapes=strategies.shapes(static=False),
)


def test_a_meta_is_immutable():
    shape = [2, 3]
    meta = TensorMeta(shape, "float32")
    shape.append(4)
    assert meta.shape == (2, 3)
    assert meta.dtype == jnp.float32
    with pytest.raises(dataclasses.FrozenInstanceError):
        meta.shape = (1,)
    assert dataclasses.replace(meta, dtype="bf16") == TensorMeta((2, 3), jnp.bfloat16)


@given(ANY_METAS)
def test_copies_and_round_trips_are_equal_and_hash_alike(meta):
    leaves, treedef = jax.tree.flatten(meta)
    assert leaves == []
    for other in (
        treedef.unflatten(leaves),
        copy.copy(meta),
        copy.deepcopy(meta),
        pickle.loads(pickle.dumps(meta)),
        meta.replace(),
        eval(repr(meta)),
    ):
        assert other == meta
        assert hash(other) == hash(meta)


@given(ANY_METAS, ANY_METAS)
def test_metas_are_equal_when_their_fields_are(left, right):
    assert (left == right) == (repr(left) == repr(right))


@pytest.mark.parametrize(
    "change",
    [
        {"shape": None},
        {"shape": ()},
        {"dtype": None},
        {"name": "x"},
        {"layout": "N"},
        {"weak_type": True},
        {"const": True},
    ],
    ids=str,
)
def test_each_field_counts_for_equality(change):
    meta = TensorMeta((1,), "float64")
    assert meta.replace(**change) != meta


def test_an_unpickled_meta_hashes_rightly_in_another_process(run_python, tmp_path):
    make = "jm.TreeMeta({'w': jm.TensorMeta(('n', 2), 'bf16', name='w'),"
    make += " 'k': jm.TensorMeta((), 'key<fry>')})"
    tree = eval(make)
    hash(tree)
    (tmp_path / "metas").write_bytes(pickle.dumps({tree: 1, tree["w"]: 2}))
    code = (
        f"import pickle, sys, jaxmeta as jm; tree = {make};"
        "found = pickle.load(open(sys.argv[1], 'rb')); print(found[tree], found[tree['w']])"
    )
    assert run_python("-c", code, tmp_path / "metas", PYTHONHASHSEED="7") == "1 2\n"


def test_copies_keep_placement_and_pickles_keep_what_they_can(auto_mesh):
    sharding = NamedSharding(auto_mesh, P("data"), memory_kind="pinned_host")
    meta = TensorMeta((8,), "float32", sharding=sharding)
    assert copy.deepcopy(meta).sharding == copy.copy(meta).sharding == sharding
    loaded = pickle.loads(pickle.dumps(meta)).sharding
    assert isinstance(loaded.mesh, AbstractMesh)
    assert (loaded.mesh.shape, loaded.spec) == (auto_mesh.shape, P("data"))
    assert loaded.memory_kind == "pinned_host"
    assert pickle.loads(pickle.dumps(meta.replace(sharding=jax.devices()[0]))).sharding is None


def test_equivalent_specs_are_equal(auto_mesh):
    specs = P("data"), P("data", None), P(("data",))
    assert (
        len({TensorMeta((8, 2), "f32", sharding=NamedSharding(auto_mesh, s)) for s in specs}) == 1
    )


def test_sizes_are_packed_python_ints():
    assert TensorMeta((1024,), "int4").nbytes == 512
    assert TensorMeta((3,), "int4").nbytes == 2
    assert TensorMeta((4,), "float6_e2m3fn").nbytes == 3
    assert TensorMeta((4,), "float0").nbytes == 0
    assert TensorMeta((np.int32(2**20),) * 4, "float64").nbytes == 2**83
    assert (TensorMeta((), "bool").size, TensorMeta((), "bool").ndim) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "cause"),
    [
        (("batch", 2), "float32", "size", "batch"),
        ((None, 3), "float32", "nbytes", "axis 0"),
        (None, "float32", "ndim", "rank"),
        ((..., 2), "float32", "ndim", "rank"),
        ((2,), "string", "nbytes", "strings"),
        ((2,), None, "nbytes", "dtype"),
    ],
)
def test_an_unknown_size_names_its_cause(shape, dtype, size, cause):
    with pytest.raises(jm.MetaError, match=cause):
        getattr(TensorMeta(shape, dtype), size)


def test_an_uneven_split_is_refused_as_soon_as_the_dim_is_known(auto_mesh):
    meta = TensorMeta(("n", 2), "float32", name="w", sharding=NamedSharding(auto_mesh, P("data")))
    assert meta.bind(n=8).nbytes_per_device == 16
    assert meta.platform == "cpu"
    with pytest.raises(jm.MetaError, match="w: dim 0 .* is 17.*'data'.* 4 ways"):
        meta.bind(n=17)
    with pytest.raises(jm.MetaError, match="has 0 dims"):
        meta.replace(shape=())


def test_batched_shifts_the_sharding(auto_mesh):
    meta = TensorMeta((8,), "float32", sharding=NamedSharding(auto_mesh, P("data"))).batched("b", 3)
    assert (meta.shape, meta.sharding.spec) == (("b", 3, 8), P(None, None, "data"))
    assert TensorMeta(None, "float32").batched(2).shape == (2, ...)


def test_cast_floats_leaves_other_dtypes_alone():
    cast = jm.TreeMeta([TensorMeta((), d) for d in ("f32", "int32", "c64", "key<fry>", None)])
    dtypes = [str(meta.dtype) for _, meta in cast.cast_floats("bf16").items()]
    assert dtypes == ["bfloat16", "int32", "complex64", "key<fry>", "None"]
    with pytest.raises(jm.MetaError, match="float dtype"):
        cast.cast_floats("int8")


def test_64_bit_types_are_kept_until_canonical(x64):
    meta = TensorMeta((2,), "float64")
    assert meta.dtype == np.float64
    assert meta.canonical().dtype == jnp.asarray(np.zeros(2)).dtype


def test_str_is_short_and_repr_leaves_out_defaults():
    meta = TensorMeta(("batch", 128), "int32", name="tokens")
    assert str(meta) == "tokens: int32[batch,128]"
    assert repr(meta) == "TensorMeta(('batch', 128), 'int32', name='tokens')"
    assert str(TensorMeta((None, ...), "bf16", name="\x1b[2J")) == "\\x1b[2J: bfloat16[?,...]"
    assert str(TensorMeta(None, None)) == "unknown[*]"


@pytest.mark.parametrize(
    "field",
    [{"name": 1}, {"sharding": "cpu"}, {"sharding": P()}, {"const": 1}, {"quant": 0.5}],
    ids=str,
)
def test_a_field_of_the_wrong_type_is_refused(field):
    with pytest.raises(TypeError):
        TensorMeta((), "int8", **field)


def test_metas_ride_through_jit_vmap_and_scan():
    metas = TensorMeta(("n",), "int8"), jm.TreeMeta({"w": TensorMeta((2,), "float32")})
    x = jnp.ones(3)
    assert jax.jit(lambda m: m)(metas) == metas
    assert jax.vmap(lambda m, x: (m, x))(metas, x)[0] == metas
    assert jax.lax.scan(lambda m, x: (m, x), metas, x)[0] == metas
