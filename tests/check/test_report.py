"""How a report folds and orders what repeats in many layers."""

import pickle
import string

import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta.__main__ import main


def layers(values, names="w"):
    """A model with a layer for each of these values, whose tensors are filled with it."""
    model = {}
    for layer, value in enumerate(values):
        model[f"h_{layer}"] = {name: np.full(2, value) for name in names}
    return model


def lines(report):
    return [" ".join(line.split()) for line in str(report).splitlines()[1:]]


def beginnings(report):
    return [line.partition(":")[0] for line in lines(report)]


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (range(32), ["h_{1..31}/w values first in h_1/w", "largest in h_31/w"]),
        ([0, 0, *range(30, 0, -1)], ["h_{2..31}/w values first and largest in h_2/w"]),
        (
            [1e-7] * 9 + [1, 2, 3],
            ["h_{0..11}/w values first in h_0/w", "jumps in h_9/w", "largest in h_11/w"],
        ),
        (
            [0.02] * 9 + [1, 2, 3],
            ["h_{0..11}/w values first in h_0/w", "largest in h_11/w"],
        ),
        ([1] * 9 + [np.nan] * 3, ["h_{0..11}/w values first in h_0/w", "largest in h_9/w"]),
        ([1j, 2j, 9j, 3j], ["h_{0..3}/w values first in h_0/w", "largest in h_2/w"]),
        ([1] * 4, ["h_{0..3}/w values 2 of 2 differ"]),
        ([0] * 8 + [1] * 3, [f"h_{layer}/w values 2 of 2 differ" for layer in (8, 9, 10)]),
    ],
)
def test_a_run_of_differing_values_shows_its_start_and_its_peak(errors, expected):
    errors = np.array(errors)
    report = jm.diff(layers(np.zeros_like(errors)), layers(errors), values=True)
    assert beginnings(report) == expected
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_mismatches_themselves_stay_in_the_trees_order():
    report = jm.diff(layers([0] * 12), layers(range(12)), values=True)
    assert [mismatch.path for mismatch in report] == sorted(f"h_{n}/w" for n in range(1, 12))
    assert lines(jm.Diff(report)) == [
        "h_{1..11}/w values first in h_1/w: expected 0, found 1",
        "largest in h_11/w: expected 0, found 11",
    ]


def test_a_long_report_still_shows_where_values_start_to_differ_and_differ_most():
    expected = layers([0] * 8, string.ascii_lowercase)
    found = layers(range(8), string.ascii_lowercase)
    found["h_5"]["y"] += 90
    expected |= dict.fromkeys(string.ascii_uppercase, np.zeros(1))
    assert beginnings(jm.diff(expected, found, values=True))[20:] == [
        "h_{1..7}/a values first in h_1/a",
        "largest in h_7/a",
        "h_{1..7}/y values first in h_1/y",
        "largest in h_5/y",
        "... and 174 more",
    ]


def test_values_outside_their_bounds_show_the_first_layer_and_the_last():
    metas = jm.describe(layers([0.0] * 12)).map(lambda meta: meta.replace(bounds=(0, 1)))
    with pytest.raises(jm.MismatchError) as caught:
        jm.check(metas, layers(np.arange(12.0)), values=True)
    assert beginnings(caught.value) == ["h_{2..11}/w values first in h_2/w", "last in h_11/w"]


def test_only_mismatches_that_read_alike_share_a_line():
    found = layers([0.0] * 12)
    for layer in (2, 10):
        found[f"h_{layer}"]["w"] = np.zeros(2, "int8")
    with pytest.raises(jm.MismatchError) as caught:
        jm.check(layers(np.zeros(12, "float32")), found)
    assert [line.partition(" (")[0] for line in lines(caught.value)] == [
        "h_{0..1,3..9,11}/w dtype expected float32, found float64",
        "h_2/w dtype expected float32, found int8",
        "h_10/w dtype expected float32, found int8",
    ]


def test_a_ports_report_is_in_natural_order():
    model = {f"h_{n}": {"w": jm.TensorMeta((n + 3,), "float64")} for n in range(12)}
    with pytest.raises(jm.MismatchError) as caught:
        jm.load(model, layers([0.0] * 12))
    places = [line.split()[0] for line in lines(caught.value)[:12]]
    assert places == [f"h_{n}/w" for n in range(12)]


def test_the_command_line_folds_and_leaves_no_layer_out(tmp_path, capsys):
    errors = [layer * (layer % 2) for layer in range(12)]
    jm.save(layers([0] * 12), tmp_path / "a")
    jm.save(layers(errors), tmp_path / "b")
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--values"]) == 1
    assert beginnings(capsys.readouterr().out) == [
        "h_{1,3,5,7,9,11}/w values first in h_1/w",
        "largest in h_11/w",
    ]
