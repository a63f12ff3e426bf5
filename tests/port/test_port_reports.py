"""What `load`, `save` and `diff` say of a port that is wrong."""

import pickle

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import Rule, TensorMeta


def f32(*shape):
    return TensorMeta(shape, "float32")


def layers(name, *shape, count=30):
    return {name.format(index): f32(*shape) for index in range(count)}


def lines_of(model, stored, *rules, **options):
    found = jm.diff(model, stored, rules=[*rules, Rule("unused", None, optional=True)], **options)
    lines = [" ".join(line.split()) for line in str(found).splitlines()[1:]]
    assert bool(lines) == bool(found), found
    # The footnotes on new parts are tested with `init`.
    return [line for line in lines if not line.startswith("if ")]


STACK = Rule("h.{l}.w", "w", "d -> l d")


def test_thirty_layers_with_one_fault_are_one_line():
    model, stored = {"h": [{"w": f32(2, 3)}] * 30}, layers("h.{}.w", 3, 2)
    assert lines_of(model, stored) == [
        "h/{0..29}/w shape expected [2,3], found [3,2] "
        '(the pattern "a b -> b a" would transpose it)'
    ]
    found = jm.diff(model, stored, rules=[Rule("{*p}", "{*p}")])
    assert found[10] == ("h/10/w", "shape", (2, 3), (3, 2))
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


@pytest.mark.parametrize(
    ("pattern", "stored", "model"),
    [
        (None, (2, 3, 5), (3, 5, 2)),
        (None, (4, 2, 3, 3), (3, 3, 2, 4)),
        ("o i ... -> ... i o", (2, 3), (2, 3)),
        ("(h k) d -> d h k", (5, 6), (5, 2, 3)),
        ("d(h k)-> d h k", (6, 5), (5, 2, 3)),
    ],
)
def test_the_transpose_that_is_advised_works(pattern, stored, model):
    (line,) = lines_of({"w": f32(*model)}, {"w": f32(*stored)}, Rule("w", "w", pattern))
    advised = line.split('"')[1]
    assert not lines_of({"w": f32(*model)}, {"w": f32(*stored)}, Rule("w", "w", advised))


def test_a_missing_tensor_names_the_unused_that_are_near():
    stored = layers("h.{}.attn.q_proj", 6) | layers("h.{}.mlp.up", 8) | {"norm": f32(6)}
    rule = Rule("h.{l}.attn.qproj", "q", "d -> l d")
    missing, *extras = lines_of({"q": f32(30, 6)}, stored, rule)
    assert missing == (
        "q missing expected float32[30,6], and nothing is stored as h.{0..29}.attn.qproj "
        "(unused and near: h.{0..29}.attn.q_proj float32[6])"
    )
    assert len(extras) == 2
    advised = [eval(line.partition(" (")[2].removesuffix(" leaves it out)")) for line in extras]
    mended = Rule("h.{l}.attn.q_proj", "q", "d -> l d")
    assert not lines_of({"q": f32(30, 6)}, stored, mended, *advised)


@pytest.mark.parametrize("count", [12, "n"])
def test_a_gap_in_the_layers(count):
    stored = layers("h.{}.w", 2, count=12)
    del stored["h.0.w"], stored["h.5.w"], stored["h.6.w"]
    for subset in (False, True):
        (line,) = lines_of({"w": f32(count, 2)}, stored, STACK, subset=subset)
        assert line.endswith("nothing is stored as h.{0,5..6}.w")


def test_a_layer_too_many_on_either_side():
    stored = layers("h.{}.w", 2, count=4)
    assert lines_of({"w": f32(3, 2)}, stored, STACK)[0].startswith("h.3.w extra")
    assert not lines_of({"w": f32(3, 2)}, stored, STACK, subset=True)
    unstack = Rule("w", "h/{l}", "l d -> d")
    assert "such as h/3" in lines_of({"h": [f32(2)] * 3}, {"w": f32(4, 2)}, unstack)[0]
    assert not lines_of({"h": [f32(2)] * 3}, {"w": f32(4, 2)}, unstack, subset=True)
    assert lines_of({"h": [f32(2)] * 5}, {"w": f32(4, 2)}, unstack, subset=True) == [
        "h/4 missing {l} is out of range, as it only goes up to 3 in w"
    ]


def test_stacks_that_share_a_named_dim_must_agree_even_in_a_subset():
    stored = layers("h.{}.a", 2, count=3) | layers("h.{}.b", 2, count=4)
    rule = Rule("h.{l}.{x}", "{x}", "d -> l d")
    (line,) = lines_of({"a": f32("n", 2), "b": f32("n", 2)}, stored, rule, subset=True)
    assert "n was set by a" in line


def test_the_odd_layer_in_a_stack_is_named():
    stored = layers("h.{}.w", 2) | {"h.0.w": f32(1)}
    for rule in (STACK, Rule("h.{l}.w", "w", "d -> l (d + _)")):
        (line,) = lines_of({"w": f32(30, 2)}, stored, rule)
        assert line.endswith("expected [2], found [1] in h.0.w")


@pytest.mark.parametrize("shape", [("n",), (None,), None])
def test_a_stored_shape_that_is_not_static_fits_nothing(shape):
    stored = layers("h.{}.w", 2, count=3) | {"h.1.w": TensorMeta(shape, "float32")}
    (line,) = lines_of({"w": f32(3, 2)}, stored, STACK)
    assert line.endswith("expected [2], found [*] in h.1.w")


def test_a_part_of_a_fused_tensor_cannot_go_unseen():
    rule = Rule("qkv", ["q", "k", "v"], "(d + d + d) -> d")
    (line,) = lines_of({"q": f32(2), "k": f32(2)}, {"qkv": f32(6)}, rule)
    assert line.startswith("qkv extra a part of it has no tensor in the model, such as v")


@pytest.mark.parametrize(
    ("stored", "rules", "cause"),
    [
        ({"a.w": f32(2), "a/w": f32(2)}, [Rule("a.w", "w")], "two sources"),
        ({"a": f32(2), "b": f32(3)}, [Rule("a", "w"), Rule("b", "w")], "taken by Rule('a', 'w')"),
        ({"0": f32(), "1": f32(), "01": f32()}, [Rule("{l}", "w", "-> l")], "two sources"),
    ],
)
def test_two_sources_for_one_element(stored, rules, cause):
    (line,) = lines_of({"w": f32(2)}, stored, *rules, subset=True)
    assert cause in line


@pytest.mark.parametrize("rule", [Rule("w", "kernal"), Rule("kernal", None), Rule(None, "kernal")])
def test_a_rule_with_a_typo(rule):
    with pytest.raises(jm.MismatchError, match="rules do not match\n.*did you mean 'kernel'"):
        jm.load({"kernel": f32(2)}, {"kernel": np.ones(2, "f4")}, rules=[rule])


def test_an_open_size_is_named_and_can_be_given():
    model, stored, pattern = {"w": f32(12)}, {"w": f32(12)}, "(h k) -> (k h)"
    (line,) = lines_of(model, stored, Rule("w", "w", pattern))
    assert "the size of h, k" in line
    assert 'sizes={"k": ...}' in line
    assert not lines_of(model, stored, Rule("w", "w", pattern, sizes={"k": 4}))
    assert "with k=5" in lines_of(model, stored, Rule("w", "w", pattern, sizes={"k": 5}))[0]


def test_a_model_of_another_rank_is_one_fault():
    (line,) = lines_of({"w": f32(30, 2, 1)}, layers("h.{}.w", 2), STACK)
    assert line == "w shape [30,2,1] does not fit the model's side of 'd -> l d'"


def test_one_error_lists_every_fault_before_a_weight_is_read(tmp_path, monkeypatch):
    stored = {
        "shape": np.ones(2, "f4"),
        "dtype": np.ones(2, "i4"),
        "extra": np.ones(2),
        "ok": np.ones(2),
    }
    jm.save(stored, tmp_path)
    monkeypatch.setattr("jaxmeta._files.raw.RawTensor.open", None)
    model = {"shape": f32(3), "dtype": f32(2), "missing": f32(2), "ok": f32(2)}
    with pytest.raises(jm.MismatchError, match="^4 of 5 tensors") as caught:
        jm.load(model, tmp_path, rules=[Rule("x", "rule")])
    assert sorted(x[:2] for x in caught.value.diff) == [
        (x, x) for x in ("dtype", "extra", "missing", "rule", "shape")
    ]


def test_diffs_other_options_go_with_rules():
    model, stored = {"w": f32(2), "b": f32(2)}, {"m.v": f32(3), "m.b": f32(2), "m.x": f32(2)}
    options = {"rename": {"m": ""}, "ignore": ["shape"], "skip": ["x"]}
    assert not lines_of(model, stored, Rule("v", "w"), **options)
    for left_out in options:
        assert lines_of(model, stored, Rule("v", "w"), **options | {left_out: {}})
    with pytest.raises(jm.MetaError, match="strict"):
        lines_of(model, stored, strict=True)


def test_a_name_in_a_report_stays_text():
    report = "".join(lines_of({"w": f32(2)}, {"w\x1b[2J": f32(2)}))
    assert "w\\x1b[2J" in report
    assert "\x1b" not in report
