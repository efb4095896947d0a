"""Writes report.tex, the table of results for a paper."""

import re
from typing import Any

from .tables import results, results_caption

_ESCAPES = {character: "\\" + character for character in "{}_%&#$"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}


def escaped(text: str) -> str:
    """LaTeX that prints this text exactly as it is."""
    text = " ".join(text.split()).translate(str.maketrans(_ESCAPES))
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # "--" and ",," would each become one character


def _row(cells: list[str]) -> str:
    name, settings, *numbers = map(escaped, cells)
    # Without the braces, a name that starts with "*" or "[" would be read as part of the line before it.
    return " & ".join([f"{{{name}}}", rf"\raggedright {settings}", *numbers]) + r" \\"


def latex(report: dict[str, Any]) -> str:
    header, *rows = results(report)
    lines = [
        r"% Put \usepackage{booktabs,graphicx} in your preamble, and \input{report.tex} where the table belongs.",
        r"% Names in Chinese or other scripts need a font for them, such as \usepackage{ctex} with XeLaTeX.",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escaped(results_caption(report))}}}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{lp{{5cm}}{'r' * (len(header) - 2)}}}",
        r"\toprule",
        _row(header),
        r"\midrule",
        *map(_row, rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
