"""A study's arms: paired intervals, and sweeps of a setting."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from lowkey.report.blocks import Block, Chart, Finding, LeftOut, Table
from lowkey.report.canvas import COLOURS, GREY, INK, canvas, series, shorten
from lowkey.report.reading import arm_label

Arm = dict[str, Any]

OPENING_VERDICTS = 6
DIFFERENCES = {  # a metric's title, its axis, and the factor to the axis's unit
    "accuracy": ("Gain in accuracy", "Difference (points); right is better", 100),
    "ece": ("Change in calibration error", "Difference in ECE (points); left is better", 100),
    "seconds": ("Time saved or lost", "Difference (seconds); left is faster", 1),
}
SETTING_NAMES = {
    "data.per_class": "Training images a class",
    "loss.level": "Decay level c",
    "loss.output_decay": "Decay coefficient β",
}


def study_findings(results: dict[str, Any]) -> list[Finding]:
    verdicts = results["verdicts"][:OPENING_VERDICTS] or ["No two arms could be compared."]
    if len(results["verdicts"]) > OPENING_VERDICTS:
        verdicts.append("The rest are under Arms, below.")
    seeds = "Scores are means over seeds. The figures of single runs show each arm's first seed."
    findings = [Finding("What did the study find?", verdicts)]
    if calibration := _calibration_range(results["arms"]):
        findings.append(Finding("Can the models' confidence be trusted?", [calibration]))
    reading = "An interval that crosses zero leaves the question open; more seeds narrow it."
    return [*findings, Finding("What to keep in mind", [*results["notes"], seeds, reading])]


def _calibration_range(arms: Sequence[Arm]) -> str:
    errors = sorted(
        (100 * arm["metrics"]["ece"]["mean"], arm_label(arm)) for arm in _having(arms, "ece")
    )
    if len(errors) < 2:
        return ""
    (least, closest), (most, farthest) = errors[0], errors[-1]
    return (
        f"On the study's held-out labels, confidence misses accuracy by {least:.1f} points on "
        f"average for {closest}, the closest, and by {most:.1f} for {farthest}, the farthest."
    )


def study_blocks(results: dict[str, Any], prefix: str) -> Iterator[Block]:
    """`prefix` starts the name of each figure's file."""
    if more := results["verdicts"][OPENING_VERDICTS:]:
        yield Table("Further findings", ["Finding"], [[verdict] for verdict in more], folded=True)
    for table in results["tables"]:
        yield Table(table["title"], table["header"], table["rows"])
    if not (arms := _having(results["arms"], "accuracy")):
        return
    for key in results["sweep"]:
        yield from _sweeps(arms, key, prefix)
    rows = [(arm, *_percent(arm)) for arm in arms]
    caption = "The mean over seeds, and the range from the worst seed to the best."
    figure = _intervals(rows, "Accuracy (%)")
    yield Chart(f"{prefix}arms", "Accuracy of each arm", caption, figure)
    for metric, (title, xlabel, factor) in DIFFERENCES.items():
        paired = [(arm, arm["metrics"][metric]) for arm in _having(arms, metric, "low")]
        rows = [
            (arm, factor * d["difference"], factor * d["low"], factor * d["high"])
            for arm, d in paired
        ]
        if not rows:
            yield LeftOut(title, "No arm could be paired with its baseline over two seeds.")
            continue
        figure = _intervals(rows, xlabel)
        figure.axes[0].axvline(0, color=GREY, linewidth=1, zorder=1)
        caption = "Each arm less its baseline, paired by seed, with the 95% interval."
        yield Chart(f"{prefix}difference-{metric}", title, caption, figure)


def _having(arms: Sequence[Arm], metric: str, field: str = "mean") -> list[Arm]:
    return [arm for arm in arms if arm["metrics"].get(metric, {}).get(field) is not None]


def _percent(arm: Arm) -> tuple[float, float, float]:
    accuracy = arm["metrics"]["accuracy"]
    return 100 * accuracy["mean"], 100 * accuracy["min"], 100 * accuracy["max"]


def _intervals(rows: Sequence[tuple[Arm, float, float, float]], xlabel: str) -> Figure:
    """A line an arm. Its name stands above it, where a long one has the whole width."""
    figure, axes = canvas(xlabel, "Arm", left=0.35, right=0.3, height=0.1 + 0.42 * len(rows))
    backing = {"facecolor": "white", "linewidth": 0, "pad": 1}
    for row, (arm, centre, low, high) in enumerate(rows):
        colour = INK if arm["name"] == arm["baseline"] else COLOURS[0]
        axes.plot([low, centre, high], [row] * 3, "o-", color=colour, markevery=[1], markersize=6)
        name = shorten(arm_label(arm), 3.4)
        axes.text(0.02, row - 0.3, name, size=9, bbox=backing, transform=axes.get_yaxis_transform())
    axes.set(yticks=range(len(rows)), ylim=(len(rows) - 0.6, -0.75))
    axes.tick_params(left=False, labelleft=False)
    return figure


def _sweeps(arms: Sequence[Arm], key: str, prefix: str) -> Iterator[Chart]:
    """A panel for each group within which `key` varies, or else one panel across the groups."""
    swept = [arm for arm in arms if type(arm["settings"].get(key)) in (int, float)]
    name, setting = prefix + re.sub(r"\W", "-", f"sweep {key}"), SETTING_NAMES.get(key, key)
    groups: dict[str, dict[str, list[Arm]]] = defaultdict(lambda: defaultdict(list))
    for arm in swept:
        others = [f"{other}={value}" for other, value in arm["settings"].items() if other != key]
        groups[arm["group"]][", ".join(sorted(others))].append(arm)
    panels = {group: kept for group, lines in groups.items() if (kept := _lines(lines, key))}
    for number, (group, lines) in enumerate(panels.items(), 1):
        baseline = [arm for arm in arms if arm["group"] == group and arm["name"] == arm["baseline"]]
        title = f"{setting}: {group}" if len(panels) > 1 else setting
        yield _sweep(f"{name}-{number}", title, key, _briefly(lines), baseline)
    if not panels:
        across: dict[str, list[Arm]] = defaultdict(list)
        for arm in swept:
            across[arm["name"]].append(arm)
        if lines := _lines(across, key):
            yield _sweep(name, setting, key, lines, [])


def _lines(candidates: dict[str, list[Arm]], key: str) -> dict[str, list[Arm]]:
    """The candidates that have two values of `key` or more, each in order of it."""
    return {
        label: sorted(arms, key=lambda arm: arm["settings"][key])
        for label, arms in candidates.items()
        if len({arm["settings"][key] for arm in arms}) > 1
    }


def _briefly(lines: dict[str, list[Arm]]) -> dict[str, list[Arm]]:
    """Label lines by the settings that tell them apart."""
    shared = set.intersection(*(set(label.split(", ")) for label in lines))
    return {
        ", ".join(part for part in label.split(", ") if part not in shared) or "Each value": arms
        for label, arms in lines.items()
    }


def _sweep(
    name: str, title: str, key: str, lines: dict[str, list[Arm]], baselines: Sequence[Arm]
) -> Chart:
    values = sorted({arm["settings"][key] for arms in lines.values() for arm in arms})
    ticks = [f"{value:g}" for value in values]
    crowded = len(ticks) * (1 + max(map(len, ticks))) > 40
    dashed: dict[str, Any] = {"color": INK, "linestyle": "--", "linewidth": 1}
    legend = [(label, series(index)) for index, label in enumerate(lines)]
    legend += [(f"Baseline: {arm['name']}", dashed) for arm in baselines]
    figure, axes = canvas(
        SETTING_NAMES.get(key, key), "Accuracy (%)", legend, bottom=0.95 if crowded else 0.52
    )
    for index, arms in enumerate(lines.values()):
        x = [values.index(arm["settings"][key]) for arm in arms]
        mean, low, high = zip(*map(_percent, arms), strict=True)
        axes.plot(x, mean, **series(index))
        axes.fill_between(x, low, high, color=series(index)["color"], alpha=0.2, linewidth=0)
    for arm in baselines:
        axes.axhline(_percent(arm)[0], **dashed)
    axes.set_xticks(range(len(values)), ticks, rotation=90 if crowded else 0)
    caption = (
        "Mean accuracy, with a band from the worst seed to the best. Values are evenly spaced."
    )
    return Chart(name, title, caption, figure)
