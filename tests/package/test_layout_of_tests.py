"""How tests/ is arranged."""

import ast
import re
from pathlib import Path

from helpers.paths import ROOT

import jaxmeta as jm

TESTS = ROOT / "tests"


def imported_names(path):
    """Each part of each dotted name that a file imports: `from a.b import c` gives a, b and c."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module:
            names.update(node.module.split("."))
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                names.update(alias.name.split("."))
    return names


def test_no_file_imports_a_test_or_conftest():
    assert {"helpers", "paths", "ROOT", "ast"} <= imported_names(Path(__file__))
    forbidden = {"conftest"} | {path.stem for path in TESTS.rglob("test_*.py")}
    for path in TESTS.rglob("*.py"):
        assert not imported_names(path) & forbidden, path


def test_the_folders_mirror_the_source():
    source = Path(jm.__file__).parent
    expected = {path.parent.name.removeprefix("_") for path in source.glob("*/__init__.py")}
    folders = {path.relative_to(TESTS).parts[0] for path in TESTS.rglob("test_*.py")}
    assert folders == expected | {"package"}


def test_each_test_file_that_nox_or_the_docs_name_exists():
    named = set()
    for path in (ROOT / "noxfile.py", ROOT / "README.md", *ROOT.glob("docs/*.md")):
        named.update(re.findall(r"\btests/[\w/]+\.py", path.read_text(encoding="utf-8")))
    assert "tests/build/tpu_compile.py" in named
    assert [name for name in named if not (ROOT / name).exists()] == []
