"""A table of text cells, and its Markdown and LaTeX."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tabulate import tabulate

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these would be arguments of the `\\` before it.
    "[": "{[}",
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}


@dataclass
class Table:
    """The first `text_column_count` columns are aligned left, and the others right."""

    header: list[str]
    rows: list[list[str]]
    text_column_count: int = 2

    def to_markdown(self) -> str:
        return self._format("pipe", lambda cell: re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell))

    def to_latex(self) -> str:
        # tabulate's own escaping leaves |, [ and ± as they are.
        return self._format("latex_raw", lambda cell: cell.translate(str.maketrans(_LATEX_ESCAPES)))

    def _format(self, table_format: str, escape: Callable[[str], str]) -> str:
        header, *rows = ([escape(" ".join(cell.split())) for cell in row] for row in (self.header, *self.rows))
        alignments = ["left" if index < self.text_column_count else "right" for index in range(len(header))]
        return tabulate(rows, header, table_format, disable_numparse=True, colalign=alignments if rows else None)
