"""Writes a table as CSV, and formatted as Markdown, HTML and ASCII LaTeX for any TeX engine."""

import math
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyascii import anyascii

from nnunet_sunetpp.report.tables import write_csv
from nnunet_sunetpp.utils.atomic import write_text

_LETTERS = {"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O"}
_LETTERS |= {"ł": "l", "Ł": "L", "\N{LATIN SMALL LETTER DOTLESS I}": "i"}
_MATHS = {"±": "pm", "×": "times", "≤": "leq", "≥": "geq", "µ": "mu"}
_MATHS |= {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_MATHS |= {letter: _MATHS[letter.lower()].capitalize() for letter in "ΓΔΘΛΞΠΣΦΨΩ"}
_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {letter: f"{{\\{name}}}" for letter, name in _LETTERS.items()}
    | {symbol: f"$\\{name}$" for symbol, name in _MATHS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "–": "--",
    }
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
# A single Greek letter is a symbol, as in "β cells". Several are a word.
_GREEK_WORD = re.compile(r"[\u0370-\u03ff\u1f00-\u1fff]{2,}")


def escape_latex(text: str) -> str:
    r"""
    >>> print(escape_latex("Läsion, β, ήπαρ, печень, 肝脏"))
    L\"{a}sion, $\beta$, ipar, pechen', GanZang
    """
    text = _GREEK_WORD.sub(lambda word: anyascii(word[0]), unicodedata.normalize("NFC", text))
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    """Return the ASCII LaTeX for ``character``.

    Scripts other than Latin are transliterated, since a journal's template may lack their fonts.
    """
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isascii():
        return character if character.isprintable() else " "
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return "".join(map(_escape_character, anyascii(character)))


# The number of columns after the first that fit a laptop screen and A4 paper
_MAX_COLUMN_COUNT, _MAX_TEXT_COLUMN_COUNT = 11, 6


class _CellFormatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        return "–" if is_missing else " ".join(format(value, format_spec).split())


@dataclass
class Table:
    """``columns`` maps each heading to a format string over a row's fields.

    ``csv_rows`` are for a CSV file that has other rows than the printed forms.
    """

    key: str
    title: str
    columns: Mapping[str, str]
    rows: Sequence[Mapping[str, Any]]
    note: str
    text_columns: int = 1
    csv_rows: Sequence[Mapping[str, Any]] = ()

    def format_cells(self) -> list[list[str]]:
        formats, formatter = self.columns.values(), _CellFormatter()
        return [[formatter.vformat(template, (), row) for template in formats] for row in self.rows]

    def split_into_sections(self) -> list["Table"]:
        """Split a wide table into several for HTML. Each repeats the first column."""
        first, *others = self.columns.items()
        max_columns = (
            _MAX_TEXT_COLUMN_COUNT
            if self.text_columns > _MAX_TEXT_COLUMN_COUNT
            else _MAX_COLUMN_COUNT
        )
        if len(others) <= max_columns:
            return [self]
        step = math.ceil(len(others) / math.ceil(len(others) / max_columns))
        return [
            replace(
                self,
                columns=dict([first, *others[start : start + step]]),
                text_columns=max(1, self.text_columns - start),
            )
            for start in range(0, len(others), step)
        ]

    def write(self, output_directory: Path, problems: Sequence[str] = ()) -> None:
        """Write CSV, Markdown and LaTeX files. Each includes ``problems``, as it is used alone."""
        output_directory.mkdir(parents=True, exist_ok=True)
        csv, markdown, latex = (
            output_directory / f"{self.key}.{file_extension}"
            for file_extension in ("csv", "md", "tex")
        )
        unfair = f"Not a fair comparison: {' '.join(problems)} " if problems else ""
        warning = {"warning": unfair.strip()} if unfair else {}
        rows = [{**row, **warning} for row in self.csv_rows or self.rows]
        write_csv(csv, list(rows[0]), (list(row.values()) for row in rows), encoding="utf-8")
        write_text(markdown, self._as_markdown(unfair + self.note))
        write_text(latex, self._as_latex(unfair + self.note))

    def _as_markdown(self, note: str) -> str:
        header, *body = (
            [_escape_markdown(c) for c in row] for row in [self.columns, *self.format_cells()]
        )
        rule = ["---" if k < self.text_columns else "---:" for k in range(len(header))]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
        return "\n".join(
            [f"**{_escape_markdown(self.title)}**", "", *lines, "", _escape_markdown(note), ""]
        )

    def _as_latex(self, note: str) -> str:
        rows = [self.columns, *self.format_cells()]
        header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
        alignment = "l" * self.text_columns + "r" * (len(self.columns) - self.text_columns)
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table*}",
            r"\centering\footnotesize",
            rf"\caption{{{escape_latex(self.title)}. {escape_latex(note)}}}",
            # Shrunk only if it is wider than the page
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)
