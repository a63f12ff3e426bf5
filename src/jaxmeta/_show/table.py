"""A table of plain text, for the terminal and the notebook."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

from .._meta.errors import printable

Row = Sequence[str]


@dataclasses.dataclass(frozen=True, repr=False)
class SummaryTable:
    """A header, sections of rows, and notes. The last `numbers` columns are aligned right."""

    header: Row
    sections: Sequence[Sequence[Row]]
    notes: Sequence[str]
    numbers: int

    def __repr__(self) -> str:
        from rich.cells import cell_len

        sections = [
            [list(map(printable, row)) for row in rows]
            for rows in ([self.header], *self.sections)
            if rows
        ]
        columns = zip(*(row for rows in sections for row in rows), strict=True)
        widths = [max(map(cell_len, set(column))) for column in columns]
        first_number = len(widths) - self.numbers

        def line(row: Row) -> str:
            cells = []
            for column, cell in enumerate(row):
                gap = " " * (widths[column] - (len(cell) if cell.isascii() else cell_len(cell)))
                cells.append(cell + gap if column < first_number else gap + cell)
            return "  ".join(cells).rstrip()

        rule = "\n" + "  ".join("-" * width for width in widths) + "\n"
        body = rule.join("\n".join(map(line, rows)) for rows in sections)
        return "\n".join([body, *map(printable, self.notes)])

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text(repr(self))

    def _repr_html_(self) -> str:
        first_number = len(self.header) - self.numbers

        def line(row: Row, tag: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"left" if column < first_number else "right"};'
                f'padding:0.15em 0.7em">{_escape(cell)}</{tag}>'
                for column, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        sections = ("".join(line(row, "td") for row in rows) for rows in self.sections)
        bodies = "".join(f'<tbody style="border-top:1px solid">{rows}</tbody>' for rows in sections)
        notes = "<br>".join(map(_escape, self.notes))
        # Those classes keep Jupyter from typesetting a name with dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            '<table style="border-collapse:collapse;font-family:monospace">'
            f"<thead>{line(self.header, 'th')}</thead>{bodies}</table><p>{notes}</p></div>"
        )


def _escape(text: str) -> str:
    return html.escape(printable(text))
