"""`step_memory` against the compiler, as a user would call it by hand."""

import functools
import inspect
import io
import pickle
import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import import_nnx
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from rich.console import Console

import jaxmeta as jm


def floats(*dims, **fields):
    return jm.TensorMeta(dims, "float32", **fields)


WEIGHTS = {"up": floats(32, 256), "down": floats(256, 32)}
WEIGHT_BYTES = 2 * 32 * 256 * 4
ROWS = floats("batch", 32)


def loss(weights, x):
    hidden = x @ weights["up"]
    return (jnp.tanh(hidden) @ weights["down"]).var()


def step(weights, x):
    grads = jax.grad(loss)(weights, x)
    return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, weights, grads)


def by_hand(jitted, *metas):
    found = jitted.lower(*jm.abstract(metas)).compile().memory_analysis()
    names = ("argument", "output", "alias", "temp")
    return tuple(getattr(found, f"{name}_size_in_bytes") for name in names)


def peak_by_hand(jitted, *metas):
    arguments, outputs, donated, temporaries = by_hand(jitted, *metas)
    return arguments + outputs - donated + temporaries


def figures(memory):
    return memory.arguments, memory.outputs, memory.donated, memory.temporaries


def test_the_figures_are_the_compilers_with_donation_counted_once():
    x = ROWS.bind(batch=16)
    plain = jm.step_memory(step, WEIGHTS, x)
    assert figures(plain) == by_hand(jax.jit(step), WEIGHTS, x)
    assert plain.nbytes == plain.arguments + plain.outputs + plain.temporaries
    donating = jax.jit(step, donate_argnums=0)
    memory = jm.step_memory(donating, WEIGHTS, x)
    assert figures(memory) == by_hand(donating, WEIGHTS, x)
    assert memory.donated == WEIGHT_BYTES
    assert memory.nbytes == peak_by_hand(donating, WEIGHTS, x)
    assert jm.step_memory(donating, jm.zeros(WEIGHTS), np.zeros((16, 32))) == memory


def test_the_result_is_a_value():
    memory = jm.step_memory(jnp.sin, floats("n"), limit=800)
    copy = pickle.loads(pickle.dumps(memory))
    assert (copy, hash(copy), repr(copy)) == (memory, hash(memory), repr(memory))
    assert memory.sizes == {"n": 100}
    assert floats("n").bind(memory.sizes) == floats("n").bind(**memory.sizes) == floats(100)
    with pytest.raises(TypeError):
        memory.sizes["n"] = 1


def test_fits_is_inclusive_and_unknown_without_a_limit():
    verdicts = [jm.step_memory(jnp.sin, floats(8), limit=limit).fits for limit in (63, 64.0, None)]
    assert verdicts == [False, True, None if jax.default_backend() == "cpu" else True]


def test_the_default_limit_is_the_smallest_of_the_devices(monkeypatch, auto_mesh):
    monkeypatch.setattr(
        "jaxmeta._trace.memory.step_memory.device_memory", lambda device: 1000 - 100 * device.id
    )
    memory = jm.step_memory(jnp.sin, floats("n").shard(auto_mesh, axes={"n": "data"}))
    assert (memory.limit, memory.sizes) == (300, {"n": 4 * (300 // 8)})


def test_nothing_is_allocated_even_for_terabytes():
    before = {id(array) for array in jax.live_arrays()}
    weights = {"up": floats(2**18, 2**20), "down": floats(2**20, 2**18)}
    with jax.transfer_guard("disallow"):
        memory = jm.step_memory(step, weights, floats(8, 2**18))
    assert memory.arguments > 2**41
    assert {id(array) for array in jax.live_arrays()} <= before


def test_static_arguments_and_numbers_pass_as_they_are():
    def repeat(x, mode, count, scale):
        return jnp.tile(x, count) * scale if mode == "tile" else x

    for fn in (repeat, jax.jit(repeat, static_argnames=("mode", "count"))):
        assert jm.step_memory(fn, floats(8), "tile", 5, 0.5).outputs == 5 * 32


def test_a_wrapper_around_one_jitted_function_keeps_its_donation_and_shardings(auto_mesh):
    rows = NamedSharding(auto_mesh, P("data"))
    whole = NamedSharding(auto_mesh, P())
    jitted = jax.jit(step, in_shardings=(whole, rows), out_shardings=whole, donate_argnums=0)
    x = ROWS.bind(batch=16)
    expected = by_hand(jitted, WEIGHTS, x)
    assert expected[0] == WEIGHT_BYTES + x.nbytes // 4
    assert figures(jm.step_memory(jitted, WEIGHTS, x)) == expected
    assert figures(jm.step_memory(lambda x, w: jitted(w, x), x, WEIGHTS)) == expected
    assert figures(jm.step_memory(functools.partial(jitted, jm.zeros(WEIGHTS)), x)) == expected


def test_an_argument_that_the_step_does_not_read_still_counts(auto_mesh):
    whole = floats(64, 64, sharding=NamedSharding(auto_mesh, P()))
    split = whole.replace(sharding=NamedSharding(auto_mesh, P("data")))
    state = {"moments": split, "params": whole}

    def evaluate(state, scale):
        return state["params"].sum() * scale

    for fn in (evaluate, jax.jit(evaluate, static_argnums=1)):
        memory = jm.step_memory(fn, state, 2)
        assert memory.arguments == whole.nbytes + whole.nbytes // 4
    assert "does not read 4.0 KiB of its arguments" in repr(memory)


def test_arrays_that_the_step_closes_over_are_pointed_out():
    table = jnp.ones((512, 1024))
    text = repr(jm.step_memory(lambda x: x @ table, floats(512)))
    assert "Not counted: 2.0 MiB of arrays that the step closes over" in text


def test_offloaded_arguments_are_pointed_out_on_a_cpu(auto_mesh):
    offloaded = floats(1024).shard(auto_mesh, memory_kind="pinned_host")
    memory = jm.step_memory(lambda x: -jax.device_put(x, jax.memory.Space.Device), offloaded)
    assert memory.arguments == 4096
    assert "what is offloaded counts here too" in repr(memory)


def test_a_ref_is_changed_in_place():
    ref = jax.new_ref(jnp.ones(256))
    memory = jm.step_memory(jax.jit(lambda ref: jax.ref.set(ref, 0, 2.0)), ref)
    assert memory.arguments == memory.donated == 1024
    assert ref[0] == 1


def test_an_nnx_step_counts_what_it_changes_in_place():
    nnx = import_nnx()
    optax = pytest.importorskip("optax")

    def make():
        model = nnx.Linear(64, 128, use_bias=False, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    def train(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: model(x).var())(model)
        optimizer.update(model, grads)
        return value

    plan, x, state_bytes = jm.eval_meta(make), floats(8, 64), 3 * 64 * 128 * 4
    model, optimizer = make()
    for fn, args, is_donated in [
        (train, plan.tree, False),
        (functools.partial(train, model, optimizer), (), False),
        (nnx.jit(train), (model, optimizer), False),
        (nnx.jit(train, donate_argnums=(0, 1)), plan.tree, True),
    ]:
        memory = jm.step_memory(fn, *args, x)
        assert state_bytes <= memory.outputs < state_bytes + 100
        assert (memory.donated >= state_bytes) == is_donated
    assert optimizer.step[...] == 0


def test_an_equinox_step_counts_its_donation():
    eqx = pytest.importorskip("equinox")
    model = jm.eval_meta(lambda: eqx.nn.MLP(8, 8, 64, 1, key=jax.random.key(0)))

    def train(model, x):
        return eqx.apply_updates(model, eqx.filter_grad(lambda model: model(x).sum())(model))

    assert jm.step_memory(train, model, floats(8)).donated == 0
    jitted = eqx.filter_jit(train, donate="all")
    assert jm.step_memory(jitted, model, floats(8)).donated == model.nbytes


def test_the_largest_batch_fits_and_the_next_does_not(mesh, count_compiles):
    weights = jm.TreeMeta(WEIGHTS).shard(mesh)
    rows = ROWS.shard(mesh, axes={"batch": "data"})
    jitted = jax.jit(step, donate_argnums=0)
    with count_compiles() as compiles:
        memory = jm.step_memory(jitted, weights, rows, limit=10**6)
    assert len(compiles) <= 6
    size = memory.sizes["batch"]
    assert memory.fits
    assert figures(memory) == by_hand(jitted, weights, rows.bind(batch=size))
    assert peak_by_hand(jitted, weights, rows.bind(batch=size + 4)) > 10**6
    assert f"batch={size} fits, and batch={size + 4} is" in repr(memory)
    assert "Compiled for 8 × cpu" in repr(memory)
    assert memory.platform == "cpu"
    assert ("counted whole" in repr(memory)) == bool(mesh.auto_axes)


def test_a_step_that_needs_its_mesh_set_is_planned_with_or_without(auto_mesh):
    def constrained(x):
        return jax.lax.with_sharding_constraint(x * 2, P("model"))

    x = floats(8, sharding=NamedSharding(auto_mesh, P()))
    assert jm.step_memory(constrained, x).outputs == 16
    with jax.set_mesh(auto_mesh):
        assert jm.step_memory(constrained, x).outputs == 16


def test_if_nothing_fits_the_figures_are_for_the_smallest_size(auto_mesh):
    memory = jm.step_memory(jnp.sin, ROWS.shard(auto_mesh, axes={"batch": "data"}), limit=100)
    assert (memory.sizes, memory.fits, memory.nbytes) == ({"batch": 4}, False, 256)
    assert "Even batch=4 does not fit: it is 156 B over" in repr(memory)


@pytest.mark.parametrize(
    ("dim", "uneven", "size"),
    [("n + 1", "error", 39), ("2*n", "error", 20), ("n//3", "error", 122), ("n", "replicate", 40)],
)
def test_the_size_is_one_that_the_sharding_divides(auto_mesh, dim, uneven, size):
    x = floats(dim).shard(auto_mesh, rules=[("*", P("data"))], uneven=uneven)
    assert jm.step_memory(jnp.sin, x, limit=87).sizes == {"n": size}


def test_the_size_is_one_that_the_step_itself_takes(auto_mesh):
    split = jax.jit(jnp.sin, in_shardings=NamedSharding(auto_mesh, P("data")))
    assert jm.step_memory(split, floats("n"), limit=87).sizes == {"n": 40}
    microbatches = jm.step_memory(lambda x: -x.reshape(3, -1), floats("n"), limit=87)
    assert microbatches.sizes == {"n": 9}
    # The first size that works is no unit here.
    window = jm.step_memory(lambda x: jax.lax.slice(x, [0], [11]), floats("n"), limit=44 + 4 * 13)
    assert window.sizes == {"n": 13}


def test_a_size_that_the_step_fails_at_is_not_taken_for_the_end_of_memory():
    def embed(x):
        return x + jnp.arange(5.0)[: len(x)]

    assert jm.step_memory(embed, floats("seq"), limit=32).sizes == {"seq": 4}
    with pytest.raises(jm.MetaError, match=r"seq=5 fits, and with seq=6 the step fails.*bind"):
        jm.step_memory(embed, floats("seq"), limit=1000)


def test_the_advice_for_an_unlikely_multiple_works():
    def by_hundreds(x):
        return -x.reshape(100, -1)

    with pytest.raises(TypeError, match=r'write the dim as "100\*n"'):
        jm.step_memory(by_hundreds, floats("n"), limit=2500)
    assert jm.step_memory(by_hundreds, floats("100*n"), limit=2500).sizes == {"n": 3}


def test_attention_is_searched_though_it_grows_with_the_square(count_compiles):
    @jax.jit
    def attend(x):
        return jax.nn.softmax(x @ x.T) @ x

    with count_compiles() as compiles:
        size = jm.step_memory(attend, floats("seq", 16), limit=10**8).sizes["seq"]
    assert len(compiles) <= 8
    assert peak_by_hand(attend, floats(size, 16)) <= 10**8
    assert peak_by_hand(attend, floats(size + 1, 16)) > 10**8


def test_a_value_that_would_abort_the_compiler_is_refused():
    with pytest.raises(jm.MetaError, match="too large to compile"):
        jm.step_memory(lambda x: (x[:, None] * x[None]).sum(), floats(2**32))


def test_a_compiler_that_refuses_large_steps_bounds_the_search(monkeypatch):
    real = jax.stages.Lowered.compile

    def compile_as_a_tpu_does(lowered):
        if jax.tree.leaves(lowered.args_info)[0].shape[0] > 5:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.")
        return real(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_as_a_tpu_does)
    text = repr(jm.step_memory(jnp.sin, floats("n"), limit=10**6))
    assert "n=5 fits, and the compiler refuses n=6" in text
    for dim in (6, "n + 5"):
        with pytest.raises(jm.MetaError, match=r"does not fit its device.*in hbm"):
            jm.step_memory(jnp.sin, floats(dim), limit=10**6)


@pytest.mark.parametrize(
    ("progress", "is_terminal", "patience", "is_shown"),
    [
        (True, False, 1e9, True),
        (None, True, 0, True),
        (None, True, 1e9, False),
        (None, False, 0, False),
        (False, True, 0, False),
    ],
)
def test_a_long_search_shows_progress(
    progress, is_terminal, patience, is_shown, monkeypatch, capsys
):
    monkeypatch.setattr("jaxmeta._port.moving.progress.PATIENCE", patience)
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    jm.step_memory(jnp.sin, floats("n"), limit=80, progress=progress)
    printed = capsys.readouterr()
    assert ("n=11 needs 88 B, which does not fit" in printed.err) == is_shown
    assert printed.out == ""


def test_the_advice_for_an_abstract_mesh_works(run_python):
    mesh = AbstractMesh((3, 4), ("data", "model"), axis_types=(AxisType.Explicit, AxisType.Auto))
    with pytest.raises(jm.MetaError, match="AbstractMesh") as caught:
        jm.step_memory(jnp.sin, floats("n").shard(mesh, axes={"n": "data"}), limit=80)
    advice = textwrap.dedent("\n".join(re.findall(r"^    .*", str(caught.value), re.MULTILINE)))
    code = f"""import jax, jaxmeta as jm
{advice}
x = jm.TensorMeta(("n",), "float32").shard(mesh, axes={{"n": "data"}})
print(*(kind.name for kind in mesh.axis_types), jm.step_memory(jax.numpy.sin, x, limit=80).sizes)
"""
    assert run_python("-c", code, JAX_PLATFORMS="cpu") == "Explicit Auto {'n': 30}\n"


def test_an_abstract_mesh_that_is_only_set_or_only_jitted_with_is_refused_alike():
    mesh = AbstractMesh((4,), ("data",), axis_types=(AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh), pytest.raises(jm.MetaError, match="num_cpu_devices"):
        jm.step_memory(lambda x: jax.lax.with_sharding_constraint(x, P("data")), floats(8))
    jitted = jax.jit(jnp.sin, in_shardings=NamedSharding(mesh, P("data")))
    for dim in (8, "n"):
        with pytest.raises(jm.MetaError, match="num_cpu_devices"):
            jm.step_memory(jitted, floats(dim), limit=100)


@pytest.mark.parametrize(
    ("meta", "options", "error", "message"),
    [
        (floats("b", "seq"), {"limit": 99}, jm.MetaError, r"found b, seq; .*\.bind\(seq=\.\.\.\)"),
        (floats("b", None), {"limit": 99}, jm.MetaError, r"0/x: axis 1 of \[b,\?\] is unknown"),
        (floats("*b"), {"limit": 99}, jm.MetaError, r"0/x: the rank of \[\*b\] is unknown"),
        (jm.TensorMeta(("b",), None), {"limit": 99}, jm.MetaError, "0/x: the dtype is unknown"),
        (floats("min(b, 4)"), {"limit": 99}, jm.MetaError, "no largest size; bind b"),
        (floats(2), {"limit": "80GB"}, TypeError, "limit is a number of bytes"),
        (floats(2), {"limit": True}, TypeError, "limit is a number of bytes"),
        (floats(2), {"limit": 0}, jm.MetaError, "1 or more"),
        (floats(2), {"limit": float("nan")}, jm.MetaError, "1 or more"),
        (floats(2), {"progress": "yes"}, TypeError, "progress is"),
    ],
)
def test_bad_input_is_refused_with_its_cause(meta, options, error, message):
    with pytest.raises(error, match=message):
        jm.step_memory(lambda batch: -batch["x"], {"x": meta}, **options)


def test_a_search_needs_a_limit_and_a_size_that_suits_all(auto_mesh, monkeypatch):
    monkeypatch.setattr("jaxmeta._trace.memory.sizes._WIDEST_GAP", 64)
    with pytest.raises(jm.MetaError, match="b is unbound, and the device states no limit"):
        jm.step_memory(jnp.sin, floats("b").shard(auto_mesh))
    both = jm.TreeMeta([floats("b"), floats("b + 1")]).shard(auto_mesh, rules=[("*", P("data"))])
    with pytest.raises(jm.MetaError, match="no size of b from 1 to"):
        jm.step_memory(lambda x: x, both, limit=100)


def rows_alive(memory):
    """The printed values at the peak, as (type, operation, place, source, bytes)."""
    table = repr(memory).partition("alive at the peak")[2]
    return [tuple(re.split(r"  +", row)) for row in table.splitlines() if "test_step" in row]


def place_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    (offset,) = [index for index, line in enumerate(lines) if text in line]
    return f"test_step_memory.py:{first + offset}"


def test_the_largest_values_at_the_peak_are_named_with_their_lines():
    def phases(x):
        early = jnp.tile(x, 5)
        jnp.cos(jnp.outer(x, early))
        small = early.sum() + x
        square = jnp.outer(small, small)
        return (square @ square).sum() + jnp.broadcast_to(small, (999, 256)).max()

    memory = jm.step_memory(phases, floats(256))
    assert [(row[0], row[2], row[4]) for row in rows_alive(memory)] == [
        ("float32[256,256]", place_of(phases, "square ="), "256.0 KiB"),
        ("float32[256,256]", place_of(phases, "return"), "256.0 KiB"),
        ("float32[256]", place_of(phases, "small ="), "1.0 KiB"),
    ]
    assert rows_alive(memory)[0][3].startswith("square = jnp.outer(small")


@pytest.mark.parametrize("is_scanned", [False, True])
def test_what_each_layer_keeps_is_one_row_until_remat_drops_it(is_scanned):
    def layer(x, weights):
        hidden = jnp.sin(x @ weights["up"])
        return hidden @ weights["down"], None

    def kept(layer):
        def total(weights, x):
            if is_scanned:
                return jax.lax.scan(lambda x, _: layer(x, weights), x, length=6)[0].sum()
            for _ in range(6):
                x, _ = layer(x, weights)
            return x.sum()

        return rows_alive(jm.step_memory(jax.grad(total), WEIGHTS, floats(512, 32)))

    largest = kept(layer)[0]
    assert largest[0] == ("float32[6,512,256]" if is_scanned else "6 × float32[512,256]")
    assert (largest[2], largest[4]) == (place_of(layer, "hidden ="), "3.0 MiB")
    assert {row[4] for row in kept(jax.checkpoint(layer)) if "256]" in row[0]} >= {"512.0 KiB"}
    assert not [row for row in kept(jax.checkpoint(layer)) if row[4].endswith("MiB")]


def test_a_value_is_a_devices_part_where_its_type_tells_that(explicit_mesh):
    def square(x):
        return jnp.exp(x).sum()

    x = floats(64, 64, sharding=NamedSharding(explicit_mesh, P("data")))
    assert rows_alive(jm.step_memory(square, x))[0][::4] == ("float32[64,64]", "4.0 KiB")
    mapped = jax.shard_map(
        lambda x: jax.lax.psum(square(x), "data"), mesh=explicit_mesh, out_specs=P()
    )
    assert rows_alive(jm.step_memory(mapped, x))[0][::4] == ("float32[16,64]", "4.0 KiB")


def test_a_result_that_takes_a_donated_place_is_not_listed():
    def update(x):
        return x + 1

    assert len(rows_alive(jm.step_memory(jax.jit(update), floats(64)))) == 1
    assert rows_alive(jm.step_memory(jax.jit(update, donate_argnums=0), floats(64))) == []


def test_keys_branches_loops_and_effects_are_followed():
    def busy(key, x):
        jax.debug.print("{}", x.sum())
        noise = jax.random.normal(jax.random.split(key)[0], x.shape)
        wide = jax.lax.cond(x[0] > 0, lambda: jnp.outer(x, noise).sum(0), lambda: x)
        return jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, wide)

    memory = jm.step_memory(busy, jm.TensorMeta((), "key<fry>"), floats(128))
    assert rows_alive(memory)[0][:3] == ("float32[128,128]", "mul", place_of(busy, "wide ="))


def test_source_stays_text_under_rich():
    def marked(x):
        return jnp.exp(x)  # [b]bold

    console = Console(width=200, file=io.StringIO())
    console.print(jm.step_memory(marked, floats(8)))
    assert "# [b]bold" in console.file.getvalue()
