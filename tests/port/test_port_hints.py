"""The hints of a load that fails for want of rules. Each is followed, and must give the model."""

import jax
import numpy as np
import optax
import pytest
from helpers.named_ports import PORTS
from safetensors.numpy import save_file

import jaxmeta as jm
from jaxmeta import Rule
from jaxmeta._port.matching import renames

RANDOM = np.random.default_rng(0)


def array(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def report_of(model, stored, *rules):
    with pytest.raises(jm.MismatchError) as raised:
        jm.load(jm.describe(model), stored, rules=rules)
    return str(raised.value)


def rules_in(report):
    lines = map(str.strip, report.splitlines())
    return [eval(line, {"jm": jm})[0] for line in lines if line.startswith("jm.Rule")]


def assert_loads(model, stored, rules, **options):
    loaded = jm.load(jm.describe(model), stored, rules=rules, **options)
    jax.tree.map(np.testing.assert_array_equal, loaded, model)


def layers():
    roles = [*"qkvo", "up", "down"]
    return {f"h/{n}/{role}/weight": array(4, 4) for n in range(12) for role in roles}


def under(prefix, model):
    return {prefix + path.replace("/", "."): values for path, values in model.items()}


@pytest.mark.parametrize("most_families", [1, renames._MOST_FAMILIES])
def test_a_prefix_gets_one_rule_and_a_short_report(monkeypatch, most_families):
    monkeypatch.setattr(renames, "_MOST_FAMILIES", most_families)
    model = layers() | {"norm/weight": array(4)}
    stored = under("_orig_mod.", model)
    report = report_of(model, stored)
    assert rules_in(report) == [Rule("_orig_mod.{*p}", "{*p}")]
    assert len(report.splitlines()) <= 8
    assert "None" not in report
    assert_loads(model, stored, rules_in(report))


def test_a_new_head_does_not_spoil_the_one_rule():
    model = layers()
    stored = under("module.", model) | {"module.head.weight": array(7, 4)}
    model["head/weight"] = np.zeros((2, 4), "float32")
    report = report_of(model, stored)
    assert rules_in(report) == [Rule("module.h.{*p}", "h/{*p}")]
    assert "(unused and near: module.head.weight float32[7,4])" in report
    rules = [Rule(None, "head/weight"), Rule("module.head.weight", None)]
    assert all(repr(rule) in report for rule in rules)
    assert_loads(model, stored, rules + rules_in(report), init=0)


@pytest.mark.parametrize(
    ("stored_as", "asked_as", "advice"),
    [
        ("_orig_mod.h.", "h.", "put '_orig_mod.' before the"),
        ("h.", "net.h.", "take 'net.' off the"),
        ("ema.h.", "net.h.", "write 'ema.' for 'net.' in the"),
    ],
)
def test_rules_that_lack_only_a_prefix_are_told_it(stored_as, asked_as, advice):
    model = layers()
    stored = under(stored_as, {path[2:]: values.T for path, values in model.items()})
    report = report_of(model, stored, Rule(asked_as + "{*p}", "h/{*p}", "a b -> b a"))
    assert advice in report
    assert not rules_in(report)
    assert_loads(model, stored, [Rule(stored_as + "{*p}", "h/{*p}", "a b -> b a")])


@pytest.mark.parametrize("is_deeper", [True, False])
def test_an_optimizers_state_at_another_depth_gets_one_rule(is_deeper):
    params = {"fc": {"kernel": array(4, 4), "bias": array(4)}, "out": {"kernel": array(4, 4)}}
    states = []
    for optimizer in (optax.adamw(0.1), optax.chain(optax.clip(1.0), optax.adamw(0.1))):
        leaves, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, params))
        values = [np.full(leaf.shape, at, leaf.dtype) for at, leaf in enumerate(leaves)]
        states.append({"params": params, "opt": structure.unflatten(values)})
    stored, model = states if is_deeper else states[::-1]
    rules = rules_in(report_of(model, stored))
    assert len(rules) == 1
    assert_loads(model, stored, rules)


def test_a_renaming_never_takes_a_tensor_that_is_in_use():
    stored = {f"s/{name}": array(2) for name in ("a", "c", "d", "own")}
    model = {f"s/1/{name}": stored[f"s/{name}"] for name in "acd"}
    model |= {"s/own": stored["s/own"], "s/1/own": np.zeros(2, "float32")}
    rules = rules_in(report_of(model, stored))
    assert "s/1/own  missing" in report_of(model, stored, *rules)


def test_a_scale_is_near_to_the_weight_and_not_the_bias():
    stored = {"norm.bias": array(4), "norm.weight": array(4)}
    model = {"ln/scale": stored["norm.weight"], "ln/bias": stored["norm.bias"]}
    report = report_of(model, stored)
    assert "ln/scale  missing  expected float32[4]   (unused and near: norm.weight " in report
    assert_loads(model, stored, rules_in(report))


@pytest.mark.parametrize("typo", ["encodr", "encdoer", "encodar"])
def test_a_typo_in_a_rule_is_near_to_the_right_name(typo):
    stored = {"encoder.weight": array(4), "decoder.weight": array(4)}
    report = report_of({"a": array(4)}, stored, Rule(f"{typo}.weight", "a"))
    assert "(unused and near: encoder.weight float32[4])" in report


def test_a_tied_alias_in_the_header_is_named(tmp_path):
    table, path = array(9, 4), tmp_path / "model.safetensors"
    save_file({"embed.weight": table}, path, {"lm_head.weight": "embed.weight"})
    model = {"embed/weight": table, "lm_head/kernel": table.T}
    said = "the header says that lm_head.weight is tied to embed.weight"
    report = report_of(model, path)
    assert said in report
    assert_loads(model, path, rules_in(report))
    assert said in report_of(model, path, Rule("lm_head.weight", "lm_head/kernel", "a b -> b a"))


def test_a_guess_is_marked_and_may_still_be_new():
    report = report_of({"top/kernel": array(4, 3)}, {"pooler.weight": array(3, 4)})
    assert "# paired by shape and order" in report
    assert "Rule('pooler.weight', None) leaves it out" in report
    assert "put Rule(None, 'top/kernel') first" in report


def test_a_hinted_rule_takes_nothing_from_the_users_wherever_it_is_put():
    stored = {f"{name}.weight": array(4) for name in ("ln1", "ln2", "ln3")}
    model = {f"ln{n}/scale": stored[f"ln{n}.weight"] + (n == 3) for n in (1, 2, 3)}
    own = Rule("ln3.weight", "ln3/scale", offset=1)
    hinted = rules_in(report_of(model, stored, own))
    assert_loads(model, stored, [*hinted, own])
    assert_loads(model, stored, [own, *hinted])


def test_where_the_oblong_need_a_transpose_the_square_are_named():
    port = PORTS["gpt2-equinox"]()
    with pytest.raises(jm.MismatchError, match=r"transpose too: h/\{0..2\}/attn/c_proj/weight\n"):
        jm.load(port.model, port.stored)


@pytest.mark.parametrize("name", sorted(PORTS.keys() - {"gpt2-equinox"}))
def test_a_port_without_rules_gets_a_screen_with_the_rules_or_the_way_to_them(name):
    port = PORTS[name]()
    with pytest.raises(jm.MismatchError) as raised:
        jm.load(port.model, port.stored, subset=True)
    report = str(raised.value)
    assert len(report.splitlines()) <= 40
    if "draft_rules" not in report:
        right = jm.load(port.model, port.stored, rules=port.rules, subset=True, xp=np)
        assert_loads(right, port.stored, rules_in(report), subset=True, xp=np)


def test_too_many_names_to_pair_are_sent_to_the_draft(monkeypatch):
    monkeypatch.setattr(renames, "_MOST_FAMILIES", 1)
    model = {"a/kernel": array(2), "c/kernel": array(3)}
    report = report_of(model, {"a.weight": array(2), "c.weight": array(3)})
    assert "print(jm.draft_rules(model, source)) may find what is missing" in report
