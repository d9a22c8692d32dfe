"""Formatting tables as plain text, Markdown, CSV, LaTeX or HTML, with escaped cells."""

import csv
import html
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class NumberCell:
    """A number formatted by `spec`, except in CSV, which keeps all digits. NaN means missing."""

    value: float
    spec: str = ".3f"
    best: bool = False
    second: bool = False

    def __str__(self) -> str:
        return "–" if math.isnan(self.value) else format(self.value, self.spec)


Cell = str | NumberCell

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as part of the `\\` or the rule before it.
        "[": "{[}",
        "*": "{*}",
        "–": "--",
        "†": r"$^\dagger$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)


def escape_unprintable(text: str) -> str:
    """Backslash-escape line breaks, control characters and undecodable bytes of file names."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", escape_unprintable(text))


def format_latex_cell(cell: Cell) -> str:
    """Escape `cell`, with the best value in bold and the second best underlined."""
    text = escape_unprintable(str(cell)).translate(_LATEX_ESCAPES)
    if not isinstance(cell, NumberCell):
        return text
    text = re.sub(r"^-(?=\d)", "$-$", text)
    if cell.best or cell.second:
        return rf"\textbf{{{text}}}" if cell.best else rf"\underline{{{text}}}"
    return text


def format_latex_row(cells: Sequence[Cell]) -> str:
    return " & ".join(map(format_latex_cell, cells)) + r" \\"


@dataclass(frozen=True)
class Table:
    """A header and rows. Columns that contain a `NumberCell` are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def to_text(self) -> str:
        """Return the table for a terminal, with an asterisk before each best value."""
        return "".join(
            "  ".join(row).rstrip() + "\n" for row in self._format_padded_cells(str, "*{}")
        )

    def to_markdown(self) -> str:
        header, *rows = self._format_padded_cells(escape_markdown, "**{}**")
        rule = [
            (":" if is_numeric else "-").rjust(max(len(title), 2), "-")
            for title, is_numeric in zip(header, self._get_numeric_flags(), strict=True)
        ]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def to_csv(self) -> str:
        def format_field(cell: Cell) -> str | float:
            if isinstance(cell, NumberCell):
                return "" if math.isnan(cell.value) else cell.value
            # A spreadsheet would run such a cell as a formula.
            return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

        output = io.StringIO()
        csv.writer(output).writerows(map(format_field, row) for row in (self.header, *self.rows))
        return output.getvalue()

    def to_html(self) -> str:
        classes = [
            ' class="number"' if is_numeric else "" for is_numeric in self._get_numeric_flags()
        ]

        def format_row(tag: str, row: list[str]) -> str:
            cells = zip(classes, row, strict=True)
            content = "".join(f"<{tag}{attribute}>{text}</{tag}>" for attribute, text in cells)
            return f"<tr>{content}</tr>\n"

        header, *rows = self._format_cells(html.escape, "<b>{}</b>")
        body = "".join(format_row("td", row) for row in rows)
        return f"<table><thead>{format_row('th', header)}</thead><tbody>{body}</tbody></table>"

    def _get_numeric_flags(self) -> list[bool]:
        columns = range(len(self.header))
        return [any(isinstance(row[i], NumberCell) for row in self.rows) for i in columns]

    def _format_cells(self, escape: Callable[[str], str], best_template: str) -> list[list[str]]:
        def format_cell(cell: Cell) -> str:
            if isinstance(cell, NumberCell):
                return best_template.format(cell) if cell.best else str(cell)
            return escape(escape_unprintable(cell))

        return [[format_cell(cell) for cell in row] for row in (self.header, *self.rows)]

    def _format_padded_cells(
        self, escape: Callable[[str], str], best_template: str
    ) -> list[list[str]]:
        rows = self._format_cells(escape, best_template)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        justifiers = [
            str.rjust if is_numeric else str.ljust for is_numeric in self._get_numeric_flags()
        ]
        return [
            [
                justify(text, width)
                for text, justify, width in zip(row, justifiers, widths, strict=True)
            ]
            for row in rows
        ]
