"""Metas as tables."""

# These register the views of a `TreeMeta` with `_meta.display`.
from . import tree_html, tree_treescope

__all__ = ["tree_html", "tree_treescope"]
