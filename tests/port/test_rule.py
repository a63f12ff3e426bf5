import copy
import dataclasses
import pickle

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import Rule, TensorMeta


def counting(*shape, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def test_a_rule_is_plain_data():
    names, sizes = ["a.{l}", "b.{l}"], {"f": 2}
    rule = Rule(names, "w", "f d -> l d (f + f)", sizes=sizes, scale=0.5, offset=1, optional=True)
    names.append("c")
    sizes["f"] = 3
    assert (rule.stored, dict(rule.sizes)) == (("a.{l}", "b.{l}"), {"f": 2})
    copies = pickle.loads(pickle.dumps(rule)), copy.deepcopy(rule), dataclasses.replace(rule)
    assert {rule, *copies, eval(repr(rule))} == {rule}
    assert dataclasses.replace(rule, scale=2) != rule
    assert repr(Rule(["a"], "b")) == "Rule('a', 'b')"
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.scale = 2


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("o i -> i o^)", "expected the end"),
        ("o i -> ^(i o", "never closed"),
        ("o i^", "expected ->"),
        ("o i -> i ^-> o", "expected the end"),
        ("a ^+ b -> a b", "needs parentheses"),
        ("o ^i -> o", "only on the stored side"),
        ("o i -> i o ^o", "appears twice"),
        ("(h ^2) -> h 2 2", "each appears once on its side"),
        ("v -> v ^_", "padding"),
        ("v -> (v ^_)", "padding"),
        ("v -> v ^(_ + _)", "not all can be _"),
        ("v -> ^(v +)", "needs an axis"),
        ("... ^... -> ...", "at most one"),
        ("a ^... -> a", "only on the stored side"),
        ("(^...) -> (...)", "outside parentheses"),
        ("a -> a ^0", "positive number"),
        ("a -> ^2a", "expected an axis"),
        ("a -> ^__import__('os')", "expected an axis"),
        ("(a ^+ b) -> a b", "2 part.* and the model's 1"),
        ("(a + b) (c ^+ d) -> a c", "only one axis"),
        ("a^, b -> a", "lists 1 name"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_place_marked(marked, cause):
    pattern = marked.replace("^", "")
    with pytest.raises(jm.MetaError, match=cause) as caught:
        Rule("a", "b", pattern)
    assert str(caught.value).splitlines()[1:] == [f"  {pattern}", f"  {' ' * marked.index('^')}^"]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("h.{l}.w", "w"), {}, r'such as "\.\.\. -> l \.\.\."'),
        (("w", "h/{l}"), {}, r'such as "l \.\.\. -> \.\.\."'),
        (("h.{l}.w", "w", "d -> d"), {}, "needs an axis l"),
        (("h.{l}.w", "w", "l d -> l d"), {}, "cannot also be an axis on that side"),
        (("h.{l}.w", "{l}/w", "d -> l d"), {}, "cannot also be an axis on that side"),
        (("{*p}.w", "w", "d -> p d"), {}, "with its star in both"),
        (("{*p}.w", "{p}/w"), {}, "with its star in both"),
        (("h.{l.w", "w"), {}, "no partner"),
        (("{a}{b}", "{a}/{b}"), {}, "text between"),
        (("h.{l!r}", "{l}"), {}, "expression such as"),
        (("h.{l.__class__}", "{l}"), {}, "expression such as"),
        (("h.{l}", "{l + 1}"), {}, "only a stored"),
        (("h.*.w", "w"), {}, "only for a rule that leaves tensors out"),
        ((["a.{l}", "b"], "w", "d -> l (d + d)"), {}, "same variables"),
        ((["a", "b"], "w"), {}, "need a pattern"),
        (("a", ["w", "w"], "(d + d) -> d"), {}, "two sources"),
        (([], "w"), {}, "lists 1 to 256"),
        ((None, None), {}, "both are None"),
        (("a", None, "d -> d"), {}, "takes no pattern"),
        (("a", "b", "(heads k) -> heads k"), {"sizes": {"head": 2}}, "did you mean 'heads'"),
        (("a", "b", "k -> k"), {"sizes": {"k": -1}}, "negative"),
        (("a", "b"), {"scale": 0}, "cannot be 0"),
        (("a", "b"), {"offset": float("nan")}, "finite"),
        (("a", "b", "a " * 600), {}, "at most 1,000"),
        (("a", "b", "(" * 99), {}, "nests over 16"),
        (("a" * 1001, "b"), {}, "at most 1,000"),
        ((".".join(f"{{*{x}}}" for x in "abcd"), None), {}, "over 3 wildcards"),
        ((".".join(f"{{{x}}}" for x in "abcdefghi"), None), {}, "over 8 variables"),
    ],
)
def test_an_unsound_rule_is_refused(arguments, options, cause):
    with pytest.raises(jm.MetaError, match=cause):
        Rule(*arguments, **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Rule(1, "b"),
        lambda: Rule("a", "b", ["o"]),
        lambda: Rule("a", "b", scale="2"),
        lambda: Rule("a", "b", "k -> k", sizes={"k": 1.5}),
        lambda: Rule("a", "b", optional="yes"),
        lambda: jm.load({}, {}, rules=Rule("a", "b")),
        lambda: jm.load({}, {}, rules=[("a", "b")]),
    ],
)
def test_an_argument_of_the_wrong_type(call):
    with pytest.raises(TypeError):
        call()


W = counting(12, 2)
V = counting(2, 3)
LAYERS = {f"h.{index}.w": counting(2, start=2 * index) for index in range(12)}
PORTS = {
    "convolution": (
        [Rule("w", "k", "o i y x -> y x i o")],
        {"w": counting(2, 3, 4, 5)},
        {"k": counting(2, 3, 4, 5).transpose(2, 3, 1, 0)},
    ),
    "any rank": (
        [
            Rule("{*p}.weight", "{*p}/kernel", "o i ... -> ... i o"),
            Rule("{*p}.weight", "{*p}/scale"),
        ],
        {"a.b.weight": counting(2, 3, 4), "c.weight": V, "d.weight": V[0], "d.bias": V[1]},
        {
            "a": {"b": {"kernel": counting(2, 3, 4).T}},
            "c": {"kernel": V.T},
            "d": {"scale": V[0], "bias": V[1]},
        },
    ),
    "flattened": (
        [Rule("w", "w", "o ... -> (...) o")],
        {"w": counting(2, 3, 4)},
        {"w": counting(2, 12).T},
    ),
    "padded": ([Rule("w", "e", "v d -> (v + _) d")], {"w": V}, {"e": np.pad(V, [(0, 2), (0, 0)])}),
    "padded twice": (
        [Rule("w", "e", "v d -> (_ + v) (d + _)")],
        {"w": V},
        {"e": np.pad(V, [(1, 0), (0, 2)])},
    ),
    "padded heads": (
        [Rule("w", "w", "(h k) d -> h (k + _) d")],
        {"w": W},
        {"w": np.pad(W.reshape(4, 3, 2), [(0, 0), (0, 1), (0, 0)])},
    ),
    "padded in the file": (
        [Rule("w", "e", "(v + _) d -> v d")],
        {"w": np.pad(V, [(0, 1), (0, 0)])},
        {"e": V},
    ),
    "rotary order": (
        [Rule("w", "q", "(h 2 r) d -> d h (r 2)")],
        {"w": W},
        {"q": W.reshape(2, 2, 3, 2).transpose(3, 0, 2, 1).reshape(2, 2, 6)},
    ),
    "unit axes": (
        [Rule("w", "w", "1 a () b -> b 1 a")],
        {"w": V[None, :, None]},
        {"w": V.T[:, None]},
    ),
    "scalars": (
        [Rule("s.{l}", "s", "-> l")],
        {"s.0": V[0, 0, ...], "s.1": V[0, 1, ...]},
        {"s": V[0, :2]},
    ),
    "ten follows nine": ([Rule("h.{l}.w", "w", "d -> l d")], LAYERS, {"w": W}),
    "leading zeros": (
        [Rule("h_{l}.w", "w", "d -> l d")],
        {f"h_{index:02}.w": W[index] for index in range(12)},
        {"w": W},
    ),
    "unstacked": ([Rule("w", "h/{l}", "l d -> d")], {"w": W}, {"h": list(W)}),
    "three skipped": (
        [Rule("h.{l}.w", "dense/{l}"), Rule("h.{l + 3}.w", "sparse", "d -> l d")],
        LAYERS,
        {"dense": list(W[:3]), "sparse": W[3:]},
    ),
    "a cycle": (
        [Rule("h.{3*c + j}.w", "cycle/{j}", "d -> c d")],
        LAYERS,
        {"cycle": [W[0::3], W[1::3], W[2::3]]},
    ),
    "a cycle in one": (
        [Rule("h.{3*c + j}.w", "w", "d -> j c d")],
        LAYERS,
        {"w": W.reshape(4, 3, 2).swapaxes(0, 1)},
    ),
    "experts": (
        [Rule("L.{l}.E.{e}.w", "w", "f -> e l f")],
        {f"L.{i // 4}.E.{i % 4}.w": W[i] for i in range(12)},
        {"w": W.reshape(3, 4, 2).swapaxes(0, 1)},
    ),
    "gate and up": (
        [Rule(["gate", "up"], "w", "f d -> d (f + f)")],
        {"gate": V, "up": -V},
        {"w": np.concatenate([V.T, -V.T], 1)},
    ),
    "fused": (
        [Rule("w", ["q", "k", "v"], "(h k + h k + h k) d -> d h k")],
        {"w": W},
        dict(zip("qkv", W.reshape(3, 2, 2, 2).transpose(0, 3, 1, 2), strict=True)),
    ),
    "fewer kv heads": (
        [Rule("w", ["q", "k", "v"], "(h k + g k + g k) d -> d h k, d g k, d g k")],
        {"w": W},
        {x: y.T.reshape(2, -1, 2) for x, y in zip("qkv", np.split(W, [8, 10]), strict=True)},
    ),
    "kv_b": (
        [Rule("w", ["k", "v"], "(h (k + v)) d -> d h k, d h v")],
        {"w": W},
        {"k": W.T.reshape(2, 4, 3)[..., :1], "v": W.T.reshape(2, 4, 3)[..., 1:]},
    ),
    "interleaved": (
        [Rule("w", ["gate", "up"], "e d (f (1 + 1)) -> e d f")],
        {"w": counting(2, 2, 6)},
        {"gate": counting(2, 2, 6)[..., ::2], "up": counting(2, 2, 6)[..., 1::2]},
    ),
    "swapped parts": (
        [Rule("w", "w", "(a + b) d -> (b + a) d", sizes={"a": 5})],
        {"w": W},
        {"w": np.roll(W, -5, 0)},
    ),
    "swapped and stacked": (
        [Rule("h.{l}.w", "w", "(a + b) d -> l (b + a) d", sizes={"a": 5})],
        {"h.0.w": W, "h.1.w": -W},
        {"w": np.roll(np.stack([W, -W]), -5, 1)},
    ),
    "swapped and unstacked": (
        [Rule("w", "h{l}", "l (a + b) d -> (b + a) d 1", sizes={"a": 5})],
        {"w": np.stack([W, -W])},
        {"h0": np.roll(W, -5, 0)[..., None], "h1": np.roll(-W, -5, 0)[..., None]},
    ),
    "swapped and repeated": (
        [Rule("w", "w", "(a + b) d -> r (b + a) d", sizes={"a": 5})],
        {"w": W},
        {"w": np.roll(np.stack([W, W]), -5, 1)},
    ),
    "axes named as a carried variable": (
        [Rule("h.{i}.w", "h{i}", "o i -> i o", sizes={"i": 3})],
        {"h.0.w": V, "h.7.w": -V},
        {"h0": V.T, "h7": -V.T},
    ),
    "parts within a part": (
        [Rule("w", ["a", "b", "c"], "(a + h (b + c)) -> a, h b, h c")],
        {"w": counting(7)},
        {"a": counting(1), "b": np.float32([[1], [4]]), "c": np.float32([[2, 3], [5, 6]])},
    ),
    "repeated heads": (
        [Rule("w", "k", "(g k) d -> d (g rep) k")],
        {"w": W},
        {"k": np.repeat(W.T.reshape(2, 4, 3), 2, 1)},
    ),
    "tied": ([Rule("e", "head", "v d -> d v")], {"e": V}, {"e": V, "head": V.T}),
    "scaled": ([Rule("w", "w", scale=2, offset=-1)], {"w": V}, {"w": 2 * V - 1}),
    "nothing in it": ([Rule("w", "w", "a b -> b a")], {"w": counting(0, 3)}, {"w": counting(3, 0)}),
}


@pytest.mark.parametrize("name", PORTS)
def test_a_port_goes_both_ways(name, tmp_path):
    rules, stored, model = PORTS[name]
    np.testing.assert_equal(jm.load(jm.describe(model), stored, rules=rules, xp=np), model)
    jm.save(model, tmp_path, rules=rules, like=jm.describe(stored))
    assert {meta.name for _, meta in jm.read(tmp_path).items()} == stored.keys()
    np.testing.assert_equal(jm.load(stored, tmp_path, xp=np), stored)


@pytest.mark.parametrize("name", [x for x in PORTS if "padded" not in x and x != "flattened"])
def test_a_port_is_saved_without_like_if_the_model_tells_the_sizes(name, tmp_path):
    rules, stored, model = PORTS[name]
    if name == "repeated heads":
        rules = [dataclasses.replace(rules[0], sizes={"rep": 2})]
    jm.save(model, tmp_path, rules=rules)
    np.testing.assert_equal(jm.load(model, tmp_path, rules=rules, xp=np), model)
    assert len(jm.read(tmp_path)) == len(stored)


def test_an_optional_rule_is_passed_over_for_the_next():
    rules = [
        Rule("lm_head", "head", optional=True),
        Rule("embed", "head"),
        Rule("x", "y", optional=True),
    ]
    model = {"embed": V, "head": V}
    assert jm.load(model, {"embed": V}, rules=rules)["head"][1, 2] == 5
    assert jm.load(model, {"embed": V, "lm_head": -V}, rules=rules)["head"][1, 2] == -5


def test_an_optional_stack_is_passed_over_only_if_all_of_it_is_absent():
    rules = [Rule("h.{l}.w", "w", "d -> l d", optional=True)]
    assert not jm.diff({"w": W}, {"w": W}, rules=rules)
    assert [x.field for x in jm.diff({"w": W}, {"h.0.w": W[0]}, rules=rules)] == ["missing"]


def test_tensors_are_left_out_on_either_side(tmp_path):
    own = np.ones(2)
    rules = [Rule("h.{l}.b[ia]*", None), Rule(None, "lora/*")]
    model = {"w": V, "lora": {"a": own, "b": TensorMeta((2,), "f32")}}
    loaded = jm.load(model, {"w": V, "h.0.bias": V, "h.1.bias": V}, rules=rules)
    assert loaded["lora"]["a"] is own
    assert loaded["lora"]["b"] is None
    jm.save(model, tmp_path, rules=rules)
    assert list(jm.read(tmp_path)) == ["w"]


def test_named_dims_take_their_sizes_from_the_file():
    model = {
        "a": TensorMeta(("2*d", "rows"), "f32"),
        "padded": TensorMeta(("layers + 1", 3), "f32"),
        "w": TensorMeta(("layers", "d"), None),
        "any": TensorMeta(None, None),
        "open": TensorMeta((..., None), "f32"),
    }
    rules = [Rule("h.{l}.w", "w", "d -> l d"), Rule("v", "padded", "v d -> (v + _) d")]
    stored = {**LAYERS, "v": V, "a": counting(4, 1), "any": np.int8([1]), "open": V}
    assert {
        path: str(x) for path, x in jm.describe(jm.load(model, stored, rules=rules)).items()
    } == {
        "a": "float32[4,1]",
        "any": "int8[1]",
        "open": "float32[2,3]",
        "padded": "float32[13,3]",
        "w": "float32[12,2]",
    }
    with pytest.raises(jm.MismatchError, match=r"2\*d=4.*d was set by w, axis 1"):
        jm.load(model, stored | {"a": counting(6, 1)}, rules=rules)


def test_the_rules_expand_only_so_far():
    for shape in [(10**12, 2, 2), (2000, 2000, 2)]:
        with pytest.raises(jm.MetaError, match="^w: .*over 1,000,000 tensors"):
            jm.diff({"w": TensorMeta(shape, "f32")}, {}, rules=[Rule("{a}.{b}", "w", "d -> a b d")])
    rules = [Rule("h.{l}", "w", "d -> l d")]
    with pytest.raises(jm.MetaError, match="over 1,000,000 tensors"):
        jm.diff({"w": TensorMeta(("n", 2), "f32")}, {"h.999999999999": W[0]}, rules=rules)


def test_a_stack_that_waits_for_named_dims_counts_once_against_the_limit(monkeypatch):
    monkeypatch.setattr("jaxmeta._port.matching.sizing.MAX_STACKED", 4)
    stored = {f"h.{layer}": counting(6) for layer in range(4)} | {"heads": counting(2)}
    model = {"w": TensorMeta((4, "h", None), "f32"), "heads": TensorMeta(("h",), "f32")}
    rules = [Rule("h.{l}", "w", "(h k) -> l h k")]
    assert jm.load(model, stored, rules=rules, xp=np)["w"].shape == (4, 2, 3)
    monkeypatch.setattr("jaxmeta._port.matching.sizing.MAX_STACKED", 3)
    with pytest.raises(jm.MetaError, match="stack over 3 tensors"):
        jm.load(model, stored, rules=rules)
