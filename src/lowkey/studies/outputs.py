"""A study's results in the terminal, and as JSON, CSV, Markdown and LaTeX."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowkey import console
from lowkey.files import write_csv, write_json, write_text

Results = Mapping[str, Any]

_FIGURES = ("mean", "std", "min", "max", "difference", "low", "high", "p", "significant")
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    # Braces keep a row's first character from being read as part of the line break before it.
    **{char: f"{{{char}}}" for char in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "±": r"$\pm$",
}


def save_results(results: Results, folder: Path) -> None:
    write_json(folder / "results.json", results)
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    write_text(folder / "results.csv", "\ufeff" + to_csv(results))
    write_text(folder / "results.md", to_markdown(results))
    write_text(folder / "results.tex", to_latex(results))


def show_results(results: Results) -> None:
    console.say(results["title"])
    if results["reduced"]:
        console.say(results["reduced"])
    for table in results["tables"]:
        console.say(f"\n{_caption(table, results)}")
        console.say_table(table["header"], table["rows"])
    for sentences in (results["verdicts"], results["notes"]):
        if sentences:
            console.say("\n" + "\n".join(sentences))


def to_csv(results: Results) -> str:
    """A line for each arm and metric, at full precision. Accuracy and ECE are fractions."""
    header = ["row", "arm", "baseline", "split", "seeds", "metric", *_FIGURES]
    rows = [
        [arm["group"], arm["name"], arm["baseline"], arm["split"], len(arm["seeds"]), metric]
        + [cell.get(figure) for figure in _FIGURES]
        + [_published_value(arm["published"] or {}, metric), results["reduced"]]
        for arm in results["arms"]
        for metric, cell in (arm["metrics"] or {"accuracy": {}}).items()
    ]
    text = io.StringIO()
    write_csv(text, [*header, "published", "reduced"], rows)
    return text.getvalue()


def to_markdown(results: Results) -> str:
    blocks = [f"# {_markdown(results['title'])}"]
    if results["reduced"]:
        blocks.append(f"**{_markdown(results['reduced'])}**")
    for table in results["tables"]:
        header, *rows = ([*map(_markdown, row)] for row in [table["header"], *table["rows"]])
        lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
        blocks += [f"## {_markdown(_caption(table, results))}", "\n".join(lines)]
    blocks += map(_markdown, [*results["verdicts"], *results["notes"]])
    return "\n\n".join(blocks) + "\n"


def to_latex(results: Results) -> str:
    """Tables to `\\input`, which need no package."""
    blocks = []
    for table in results["tables"]:
        header, *rows = (
            " & ".join(map(_latex, row)) + r" \\" for row in [table["header"], *table["rows"]]
        )
        caption = f"{results['title']}. {table['title']}. {results['reduced'] or ''}".strip()
        lines = [
            r"\begin{table}[ht]\centering\footnotesize",
            rf"\caption{{{_latex(caption)}}}",
            rf"\begin{{tabular}}{{{'l' * len(table['header'])}}}",
            *(r"\hline", header, r"\hline", *rows, r"\hline"),
            r"\end{tabular}",
            r"\end{table}",
        ]
        blocks.append("\n".join(lines))
    blocks += map(_latex, [*results["verdicts"], *results["notes"]])
    return "\n\n".join(blocks) + "\n"


def _caption(table: Mapping[str, Any], results: Results) -> str:
    return f"{table['title']}{' (reduced)' if results['reduced'] else ''}"


def _published_value(numbers: Mapping[str, float], metric: str) -> float | None:
    """The paper's figure in the unit of our metric."""
    if metric == "active_units":
        return numbers.get(metric)
    if metric not in ("accuracy", "best_epoch_accuracy", "top5_accuracy"):
        return None
    prefix = "top5_" if metric == "top5_accuracy" else ""
    if f"{prefix}error" in numbers:
        return round(1 - numbers[f"{prefix}error"] / 100, 6)
    percent = numbers.get(f"{prefix}accuracy")
    return None if percent is None else round(percent / 100, 6)


def _one_line(text: str) -> str:
    return console.printable(" ".join(text.split()))


def _markdown(text: str) -> str:
    special = r"[\\`*_\[\]<>|&#~$@]|:(?=//)|(?<=www)\.|^[-+](?!\d)"
    escaped = re.sub(special, r"\\\g<0>", _one_line(text))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # or it would open a numbered list


def _latex(text: str) -> str:
    escaped = _one_line(text).translate(str.maketrans(_LATEX))
    return re.sub(r"-(?=-)", "-{}", re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped))
