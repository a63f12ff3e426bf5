"""`bounds`, and the specs of other libraries that have them."""

import pickle

import jax
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import TensorMeta as T

INF = float("inf")


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int64", (-(2**63), 2**63 - 1)),
        ("uint64", ([1, 2**64 - 2], 2**64 - 1)),
        ("bfloat16", ([-INF, 0.1], INF)),
        ("float32", (0, 3.4028235e38)),
        ("bool", (True, None)),
        (None, (None, [1, 2])),
    ],
)
def test_bounds_are_kept_exactly(dtype, bounds):
    meta = T(("n", 2), dtype, bounds=bounds)
    assert '"version": 2' in jm.to_json(meta)
    for back in (meta, pickle.loads(pickle.dumps(meta)), jm.from_json(jm.to_json(meta))):
        assert [np.asarray(bound).tolist() for bound in back.bounds] == list(bounds)
        assert (back, hash(back)) == (meta, hash(meta))
        assert not any(x.flags.writeable for x in back.bounds if isinstance(x, np.ndarray))
    assert eval(repr(meta), {"TensorMeta": T, "inf": INF}) == meta != meta.replace(bounds=None)


def test_bounds_are_equal_however_they_were_given():
    given = np.zeros((3, 2))
    meta = T((3, 2), "f32", bounds=[given, np.int8(1)])
    given[0] = 9
    assert meta == T((3, 2), "f32", bounds=(0, 1))
    assert T((), "f32", bounds=(None, None)).bounds is None
    assert "float32 in (0.0, 1.0)" in str(jm.summary(meta))


@pytest.mark.parametrize(
    ("dtype", "bounds", "message"),
    [
        ("f32", (1, 0), "reversed"),
        ("f32", ([0, 2], 1), "reversed"),
        ("f32", (INF, None), "reversed"),
        ("int64", (2**62 + 1, 2**62), "reversed"),
        ("f32", ([0, np.nan], None), "NaN"),
        ("float16", (0, 1e5), "outside float16"),
        ("uint8", (-1, 3), "outside uint8"),
        ("int64", (0, 2**63), "outside int64"),
        ("int64", (0, 2.0**63), "outside int64"),
        ("uint64", (0, 2**64), "outside uint64"),
        ("int8", (0, INF), "outside int8"),
        ("int8", (0.5, 3), "whole number"),
        ("f32", ([0, 0, 0], None), "broadcast"),
        ("f32", (np.zeros((1, 1, 2)), None), "broadcast"),
        ("complex64", (0, 1), "no order"),
    ],
)
def test_bad_bounds_are_refused(dtype, bounds, message):
    with pytest.raises(jm.MetaError, match=f"^x: .*{message}"):
        T(("n", 2), dtype, bounds=bounds, name="x")


@pytest.mark.parametrize("bounds", [3, (1, 2, 3), ("a", "b"), (1j, None), ([None, 1], 2)])
def test_bounds_of_another_type_are_refused(bounds):
    with pytest.raises(TypeError, match="bound"):
        T((2,), "f32", bounds=bounds)


def test_bounds_follow_the_meta(auto_mesh):
    meta = T(("n", 2), "f32", layout="NC", bounds=([0, 1], 3e38))
    assert meta.bind(n=4).batched(3).shard(auto_mesh).bounds[0].tolist() == [0, 1]
    assert meta.with_layout("CN").bounds[0].tolist() == [[0], [1]]
    assert meta.cast_floats("float16").bounds[1] == 65504
    assert T((), "int64", bounds=(-5, 2**40)).canonical().bounds == (-5, 2**31 - 1)
    assert not jm.zeros(meta.bind(n=1)).any()
    for call in (
        T((), "int64", bounds=(2**40, None)).canonical,
        lambda: meta.with_layout("CN").replace(shape=(3, 3)),
    ):
        with pytest.raises(jm.MetaError):
            call()


def test_bounds_compile_nothing_again(count_compiles):
    step, key = jax.jit(lambda x: x + 1), jax.random.key(0)
    step(jm.zeros(T((3,), "int32")) + jm.sample(T((3,), "int32", bounds=(0, 1)), key))
    with count_compiles() as compiles:
        meta = T((3,), "int32", bounds=(5, 9))
        step(jm.zeros(meta) + jm.sample(meta, key))
    assert not compiles


def test_gymnasiums_spaces_are_described_and_their_samples_judged():
    spaces = pytest.importorskip("gymnasium.spaces")
    space = spaces.Dict(
        box=spaces.Box(np.float32([-INF, 0, -1, -INF]), np.float32([INF, INF, 0.1, -5])),
        pixels=spaces.Box(0, 255, (2, 3), np.uint8),
        wide=spaces.Box(-INF, INF, (2,), np.int64),
        rest=spaces.Tuple(
            [
                spaces.Discrete(3, start=-1),
                spaces.MultiDiscrete([2, 5], start=[1, -2]),
                spaces.MultiBinary(3),
            ]
        ),
        seed=0,
    )
    metas = jm.describe(space)
    assert metas["rest/0"] == jm.describe(space["rest"][0]) == T((), "int64", bounds=(-1, 1))
    assert jm.describe({"obs": space})["obs"] == metas
    for seed in range(20):
        assert space.contains(jm.sample(metas, jax.random.key(seed), xp=np))
        jm.check(space, space.sample(), values=True)
    outside = space.sample() | {"rest": (np.int64(2), np.int64([0, 0]), np.int8([0, 1, 2]))}
    assert [x.path for x in jm.diff(space, outside, values=True)] == ["rest/0", "rest/1", "rest/2"]
    for open_ended in (spaces.Text(3), spaces.Sequence(space), spaces.OneOf([space])):
        with pytest.raises(jm.MetaError, match=f"^a: 0: a {type(open_ended).__name__} space"):
            jm.describe({"a": spaces.Tuple([open_ended])})


def test_dm_envs_specs_are_described_and_their_samples_judged():
    specs = pytest.importorskip("dm_env.specs")
    tree = [
        specs.Array((2,), np.float64, name="free"),
        specs.BoundedArray((3, 2), np.float32, [0, 1e-3], 0.1),
        specs.DiscreteArray(4),
    ]
    assert jm.describe(tree[0]) == T((2,), "float64", name="free")
    assert jm.describe(specs.StringArray((1,))) == T((1,), "string")
    assert jm.diff(specs.Array((2,), "f4"), specs.Array((3,), "f4"))
    for seed in range(20):
        for spec, value in zip(tree, jm.sample(tree, jax.random.key(seed), xp=np), strict=True):
            spec.validate(value)
