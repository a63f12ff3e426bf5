"""The recipes of docs/training.md, with the page's own code and rules, in each library."""

import doctest
import functools
import re

import jax
import pytest
from helpers.doctests import run_examples
from helpers.models import import_nnx
from helpers.paths import ROOT

import jaxmeta as jm

OPENING, *_REST = (ROOT / "docs/training.md").read_text(encoding="utf-8").split("\n## ")
SECTIONS = dict(section.split("\n", 1) for section in _REST)


def run(texts, names):
    """Runs the examples in some of the page's text, and gives the names that they defined."""
    blocks = re.findall(r"```python\n(.*?)```", "\n".join(texts), re.DOTALL)
    test = doctest.DocTestParser().get_doctest("\n".join(blocks), names, "training.md", None, 0)
    assert test.examples
    run_examples(test)
    return test.globs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def opening(folder):
    pytest.importorskip("flax.linen")
    pytest.importorskip("optax")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield run([OPENING], {})


def test_the_recipes_for_linen(opening):
    # The page's own test skips all of it where NNX cannot be imported.
    titles = list(SECTIONS)
    run([SECTIONS[title] for title in titles[: titles.index("With Flax NNX")]], opening)


def test_a_batch_can_be_checked_inside_the_step(opening):
    @jax.jit
    def step(state, batch, is_real):
        jm.check(opening["BATCH"], batch, values=True)
        return opening["train_step"](state, batch, is_real)

    batch, masks = jm.collate(opening["BATCH"], [{"tokens": [5, 64], "tags": [1, 2]}])
    with pytest.raises(Exception, match=r"tokens.*64"):
        jax.block_until_ready(step(opening["make"](), batch, masks["seq"]))


def test_without_the_guides_advice_the_stock_train_state_is_refused_an_exact_resume(opening):
    stock = jm.eval_meta(lambda: opening["make"]().replace(step=0))
    with pytest.raises(jm.MismatchError, match=r"a Python number here; .* jnp\.int32\(0\)"):
        jm.load(stock, "run", cast=False)


def test_a_stock_train_state_that_is_planned_through_jit_is_traced_once(opening):
    make, mesh, traces = opening["make"], opening["mesh"], opening["traces"]
    plan = jm.eval_meta(jax.jit(lambda: make().replace(step=0))).shard(mesh, fsdp="data")
    step = opening["jit_for"](plan, opening["train_step"])
    traces.clear()
    state, _ = opening["train"](step, jm.load(plan, "run", cast=False), mesh, 3)
    assert (int(state.step), len(traces)) == (13, 1)


@pytest.mark.parametrize(
    ("title", "path", "moments", "moved"),
    [
        ("With Flax NNX", "nnx_run", "optimizer/opt_state/*", "optimizer/opt_state/1/*"),
        ("With Equinox", "equinox_run", "moments/*", "moments/1/*"),
    ],
    ids=["nnx", "equinox"],
)
def test_the_recipes_for_the_other_libraries(opening, title, path, moments, moved):
    if "NNX" in title:
        import_nnx()
    else:
        pytest.importorskip("equinox")
    optax = pytest.importorskip("optax")
    opening["traces"].clear()
    page = run([SECTIONS[title]], opening)
    state, mesh, adam, traces = page["state"], page["mesh"], page["adam"], page["traces"]
    assert (page["loss"] < 0.1, len(traces)) == (True, 1)
    assert not jm.diff(page["plan"], state, strict=True)
    cells = dict(re.findall(r"^\| (.*?) \| `(?:new = )?(.*)` \|$", SECTIONS[title], re.MULTILINE))
    recipes = {name: eval(code, {"Rule": jm.Rule}) for name, code in cells.items()}

    def resume(classes, optimizer, rules, on=mesh):
        make = functools.partial(page["init"], classes, optimizer)
        plan = jm.eval_meta(make).shard(on, fsdp="data")
        return plan, jm.load(plan, path, rules=rules, init=make, cast=False)

    def arrays(tree, glob):
        leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        by_path = dict(zip(jm.describe(tree, scalars=False), leaves, strict=True))
        return [by_path[path] for path in jm.describe(tree, scalars=False).filter(glob)]

    def assert_equal(found, expected):
        assert expected
        assert not jm.diff(jax.device_get(expected), jax.device_get(found), values=True)

    smaller = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    plan, resumed = resume(8, adam, [], on=smaller)
    assert_equal(arrays(resumed, moments), arrays(state, moments))
    traces.clear()
    _, loss = page["train"](page["jit_for"](plan, page["train_step"]), resumed, smaller, 3)
    assert (loss < 0.1, len(traces)) == (True, 1)

    new = recipes["a new head"]
    _, warm = resume(16, adam, [jm.Rule(None, new), jm.Rule(new, None)])
    assert_equal(arrays(warm, "model/embed/*"), arrays(state, "model/embed/*"))
    assert len(arrays(warm, "model/head/bias")[0]) == 16

    chain = optax.chain(optax.clip_by_global_norm(1), adam)
    _, clipped = resume(8, chain, [recipes["a link in front of the chain"]])
    assert_equal(arrays(clipped, moved), arrays(state, moments))

    _, other = resume(8, optax.sgd(0.1, momentum=0.9), recipes["another optimizer"])
    assert_equal(arrays(other, "model/*"), arrays(state, "model/*"))
    assert {bool(trace.any()) for trace in arrays(other, moments)} == {False}

    batch, masks = jm.collate(page["BATCH"], [{"tokens": [], "tags": []}], sizes={"seq": 4})
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        page["train_step"](state, batch, masks["seq"])
    if "Equinox" in title:
        run([SECTIONS["Python numbers in a state"]], page)
