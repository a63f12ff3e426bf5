"""What holds for the package as a whole."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest
from conftest import ROOT

import jaxmeta as jm
from jaxmeta import strategies

SOURCE = Path(jm.__file__).parent
MODULES = [module.name for module in pkgutil.walk_packages(jm.__path__, "jaxmeta.")]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def test_imports_point_toward_the_values():
    allowed = {"_meta": set(), "_build": {"_meta", "_check"}}
    for path in SOURCE.glob("_*/*.py"):
        text = path.read_text(encoding="utf-8")
        assert "jax._src" not in text
        rooms = {
            node.module.split(".")[0]
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.ImportFrom) and node.level == 2
        }
        assert rooms <= allowed.get(path.parent.name, {"_meta"}), path


def run_examples(test):
    result = doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False)
    assert result.failed == 0


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    module = importlib.import_module(name)
    for test in doctest.DocTestFinder().find(module, globs=vars(jm) | vars(module)):
        run_examples(test)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_and_links(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    blocks = re.findall(r"```(?:python|pycon)\n(.*?)```", text, re.DOTALL)
    assert all(block.startswith(">>> ") for block in blocks)
    run_examples(
        doctest.DocTestParser().get_doctest("\n".join(blocks), {}, page.name, str(page), 0)
    )


def test_the_reference_lists_the_public_names_with_their_parameters():
    public = {name: getattr(jm, name) for name in jm.__all__}
    public |= {f"strategies.{name}": getattr(strategies, name) for name in strategies.__all__}
    for cls in (jm.TensorMeta, jm.TreeMeta, jm.OperationMeta, jm.GraphMeta):
        members = vars(cls).keys() - cls.__dataclass_fields__.keys()
        public |= {
            f"{cls.__name__}.{m}": vars(cls)[m] for m in members if not m.startswith(("_", "tree_"))
        }
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", text, re.MULTILINE))
    assert listed.keys() == public.keys()
    for name, value in public.items():
        if listed[name] or inspect.isfunction(value):
            parameters = [p for p in inspect.signature(value).parameters if p != "self"]
            assert re.findall(r"(?:\(|, )\**(\w+)", listed[name]) == parameters, name


def test_a_missing_extra_gives_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    (tmp_path / "model.onnx").write_bytes(b"\x08")
    with pytest.raises(jm.MetaError, match=r'pip install "\.\[onnx\]"'):
        jm.read_graph(tmp_path / "model.onnx")
