"""`Rule(grow=True)`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from safetensors.numpy import load_file

import jaxmeta as jm
from jaxmeta import Rule, TensorMeta

OLD = np.arange(12, dtype="f2").reshape(6, 2)
FRESH = -np.arange(1, 17, dtype="f4").reshape(8, 2)
GROWN = np.concatenate([OLD, FRESH[6:]])
WORDS = Rule("e", "e", "v d -> (v + _) d", grow=True)


def test_it_is_plain_data():
    assert repr(WORDS) == "Rule('e', 'e', 'v d -> (v + _) d', grow=True)"
    assert pickle.loads(pickle.dumps(WORDS)) == WORDS != Rule("e", "e", WORDS.pattern)
    with pytest.raises(TypeError, match="grow is a bool"):
        Rule("e", "e", WORDS.pattern, grow=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("e", "e"), "needs a _"),
        (("e", "e", "(v + _) d -> v d"), "needs a _"),
        ((None, "e"), "no grow"),
        (("e", "e", "(h k) -> (h k + _)"), "one named axis"),
        (("e", "e", "2 -> (2 + _)"), "one named axis"),
        (("e", "e", "d -> (r + _) d"), "no place for the new rows"),
        ((["q", "v"], "b", "d -> (d + _ + d)"), "no place for the new rows"),
    ],
)
def test_new_rows_that_could_not_be_saved_are_refused(arguments, cause):
    with pytest.raises(jm.MetaError, match=cause):
        Rule(*arguments, grow=True)


@pytest.mark.parametrize("memory", ["device", "pinned_host"])
def test_a_vocabulary_grows_in_one_call(mesh, memory):
    sharding = NamedSharding(mesh, P("model"), memory_kind=memory)
    model = {"e": TensorMeta((8, "d"), "bfloat16", sharding=sharding)}
    for init in ({"e": FRESH}, lambda: {"e": jnp.negative(-FRESH)}):
        loaded = jm.load(model, {"e": OLD}, rules=[WORDS], init=init)
        assert jm.describe(loaded) == jm.TreeMeta(model).bind(d=2)
        np.testing.assert_array_equal(loaded["e"], GROWN)


def test_a_rules_scale_is_not_for_the_new_rows(tmp_path):
    rules = [Rule("e", "e", WORDS.pattern, scale=2, grow=True)]
    loaded = jm.load({"e": FRESH}, {"e": OLD}, rules=rules, init=3, xp=np)
    np.testing.assert_array_equal(loaded["e"], [*2 * OLD, [3, 3], [3, 3]])
    jm.save(loaded, tmp_path, rules=rules)
    np.testing.assert_array_equal(jm.load(loaded, tmp_path)["e"], loaded["e"] / 2)


def test_the_errors_lead_to_the_call():
    with pytest.raises(jm.MismatchError, match=r"e has new rows, write \(v \+ _\).*grow=True"):
        jm.load({"e": FRESH}, {"e": OLD})
    assert not jm.diff({"e": FRESH}, {"e": OLD}, rules=[WORDS])
    with pytest.raises(jm.MetaError, match="^e: its rule has grow=True, so pass init="):
        jm.load({"e": FRESH}, {"e": OLD}, rules=[WORDS])
    with pytest.raises(jm.MismatchError, match=r"init does not fit.*\n.*found \[2,2\]"):
        jm.load({"e": FRESH}, {"e": OLD}, rules=[WORDS], init={"e": FRESH[6:]})


def test_padding_stays_zeros_beside_new_rows():
    rules = [WORDS, Rule("e", "padded", WORDS.pattern)]
    loaded = jm.load({"e": FRESH, "padded": FRESH}, {"e": OLD}, rules=rules, init=1)
    assert (loaded["e"][6:].min(), loaded["padded"][6:].max()) == (1, 0)


def test_the_room_for_inits_copy_is_counted(monkeypatch):
    monkeypatch.setattr("jaxmeta._build.memory._host_memory", lambda: 2 * FRESH.nbytes - 1)
    with pytest.raises(jm.MetaError, match="the arrays need"):
        jm.load({"e": FRESH}, {"e": OLD}, rules=[WORDS], init=0, xp=np)


# A rule's arguments, the old checkpoint, the model, and the checkpoint that is saved.
GROWTHS = {
    "at the end": (("e", "e", "v d -> d (v + _)"), {"e": OLD}, GROWN.T, {"e": GROWN}),
    "at both ends": (
        ("e", "e", "v_ ... -> (_ + v_+_) ..."),
        {"e": OLD},
        np.roll(GROWN, 1, 0),
        {"e": np.roll(GROWN, 1, 0)},
    ),
    "heads": (
        ("e", "e", "(h k) -> (h + _) k"),
        {"e": OLD.ravel()},
        GROWN,
        {"e": GROWN.ravel()},
    ),
    "layers": (
        ("h.{l}", "e", "d -> (l + _) d"),
        {f"h.{layer}": row for layer, row in enumerate(OLD)},
        GROWN,
        {f"h.{layer}": row for layer, row in enumerate(GROWN)},
    ),
}


@pytest.mark.parametrize("name", GROWTHS)
@pytest.mark.parametrize("has_like", [False, True])
def test_save_keeps_the_new_rows(tmp_path, name, has_like):
    arguments, old, model, new = GROWTHS[name]
    rules = [Rule(*arguments, sizes={"_": 1} if name == "at both ends" else None, grow=True)]
    init = {"e": np.minimum(model, -1)}
    loaded = jm.load(init, old, rules=rules, init=init)
    np.testing.assert_array_equal(loaded["e"], model)
    path = tmp_path / "grown.safetensors"
    jm.save(loaded, path, rules=rules, like=jm.describe(old) if has_like else None)
    np.testing.assert_equal(load_file(path), new)
    assert {x.dtype.name for x in load_file(path).values()} == {
        "float16" if has_like else "float32"
    }


def test_the_same_rule_resumes_and_saves_again(tmp_path):
    jm.save({"e": GROWN}, tmp_path / "a", rules=[WORDS])
    loaded = jm.load({"e": FRESH}, tmp_path / "a", rules=[WORDS])
    jm.save(loaded, tmp_path / "b", rules=[WORDS], like=jm.read(tmp_path / "a"))
    np.testing.assert_array_equal(jm.load(loaded, tmp_path / "b")["e"], GROWN)


def test_the_files_own_padding_is_kept_after_the_new_rows(tmp_path):
    rules = [Rule("e", "e", "(v + _) d -> (v + _) d", sizes={"v": 5}, grow=True)]
    jm.save({"e": GROWN}, tmp_path / "e.safetensors", rules=rules, like=jm.describe({"e": OLD}))
    np.testing.assert_array_equal(load_file(tmp_path / "e.safetensors")["e"], [*GROWN, [0, 0]])


@pytest.mark.parametrize("like", [None, jm.describe({"e": OLD})])
def test_a_tied_head_must_grow_too(tmp_path, like):
    model = {"e": GROWN, "head": GROWN.T}
    padded = Rule("e", "head", "v d -> d (v + _)", sizes={"v": 6})
    with pytest.raises(jm.MismatchError, match=r"would be saved as .*\[6,2\] and e as .*\[8,2\]"):
        jm.save(model, tmp_path, rules=[WORDS, padded], like=like)
    grown = Rule("e", "head", "v d -> d (v + _)", grow=True)
    jm.save(model, tmp_path, rules=[WORDS, grown], like=like)
    np.testing.assert_array_equal(jm.load({"e": FRESH}, tmp_path)["e"], GROWN)


def test_keys_grow_too():
    keys = jax.random.split(jax.random.key(0), 6)
    old = jax.random.split(jax.random.key(1), 4)
    loaded = jm.load({"e": keys}, {"e": old}, rules=[WORDS], init={"e": keys})
    assert (loaded["e"] == jnp.concatenate([old, keys[4:]])).all()
