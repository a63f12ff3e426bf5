import functools
import importlib
import warnings
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import QuantParams, TensorMeta, strategies


def quantized(shape, dtype, *args, **kwargs):
    return TensorMeta(shape, dtype, quant=QuantParams(*args, **kwargs))


@functools.cache
def onnx_cases():
    """Importing an operator's module builds its cases. ONNX's own loader would build them all."""
    cases = pytest.importorskip("onnx.backend.test.case.node")
    with warnings.catch_warnings(action="ignore"):
        for operator in ("quantizelinear", "dequantizelinear"):
            importlib.import_module(f"{cases.__name__}.{operator}")
    return cases._NodeTestCases


@pytest.mark.parametrize(("operator", "least"), [("QuantizeLinear", 13), ("DequantizeLinear", 14)])
def test_all_of_onnxs_cases(operator, least):
    onnx = pytest.importorskip("onnx")
    cases = [case for case in onnx_cases() if case.name.startswith(f"test_{operator.lower()}")]
    assert len(cases) >= least
    for case in cases:
        inputs, (expected,) = (
            [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
                for x in side
            ]
            for side in case.data_sets[0]
        )
        x, scale, *zero_point = inputs
        given = {attribute.name: attribute.i for attribute in case.model.graph.node[0].attribute}
        axis = given.get("axis", 1) if scale.size > 1 else None
        stored = expected if operator == "QuantizeLinear" else x
        meta = quantized(
            x.shape, stored.dtype, scale, *zero_point, axis=axis, block_size=given.get("block_size")
        )
        run = (
            jm.quantize
            if stored is expected
            else functools.partial(jm.dequantize, dtype=expected.dtype)
        )
        for found in (
            run(meta, x),
            jax.jit(run)(meta, x),
            jax.jit(functools.partial(run, meta))(x),
        ):
            assert found.dtype == expected.dtype, case.name
            assert np.asarray(found).tobytes() == expected.tobytes(), case.name


@pytest.mark.parametrize("scale", [0.3, 0.0137, 0.1, 7.7])
@pytest.mark.parametrize("axis", [None, 0])
def test_near_ties_agree_with_numpy(scale, axis):
    scale = np.float32(scale)
    ties = (np.arange(-127, 127, dtype=np.float32) + 0.5) * scale
    x = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    meta = quantized(x.shape, "int8", scale if axis is None else [scale] * 3, axis=axis)
    closed_over = jax.jit(lambda x: jm.quantize(meta, x))
    for found in (jm.quantize(meta, x), jax.jit(jm.quantize)(meta, x), closed_over(x)):
        np.testing.assert_array_equal(found, np.rint(x / scale))
    uniform = jax.jit(lambda value: jm.quantize(meta, jnp.full(x.shape, value))[0, 0])
    assert [uniform(tie) for tie in ties] == np.rint(ties / scale).tolist()


@pytest.mark.parametrize(
    "shape", [(), (1,), (1, 1), (3, 5)], ids=lambda shape: "x".join(map(str, shape))
)
def test_near_ties_stay_put_however_the_input_is_broadcast(shape):
    scale = np.float32(0.3)
    ties = (np.arange(-127, 127, dtype=np.float32) + 0.5) * scale
    meta = quantized(shape, "int8", scale)

    def quantize(x):
        return jm.quantize(meta, x)

    ways = {
        "uniform": lambda tie: quantize(jnp.full(shape, tie)),
        "one element": lambda tie: quantize(jnp.full(shape, tie)).ravel()[-1],
        "vmap": lambda tie: jax.vmap(quantize)(jnp.full((2, *shape), tie)),
        "vmap twice": lambda tie: jax.vmap(jax.vmap(quantize))(jnp.full((2, 3, *shape), tie)),
        "fake_quant": lambda tie: jnp.rint(jm.fake_quant(meta, jnp.full(shape, tie)) / scale),
        "full": lambda tie: jm.full(meta, tie),
    }
    for name, way in ways.items():
        for found in (list(map(jax.jit(way), ties)), jax.jit(jax.vmap(way))(ties)):
            assert (np.rint(ties / scale) == np.asarray(found).T).all(), name


def parameters_at(meta, index):
    quant = meta.quant
    axes = np.atleast_1d(() if quant.axis is None else quant.axis).astype(int).tolist()
    at = tuple(index[axis] for axis in axes)
    if quant.block_size:
        at = tuple(i // quant.block_size if axis in axes else i for axis, i in enumerate(index))
    return quant.scale[at], int(quant.zero_point[at if quant.zero_point.ndim else ()])


def reference(meta, value, scale, point):
    """One element, in exact arithmetic but for the division."""
    ratio = value / scale
    if not jnp.issubdtype(meta.dtype, jnp.integer):
        largest = float(ml_dtypes.finfo(meta.dtype).max)
        return float(np.clip(ratio, -largest, largest).astype(meta.dtype))
    exact = Fraction(float(ratio)) + point
    stored = round(exact - point) + point
    if meta.quant.rounding == "half_away":
        stored = int(abs(exact) + Fraction(1, 2)) * (1 if exact > 0 else -1)
    count = 2 ** (meta.quant.bits or jnp.iinfo(meta.dtype).bits)
    low = -count // 2 if jnp.iinfo(meta.dtype).min else 0
    return min(max(stored, low + meta.quant.narrow), low + count - 1)


@given(
    strategies.tensor_metas(quantized=True, shapes=strategies.shapes(max_rank=3)),
    st.integers(0, 99),
)
def test_every_scheme_agrees_with_an_element_by_element_reference(meta, seed):
    random = np.random.default_rng(seed)
    x = np.float32(random.normal(size=meta.shape) * 10 ** random.uniform(-1, 10, meta.shape))
    stored = np.asarray(jm.quantize(meta, x))
    real = np.asarray(jm.dequantize(meta, stored))
    for index in np.ndindex(meta.shape):
        scale, point = parameters_at(meta, index)
        assert float(stored[index]) == reference(meta, x[index], scale, point)
        assert real[index] == np.float32(float(stored[index]) - point) * scale


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "fp4"])
def test_narrow_floats_round_once(dtype):
    values = np.unique(np.arange(256, dtype=np.uint8).view(jm.as_dtype(dtype)).astype(np.float32))
    values = values[np.isfinite(values)]
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    found = jm.quantize(quantized(x.shape, dtype, 1.0), x)
    np.testing.assert_array_equal(np.float32(found), np.float32(x.astype(found.dtype)))


def test_the_roundings_differ_on_ties():
    x = [0.5, 1.5, -0.5, -3.5]
    for rounding, point, expected in [
        ("half_even", 0, [0, 2, 0, -4]),
        ("half_even", 1, [1, 3, 1, -3]),
        ("half_away", 0, [1, 2, -1, -4]),
        ("half_away", 1, [2, 3, 1, -3]),
    ]:
        assert (
            jm.quantize(quantized((4,), "int8", 1.0, point, rounding=rounding), x).tolist()
            == expected
        )


@pytest.mark.parametrize(
    ("dtype", "point", "expected"),
    [
        ("int8", 3, [3, 127, -128]),
        ("int32", -5, [-5, 2**31 - 1, -(2**31)]),
        ("uint32", 2**32 - 7, [2**32 - 7, 2**32 - 1, 0]),
        ("float8_e5m2", 0, [np.nan, 57344, -57344]),
        ("float4_e2m1fn", 0, [0, 6, -6]),
    ],
)
def test_nan_and_infinity(dtype, point, expected):
    stored = jm.quantize(quantized((3,), dtype, 0.5, point), [np.nan, np.inf, -np.inf])
    np.testing.assert_array_equal(np.asarray(stored).astype(np.float64), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4", "uint2", "int16", "int32"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    "scheme", [{}, {"axis": -1}, {"axis": (2, 0)}, {"axis": 1, "block_size": 2}]
)
def test_a_calibrated_range_covers_the_values_closely(dtype, symmetric, scheme):
    x = np.random.default_rng(0).normal(1, 3, (2, 5, 3)).astype(np.float32)
    meta = jm.calibrate(x, dtype, symmetric=symmetric, **scheme)
    error = abs(jm.dequantize(meta, jm.quantize(meta, x)) - x)
    step = 2 * abs(x).max() / (2.0 ** jnp.iinfo(meta.dtype).bits - 2)
    assert error.max() <= step / 2 + 1e-5


def test_tiles_have_their_own_scales_with_ragged_edges():
    x = np.random.default_rng(0).normal(size=(200, 300)).astype(np.float32)
    meta = jm.calibrate(x, "float8_e4m3fn", block_size=(128, 128))
    tiles = [[abs(x[i : i + 128, j : j + 128]).max() for j in (0, 128, 256)] for i in (0, 128)]
    np.testing.assert_allclose(meta.quant.scale, np.array(tiles) / 448, rtol=1e-6)
    np.testing.assert_allclose(jm.fake_quant(meta, x), x, rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize("x", [[0, 0], [5, 5], [-2, -2], [], [1e-44, 0], [3e38, -3e38]])
@pytest.mark.parametrize("symmetric", [True, False])
def test_awkward_input_gets_a_usable_scale(x, symmetric):
    x = np.float32(x)
    meta = jm.calibrate(x, "int8", symmetric=symmetric)
    np.testing.assert_allclose(jm.fake_quant(meta, x), x, rtol=0.01, atol=1e-37)


def test_calibrate_works_inside_jit_and_vmap():
    x = jnp.array([[1.0, -127.0, jnp.inf], [254.0, 2.0, jnp.nan]])
    metas = jax.jit(jax.vmap(lambda row: jm.calibrate(row, "int8")))(x)
    assert (metas.shape, metas.quant.scale.tolist()) == ((3,), [1, 2])
    assert jax.vmap(jm.quantize)(metas, x).tolist() == [[1, -127, 127], [127, 1, 0]]
    with pytest.raises(jm.MetaError, match=r"needs a scale of shape \[\], found \[2\]"):
        jm.quantize(metas, x[0])


def test_fake_quant_passes_the_gradient_inside_the_range_only():
    meta = quantized((6,), "int4", 0.5)
    x = jnp.array([-9.0, -4.0, 0.3, 3.5, 4.0, jnp.inf], jnp.bfloat16)
    assert jm.fake_quant(meta, x).tolist() == [-4, -4, 0.5, 3.5, 3.5, 3.5]
    assert jax.grad(lambda x: 2 * jm.fake_quant(meta, x).sum())(x).tolist() == [0, 2, 2, 2, 0, 0]
    weights = jax.random.normal(jax.random.key(0), (64, 3))
    for dtype in ("int8", "float8_e4m3fn"):
        through = lambda w, d=dtype: jm.fake_quant(jm.calibrate(w, d, axis=0), w).sum()  # noqa: E731
        assert (jax.grad(through)(weights) == 1).all()


@given(strategies.tensor_metas(quantized=True, layouts=True))
def test_zeros_dequantize_to_exactly_zero(meta):
    for stored in (jm.zeros(meta), jm.zeros(meta, xp=np), jax.jit(jm.zeros)(meta)):
        assert not jm.diff(meta, stored)
        assert not np.asarray(jm.dequantize(meta, stored)).any()


@pytest.mark.parametrize("xp", [None, np])
def test_a_fill_value_is_a_real_value(xp):
    meta = quantized((2, 2), "uint8", [0.5, 0.01], [10, 20], axis=1)
    tree = {"q": meta, "other": quantized((1,), "uint8", 0.25), "plain": TensorMeta((1,), "uint8")}
    assert jm.zeros(meta, xp=xp).tolist() == [[10, 20]] * 2
    assert [x.tolist() for x in jm.ones(tree, xp=xp).values()] == [[4], [1], [[12, 120]] * 2]
    assert jm.full(meta, [100, -0.1], xp=xp).tolist() == [[210, 10]] * 2
    for bad in (3, np.nan):
        with pytest.raises(jm.MetaError, match="q: .*outside the quantized range"):
            jm.full({"q": meta}, bad, xp=xp)


def test_traced_and_torch_fills(torch):
    meta = quantized((2,), "int8", [0.5, 0.25], axis=0)
    assert jax.jit(jm.full)(meta, 2.0).tolist() == jm.full(meta, 2, xp=torch).tolist() == [4, 8]
    assert jm.quantize(meta, torch.ones(2, dtype=torch.bfloat16)).tolist() == [2, 4]


@pytest.mark.parametrize(
    "scheme",
    [
        {"axis": 0},
        {"axis": 1},
        {"axis": 0, "block_size": 2},
        {"axis": 0, "block_size": 3},
        {"block_size": (4, 4)},
        {"block_size": (128, 128)},
    ],
)
def test_sharded_tensors_stay_sharded(mesh, scheme):
    x = jax.device_put(
        np.arange(32.0, dtype=np.float32).reshape(8, 4), NamedSharding(mesh, P("data"))
    )
    meta = jm.calibrate(x, "uint8", symmetric=False, **scheme)
    for stored in (
        jm.quantize(meta, x),
        jm.quantize(meta, np.asarray(x)),
        jm.ones(meta),
        jax.jit(jm.zeros)(meta),
    ):
        assert stored.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(jm.fake_quant(meta, x), x, atol=0.07)


def test_the_wrong_input_is_refused():
    meta = quantized(("n",), "int8", [1.0, 2.0], axis=0)
    for call, message in [
        (lambda: jm.quantize(meta, np.ones((2, 2))), "shape"),
        (lambda: jm.quantize(meta, np.ones(3)), "needs a scale"),
        (lambda: jm.dequantize(meta, np.ones(2, np.uint8)), "dtype"),
        (lambda: jm.dequantize(meta, np.ones(2, np.int8), "float64"), "x64"),
        (lambda: jm.quantize(meta.replace(quant=None), np.ones(2)), "not quantized"),
        (lambda: jm.calibrate(np.ones(2), "fp4", symmetric=False), "symmetric"),
    ]:
        with pytest.raises(jm.MetaError, match=message):
            call()


def test_blocks_follow_a_named_dim():
    def round_trip(x):
        return jm.fake_quant(jm.calibrate(x, "int8", axis=1, block_size=32), x)

    assert jm.eval_meta(round_trip, TensorMeta((2, "32*k"), "float32")).shape == (2, "32*k")


def test_stored_data_must_fit_the_bits():
    meta = quantized((2,), "int8", 0.5, bits=4, narrow=True)
    assert jm.from_data(meta, [-7, 7]).tolist() == [-7, 7]
    for data in ([8, 0], np.int8([0, -8])):
        with pytest.raises(jm.MetaError, match="outside the stored range, -7 to 7"):
            jm.from_data(meta, data)


def test_a_value_that_jax_would_narrow_to_infinity_is_refused_unless_it_saturates():
    values = np.array([1e39, 1.0])
    with pytest.raises(jm.MetaError, match="1e\\+39 is beyond float32"):
        jm.calibrate(values, "int8")
    with pytest.raises(jm.MetaError, match="beyond float32"):
        jm.quantize(jm.TensorMeta((2,), "int8", quant=jm.QuantParams(1e38)), values)
    meta = jm.TensorMeta((2,), "int8", quant=jm.QuantParams(0.5))
    assert jm.quantize(meta, values).tolist() == [127, 2]
    with jax.enable_x64(True):
        assert jm.calibrate(values, "int8").quant.scale == pytest.approx(1e39 / 127)


@pytest.mark.parametrize("real", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize(("stored", "symmetric"), [("uint4", False), ("int2", True)])
def test_finite_input_stays_finite(real, stored, symmetric):
    largest = float(jnp.finfo(real).max)
    x = jnp.array([-largest, 1, largest / 11], real)
    meta = jm.calibrate(x, stored, symmetric=symmetric)
    for result in (jm.fake_quant(meta, x), jm.dequantize(meta, jm.quantize(meta, x), real)):
        assert np.asarray(result, "float64")[0] == -largest


@pytest.mark.parametrize("scale", [1e-40, np.float64(1e-50), np.float64(1e50)])
def test_a_scale_that_xla_cannot_compute_with_is_refused_at_use(scale):
    meta = jm.TensorMeta((1,), "int8", quant=jm.QuantParams(scale), name="w")
    for use in (
        lambda: jm.dequantize(meta, np.int8([100])),
        lambda: jm.quantize(meta, [0.0]),
        lambda: jm.fake_quant(meta, [0.0]),
        lambda: jm.full(meta, 1e-38),
    ):
        with pytest.raises(jm.MetaError, match="^w: the scale .* is outside"):
            use()
    with jax.enable_x64(True):
        wide = meta.replace(quant=jm.QuantParams(np.float64(scale)))
        assert jm.dequantize(wide, np.int8([100]), "float64")[0] == 100 * float(scale)
