"""Drafting rules, reporting a failed port, and matching thousands of rules, all from headers."""

import sys

from harness import format_time, print_machine, race, report_growth, seconds

import jaxmeta as jm

COUNTS = (1000, 10_000, 100_000)
EXPERTS = 250
ROLES = ("gate", "up", "down", "shared")
LAYERS = 10
MOST_GROWTH = 15


def matrix(*shape):
    return jm.TensorMeta(shape, "bfloat16")


def experts(count, name, meta):
    names = {}
    for layer in range(count // (EXPERTS * len(ROLES))):
        for expert in range(EXPERTS):
            names |= {name.format(layer, expert, role): meta for role in ROLES}
    return names


def spelled(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:06}")


def stored_experts(count):
    return experts(count, "model.layers.{}.mlp.experts.{}.{}_proj.weight", matrix(2048, 7168))


def one_to_one(count):
    return experts(count, "blocks/{}/moe/{}/{}/kernel", matrix(7168, 2048)), stored_experts(count)


def stacked(count):
    meta = matrix(count // (EXPERTS * len(ROLES)), EXPERTS, 7168, 2048)
    return {f"moe/{role}": meta for role in ROLES}, stored_experts(count)


def prefixed(count):
    model = stored_experts(count)
    return model, {f"_orig_mod.{name}": meta for name, meta in model.items()}


def all_different(count):
    """No name is another with new numbers, so nothing folds."""
    ours, theirs = matrix(7168, 2048), matrix(2048, 7168)
    model = {f"{spelled(number)}/kernel": ours for number in range(count)}
    return model, {f"net.{spelled(number)}.weight": theirs for number in range(count)}


def time_of_draft(model, stored):
    drafts = []
    elapsed = seconds(lambda: drafts.append(jm.draft_rules(model, stored)))
    assert all(rule.stored and rule.model for rule in drafts[0])
    return elapsed


def time_of_report(model, stored):
    rules = [jm.Rule("none", None, optional=True)]
    return seconds(lambda: str(jm.diff(model, stored, rules=rules)))


def growth(label, time_of, cases):
    for case in cases:
        times = {count: time_of(*map(jm.TreeMeta, case(count))) for count in COUNTS}
        report_growth(f"{label}, {case.__name__.replace('_', ' ')}: time per stored tensor", times)


def matching_of(count, is_stacked):
    """So many rules, each for one tensor in each of ten layers."""
    model, stored, rules = {}, {}, []
    for number in range(count):
        key = f"h.{{l}}.part{number}.weight"
        stored |= {key.format(l=layer): matrix(4, 8) for layer in range(LAYERS)}
        if is_stacked:
            model[f"part{number}"] = matrix(LAYERS, 8, 4)
            rules.append(jm.Rule(key, f"part{number}", "o i -> l i o"))
        else:
            path = f"blocks/{{l}}/part{number}/kernel"
            model |= {path.format(l=layer): matrix(8, 4) for layer in range(LAYERS)}
            rules.append(jm.Rule(key, path, "o i -> i o"))
    model, stored = jm.TreeMeta(model), jm.TreeMeta(stored)

    def match():
        assert not jm.diff(model, stored, rules=rules)

    return match


def matching():
    for label, is_stacked in [("one to one", False), ("stacked", True)]:
        tenth, whole = matching_of(200, is_stacked), matching_of(2000, is_stacked)
        # Ten in a row, or the median would be of calls that the cycle collector happened to spare.
        ways = {"ten tenths": lambda match=tenth: [match() for _ in range(10)], "all": whole}
        times = race(ways, rounds=5, calls=1)
        ratio = 10 * times["all"] / times["ten tenths"]
        print(
            f"\n2,000 rules with variables on 20,000 tensors, {label}\n"
            f"  {format_time(times['all'])}, {ratio:.1f} times as long as a tenth of both; "
            f"target {MOST_GROWTH}: {'met' if ratio <= MOST_GROWTH else 'MISSED'}"
        )


PARTS = {
    "drafting": lambda: growth(
        "drafting", time_of_draft, [one_to_one, stacked, prefixed, all_different]
    ),
    "hints": lambda: growth("a report with hints", time_of_report, [one_to_one, prefixed]),
    "matching": matching,
}

if __name__ == "__main__":
    print_machine()
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
