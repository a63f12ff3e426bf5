"""What holds for the package as a whole."""

import doctest
import inspect
import pickle
import re
import runpy
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers.models import import_nnx
from helpers.paths import ROOT

import jaxmeta as jm
from jaxmeta import strategies

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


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


def run_examples(test):
    result = doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False)
    assert result.failed == 0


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


def links_in(text):
    return re.findall(r"\]\((?!https:)([^)#]+)", text)


def test_the_readme_links_to_every_page_of_the_manual():
    linked = links_in((ROOT / "README.md").read_text(encoding="utf-8"))
    assert {f"docs/{page.name}" for page in MANUAL} <= set(linked)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_and_links(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    for target in links_in(text):
        assert (page.parent / target).exists(), target
    blocks = re.findall(r"```(?:python|pycon)\n(.*?)```", text, re.DOTALL)
    assert all(block.startswith(">>> ") for block in blocks)
    if "from flax import nnx" in text:
        import_nnx()
    test = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, page.name, str(page), 0)
    # An example in any other kind of block would not be run. The reference's run as docstrings.
    prompts = re.findall(r"^>>> ", text, re.MULTILINE)
    assert len(test.examples) == (0 if page.name == "reference.md" else len(prompts))
    run_examples(test)


def test_the_reference_is_what_the_docstrings_say():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^####? (.*)", text, re.MULTILINE)) == PUBLIC.keys()
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["page"]()
    assert text == written, "run: python docs/write_reference.py"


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
