"""A table of plain text, for the terminal and the notebook."""

import dataclasses
import html
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from .._meta.display import Renderer, treescope_view
from .._meta.errors import printable

if TYPE_CHECKING:
    from rich.text import Text

Cells: TypeAlias = Sequence[str]


@dataclasses.dataclass(frozen=True, repr=False)
class SummaryTable:
    """A header, sections of rows, and notes. The last `numbers` columns are aligned right."""

    header: Cells
    sections: Sequence[Sequence[Cells]]
    notes: Sequence[str]
    numbers: int

    def __repr__(self) -> str:
        # Some characters, such as Chinese ones, take two cells of a terminal.
        from rich.cells import cell_len

        sections = []
        all_rows = []
        for rows in ([self.header], *self.sections):
            if rows:
                printable_rows = [list(map(printable, row)) for row in rows]
                sections.append(printable_rows)
                all_rows += printable_rows
        widths = [max(map(cell_len, set(column))) for column in zip(*all_rows, strict=True)]
        first_number = len(widths) - self.numbers

        def line(row: Cells) -> str:
            cells = []
            for column, cell in enumerate(row):
                width = len(cell) if cell.isascii() else cell_len(cell)
                padding = " " * (widths[column] - width)
                cells.append(cell + padding if column < first_number else padding + cell)
            return "  ".join(cells).rstrip()

        rule = "  ".join("-" * width for width in widths)
        lines: list[str] = []
        for section in sections:
            if lines:
                lines.append(rule)
            lines.extend(map(line, section))
        lines.extend(map(printable, self.notes))
        return "\n".join(lines)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> object:
        return treescope_view(self, path, subtree_renderer)

    def __rich__(self) -> "Text":
        from rich.text import Text

        return Text(repr(self))

    def _repr_html_(self) -> str:
        # These classes keep Jupyter from typesetting a name with dollar signs.
        parts = [
            '<div class="tex2jax_ignore mathjax_ignore">',
            '<table style="border-collapse:collapse;font-family:monospace">',
            f"<thead>{self._html_row(self.header, 'th')}</thead>",
        ]
        for rows in self.sections:
            parts.append('<tbody style="border-top:1px solid">')
            for row in rows:
                parts.append(self._html_row(row, "td"))
            parts.append("</tbody>")
        notes = "<br>".join(map(_escape, self.notes))
        parts.append(f"</table><p>{notes}</p></div>")
        return "".join(parts)

    def _html_row(self, row: Cells, tag: str) -> str:
        first_number = len(self.header) - self.numbers
        cells = []
        for column, cell in enumerate(row):
            side = "left" if column < first_number else "right"
            style = f"text-align:{side};padding:0.15em 0.7em"
            cells.append(f'<{tag} style="{style}">{_escape(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
