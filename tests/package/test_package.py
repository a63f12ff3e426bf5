"""What holds for the package as a whole."""

import doctest
import inspect
import pickle
import re
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers.doctests import run_examples
from helpers.paths import ROOT

import jaxmeta as jm
from jaxmeta import strategies


def test_importing_and_describing_are_a_good_guest(run_python):
    code = """
import sys, jax
settings = dict(jax.config.values)
import jaxmeta as jm
jm.TreeMeta({"w": jm.TensorMeta(("n",), "torch.bfloat16"), "step": 0}).bind(n=2).nbytes
assert settings == dict(jax.config.values)
print(*{"torch", "rich", "safetensors", "hypothesis", "onnx", "orbax", "flax"} & set(sys.modules))
"""
    # Starting a backend would fail, since there is none of this name.
    assert run_python("-c", code, JAX_PLATFORMS="none").strip() == ""


def public_objects():
    public = {name: getattr(jm, name) for name in jm.__all__}
    public |= {f"strategies.{name}": getattr(strategies, name) for name in strategies.__all__}
    for cls in (jm.TensorMeta, jm.TreeMeta, jm.OperationMeta, jm.GraphMeta, jm.Quantized):
        members = sorted(vars(cls).keys() - cls.__dataclass_fields__.keys())
        public |= {
            f"{cls.__name__}.{m}": getattr(cls, m)
            for m in members
            if not m.startswith(("_", "tree_"))
        }
    return public


PUBLIC = public_objects()


def parameters_of(value):
    if isinstance(value, property) or value in (jm.MetaError, jm.ReadError):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_explains_the_arguments_and_has_an_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, parameters = inspect.cleandoc(PUBLIC[name].__doc__), parameters_of(PUBLIC[name])
    arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+): ", arguments, re.MULTILINE) == parameters
    assert "Returns:" in text or not (parameters and inspect.isfunction(PUBLIC[name]))
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "jm": jm}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert any("jm." in example.source for example in test.examples)
    run_examples(test)


def test_a_missing_extra_gives_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    (tmp_path / "model.onnx").write_bytes(b"\x08")
    with pytest.raises(jm.MetaError, match=r'pip install "\.\[onnx\]"'):
        jm.read_graph(tmp_path / "model.onnx")


def test_the_version_is_the_distributions():
    assert re.fullmatch(r"\d+\.\d+\.\d+", jm.__version__)
    assert 'path = "src/jaxmeta/__init__.py"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("call", "shown", "built_in"),
    [
        (lambda: jm.TensorMeta((), "x"), "MetaError", ValueError),
        (lambda: jm.check(np.ones(1), np.ones(2)), "MismatchError", ValueError),
        (lambda: jm.read("absent.npy"), "ReadError", ValueError),
        (lambda: jm.read("bad.json"), "ReadError", ValueError),
        (lambda: jm.describe([0])["1"], "MetaError", KeyError),
        (lambda: jm.read("model.onnx"), "MetaError", ImportError),
    ],
)
def test_a_traceback_names_a_public_error(call, shown, built_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    Path("model.onnx").write_bytes(b"\x08")
    Path("bad.json").write_text('{"format": "jaxmeta", "version": 1, "value": {"list": [1]}}')
    with pytest.raises(getattr(jm, shown)) as caught:
        call()
    text = "".join(traceback.format_exception(caught.value))
    assert re.findall(r"^jaxmeta[\w.]*(?=: )", text, re.MULTILINE) == [f"jaxmeta.{shown}"]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert isinstance(copy, built_in)


@pytest.mark.parametrize("name", PUBLIC)
def test_no_signature_has_a_private_argument(name):
    assert not [x for x in parameters_of(PUBLIC[name]) if x.startswith("_")]
