"""How often checking flattens a user's tree."""

import numpy as np
import pytest
from helpers.flattens import CountingNode

import jaxmeta as jm

ARRAY = np.zeros(4, "float32")


def meta(dim):
    return jm.TensorMeta((dim,), "float32")


@pytest.mark.parametrize("dim", [4, "n", "2*n"])
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"values": True}, {"dims": {"k": 1}}])
def test_check_flattens_each_side_once(dim, options):
    metas, arrays = CountingNode(meta(dim)), CountingNode(ARRAY)
    jm.check(metas, arrays, **options)
    assert (metas.own, arrays.total) == (1, 1)


def test_a_repeated_check_does_not_flatten_a_copy_of_the_metas():
    jm.check(CountingNode(meta("n")), CountingNode(ARRAY))
    metas = CountingNode(meta("n"))
    jm.check(metas, CountingNode(ARRAY))
    assert metas.total == 1


def test_check_flattens_two_trees_of_arrays_once():
    expected, found = CountingNode(ARRAY), CountingNode(ARRAY)
    assert jm.check(expected, found, dims={"n": 4}) == {"n": 4}
    assert (expected.total, found.total) == (1, 1)


@pytest.mark.parametrize(("array", "flattens"), [(ARRAY[:3], 1), (ARRAY.astype("int8"), 2)])
def test_a_failed_check_flattens_again_only_for_the_paths(array, flattens):
    metas, arrays = CountingNode(meta(4)), CountingNode(array)
    with pytest.raises(jm.MismatchError, match="value"):
        jm.check(metas, arrays)
    assert (metas.own, arrays.total) == (1, flattens)


@pytest.mark.parametrize("dim", ["n", "2*n"])
def test_checked_flattens_the_metas_the_argument_and_the_result_once(dim):
    metas, argument, result = CountingNode(meta(dim)), CountingNode(ARRAY), CountingNode(ARRAY)
    returns = CountingNode(meta("2*m"))
    decorate = jm.checked({"x": metas}, returns=returns, dims={"m": 2} if dim == "n" else None)
    assert decorate(lambda x: result)(argument) is result
    assert [node.total for node in (metas, returns, argument, result)] == [1, 1, 1, 1]


@pytest.mark.parametrize("values", [False, True])
def test_diff_flattens_each_side_once(values):
    expected, found = CountingNode(ARRAY), CountingNode(ARRAY[:3])
    assert jm.diff([expected], [found], values=values)
    assert (expected.total, found.total) == (1, 1)
