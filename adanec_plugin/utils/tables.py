"""Table output for terminals, LaTeX and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
# The LaTeX commands for the best and the second best score.
RANK_FORMATS = {0: r"\textbf{{{}}}", 1: r"\underline{{{}}}"}


def escape_control_codes(text: str) -> str:
    """Replaces control codes and surrogates with "?", so that a file name cannot inject terminal commands."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def escape_latex(text: str) -> str:
    """Returns LaTeX that typesets `text` literally."""
    return escape_control_codes(text).translate(str.maketrans(LATEX_ESCAPES))


@dataclass
class Table:
    """A table of strings. The first column is left-aligned, and the others are right-aligned."""

    title: str
    header: list[str]
    rows: list[list[str]]
    # (Row index, column index, index among the cell's scores, which slashes separate) -> rank, from 0.
    ranks: dict[tuple[int, int, int], int] = field(default_factory=dict)

    def print_table(self) -> None:
        """Prints the table on stdout, with a width of 240 if that is not a terminal."""
        table = RichTable(
            box=box.SIMPLE_HEAD, title=Text(escape_control_codes(self.title)), title_justify="left"
        )
        for index, name in enumerate(self.header):
            table.add_column(
                Text(escape_control_codes(name)), justify="right" if index else "left", overflow="fold"
            )
        for row in self.rows:
            table.add_row(*(Text(escape_control_codes(cell)) for cell in row))
        console = Console()
        if not console.is_terminal:
            console = Console(width=240)
        console.print(table)

    def format_latex_row(self, row_index: int, cells: Sequence[str]) -> str:
        """Returns `cells` as one row of a tabular, with the best and second best scores marked."""
        latex_cells = (
            "/".join(
                RANK_FORMATS.get(self.ranks.get((row_index, column_index, index), -1), "{}").format(
                    escape_latex(text)
                )
                for index, text in enumerate(cell.split("/"))
            )
            for column_index, cell in enumerate(cells)
        )
        return " & ".join(latex_cells) + r" \\"

    def format_latex(self) -> str:
        """Returns the table as a booktabs tabular, with the title in a comment."""
        column_alignments = "l" + "r" * (len(self.header) - 1)
        lines = [
            f"% {escape_control_codes(self.title)}",
            rf"\begin{{tabular}}{{{column_alignments}}}",
            r"\toprule",
            self.format_latex_row(-1, self.header),
            r"\midrule",
            *starmap(self.format_latex_row, enumerate(self.rows)),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Returns `rows` as CSV. A string that a spreadsheet would run as a formula gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer).writerows([escape_formula(cell) for cell in row] for row in rows)
    return buffer.getvalue()
