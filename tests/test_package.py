"""What holds for the package as a whole."""

import ast
import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from conftest import ROOT

import jaxmeta as jm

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
    if "import flax" in text or "from flax" in text:
        pytest.importorskip("flax")
    run_examples(
        doctest.DocTestParser().get_doctest("\n".join(blocks), {}, page.name, str(page), 0)
    )
