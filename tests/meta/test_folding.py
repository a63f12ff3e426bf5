"""The order of numbered names, and the one name that stands for many."""

import itertools
import random
import re

import pytest

from jaxmeta._meta.folding import fold_names, folds_of, natural_key, natural_order


def expanded(name):
    """Every name that the braces list, as a shell would give them."""
    choices = []
    for part in re.split(r"(\{[^}]*\})", name):
        if not part.startswith("{"):
            choices.append([part])
            continue
        numbers = []
        for run in part[1:-1].split(","):
            first, _, last = run.partition("..")
            numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
        choices.append(numbers)
    return sorted(map("".join, itertools.product(*choices)))


def test_numbers_are_ordered_as_numbers():
    names = ["a", "h.2.fc9", "h.2.fc10", "h.10.fc1", "h_02", "h_2", "h_10", "w" + "9" * 5000]
    by_text = sorted(names)
    assert sorted(by_text, key=natural_key) == names != by_text


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        (["h.10.w", "h.9.w", "h.0.w"], "h.{0,9..10}.w"),
        (["h.08", "h.09", "h.10"], "h.{08..10}"),
        (["h.0.fc1", "h.1.fc2"], "h.{0..1}.fc{1..2} (2 of these)"),
        ([f"h.{n}" for n in range(0, 40, 2)], "h.{0,2,4,6,...} (20 of these)"),
        (["1" * 5000, "2"], "{2," + "1" * 5000 + "}"),
    ],
    ids=["runs", "zeros", "no product", "many runs", "long number"],
)
def test_a_folded_name_lists_its_members_or_counts_them(names, folded):
    assert fold_names(names) == folded


def test_names_fold_only_within_a_kind_and_in_exact_blocks():
    names = [f"h.{layer}.fc{n}" for layer in range(12) for n in (1, 2)][1:]
    kinds = [name == "h.11.fc2" for name in names]
    assert [fold.name for fold in folds_of(names, kinds)] == [
        "h.0.fc2",
        "h.{1..10}.fc{1..2}",
        "h.11.fc1",
        "h.11.fc2",
    ]


@pytest.mark.parametrize("whole", [False, True])
def test_folds_stand_for_each_name_once(whole):
    chance = random.Random(0)
    for _ in range(200):
        sizes = [range(chance.choice([1, 2, 3, 12])) for _ in range(3)]
        share = chance.choice([0.1, 0.5, 0.99, 1])
        names = [f"h.{a}.e{b}.{c:02}" for a, b, c in itertools.product(*sizes)]
        names = chance.sample(names, round(share * len(names)))
        folds = folds_of(names, [None] * len(names), whole=whole)
        assert sorted(i for fold in folds for i in fold.indices) == list(range(len(names)))
        assert whole or len(folds) <= 4
        for name, indices in folds:
            if whole or not name.endswith(f" ({len(indices):,} of these)"):
                assert expanded(name) == sorted(names[index] for index in indices)


@pytest.mark.parametrize(
    ("paths", "ordered"),
    [
        ("h/1/w h/10/w h/2/w", "h/1/w h/2/w h/10/w"),
        ("h.10.a h.2.b", "h.2.b h.10.a"),
        ("z/h_10 z/h_2 a", "z/h_2 z/h_10 a"),
        ("conv1 bn1 conv2 bn2", "conv1 bn1 conv2 bn2"),
        ("z h.10 h.2", "h.2 h.10 z"),
        ("b/x a b/y b a", "b b/x b/y a a"),
    ],
)
def test_an_order_is_kept_unless_it_is_alphabetical_or_mixes_numbers_up(paths, ordered):
    paths = paths.split()
    assert [paths[index] for index in natural_order(paths)] == ordered.split()
