"""`draft_rules`, held against ports whose right rules are written out."""

import random
import re

import jax
import numpy as np
import optax
import pytest
from helpers.named_ports import PORTS
from hypothesis import given
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta import Rule
from jaxmeta._port.drafting import draft, pairing

# The comments which say that the wrong tensor may have been taken, or none.
DOUBT = re.compile("two candidates|paired by shape|in doubt|tied|nothing stored")
LEAVES = {"kernel", "weight", "w", "bias", "b", "offset", "scale", "mean", "var", "embedding"}


def metas(**shapes):
    """`a__w=(2, 3)` is the tensor `a/w`."""
    return {name.replace("__", "/"): jm.TensorMeta(x, "float32") for name, x in shapes.items()}


def comments_by_rule(rules):
    found, comment = {}, []
    for line in map(str.strip, str(rules).splitlines()[1:-1]):
        if line.startswith("#"):
            comment.append(line[2:])
        else:
            found[eval(line, {"jm": jm})[0]], comment = " ".join(comment), []
    return found


def comments_by_path(rules, paths):
    """The comments above the first rule that matches each path."""
    found = dict.fromkeys(paths, "")
    for rule, comment in reversed(comments_by_rule(rules).items()):
        for regex in rule._parsed.model_regexes:
            found.update(dict.fromkeys(filter(regex.fullmatch, paths), comment))
    return found


@pytest.mark.parametrize("name", PORTS)
def test_a_draft_loads_every_tensor_as_the_right_rules_do(name):
    port = PORTS[name]()
    rules = jm.draft_rules(port.model, port.stored)
    assert port.wrong_with(rules) == []
    assert eval(str(rules), {"jm": jm}) == rules


@pytest.mark.parametrize(("name", "most"), [("resnet-nnx", 15), ("vit-nnx", 17), ("t5-named", 20)])
def test_a_draft_has_few_rules(name, most):
    port = PORTS[name]()
    assert len(jm.draft_rules(port.model, port.stored)) <= most


@pytest.mark.parametrize("name", PORTS)
def test_where_words_are_unknown_a_wrong_pairing_has_a_comment(name):
    port, dice = PORTS[name](), random.Random(name)
    words = sorted({word for path in port.model for word in re.findall("[A-Za-z]+", path)} - LEAVES)
    nonsense = {
        x: "".join(dice.choices("cdfjxz", k=6)) for x in dice.sample(words, len(words) // 3)
    }
    new = {x: re.sub("[A-Za-z]+", lambda y: nonsense.get(y[0], y[0]), x) for x in port.model}
    model = {new[path]: meta for path, meta in port.model.items()}
    rules = jm.draft_rules(model, port.stored)
    found = jm.load(model, port.stored, rules=rules, xp=np)
    comments = comments_by_path(rules, model)
    for path, right in jm.load(port.model, port.stored, rules=port.rules, subset=True).items():
        values, comment = found[new[path]], comments[new[path]]
        if values is None or not np.array_equal(np.sort(values, None), np.sort(right, None)):
            assert DOUBT.search(comment), new[path]
        elif not np.array_equal(values, right):
            assert comment, new[path]


@pytest.mark.parametrize(
    ("model", "stored", "comment"),
    [
        (metas(fc__kernel=(4, 4)), metas(fc__weight=(4, 4)), "square, and transposed"),
        (metas(ln__scale=(4,)), metas(a__ln__weight=(4,), z__ln__weight=(4,)), "would fit too"),
        (metas(x__ln__scale=(4,), y__ln__scale=(4,)), metas(ln__weight=(4,)), "could take it"),
        (metas(top__kernel=(4, 3)), metas(pooler__weight=(3, 4)), "paired by shape and order"),
        (
            metas(top__kernel=(4, 3), top__bias=(3,)),
            metas(pooler__weight=(3, 4), pooler__bias=(3,)),
            "goes with a weight that is in doubt: top/bias",
        ),
        (
            metas(attn_norm__scale=(4,), other_norm__scale=(4,)),
            metas(input_layernorm__weight=(4,), post_attention_layernorm__weight=(4,)),
            "would fit too: attn_norm/scale",
        ),
        (
            metas(attn_norm__scale=(4,)),
            metas(input_layernorm__weight=(4,), post_attention_layernorm__weight=(4,)),
            "would fit too: attn_norm/scale",
        ),
        (metas(deconv__kernel=(2, 2, 4, 4)), metas(deconv__weight=(4, 4, 2, 2)), "a flip"),
        (metas(up__kernel=(2, 2, 3, 4)), metas(up__weight=(3, 4, 2, 2)), "unusual order"),
        (metas(embed__embedding=(16, 4)), metas(embed__weight=(10, 4)), "padded with zeros"),
        (metas(q=(4, 2), k=(4, 2), v=(4, 2)), metas(qkv=(6, 4)), "fused"),
        (metas(embed=(9, 4), head=(4, 9)), metas(embed=(9, 4)), "taken to be tied to embed"),
        (metas(a=(2,), new=(5,)), metas(a=(2,)), "nothing stored fits new [5]"),
        (metas(a=(2,)), metas(a=(2,), old=(5,)), "the model has no place for old [5]"),
        (
            metas(a=(2,), c=(3,)),
            metas(net__a=(2,), net__c=(3,), ema__a=(2,), ema__c=(3,)),
            "the same is stored under",
        ),
    ],
)
def test_each_doubt_has_its_comment(model, stored, comment):
    rules = jm.draft_rules(model, stored)
    assert comment in " ".join(comments_by_rule(rules).values())
    assert not jm.diff(model, stored, rules=rules)


def test_what_is_sure_has_no_comment():
    model = metas(fc__kernel=(4, 3), fc__bias=(3,), ln__scale=(4,), ln__bias=(4,))
    stored = metas(fc__weight=(3, 4), fc__bias=(3,), ln__weight=(4,), ln__bias=(4,))
    assert comments_by_rule(jm.draft_rules(model, stored)) == {
        Rule("fc/weight", "fc/kernel", "o i -> i o"): "",
        Rule("ln/weight", "ln/scale"): "",
    }


def test_a_models_own_checkpoint_needs_no_rule():
    model = metas(q__weight=(4, 4), k__weight=(4, 4), up__weight=(8, 4), up__bias=(8,))
    assert str(jm.draft_rules(model, model)) == "()"


def test_under_a_prefix_squares_are_still_transposed_with_the_oblong():
    names = [f"{name}/weight" for name in "qkvoacd"]
    model = dict.fromkeys(names, jm.TensorMeta((4, 4), "float32"))
    stored = {f"net/{name}": meta for name, meta in model.items()} | metas(net__up__weight=(4, 8))
    rules = jm.draft_rules(model | metas(up__weight=(8, 4)), stored)
    assert rules == (Rule("net/{x}/weight", "{x}/weight", "o i -> i o"),)


def test_a_table_under_a_plain_name_is_no_evidence_for_the_squares():
    model = metas(tok=(9, 4), pos=(4, 4), seg=(2, 4), up=(4, 8), q=(4, 4))
    stored = metas(up__weight=(8, 4), q__weight=(4, 4))
    for name, rows in [("word", 9), ("position", 4), ("token_type", 2)]:
        stored[f"{name}_embeddings/weight"] = jm.TensorMeta((rows, 4), "float32")
    rules = jm.draft_rules(model, stored)
    assert Rule("position_embeddings/weight", "pos") in rules
    assert Rule("{x}/weight", "{x}", "o i -> i o") in rules


def test_towers_of_other_names_are_told_apart_by_what_is_sure_in_them():
    model = metas(audio__up=(4, 8), text__up=(4, 8), audio__conv=(3, 2), text__embed=(9, 4))
    stored = metas(decoder__up=(4, 8), encoder__up=(4, 8), encoder__conv=(3, 2))
    rules = jm.draft_rules(model, stored | metas(decoder__embed=(9, 4)))
    assert rules == (Rule("encoder/{x}", "audio/{x}"), Rule("decoder/{x}", "text/{x}"))


def test_the_second_of_two_lettered_matrices_is_no_bias():
    model = metas(q__lora_a=(8, 2), q__lora_b=(2, 6))
    stored = metas(q__lora_A__weight=(2, 8), q__lora_B__weight=(6, 2))
    assert jm.draft_rules(model, stored) == (
        Rule("q/lora_A/weight", "q/lora_a", "o i -> i o"),
        Rule("q/lora_B/weight", "q/lora_b", "o i -> i o"),
    )


def test_numbers_that_rise_together_are_no_stack():
    stored = {f"dense{n}/dense{n}/w": jm.TensorMeta((2, 5), "float32") for n in range(3)}
    model = metas(dense__w=(3, 2, 5))
    assert not jm.diff(model, stored, rules=jm.draft_rules(model, stored))


@pytest.mark.parametrize("most_globs", [0, draft._MOST_GLOBS])
def test_a_rule_that_leaves_out_takes_only_what_its_comment_names(monkeypatch, most_globs):
    monkeypatch.setattr(draft, "_MOST_GLOBS", most_globs)
    model = metas(n0=(2,), n1=(2,), n0_bias=(2,), n1_bias=(2,), name=(3,))
    stored = {name: np.ones(3, "float32") for name in ("name", "n7", "n8")}
    loaded = jm.load(model, stored, rules=jm.draft_rules(model, stored))
    assert [path for path, array in loaded.items() if array is not None] == ["name"]


def test_among_many_names_each_is_found_by_its_rarest_words(monkeypatch):
    monkeypatch.setattr(pairing, "_COMPARISONS", 10)
    names = [f"{a}{b}{a}" for a in "cfjxz" for b in "aeiou"]
    model = {f"{name}/kernel": jm.TensorMeta((2, 3), "float32") for name in names}
    stored = {f"net.{name}.weight": jm.TensorMeta((3, 2), "float32") for name in names}
    assert jm.draft_rules(model, stored) == (Rule("net.{x}.weight", "{x}/kernel", "o i -> i o"),)


PIECES = ["w", "bias", "q", "1", "2", ".", "_", "*", "?", "[", "]", "'", '"', "\\", "#", " ", "é"]
PIECES += ["\n", "\r", "\0", "\x1b[31m", "\u2028", "\ud800", "{x}", "x" * 400]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
SHAPES = st.sampled_from([(), (2,), (2, 3), (3, 2), (2, 2), (0, 2), (2, 2, 3)])


@given(st.dictionaries(NAMES, SHAPES, max_size=6), st.data())
def test_whatever_the_names_a_draft_is_python_and_accounts_for_every_tensor(shapes, data):
    stored = {name: jm.TensorMeta(shape, "float32") for name, shape in shapes.items()}
    model = {}
    for name, shape in shapes.items():
        path = data.draw(st.sampled_from([name, f"{name}/kernel", f"net/{name}"]) | NAMES)
        model[path] = jm.TensorMeta(shape[::-1], "float32")
    rules = jm.draft_rules(model, stored)
    assert all(line.isprintable() for line in str(rules).split("\n"))
    assert eval(str(rules), {"jm": jm}) == rules
    assert not jm.diff(model, stored, rules=rules)
    comments = comments_by_rule(rules)
    assert all(comments[rule] for rule in rules if None in (rule.stored, rule.model))


def train_state(params, holder):
    return {"params": params, holder: jm.eval_meta(optax.adamw(1).init, params)}


@pytest.mark.parametrize("holder", ["opt_state", "optimizer", "moments"])
@pytest.mark.parametrize("name", ["bert-linen", "gpt2-nnx"])
def test_an_optimizers_state_takes_no_weight(name, holder):
    port = PORTS[name]()
    unused = np.ones_like(next(x for key, x in port.stored.items() if x.shape == (12, 12)))
    stored = {**port.stored, "spare.dense.weight": unused}
    state = train_state(port.model, holder)
    rules = jm.draft_rules(state, stored)
    assert len([rule for rule in rules if holder in repr(rule)]) == 1
    loaded = jm.load(state, stored, rules=rules, init=0, xp=np)
    assert not any(x.any() for x in jax.tree.leaves(loaded[holder]))
    right = jm.load(port.model, stored, rules=port.rules, subset=True, xp=np)
    assert not jm.diff(right, loaded["params"], values=True)
    with pytest.raises(jm.MismatchError, match=f"would fill {len(port.model)} of the missing"):
        jm.load(state, stored)


def test_weights_alone_fill_a_train_state_by_one_rule():
    params = metas(embed=(9, 4), up__w=(4, 8), down__w=(8, 4))
    assert jm.draft_rules(train_state(params, "opt_state"), params) == (
        Rule(None, "opt_state/*"),
        Rule("{*p}", "params/{*p}"),
    )


def test_a_new_weight_takes_no_stored_moment():
    params = metas(embed=(9, 4), up__w=(4, 8), down__w=(8, 4))
    model = {"params": params | metas(gate__w=(4, 8), head__w=(4, 9))}
    stored = jm.describe(train_state(params, "opt_state"))
    rules = jm.draft_rules(model, stored)
    assert Rule(None, "params/gate/w") in rules
    assert [rule for rule in rules if "opt_state" in repr(rule)] == [Rule("opt_state/*", None)]


def test_a_layer_called_mu_is_no_moment():
    model = metas(heads__0__mu__kernel=(4, 2), heads__0__logvar__kernel=(4, 3))
    stored = metas(fc_mu__weight=(2, 4), fc_logvar__weight=(3, 4))
    assert "None" not in str(jm.draft_rules(model, stored))


def test_decode_must_be_a_bool():
    with pytest.raises(TypeError, match="decode is a bool"):
        jm.draft_rules({}, {}, decode="yes")
