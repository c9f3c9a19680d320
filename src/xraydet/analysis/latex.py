"""Tables in LaTeX, as fragments that need no package, and a document with all of a report's tables and figures."""

import math
import re
from collections.abc import Mapping, Sequence

from xraydet.analysis.tables import TICK, Column, FormattedCell, FormattedRow, Table

MAX_TABULAR_CHARACTERS = 160  # A wider table would be scaled to less than 6 pt on a page, and is split instead.
MAX_TABULAR_ROWS = 50  # A tabular cannot continue on the next page.

GREEK_COMMANDS = "alpha beta gamma delta epsilon zeta eta theta lambda mu pi rho sigma tau phi psi omega Delta"
ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθλμπρστφψωΔ", GREEK_COMMANDS.split(), strict=True)}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        '"': r"{\fontencoding{T1}\selectfont\textquotedbl}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these two would be parsed as arguments of the preceding line break.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "†": r"$\dagger$",
        TICK: r"\checkmark{}",
    }
)

# pdfLaTeX stops at a character for which no package has defined `u8:<character>`. This prints its code point instead.
UNICODE_COMMAND = (
    r"\providecommand{\xraydetchar}[2]{\ifdefined\Umathchar#1\else"
    r"\ifcsname u8:\detokenize{#1}\endcsname{\fontencoding{T1}\selectfont#1}\else{[}U+#2]\fi\fi}%"
)
TABLE_PREAMBLE = r"""% \input this file in a table. It uses graphicx, booktabs and amssymb if they are loaded.
\begingroup
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}%
\providecommand{\checkmark}{$\surd$}\providecommand{\resizebox}[3]{#3}%
\small\setlength{\tabcolsep}{4pt}%"""
DOCUMENT_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=17mm]{geometry}
\usepackage{amssymb,booktabs,graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{4pt}
\raggedright"""


def escape_latex(text: str) -> str:
    """Return `text` as one line of LaTeX that prints it literally. It may use the command of UNICODE_COMMAND."""

    def escape_character(character: str) -> str:
        if not character.isprintable():
            return f"{{[}}U+{ord(character):04X}]"
        if character.isascii() or character in ESCAPES:
            return ESCAPES.get(character, character)
        return rf"\xraydetchar{{{character}}}{{{ord(character):04X}}}"

    escaped_text = "".join(map(escape_character, " ".join(text.split())))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped_text)  # These pairs would be ligatures.


def format_latex_table(table: Table) -> str:
    """Return `table` and its footnotes, scaled down to the line width. A very wide or long one has several parts."""
    headers = [FormattedCell(header) for header in table.format_headers()]
    sections = table.format_sections()
    lines = [TABLE_PREAMBLE, UNICODE_COMMAND]
    for column_indices in _split_columns(table, [headers, *(row for section in sections for row in section)]):
        for part_sections in _split_sections(sections):
            lines += _format_tabular(table, [[headers], *part_sections], column_indices)
    if footnotes := table.format_footnotes():
        text = " ".join(f"{_format_mark(mark)}{escape_latex(footnote)}" for mark, footnote in footnotes)
        lines.append(rf"\noindent\parbox{{\linewidth}}{{\footnotesize {text}}}\par")
    return "\n".join([*lines, r"\endgroup", ""])


def format_latex_document(notes: Sequence[str], tables: Sequence[Table], figures: Mapping[str, str]) -> str:
    """Return a document that includes the `.tex` file of each table, and the PDF file of each (stem, title) figure."""
    lines = [DOCUMENT_PREAMBLE, UNICODE_COMMAND, r"\begin{document}", r"\section*{Report}"]
    lines += [rf"{escape_latex(note)}\par" for note in notes]
    for table in tables:
        lines += [rf"\subsection*{{{escape_latex(table.title)}}}", rf"\input{{{table.name}.tex}}"]
    if figures:
        lines.append(r"\subsection*{Figures}")
    for stem, title in figures.items():
        lines += [
            r"\begin{minipage}[t]{0.49\linewidth}\centering\vspace{0pt}",
            rf"\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{{{stem}.pdf}}\par",
            rf"{{\small {escape_latex(title)}\par}}\bigskip",
            r"\end{minipage}",
        ]
    return "\n".join([*lines, r"\end{document}", ""])


def _split_columns(table: Table, rows: Sequence[FormattedRow]) -> list[list[int]]:
    """Return the column indices of each part of `table`. All have the key columns, and about the same width."""
    widths = [
        2 + max(len(line) for cell in cells for line in _split_lines(cell.text, column))
        for column, *cells in zip(table.columns, *rows, strict=True)
    ]
    key_indices = [index for index, column in enumerate(table.columns) if column.is_key]
    value_indices = [index for index, column in enumerate(table.columns) if not column.is_key]
    key_width = sum(widths[index] for index in key_indices)
    available_width = max(MAX_TABULAR_CHARACTERS - key_width, MAX_TABULAR_CHARACTERS // 2)
    part_count = math.ceil((sum(widths) - key_width) / available_width)
    parts: dict[int, list[int]] = {}
    offset = 0
    for index in value_indices:
        part_index = int((offset + widths[index] / 2) * part_count / (sum(widths) - key_width))
        parts.setdefault(part_index, []).append(index)
        offset += widths[index]
    return [sorted(key_indices + indices) for indices in parts.values()]


def _split_sections(sections: Sequence[list[FormattedRow]]) -> list[list[list[FormattedRow]]]:
    """Return the sections of each part, with at most MAX_TABULAR_ROWS rows. Only a longer section is divided."""
    parts: list[list[list[FormattedRow]]] = [[]]
    for section in sections:
        for start in range(0, len(section), MAX_TABULAR_ROWS):
            rows = section[start : start + MAX_TABULAR_ROWS]
            if sum(map(len, parts[-1])) + len(rows) > MAX_TABULAR_ROWS:
                parts.append([])
            parts[-1].append(rows)
    return parts


def _format_tabular(table: Table, sections: Sequence[list[FormattedRow]], column_indices: Sequence[int]) -> list[str]:
    alignments = "".join("l" if table.columns[index].is_key else "c" for index in column_indices)
    lines = [r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines.append(rf"\begin{{tabular}}{{{alignments}}}")
    for section_index, section in enumerate(sections):
        lines.append(r"\midrule" if section_index else r"\toprule")
        for row in section:
            lines.append(
                " & ".join(_format_cell(row[index], table.columns[index]) for index in column_indices) + r" \\"
            )
    return [*lines, r"\bottomrule", r"\end{tabular}}\par\smallskip"]


def _split_lines(text: str, column: Column) -> Sequence[str]:
    """Move a final unit or interval in parentheses to a second line, unless `column` is a key."""
    match = None if column.is_key else re.fullmatch(r"(.+?) (\(.+\)(?: †)?)", text)
    return match.groups() if match else [text]


def _format_cell(cell: FormattedCell, column: Column) -> str:
    text, *details = (
        re.sub(r"(?<![^ (])-(?=\d)", "$-$", escape_latex(line)) for line in _split_lines(cell.text, column)
    )
    if details:
        text = rf"\begin{{tabular}}{{@{{}}c@{{}}}}{text}\\[-2pt]{{\scriptsize {details[0]}}}\end{{tabular}}"
    if cell.is_best:
        return rf"\textbf{{{text}}}"
    return rf"\textit{{{text}}}{_format_mark(cell.mark)}" if cell.is_quoted and text else text


def _format_mark(mark: str) -> str:
    return rf"\textsuperscript{{{mark}}}" if mark else ""
