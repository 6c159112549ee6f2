"""A study's tables, as text that every output shares."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lowkey.studies.wording import ArmResult, has_temperature, is_baseline

NOT_PUBLISHED = "not published"

Table = dict[str, Any]  # title, header and rows


class _Metric(NamedTuple):
    title: str
    scale: float
    fall: str  # the reading of a significant fall
    rise: str


_METRICS = {
    "accuracy": _Metric("{split} accuracy, %", 100, "worse", "better"),
    "uncalibrated_ece": _Metric("{split} ECE before the temperature, %", 100, "better", "worse"),
    "temperature_ece": _Metric("{split} ECE after the temperature, %", 100, "better", "worse"),
    "ece": _Metric("{split} ECE after the curve too, %", 100, "better", "worse"),
    "seconds": _Metric("Training time, seconds", 1, "faster", "slower"),
}


def make_tables(arms: Sequence[ArmResult], paper_unit: str) -> list[Table]:
    splits = {arm["split"] for arm in arms} - {None}
    split = "Validation" if splits == {"val"} else "Held-out" if "val" in splits else "Test"
    tables = _beside_the_paper(arms, paper_unit) if paper_unit else []
    shown_if = {"temperature_ece": has_temperature, "ece": _has_curve}
    for name, metric in _METRICS.items():
        if name in shown_if and not any(map(shown_if[name], arms)):
            continue
        header = ["Mean ± sd", "Difference (95% CI)", "Reading"]
        rows = [_comparison(arm, name, metric) for arm in arms]
        tables.append(_table(metric.title.format(split=split), header, arms, rows))
    return tables


def _has_curve(arm: ArmResult) -> bool:
    figures = arm["metrics"]
    return "ece" in figures and figures["ece"]["mean"] != figures["temperature_ece"]["mean"]


def _comparison(arm: ArmResult, name: str, metric: _Metric) -> list[str]:
    cell = arm["metrics"].get(name)
    if cell is None:
        return ["", "", "no result"]
    mean = _mean(cell, metric.scale)
    if cell["difference"] is None:
        reading = "not comparable" if arm["paired_seeds"] else "no pair"
        return [mean, "", "baseline" if is_baseline(arm) else reading]
    difference = f"{cell['difference'] * metric.scale:+.2f}"
    if cell["low"] is None:
        return [mean, difference, "one seed, no interval"]
    low, high = cell["low"] * metric.scale, cell["high"] * metric.scale
    reading = metric.rise if low > 0 else metric.fall
    if not cell["significant"]:
        reading = f"within noise (±{(high - low) / 2:.2f})"
    return [mean, f"{difference} ({low:+.2f}, {high:+.2f})", reading]


def _beside_the_paper(arms: Sequence[ArmResult], unit: str) -> list[Table]:
    selected = any(arm["select"] == "best" for arm in arms)
    ours = "Ours, best on validation" if selected else "Ours, last epoch"
    columns = {"accuracy": ours}
    if any("best_epoch_accuracy" in arm["metrics"] for arm in arms):
        columns["best_epoch_accuracy"] = "Ours, best test epoch"

    def beside(title: str, key: str, columns: Mapping[str, str], scale: float = 100) -> Table:
        as_error = key.endswith("error")
        rows = [
            [_mean(arm["metrics"].get(name), scale, as_error) for name in columns]
            + [_published(arm["published"] or {}, key)]
            for arm in arms
        ]
        return _table(title, [*columns.values(), "Published"], arms, rows)

    tables = [beside(f"Top-1 {unit} beside the paper's, %", unit, columns)]
    published = {key for arm in arms for key in arm["published"] or {}}
    if "top5_error" in published:
        tables.append(beside("Top-5 error, %", "top5_error", {"top5_accuracy": ours}))
    if "active_units" in published:
        title = "Active units in the last feature map"
        tables.append(beside(title, "active_units", {"active_units": ours}, scale=1))
    return tables


def _mean(cell: Mapping[str, Any] | None, scale: float, as_error: bool = False) -> str:
    if cell is None:
        return ""
    mean = f"{(1 - cell['mean'] if as_error else cell['mean']) * scale:.2f}"
    return mean if cell["std"] is None else f"{mean} ± {cell['std'] * scale:.2f}"


def _published(numbers: Mapping[str, float], key: str) -> str:
    if key not in numbers:
        return NOT_PUBLISHED
    number = f"{numbers[key]:,}" if isinstance(numbers[key], int) else f"{numbers[key]:.2f}"
    spread = numbers.get("spread") if key in ("error", "accuracy") else None
    return number if spread is None else f"{number} ± {spread:.2f}"


def _table(
    title: str, header: list[str], arms: Sequence[ArmResult], rows: Sequence[list[str]]
) -> Table:
    keys = {"Row": "group", "Arm": "name"} if arms[0]["group"] else {"Arm": "name"}
    return {
        "title": title,
        "header": [*keys, *header],
        "rows": [
            [arm[key] for key in keys.values()] + row for arm, row in zip(arms, rows, strict=True)
        ],
    }
