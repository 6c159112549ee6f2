"""A study's findings and their limits, as plain sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from lowkey.studies.plan import Study

ArmResult = Mapping[str, Any]  # an entry of `arms` in results.json

# What a significant fall and a significant rise are called.
_OTHER_FINDINGS = {
    "uncalibrated_ece": (
        "better calibrated before the temperature",
        "worse calibrated before the temperature",
    ),
    "ece": ("better calibrated in the end", "worse calibrated in the end"),
    "seconds": ("faster", "slower"),
}


def is_baseline(arm: ArmResult) -> bool:
    return bool(arm["name"] == arm["baseline"])


def has_temperature(arm: ArmResult) -> bool:
    return "val_accuracy" in arm["metrics"]


def label(arm: ArmResult) -> str:
    return f"{arm['group']}: {arm['name']}" if arm["group"] else str(arm["name"])


def verdicts(arms: Sequence[ArmResult]) -> list[str]:
    """A sentence or two for each arm that has a finished pair."""
    return [
        _accuracy_verdict(arm) + _other_findings(arm)
        for arm in arms
        if arm["metrics"].get("accuracy", {}).get("difference") is not None
    ]


def _accuracy_verdict(arm: ArmResult) -> str:
    cell, baseline = arm["metrics"]["accuracy"], arm["baseline"]
    points = 100 * cell["difference"]
    against = f"{label(arm)} is {points:+.2f} points in accuracy against {baseline}"
    if cell["low"] is None:
        return f"{against}. One seed gives no interval, so this may be noise."
    low, high = 100 * cell["low"], 100 * cell["high"]
    if not cell["significant"]:
        return f"{against}, which is within noise: it would take {(high - low) / 2:.2f} to show."
    least, most = sorted((abs(low), abs(high)))
    return (
        f"{label(arm)} is {abs(points):.2f} points {'more' if points > 0 else 'less'} accurate "
        f"than {baseline} (between {least:.2f} and {most:.2f})."
    )


def _other_findings(arm: ArmResult) -> str:
    findings = [
        phrases[arm["metrics"][metric]["difference"] > 0]
        for metric, phrases in _OTHER_FINDINGS.items()
        if arm["metrics"][metric]["significant"] and (metric != "ece" or has_temperature(arm))
    ]
    return f" It is {' and '.join(findings)}." if findings else ""


def caveats(arms: Sequence[ArmResult], study: Study) -> list[str]:
    """What a reader must know to read the tables rightly."""
    notes = []
    on_validation = list(dict.fromkeys(arm["group"] for arm in arms if arm["split"] == "val"))
    if on_validation:
        where = f" in {', '.join(on_validation)}" if any(on_validation) else ""
        notes.append(
            f"There is no test split{where}, so the scores are on validation. Those images also "
            "fitted the temperature and made every choice, so the scores are a little optimistic, "
            "and any label noise is in their labels."
        )
    if any(arm["seeds"] and not has_temperature(arm) for arm in arms):
        notes.append("Runs without validation fit no temperature.")
    if any("best_epoch_accuracy" in arm["metrics"] for arm in arms):
        notes.append(
            "The best-epoch figure is the best test score seen in training. It selects on the "
            "test split, so differences and intervals do not use it."
        )
    for arm in arms:
        if arm["seeds"] and len(arm["paired_seeds"]) < len(study.seeds):
            notes.append(
                f"{label(arm)} finished {len(arm['seeds'])} of {len(study.seeds)} seeds"
                + (
                    "."
                    if is_baseline(arm)
                    else f", of which {len(arm['paired_seeds'])} are paired."
                )
            )
    tested = sum(arm["metrics"].get("accuracy", {}).get("low") is not None for arm in arms)
    if tested:
        holm = f", with Holm's correction for {tested} comparisons" if tested > 1 else ""
        notes.append(
            f"The 95% intervals are paired over {len(study.seeds)} seeds and cover the sampling "
            f"of images too{holm}. Where a difference is within noise, ± gives the smallest "
            "that would show."
        )
    return notes
