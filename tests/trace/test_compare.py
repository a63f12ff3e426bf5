"""`record` and `compare` on JAX callables. `test_port_table.py` has whole models."""

import functools
import gc
import html
import math
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.experimental import pallas
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmeta as jm
from jaxmeta._trace.proving import recording, survey, transposes

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 16)).astype("float32")
W = (RANDOM.normal(size=(4, 16, 16)) / 4).astype("float32")
WRONG = W.copy()
WRONG[2] = W[2].T


def layer(x, w):
    return jnp.tanh(x @ w)


def plain(ws, x, layer=layer):
    for w in ws:
        x = layer(x, w)
    return x


def scanned(ws, x, layer=layer):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]


def scanned_backwards(ws, x):
    return jax.lax.scan(lambda x, w: (layer(x, w),) * 2, x, ws[::-1], reverse=True)[1][0]


def looped(ws, x):
    def turn(carry):
        return carry[0] + 1, layer(carry[1], ws[carry[0]])

    return jax.lax.while_loop(lambda carry: carry[0] < len(ws), turn, (0, x))[1]


def branching(x, w):
    return jax.lax.cond(jnp.isfinite(x).all(), layer, lambda x, w: x, x, w)


def by_platform(x, w):
    return jax.lax.platform_dependent(x, w, tpu=lambda x, w: x, default=layer)


custom_backward = jax.custom_vjp(layer)
custom_backward.defvjp(lambda x, w: (layer(x, w), None), lambda _, g: (g, None))
custom_forward = jax.custom_jvp(layer)
custom_forward.defjvp(lambda primals, tangents: (layer(*primals), tangents[0]))


def in_a_kernel(x, w):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    product = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    return jnp.tanh(product(x, w))


def through_a_ref(x, w):
    held = jax.new_ref(x)
    held[...] = layer(held[...], w)
    return held[...]


def with_layer(layer, model=plain):
    return functools.partial(model, layer=layer)


FORMS = {
    "plain": plain,
    "jit": jax.jit(plain, donate_argnums=1),
    "scan": scanned,
    "reversed scan": scanned_backwards,
    "while": looped,
    "cond": with_layer(branching, scanned),
    "platform": with_layer(by_platform),
    "remat": with_layer(jax.checkpoint(layer), scanned),
    "custom_vjp": with_layer(custom_backward),
    "custom_jvp": with_layer(custom_forward),
    "vmap": jax.vmap(looped, (None, 0)),
    "kernel": with_layer(in_a_kernel),
    "ref": with_layer(through_a_ref),
    "transposed": with_layer(lambda x, w: jnp.tanh(w.T @ x.T).T),
}


@functools.cache
def recorded():
    return jm.record(plain, W, X)


def numbers(diff):
    return [int(mismatch.path.split()[0]) for mismatch in diff]


def error_of(expected, found):
    expected, found = np.asarray(expected, "float64"), np.asarray(found, "float64")
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_a_recording_has_each_product_and_then_the_outputs():
    steps = jm.record(lambda ws, x: {"y": scanned(ws, x), "n": 3, "key": jax.random.key(0)}, W, X)
    line = layer.__code__.co_firstlineno + 1
    products = [f"000{n} scan[{n}].layer:{line} dot_general" for n in range(4)]
    assert list(steps) == [*products, "0004 output.y"]
    x = X
    for w, found in zip(W, steps.values(), strict=False):
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, x @ w, atol=1e-5)
        x = np.tanh(x @ w)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_opened(form):
    x = jnp.asarray(X)
    assert str(jm.compare(recorded(), FORMS[form], W, x)) == "no differences"
    assert numbers(jm.compare(recorded(), FORMS[form], WRONG, x)) == [2, 3, 4]
    assert not x.is_deleted()
    own = jm.record(FORMS[form], W, x)
    assert len(own) == 5
    assert numbers(jm.compare(own, plain, WRONG, x))[0] == 2


@pytest.mark.parametrize(
    ("mesh", "check_vma"), [("auto", False), ("explicit", True), ("mixed", True)], indirect=["mesh"]
)
def test_a_shard_map_is_opened(mesh, check_vma):
    def split_layer(x, w):
        columns = jax.lax.dynamic_slice_in_dim(x, 8 * jax.lax.axis_index("model"), 8, axis=1)
        return jnp.tanh(jax.lax.psum(columns @ w, "model"))

    specs = (P(None, "model"), P("data"))
    port = jax.shard_map(
        with_layer(split_layer, scanned),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("data"),
        check_vma=check_vma,
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    assert not jm.compare(recorded(), port, *jax.device_put((W, X), shardings))
    diff = jm.compare(recorded(), port, *jax.device_put((WRONG, X), shardings))
    assert numbers(diff)[0] == 2
    assert "iteration 2 of the scan" in str(diff)


def test_devices_may_take_different_branches(auto_mesh):
    def body(x):
        index = jax.lax.axis_index("data")
        x = jax.lax.cond(index == 0, jnp.sin, jnp.cos, x)
        return jax.lax.fori_loop(0, index, lambda _, x: 2 * x, x)

    fn = jax.shard_map(body, mesh=auto_mesh, in_specs=P("data"), out_specs=P("data"))
    *_, output = jm.record(fn, X).values()
    np.testing.assert_allclose(output, jax.jit(fn)(X), atol=1e-6)


@pytest.mark.parametrize("is_set", [True, False])
def test_arguments_may_be_sharded(mesh, is_set):
    def port(ws, x):
        return scanned(ws, x + jnp.zeros_like(x))

    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh if is_set else None):
        assert not jm.compare(recorded(), jax.jit(port), W, x)
        assert numbers(jm.compare(recorded(), port, WRONG, x))[0] == 2


def test_many_collectives_behind_a_slow_one_do_not_deadlock(auto_mesh):
    metas = jm.TreeMeta([jm.TensorMeta((rows, 384), "float32") for rows in [2**14] + [384] * 100])
    arrays = jm.ones(metas.shard(auto_mesh, fsdp=("data", "model")))

    def total(arrays):
        return sum(array.sum() for array in arrays)

    for _ in range(3):
        assert not jm.compare(jm.record(total, arrays), total, arrays)


def test_rows_of_a_vmap_may_leave_a_loop_at_different_times():
    fn = jax.vmap(lambda x: jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x))
    *_, output = jm.record(fn, np.float32([1, 3, 5])).values()
    assert output.tolist() == [16, 12, 10]


def test_the_report_gives_the_step_the_one_before_and_the_lines_between():
    def port(ws, x):
        def block(x, w):
            product = x @ w
            return jnp.tanh(product), None

        return jax.lax.scan(block, x, ws)[0]

    keys = list(recorded())
    nudged = W * np.float32([1, 1, 1 + 1e-3 * X[0, 0], 1])[:, None, None]
    nudged[2, 0] += 0.01
    diff = jm.compare(recorded(), port, nudged, X)
    expected = error_of(recorded()[keys[2]], plain(W[:2], X) @ nudged[2])
    assert diff[0] == jm.Mismatch(keys[2], "values", 2e-5, pytest.approx(expected, rel=1e-3))
    lines = str(diff).splitlines()
    assert keys[2] in lines[0]
    assert f"{expected:.1e}" in lines[1]
    assert keys[1] in lines[2]
    assert "iteration 2 of the scan" in lines[3]
    assert "product = x @ w" in str(diff)
    assert "return jnp.tanh(product), None" in str(diff)
    copy = pickle.loads(pickle.dumps(diff))
    assert (copy, str(copy)) == (diff, str(diff))


def test_the_lines_are_those_of_this_call_and_not_of_the_first_that_jax_traced():
    def port(ws, x):
        x = jax.nn.silu(x @ ws[0])
        x = jax.nn.silu(x @ ws[1])  # not in the report
        x = x @ ws[2]
        x = jax.nn.silu(x) + 0.1
        return x @ ws[3]

    steps = jm.record(lambda: plain(W[:3], X, lambda x, w: jax.nn.silu(x @ w)) @ W[3])
    report = str(jm.compare(steps, port, W, X))
    assert "jax.nn.silu(x) + 0.1" in report
    assert "ws[0]" not in report
    assert "ws[1]" not in report


def test_a_factor_is_named():
    diff = jm.compare(recorded(), plain, W * np.float32([1, -4, 1, 1])[:, None, None], X)
    assert numbers(diff)[0] == 1
    assert diff[0].found == pytest.approx(5)
    assert "the recorded ones times -4." in str(diff)


def attending(x, is_real, masks_queries=False, fill=-1e30, last=jnp.tanh):
    seen = is_real[:, None, :] & (is_real[:, :, None] | (not masks_queries))
    scores = jnp.where(seen, jnp.einsum("bqd,bkd->bqk", x, x) / 4, fill)
    mixed = jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores), x)
    return last(mixed @ W[0]) @ W[1]


@pytest.mark.parametrize("fill", [-1e30, -math.inf])
def test_rows_of_padding_are_told_from_a_mistake_in_all_rows(fill):
    x = jax.random.normal(jax.random.key(2), (2, 6, X.shape[1]))
    is_real = np.arange(6)[None] < np.array([[6], [2]])
    recorded = jm.record(attending, x, is_real)
    port = functools.partial(attending, masks_queries=True, fill=fill)
    report = str(jm.compare(recorded, port, x, is_real))
    assert "Only 4 of its 12 rows differ, first [1, 2]" in report
    assert "The outputs agree in all other rows" in report

    wrong = functools.partial(port, last=jnp.sin)
    report = str(jm.compare(recorded, wrong, x, is_real))
    assert "Only 4 of its 12 rows" in report
    assert "The outputs agree" not in report

    whole = np.ones_like(is_real)
    recorded = jm.record(attending, x, whole)
    assert not jm.compare(recorded, port, x, whole)
    assert "rows" not in str(jm.compare(recorded, wrong, x, whole)).partition("The error")[0]


def test_a_wrong_order_is_named():
    diff = jm.compare(recorded(), lambda: plain(W, X)[::-1])
    assert numbers(diff) == [4]
    assert "same values as the recorded one, in another order" in str(diff)
    shuffled = W.copy()
    shuffled[1] = W[1][:, ::-1]
    diff = jm.compare(recorded(), plain, shuffled, X)
    assert numbers(diff)[0] == 2
    assert f"{list(recorded())[1]} had the same values in another order" in str(diff)


def test_the_first_values_that_are_not_finite_are_named():
    def rooted(x, w):
        return jnp.tanh(jnp.sqrt(x @ w) ** 2)

    diff = jm.compare(recorded(), with_layer(rooted, scanned), W, X)
    assert diff[0] == jm.Mismatch(list(recorded())[1], "values", 2e-5, math.inf)
    line = rooted.__code__.co_firstlineno + 1
    assert f"not finite come from sqrt at test_compare.py:{line}, in iteration 0" in str(diff)
    broken = W.copy()
    broken[3, 0, 0] = np.nan
    assert "not finite come from args/0." in str(jm.compare(recorded(), plain, broken, X))


@pytest.mark.parametrize(
    ("arrange", "is_right"),
    [
        (lambda y: y.T, True),
        (lambda y: y[None], True),
        (lambda y: y.reshape(8, 4, 4), True),
        (lambda y: y.reshape(16, 8), False),
        (lambda y: y.reshape(4, 32), False),
        (lambda y: y[:, :15], False),
        (lambda y: (y, y + 1), False),
        (lambda y: 0 * y, False),
    ],
)
def test_an_output_must_be_equal_up_to_its_axes(arrange, is_right):
    diff = jm.compare(recorded(), lambda: arrange(plain(W, X)))
    assert (not diff) == is_right
    assert all(mismatch.field == "values" for mismatch in diff)
    assert all(
        number == "0004" or number == "output" for number in (m.path.split()[0] for m in diff)
    )


def test_a_port_that_stops_early_is_told_so():
    diff = jm.compare(recorded(), lambda: X @ W[0])
    assert not diff
    assert "none of the recorded outputs" in str(diff)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo("float32").min, -1e9, np.nan])
def test_a_mask_hides_no_error(fill):
    def masked(x):
        return jnp.where(X > 0, x, fill)

    steps = jm.record(masked, X)
    assert not jm.compare(steps, masked, X)
    assert jm.compare(steps, masked, X * 1.001)[0].found == pytest.approx(1e-3, rel=1e-2)


@pytest.mark.parametrize("scale", [1e-30, 1, -1e12, 1e30])
def test_the_error_does_not_depend_on_the_scale(scale):
    steps = jm.record(lambda: jnp.abs(X) * scale)
    assert not jm.compare(steps, lambda: jnp.abs(X) * scale)
    diff = jm.compare(steps, lambda: (jnp.abs(X) + 0.01) * scale)
    assert diff[0].found == pytest.approx(error_of(np.abs(X), np.abs(X) + 0.01), rel=1e-3)


def test_integers_bools_complex_numbers_and_scalars_are_compared():
    tokens = np.full(1000, 50_000, "int32")
    for right, wrong in [
        (tokens, tokens + (np.arange(1000) == 7).astype("int32")),
        (X > 0, X > 0.1),
        (X + 1j * X, X - 1j * X),
        (np.float32(2), np.float32(2.1)),
        (np.float32(0), np.float32(1e-9)),
    ]:
        steps = jm.record(lambda x: x, right)
        assert not jm.compare(steps, lambda x: x, right)
        assert jm.compare(steps, lambda x: x, wrong)


@pytest.mark.parametrize(("dtype", "rtol"), [("bfloat16", 5e-2), ("float16", 1e-2)])
def test_the_default_tolerance_suits_the_narrowest_float(dtype, rtol):
    narrow = jnp.asarray(W, dtype), jnp.asarray(X, dtype)
    assert not jm.compare(recorded(), plain, *narrow)
    assert not jm.compare(jm.record(plain, *narrow), plain, W, X)
    diff = jm.compare(recorded(), plain, jnp.asarray(WRONG, dtype), narrow[1])
    assert (numbers(diff)[0], diff[0].expected) == (2, rtol)
    assert "use float32" in str(diff)
    # These weights are only kept narrow, so rounding them is a change like any other.
    assert jm.compare(recorded(), lambda ws: plain(ws.astype("float32"), X), narrow[0])


def test_float64_is_held_to_more_digits():
    with jax.enable_x64():
        ws, x = W.astype("float64"), X.astype("float64")
        assert jm.compare(jm.record(plain, ws, x), plain, ws + 1e-8, x)[0].expected == 1e-10


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
def test_without_tolerance_each_step_has_its_own_error(kind):
    ws = np.concatenate([W, W[::-1], W.transpose(0, 2, 1)])
    if kind == "bfloat16":
        arguments = jnp.asarray(ws, kind), jnp.asarray(X, kind)
    else:
        arguments = jm.fake_quant(jm.calibrate(ws, kind, axis=2), ws), X
    exact, coarse = jm.record(plain, ws, X), jm.record(plain, *arguments)
    diff = jm.compare(exact, scanned, *arguments, rtol=0)
    assert [mismatch.path for mismatch in diff] == list(exact)
    expected = [error_of(exact[key], coarse[key]) for key in exact]
    # Where the error is large, the tanh of a small product may be a little nearer than it is.
    assert [mismatch.found for mismatch in diff] == pytest.approx(expected, rel=5e-2)
    assert sum(line.endswith("#") for line in str(diff).splitlines()) == len(exact)
    assert not jm.compare(exact, plain, ws, X, rtol=0)


def test_the_layer_that_hurts_most_is_named():
    noise = RANDOM.normal(size=W.shape) * np.array([1e-4, 1e-4, 1e-2, 1e-4])[:, None, None]
    diff = jm.compare(recorded(), plain, (W + noise).astype("float32"), X, rtol=0)
    assert f"rises most at    {list(recorded())[2]}" in str(diff)


def test_a_long_model_is_followed_past_the_window_and_its_report_fits_a_screen(monkeypatch):
    monkeypatch.setattr(survey, "WINDOW", 4)
    ws = np.linalg.qr(RANDOM.normal(size=(60, 16, 16)))[0].astype("float32")
    model = with_layer(lambda x, w: x @ w + 0.1, scanned)
    steps = jm.record(model, ws, X)
    ws[50] += 1e-3
    diff = jm.compare(steps, model, ws, X)
    assert numbers(diff) == list(range(50, 61))
    assert len(str(diff).splitlines()) <= 24


def test_values_are_dropped_after_their_last_use():
    alive = []

    def count(x):
        gc.collect(0)
        alive.append(sum(array.shape == (3, 7, 11) for array in jax.live_arrays()))
        return x

    def fn(x):
        for _ in range(30):
            x = jnp.sin(x)
        return jax.pure_callback(count, jax.ShapeDtypeStruct((), "float32"), x.sum())

    x = np.ones((3, 7, 11), "float32")
    jm.compare({"0 x": x}, fn, x)
    assert 0 <= max(alive) <= 2


@pytest.mark.parametrize(
    ("product", "copies"),
    [
        (lambda x, w: x @ w.T, 0),
        (lambda x, w: jax.lax.dot_general(x[:, :7], w.T, (([1], [1]), ([], []))), 0),
        (lambda x, w: jax.lax.dot_general(x[:7], w.T, (([1], [0]), ([0], [1]))), 0),
        (lambda x, w: (lambda t: x @ t + t.sum())(w.T), 1),
        (lambda x, w: w.T @ x[:7], 1),
    ],
)
def test_a_large_matrix_is_not_copied_to_be_transposed(product, copies, monkeypatch):
    monkeypatch.setattr(transposes, "LARGE", 7 * 16)
    w, seen = W[0, :7], []
    observe = survey._NearestSearch.observe

    def noting(search, value):
        seen.append(value.origin.operation)
        observe(search, value)

    monkeypatch.setattr(survey._NearestSearch, "observe", noting)
    assert not jm.compare({"0 output": jax.jit(product)(X, w)}, product, X, w)
    assert seen.count("transpose") == copies


def test_names_stay_text():
    name = "<script>$x$\x1b[2J"
    steps = {f"{key} {name}": array for key, array in recorded().items()}
    diff = jm.compare(steps, plain, WRONG, X)
    page = diff._repr_html_()
    assert "\x1b" not in str(diff) + page
    assert "<script>" not in page
    assert html.escape("<script>$x$") in page
    assert page.count("background:#d9534f") == len(diff)


def test_a_saved_recording_serves_as_it_is_or_loaded(tmp_path):
    steps = jm.record(scanned, W, X)
    expected = jm.compare(steps, plain, WRONG, X)
    jm.save(steps, tmp_path / "steps")
    path = tmp_path / "steps"
    assert list(jm.load(steps, path)) == list(steps)
    for saved in (path, str(path), jm.load(jm.read(path), path), dict(reversed(steps.items()))):
        assert jm.compare(saved, plain, WRONG, X) == expected


def test_linen_models():
    class Net(linen.Module):
        approximate: bool

        @linen.compact
        def __call__(self, x, *, train):
            x = linen.Dropout(0.5, deterministic=not train)(linen.Dense(12)(x))
            return linen.Dense(4)(linen.gelu(x, self.approximate))

    variables = Net(False).init(jax.random.key(0), X, train=False)
    steps = jm.record(Net(False).apply, variables, X, train=False)
    assert not jm.compare(steps, Net(False).apply, variables, X, train=False)
    diff = jm.compare(steps, Net(True).apply, variables, X, train=False)
    assert "Net.Dense_1" in diff[0].path
    assert "linen.gelu(x, self.approximate)" in str(diff)


def test_equinox_models():
    model = eqx.nn.MLP(16, 4, 12, 2, key=jax.random.key(0))
    steps = jm.record(model, X[0])
    assert not jm.compare(steps, eqx.filter_jit(lambda model, x: model(x)), model, X[0])
    wrong = eqx.tree_at(lambda model: model.layers[1].bias, model, replace_fn=jnp.negative)
    assert numbers(jm.compare(steps, wrong, X[0]))[0] == 2


def test_nnx_models_keep_their_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(16, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    before = nnx.clone(model)
    steps = jm.record(model, X)
    assert not jm.compare(steps, model, X)
    assert not jm.compare(steps, nnx.jit(lambda model, x: model(x)), model, X)
    assert not jm.diff(nnx.state(before), nnx.state(model), values=True)
    with pytest.raises(jm.MetaError, match="pass the module itself"):
        jm.compare(steps, lambda x: model(x), X)


def test_refs_keep_their_values():
    closed_over, passed = jax.new_ref(jnp.zeros(2)), jax.new_ref(jnp.zeros(2))

    @jax.jit
    def bump(ref):
        ref[...] += 1
        closed_over[...] += 2
        return ref[...] + closed_over[...]

    (output,) = jm.record(lambda ref: bump(ref) + bump(ref), passed).values()
    assert output.tolist() == [9, 9]
    assert passed[...].tolist() == closed_over[...].tolist() == [0, 0]


def test_quantized_weights_may_be_arguments():
    meta = jm.calibrate(W[0], "int8", axis=1)
    codes = jm.quantize(meta, W[0])
    steps = jm.record(lambda: X @ jm.dequantize(meta, codes))
    assert not jm.compare(steps, lambda meta, codes: X @ jm.dequantize(meta, codes), meta, codes)


def test_products_run_at_full_precision_unless_the_user_chose_another():
    seen = []

    def fn(x):
        seen.append(jax.config.jax_default_matmul_precision)
        return x

    jm.record(fn, X)
    with jax.default_matmul_precision("bfloat16"):
        jm.record(fn, X)
    assert seen == ["highest", "bfloat16"]


def test_a_recording_has_a_limit(monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 5 * X.nbytes)
    assert len(jm.record(plain, W, X)) == 5
    with pytest.raises(jm.MetaError, match="limit of 2,560 bytes at step 4.*smaller input"):
        jm.record(plain, W, np.concatenate([X, X[:1]]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jm.compare(plain, recorded(), W, X), TypeError, "what record returned"),
        (lambda: jm.compare({}, plain, W, X), jm.MetaError, "holds no values"),
        (lambda: jm.compare({"w": W}, plain, W, X), jm.MetaError, "no recording: its key 'w'"),
        (lambda: jm.compare({"0 w": np.array("a")}, plain, W, X), jm.MetaError, "not numbers"),
        (lambda: jm.compare("absent", plain, W, X), jm.ReadError, "absent"),
        (lambda: jm.compare(recorded(), W, X), TypeError, "a function or a model"),
        (lambda: jm.compare(recorded(), lambda: None), jm.MetaError, "returns no array"),
        (lambda: jm.compare(recorded(), plain, jm.describe(W), X), TypeError, "args/0 describes"),
        (lambda: jm.compare(recorded(), plain, W, X, rtol=-1), jm.MetaError, "at least 0"),
        (lambda: jm.compare(recorded(), plain, W, X, rtol=np.nan), jm.MetaError, "finite"),
        (lambda: jm.compare(recorded(), plain, W, X, rtol="1"), TypeError, "rtol is a number"),
        (lambda: jax.jit(lambda x: jm.record(plain, W, x))(X), jm.MetaError, "outside jit"),
    ],
)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
