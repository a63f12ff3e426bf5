"""Sphinx's settings. `nox -s docs` builds the site, from the root of the repository.

The pages are plain Markdown, so that they read well as files. The hooks below add what only the
site needs: its navigation, which follows index.md, and the docstrings that reference.md lists.
"""

import inspect
import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.util import logging

import jaxmeta
from jaxmeta import strategies

project = "jaxmeta"
release = jaxmeta.__version__
root_doc = "docs/index"
include_patterns = ["docs/*.md", "README.md", "CHANGELOG.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

nitpicky = True
myst_heading_anchors = 4
smartquotes_action = "D"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "jaxmeta"
html_show_copyright = False
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
# A copied example has no prompts and no output, so it can be pasted into a script.
copybutton_prompt_text = r">>> |\.\.\. |\$ "
copybutton_prompt_is_regexp = True


def add_navigation(app, page, source):
    """Each section of index.md is a group in the sidebar, of the pages that its table lists."""
    if page != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        entries = "\n".join(f"{title} <{target}>" for title, target in rows)
        if entries:
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def add_docstrings(app, page, source):
    """Each name that reference.md lists gives way to its signature and its docstring."""
    if page == "docs/reference":
        source[0] = re.sub(r"^- `([\w.]+)`: .*", directive_for, source[0], flags=re.MULTILINE)


def directive_for(item):
    name = item[1]
    value = getattr(strategies if "." in name else jaxmeta, name.rpartition(".")[2])
    if not inspect.isclass(value):
        directive = f".. autofunction:: jaxmeta.{name}"
    elif issubclass(value, Exception):
        directive = f".. autoexception:: jaxmeta.{name}"
    elif issubclass(value, tuple):
        # A named tuple's fields are its only members, and its docstring has them as arguments.
        directive = f".. autoclass:: jaxmeta.{name}"
    else:
        directive = f".. autoclass:: jaxmeta.{name}\n   :members:"
        directive += "\n   :exclude-members: tree_flatten, tree_flatten_with_keys, tree_unflatten"
    return f"```{{eval-rst}}\n{directive}\n```\n"


def as_restructured_text(app, kind, name, value, options, lines):
    """The docstrings mark code as Markdown does, and a bar in them is only a bar."""
    if not any(lines):
        logging.getLogger(__name__).warning("%s has no docstring", name)
    paragraphs = "\n".join(lines).split("\n\n")
    for index, paragraph in enumerate(paragraphs):
        if not paragraph.startswith(">>> "):
            paragraphs[index] = re.sub(r"`([^`]+)`(\w?)|\|", converted, paragraph)
    lines[:] = "\n\n".join(paragraphs).split("\n")


def converted(match):
    code, suffix = match.groups()
    if code is None:
        return r"\|"
    # Without an escaped space, a letter cannot follow code, as it does in a plural.
    return f"``{code}``\\ {suffix}" if suffix else f"``{code}``"


def link_public_names(app, document):
    """A page's first mention of a public name leads to its entry in the reference."""
    if app.env.docname in (root_doc, "docs/reference"):
        return
    unlinked = set(jaxmeta.__all__)
    for code in list(document.findall(nodes.literal)):
        name = code.astext()
        if name in unlinked and isinstance(code.parent, nodes.paragraph):
            unlinked.remove(name)
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=f"jaxmeta.{name}")
            code.replace_self(link)
            link.append(code)


def require_every_public_name(app, env):
    public = [f"jaxmeta.{name}" for name in jaxmeta.__all__]
    public += [f"jaxmeta.strategies.{name}" for name in strategies.__all__]
    for name in public:
        if name not in env.domains.python_domain.objects:
            logging.getLogger(__name__).warning("docs/reference.md does not list %s", name)


def add_front_page(app, error):
    if error is None:
        redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
        Path(app.outdir, "index.html").write_text(redirect, encoding="utf-8")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("source-read", add_docstrings)
    # Before napoleon, whose own output is already reStructuredText.
    app.connect("autodoc-process-docstring", as_restructured_text, priority=400)
    app.connect("doctree-read", link_public_names)
    app.connect("env-check-consistency", require_every_public_name)
    app.connect("build-finished", add_front_page)
