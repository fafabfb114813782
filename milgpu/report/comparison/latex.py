"""A comparison's tables in LaTeX, for a paper."""

import re
from pathlib import Path

from milgpu.report.comparison.findings import Comparison
from milgpu.report.comparison.outputs import PAIRED, SPREADS, method
from milgpu.report.run_files import write_text

SIDE_BY_SIDE = 2  # the most data sets for which a line has room for each interval beside its figure
ESCAPES = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[*"},  # after a row's end, they would be its argument
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def write_latex(path: Path, comparison: Comparison) -> None:
    """Write every table for LaTeX's packages booktabs and graphicx, with how to read it as its caption."""
    tables = [r"% Needs \usepackage{booktabs,graphicx}."]
    for metric in comparison.tables:
        tables.append(_table(_figures(comparison.rows(metric)), method(comparison), metric))
    for metric, kind, rows in comparison.spread_tables():
        tables.append(_table(_figures(rows), SPREADS[kind], f"{metric}_over_{kind}"))
    for metric in comparison.differences:
        tables.append(_table(_figures(comparison.difference_rows(metric)), PAIRED, f"{metric}_difference"))
    protocol = [[cell.translate(ESCAPES) for cell in row] for row in comparison.protocol_rows()]
    tables.append(_table(protocol, "How each figure was measured, and how long that took.", "protocol"))
    write_text(path, "\n\n".join(tables))


def _figures(rows: list[list[str]]) -> list[list[str]]:
    header = [cell.translate(ESCAPES) for cell in rows[0]]
    stacked = len(header) - 1 > SIDE_BY_SIDE
    body = [[name.translate(ESCAPES), *(_figure(cell, stacked) for cell in cells)] for name, *cells in rows[1:]]
    return [header, *body]


def _figure(cell: str, stacked: bool) -> str:
    """A cell such as "*0.912 (0.86 to 0.95)", with bold for its star. If `stacked`, the interval lies below."""
    if cell == "-":
        return "--"
    in_math = re.sub(r"e([-+]\d+)", lambda power: rf"{{\times}}10^{{{int(power[1])}}}", cell)
    value, *ends = in_math.replace("(", "").replace(")", "").replace(" to ", " ").split()
    shown = rf"$\mathbf{{{value[1:]}}}$" if value.startswith("*") else f"${value}$"
    if not ends:
        return shown
    if ends[0] == "±":
        return rf"{shown} {{\scriptsize $\pm {ends[1]}$}}"
    interval = rf"{{\scriptsize $[{', '.join(ends)}]$}}"
    if stacked:
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{shown}\\{interval}\end{{tabular}}"
    return f"{shown} {interval}"


def _table(rows: list[list[str]], caption: str, label: str) -> str:
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{caption.replace('A star marks', 'Bold marks').translate(ESCAPES)}}}",
        rf"\label{{tab:{label}}}",
        r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrinks a wide one
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)
