import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.programs import COLLECTIVES
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import jaxmeta as jm
from jaxmeta import QuantParams as Q
from jaxmeta import TensorMeta as T
from jaxmeta import strategies
from jaxmeta._build.sample.draws import threefry

KEY, COUNT, INF = jax.random.key(7), 4000, float("inf")


LAWS = {
    "uniform": lambda x: x,
    "expon": lambda x: 1 - np.exp(-x),
    "norm": np.vectorize(statistics.NormalDist().cdf),
}


def follows(values, law):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    shares = LAWS[law](np.sort(np.asarray(values, "float64")))
    return abs(shares - np.linspace(0, 1, len(shares))).max() < 1.95 / len(shares) ** 0.5


def are_even(counts):
    """Whether each count is within four standard deviations of its share."""
    return abs(counts - counts.mean()).max() < 4 * counts.mean() ** 0.5


def test_the_generator_is_jaxs():
    counter = np.zeros(5, np.uint32), np.arange(5, dtype=np.uint32)
    words = np.stack(threefry(tuple(np.uint32([[0], [7]])), counter), axis=1)
    assert np.array_equal(words, jax.random.key_data(jax.random.split(KEY, 5)))


def test_integers_are_uniform_with_both_ends():
    ranges = {
        "bool": None,
        "int4": None,
        "uint2": (1, 3),
        "int8": (-128, -124),
        "uint32": (2**32 - 3, None),
        "int64": (2**63 - 3, 2**63 - 1),
        "uint64": (2**63 - 1, 2**63 + 1),
    }
    drawn = jm.sample(
        {x: T((COUNT,), x, bounds=bounds) for x, bounds in ranges.items()}, KEY, xp=np
    )
    for dtype, count in zip(ranges, (2, 16, 3, 5, 3, 3, 3), strict=True):
        values, counts = np.unique(np.array(drawn[dtype].tolist(), object), return_counts=True)
        assert (drawn[dtype].dtype, len(values)) == (dtype, count)
        assert are_even(counts)
        assert not ranges[dtype] or min(drawn[dtype].tolist()) == ranges[dtype][0]


@pytest.mark.parametrize(("dtype", "bits"), [("int32", 32), ("uint64", 64)])
def test_a_wide_range_has_no_bias(dtype, bits):
    low = int(np.iinfo(dtype).min)
    # A remainder would make the lowest third twice as likely, and one word every third value.
    for count in (3 * 2 ** (bits - 2), 2**bits):
        drawn = jm.sample(T((COUNT,), dtype, bounds=(low, low + count - 1)), KEY, xp=np).tolist()
        assert follows([(x - low) / count for x in drawn], "uniform")
        assert are_even(np.bincount([x % 3 for x in drawn]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_float_has_the_law_of_its_own_bounds(dtype):
    top = float(np.finfo(dtype).max)
    meta = T((COUNT, 5), dtype, bounds=([-1, 2, -INF, -INF, -top], [3, INF, -2, INF, top]))
    a, b, c, d, e = jm.sample(meta, KEY, xp=np).T
    for values, law in [((a + 1) / 4, "uniform"), (b - 2, "expon"), (-2 - c, "expon"), (d, "norm")]:
        assert follows(values, law)
    assert follows((e / top + 1) / 2, "uniform")
    assert abs(np.corrcoef(a, d)[0, 1]) < 0.06


def test_narrow_floats_stay_within_their_bounds_and_finite():
    dtypes = [
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "float4_e2m1fn",
    ]
    ranges = [(0.3, 1.45), (1.1, None), None]
    metas = {x: [T((COUNT,), x, bounds=bounds) for bounds in ranges] for x in dtypes}
    for between, above, free in jm.sample(metas, KEY).values():
        between, above, free = (np.asarray(x, "float64") for x in (between, above, free))
        assert 0.3 <= between.min() < between.max() <= 1.45
        assert above.min() >= 1.1
        assert np.isfinite([above, free]).all()


def test_complex_numbers_keys_and_weak_types():
    metas = {"z": T((COUNT,), "complex64"), "w": jm.describe(0.0), "mode": "train"}
    metas |= {name: T((2, 3), name) for name in ("key<fry>", "key<rbg>")}
    drawn = jm.sample(metas, jax.random.key(0, impl="rbg"))
    jm.check(metas, drawn, strict=True)
    assert follows(np.abs(drawn["z"]) ** 2, "expon")
    assert len(np.unique(jax.random.key_data(drawn["key<rbg>"]))) == 24


@pytest.mark.parametrize("dtype", ["uint4", "float8_e4m3fn"])
def test_a_quantized_meta_is_bounded_in_real_values(dtype):
    quant = Q([0.1, 0.25, 0.5], 4 * (dtype == "uint4"), axis=1)
    meta = T((500, 3), dtype, quant=quant, bounds=(-0.3, 1), layout="NC4")
    stored = jm.sample(meta, KEY)
    real = np.asarray(jm.dequantize(meta, stored), "float64")
    assert -0.3 <= real.min() < 0
    assert real.max(axis=0).tolist() == [1, 1, 1, 0]
    jm.check(meta, stored, values=True)
    assert jm.diff(meta.replace(bounds=(0, 1)), stored, values=True)


def test_a_leaf_depends_on_the_key_and_its_path_alone(mesh):
    metas = jm.TreeMeta(
        {"a": T((8, 6), "f32"), "b": T((8, 6), "f32"), "n": T((8,), "int32", bounds=(0, 99))}
    )
    plain = jm.sample(metas, KEY)
    sharded = metas.shard(mesh, rules={"[ab]": P("data", "model")}, fsdp="data")
    placed_key = jax.device_put(KEY, jax.devices()[3])
    for drawn in (
        jm.sample(sharded, placed_key),
        jax.jit(functools.partial(jm.sample, sharded))(KEY),
    ):
        jm.check(sharded, drawn)
        assert all(np.array_equal(drawn[path], plain[path]) for path in plain)
    assert np.array_equal(jm.sample({"b": metas["b"]}, jax.random.PRNGKey(7))["b"], plain["b"])
    assert not np.any(plain["a"] == plain["b"])
    assert not np.any(plain["a"] == jm.sample(metas, jax.random.key(8))["a"])


def test_bounds_for_each_element_are_split_with_it(mesh):
    meta = T((4,), "f32", bounds=([0, 1, 2, 3], [1, 2, 3, 4]))
    assert np.array_equal(jm.sample(meta.shard(mesh, fsdp="data"), KEY), jm.sample(meta, KEY))


def test_it_is_born_sharded_or_offloaded(mesh):
    meta = T((1024, 256), "f32", sharding=jax.NamedSharding(mesh, P("data", "model")))
    compiled = jax.jit(functools.partial(jm.sample, meta)).lower(KEY).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < meta.nbytes
    offloaded = meta.shard(mesh, memory_kind="pinned_host")
    jm.check(offloaded, jm.sample(offloaded, KEY), values=True)


def test_it_works_under_vmap_scan_and_named_dims():
    meta, keys = T((3,), "int8", bounds=(1, [2, 50, 100])), jax.random.split(KEY, 4)
    wanted = np.stack([jm.sample(meta, key) for key in keys])
    assert np.array_equal(jax.vmap(functools.partial(jm.sample, meta))(keys), wanted)
    assert np.array_equal(
        jax.lax.scan(lambda _, k: (None, jm.sample(meta, k)), None, keys)[1], wanted
    )
    rows = T(("n", 3), "f32")
    assert jm.eval_meta(lambda x, key: jm.sample(jm.describe(x), key), rows, KEY) == rows


def test_pytorch_gets_the_same_values(torch):
    meta = T((3,), "bf16", bounds=(0, 1))
    assert jm.sample(meta, KEY, xp=torch).tolist() == jm.sample(meta, KEY).tolist()


@pytest.mark.parametrize(
    ("meta", "key", "message"),
    [
        (T((1,), "string"), KEY, "^x: strings"),
        (T(("n",), "f32"), KEY, "^x: .*unbound"),
        (T((1,), "int64"), KEY, "canonical"),
        (T((1,), "float8_e5m2", bounds=(1.01, 1.1)), KEY, "^x: no value"),
        (T((1,), "int8", quant=Q(1), bounds=(200, None)), KEY, "^x: no value"),
        (T((1,), "f32"), 0, "jax.random.key"),
        (T((1,), "f32"), jnp.stack([KEY, KEY]), "vmap"),
    ],
)
def test_a_mistake_is_refused(meta, key, message):
    with pytest.raises(jm.MetaError if key is KEY else TypeError, match=message):
        jm.sample({"x": meta}, key)


@settings(max_examples=20)
@given(
    st.data(),
    st.sampled_from(["int4", "int32", "bfloat16", "float8_e4m3fn", "float32"]),
    st.sampled_from([(1, 3), (None, [-1, 0]), (5, None)]),
)
def test_drawn_arrays_keep_within_bounds_too(data, dtype, bounds):
    meta = T(("n", 2), dtype, bounds=bounds)
    values = np.asarray(data.draw(strategies.arrays(meta)), "float64")
    low, high = (
        -1e39 if bounds[0] is None else bounds[0],
        1e39 if bounds[1] is None else bounds[1],
    )
    assert np.all((low <= values) & (values <= high))
