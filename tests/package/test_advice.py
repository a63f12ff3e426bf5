"""Each piece of advice works when it is followed."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import TensorMeta as T

DTYPES = ["bool", "int4", "int32", "int64", "bfloat16", "float8_e5m2", "float64", "complex64"]


def follow_cast(meta, array, **libraries):
    """Runs the cast that `diff` advises, which must leave no difference."""
    report = str(jm.diff(meta, array))
    call = re.search(r"cast it with (.*)\)$", report)
    assert call, report
    assert not jm.diff(meta, eval(f"array{call[1]}", {"array": array, **libraries})), report


def assert_no_advice(meta, array):
    report = str(jm.diff(meta, array))
    assert report.endswith(f"found {jm.describe(array).dtype}"), report


@pytest.mark.parametrize("held", ["int4", "int32", "float8_e5m2"])
@pytest.mark.parametrize("xp", [np, jnp])
def test_a_cast(xp, held):
    array = jm.zeros(T((), held), xp=xp)
    for wanted in [*DTYPES, "float6_e2m3fn", "string"]:
        meta = T((), wanted)
        if wanted == held:
            assert not jm.diff(meta, array)
        elif wanted == "string" or (xp is jnp and wanted == "float6_e2m3fn"):
            assert_no_advice(meta, array)
        elif xp is np and not np.can_cast(array.dtype, meta.dtype, "unsafe"):
            assert_no_advice(meta, array)  # Older ml_dtypes lack some casts between their types.
        elif xp is jnp and wanted in ("int64", "float64"):
            report = str(jm.diff(meta, array))
            assert ".canonical()" in report
            assert "astype" not in report
            assert not jm.diff(meta.canonical(), array.astype(meta.canonical().dtype))
        else:
            follow_cast(meta, array)


def test_a_keys_data():
    key = jax.random.key(0)
    assert "jax.random.key_data" in str(jm.diff(np.uint32(0), key))
    assert not jm.diff(T(None, "uint32"), jax.random.key_data(key))


def test_a_cast_in_pytorch(torch):
    for wanted in DTYPES:
        if wanted != "int4":
            follow_cast(T((), wanted), torch.zeros(()), torch=torch)
    for wanted in ("int4", "float8_e3m4"):
        assert_no_advice(T((), wanted), torch.zeros(()))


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
