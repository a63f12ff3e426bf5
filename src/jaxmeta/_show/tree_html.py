"""A `TreeMeta` in a notebook: a tree that folds without a script, with bars of bytes."""

import html
from collections.abc import Iterator, Sequence

from .._meta.display import html_view
from .._meta.tree import TreeMeta
from .outline import Branch, clipped, outline_of
from .rows import HEADER, notes_on, shared

# The bytes come first, so that a narrow notebook shows them.
_COLUMNS = ["path", "bytes", "bar", "share", "per device", "dtype", "shape", "sharding", "elements"]
_BAR_WIDTH = 16
_INDENT = 2
_WIDEST_COLUMN = 72
_LONGEST_NOTE = 1000
# The text has the page's own color, and all else is translucent, to suit light and dark themes.
_STYLE = """<style>
.jm-tree{font:12px/1.75 ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace;overflow-x:auto}
.jm-tree .jm-rows{width:fit-content}
.jm-tree details{margin:0;padding:0;border:0}
.jm-tree .jm-row{display:grid;grid-template-columns:var(--columns);
column-gap:2ch;align-items:center;margin:0;padding:0 1ch;white-space:pre;text-align:left}
.jm-tree .jm-row:hover{background:rgba(128,128,128,.16)}
.jm-tree .jm-row>span{overflow:hidden;text-overflow:ellipsis}
.jm-tree .jm-head{font-weight:bold;border-bottom:1px solid rgba(128,128,128,.6)}
.jm-tree summary{cursor:pointer;list-style:none}
.jm-tree summary::-webkit-details-marker{display:none}
.jm-tree .jm-name::before{content:"";display:inline-block;width:2ch}
.jm-tree summary>.jm-name::before{content:"\\25B8"}
.jm-tree details[open]>summary>.jm-name::before{content:"\\25BE"}
.jm-tree summary>.jm-name{font-weight:bold}
.jm-tree summary>.jm-text{opacity:.65}
.jm-tree .jm-number{text-align:right}
.jm-tree .jm-bar{height:.9em;border-radius:2px;background:rgba(128,128,128,.16)}
.jm-tree .jm-bar>span{display:block;height:100%;background:#3d8fd8}
.jm-tree .jm-notes{margin:.6em 1ch 0;opacity:.75}
</style>"""


@html_view.register
def tree_html(tree: TreeMeta) -> str:
    columns = _COLUMNS
    if all(meta.sharding is None for meta in tree.values()):
        columns = [column for column in columns if column not in ("per device", "sharding")]
    root = outline_of(tree)
    page = _Page(root, columns)
    notes = []
    for note in notes_on(tree.keys(), shared(tree.values())):
        notes.append(html.escape(clipped(note, _LONGEST_NOTE)))
    # The last two classes keep Jupyter from typesetting a name with dollar signs.
    return (
        f'<div class="jm-tree tex2jax_ignore mathjax_ignore">{_STYLE}'
        f'<div class="jm-rows" style="--columns:{page.widths()}">'
        f"{page.header()}{page.branch(root, 0)}</div>"
        f'<div class="jm-notes">{"<br/>".join(notes)}</div></div>'
    )


class _Page:
    """Draws these `columns` of the rows. Each row is a grid of its own, with the same widths."""

    def __init__(self, root: Branch, columns: Sequence[str]) -> None:
        self._root = root
        self._columns = columns

    def widths(self) -> str:
        # Some characters, such as Chinese ones, are twice as wide.
        from rich.cells import cell_len

        widths = {column: len(column) for column in self._columns} | {"bar": _BAR_WIDTH}
        for branch, depth in _walk(self._root, 0):
            texts = self._texts(branch)
            # The triangle before a name takes one more step.
            texts["path"] = " " * _INDENT * (depth + 1) + branch.label
            for column, width in widths.items():
                widths[column] = max(width, min(cell_len(texts[column]), _WIDEST_COLUMN))
        # A cell that was short by a part of a pixel would lose its end, so each has some to spare.
        return " ".join(f"{width}.2ch" for width in widths.values())

    def header(self) -> str:
        cells = [_cell(column, "" if column == "bar" else column, 0) for column in self._columns]
        return f'<div class="jm-row jm-head">{" ".join(cells)}</div>'

    def branch(self, branch: Branch, depth: int) -> str:
        texts = self._texts(branch)
        cells = []
        for column in self._columns:
            if column == "bar" and branch.nbytes:
                width = f"{branch.nbytes / self._root.nbytes:.2%}"
                cells.append(f'<span class="jm-bar"><span style="width:{width}"></span></span>')
            else:
                cells.append(_cell(column, texts[column], depth))
        # The spaces keep cells apart on a page that drops the style.
        row = " ".join(cells)
        if not branch.children:
            return f'<div class="jm-row">{row}</div>'
        children = "".join(self.branch(child, depth + 1) for child in branch.children)
        start = '<details open="">' if branch.is_open else "<details>"
        return f'{start}<summary class="jm-row">{row}</summary>{children}</details>'

    def _texts(self, branch: Branch) -> dict[str, str]:
        texts = dict(zip(HEADER, [branch.label, *branch.cells], strict=True), bar="", share="")
        if branch.nbytes:
            share = branch.nbytes / self._root.nbytes
            texts["share"] = f"{share:.0%}" if share >= 0.01 else "<1%"
        return texts


def _cell(column: str, text: str, depth: int) -> str:
    if column == "path":
        attributes = f'class="jm-name" style="padding-left:{_INDENT * depth}ch"'
    elif column in ("dtype", "shape", "sharding"):
        attributes = 'class="jm-text"'
    else:
        attributes = 'class="jm-number"'
    # What may be cut short is shown whole under the pointer.
    if len(text) + _INDENT * (depth + 1) > _WIDEST_COLUMN:
        attributes += f' title="{html.escape(text)}"'
    return f"<span {attributes}>{html.escape(text)}</span>"


def _walk(branch: Branch, depth: int) -> Iterator[tuple[Branch, int]]:
    yield branch, depth
    for child in branch.children:
        yield from _walk(child, depth + 1)
