"""Each piece of advice works when it is followed."""

import collections
import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import TensorMeta as T

DTYPES = ["bool", "int4", "int32", "int64", "bfloat16", "float8_e5m2", "float64", "complex64"]


def follow_cast(meta, array):
    report = str(jm.diff(meta, array))
    if call := re.search(r"cast it with (.*)\)$", report):
        assert not jm.diff(meta, eval(f"array{call[1]}", {"array": array, **LIBRARIES})), report
    elif ".canonical()" in report:
        assert not jm.diff(meta.canonical(), array.astype(meta.canonical().dtype))
    return report


LIBRARIES = {}


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_cast(xp):
    for wanted, held in itertools.product([*DTYPES, "float6_e2m3fn", "string"], DTYPES[1:6:2]):
        follow_cast(T((), wanted), jm.zeros(T((), held).canonical(), xp=xp))
    assert ("astype" in follow_cast(T((), "int64"), xp.zeros((), "int32"))) == (xp is np)
    assert "key_data" in follow_cast(np.uint32(0), jax.random.key(0))


def test_a_cast_in_pytorch(torch, monkeypatch):
    monkeypatch.setitem(LIBRARIES, "torch", torch)
    reports = [follow_cast(T((), wanted), torch.zeros(())) for wanted in [*DTYPES, "float8_e3m4"]]
    assert sum(".to(" in report for report in reports) == len(DTYPES) - 1


def test_a_strong_type():
    for weak, strong in [(0.0, jnp.float32(0)), (jnp.full(2, 1), jnp.ones(2, "int32"))]:
        for sides in ((weak, strong), (strong, weak)):
            call = re.search(r"as in (.*)\)$", str(jm.diff(*sides, strict=True)))[1]
            assert not jm.diff(eval(call, {"jnp": jnp, "x": weak}), strong, strict=True)


def test_a_container():
    @dataclasses.dataclass
    class State:
        w: object

    w = np.ones(2)
    for held, advice, follow in [
        (collections.UserDict(w=w), "dict(it)", dict),
        (collections.deque([w]), "list(it)", list),
        (State(w), "register_dataclass", lambda x: jax.tree_util.register_dataclass(State)(x.w)),
    ]:
        with pytest.raises(jm.MetaError, match=re.escape(advice)):
            jm.describe([held])
        assert jm.describe([follow(held)]).size == 2


def test_narrowing_and_binding():
    meta = T(("n", "*rest"), "int64")
    with pytest.raises(jm.MetaError, match=r"\.canonical\(\)"):
        jm.zeros(meta)
    with pytest.raises(jm.MetaError, match=r"bind\(rest="):
        jm.zeros(meta.canonical())
    with pytest.raises(jm.MetaError, match=r"bind\(n="):
        jm.zeros(meta.canonical().bind(rest=()))
    assert jm.zeros(meta.canonical().bind(rest=(), n=1)).shape == (1,)


@pytest.mark.parametrize("rules", [[], [jm.Rule("{*p}", "{*p}")]])
def test_a_report_names_the_options_that_matched_nothing(rules):
    a, b = {"enc": {"w": np.ones(1)}, "n": np.ones(1)}, {"old": {"w": np.ones(2)}}
    options = {"rename": {"old": "enc", "odl": "enc"}, "skip": ["n", "*/bias"], "rules": rules}
    assert str(jm.diff(a, b, **options)).splitlines()[2:] == [
        "  rename has 'odl', which matches no path of the found side",
        "  skip has '*/bias', which matches no whole path",
    ]
    assert str(jm.diff(a, a, **options)) == "no differences"
