"""The manual's examples run, and it leaves out no page and no public name."""

import doctest
import re

import pytest
from helpers.doctests import run_examples
from helpers.models import import_nnx
from helpers.paths import ROOT

import jaxmeta as jm
from jaxmeta import strategies

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def text_of(path):
    return (ROOT / path).read_text(encoding="utf-8")


def links_in(text):
    return re.findall(r"\]\((?!https:)([^)#]+)", text)


def test_the_readme_links_to_the_index():
    assert "docs/index.md" in links_in(text_of("README.md"))


def test_the_index_links_to_every_page():
    unlisted = {page.name for page in MANUAL} - {"index.md", *links_in(text_of("docs/index.md"))}
    assert not unlisted, "give each a row in docs/index.md"


def test_the_reference_lists_every_public_name_once():
    listed = re.findall(r"^- `([\w.]+)`: ", text_of("docs/reference.md"), re.MULTILINE)
    public = [*jm.__all__, *(f"strategies.{name}" for name in strategies.__all__)]
    assert sorted(listed) == sorted(public), "give each name a line in docs/reference.md"


def count_examples(text):
    return len(re.findall(r"^>>> ", text, re.MULTILINE))


def as_case(page):
    marks = [pytest.mark.torch] if "import torch" in text_of(page) else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(map(as_case, PAGES)))
def test_the_manuals_examples_and_links(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = text_of(page)
    for target in links_in(text):
        assert (page.parent / target).exists(), target
    blocks = re.findall(r"```(?:python|pycon)\n(.*?)```", text, re.DOTALL)
    assert all(block.startswith(">>> ") for block in blocks)
    # An example in any other kind of block would not be run.
    assert count_examples("\n".join(blocks)) == count_examples(text)
    runnable = []
    try:
        for block in blocks:
            if "import torch" in block:
                pytest.importorskip("torch")
            if "from flax import nnx" in block:
                import_nnx()
            runnable.append(block)
    finally:
        # Where PyTorch or NNX is missing, the examples before it still run.
        source = "\n".join(runnable)
        run_examples(doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), 0))
