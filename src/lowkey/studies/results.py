"""From a study's finished runs to the content of `results.json`."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lowkey.config.settings import Settings
from lowkey.errors import UsageError
from lowkey.runs.folder import Run
from lowkey.studies import wording
from lowkey.studies.measures import Measured, measure
from lowkey.studies.plan import FORMAT, Arm, Study, describe, differing, identify
from lowkey.studies.statistics import holm_intervals, paired_difference
from lowkey.studies.tables import make_tables

COMPARED = ("accuracy", "top5_accuracy", "ece", "temperature_ece", "uncalibrated_ece", "seconds")
_NO_COMPARISON = dict.fromkeys(("difference", "low", "high", "p", "significant"))

Runs = dict[int, Measured]  # by seed


@dataclass
class _Entry:
    """An arm, with the candidate that stands for it."""

    arm: Arm
    settings: Settings
    runs: Runs
    metrics: dict[str, dict[str, Any]]


class _NoPickError(UsageError):
    """Why validation cannot choose."""


def collect(study: Study, folder: Path, problems: Sequence[str] = ()) -> dict[str, Any]:
    """`problems` are sentences about the runs that did not finish."""
    numbering: dict[tuple[str, str], int] = {}
    finished: dict[str, Runs] = {}
    for (key, seed), job in study.schedule(folder).items():
        if (run := Run(job.folder)).finished:
            finished.setdefault(key, {})[seed] = measure(run, numbering)

    notes = [*problems, *study.notes]
    groups = {
        group: [_choose_candidate(arm, finished, notes) for arm in arms]
        for group, arms in study.groups().items()
    }
    _compare(list(groups.values()), notes)
    winners, picks = _winners(groups)
    varied = differing([settings for arm in study.arms for settings in arm.candidates])
    arms = [
        {
            "name": entry.arm.name,
            "group": group,
            "baseline": entries[0].arm.name,
            "settings": {key: entry.settings[key] for key in [*varied, *study.sweep]},
            "select": entry.settings["train.select"],
            "seeds": list(entry.runs),
            "paired_seeds": [seed for seed in entry.runs if seed in entries[0].runs],
            "split": next((each.split for each in entry.runs.values()), None),
            "runs": [each.run.path.relative_to(folder).as_posix() for each in entry.runs.values()],
            "published": entry.arm.published or None,
            "metrics": entry.metrics,
        }
        for group, entries in groups.items()
        for entry in entries
    ]
    return {
        "format": FORMAT,
        "name": study.name,
        "title": study.title,
        "reduced": study.reduced,
        "baseline": study.arms[0].name,
        "split": "val" if any(arm["split"] == "val" for arm in arms) else "test",
        "seeds": study.seeds,
        "sweep": study.sweep,
        "arms": arms,
        "winners": winners,
        "verdicts": wording.verdicts(arms) + picks,
        "notes": list(dict.fromkeys(notes + wording.caveats(arms, study))),
        "tables": make_tables(arms, study.paper_unit),
    }


def _choose_candidate(arm: Arm, finished: Mapping[str, Runs], notes: list[str]) -> _Entry:
    keys = differing(arm.candidates)
    candidates = {describe(settings, keys): settings for settings in arm.candidates}
    runs = {name: finished.get(identify(settings), {}) for name, settings in candidates.items()}
    chosen = next(iter(candidates))
    if len(candidates) > 1:
        try:
            chosen, scores = _best_on_validation(runs)
            notes.append(f"Validation chose {chosen} for {arm.label}, from {_listed(scores)}.")
        except _NoPickError as reason:
            notes.append(f"{arm.label} has no result: {reason}.")
            runs[chosen] = {}
    return _Entry(arm, candidates[chosen], runs[chosen], _summarise(runs[chosen]))


def _best_on_validation(contenders: Mapping[str, Runs]) -> tuple[str, dict[str, float]]:
    """The best name and every mean accuracy, over the seeds that all finished."""
    present = {name: runs for name, runs in contenders.items() if runs}
    seeds = set.intersection(*map(set, present.values())) if present else set()
    if not seeds:
        raise _NoPickError("no seed has finished in every contender")
    validated_on = [{runs[seed].validation for runs in present.values()} for seed in seeds]
    if any(None in kinds for kinds in validated_on):
        raise _NoPickError("there is no validation split, and the test split never chooses")
    if any(len(kinds) > 1 for kinds in validated_on):
        raise _NoPickError("the contenders were validated on different images or labels")
    scores = {
        name: statistics.fmean(runs[seed].figures["val_accuracy"].value for seed in seeds)
        for name, runs in present.items()
    }
    return max(scores, key=scores.__getitem__), scores


def _winners(groups: Mapping[str, list[_Entry]]) -> tuple[dict[str, str], list[str]]:
    winners, sentences = {}, []
    for group, entries in groups.items():
        contenders = {entry.arm.name: entry.runs for entry in entries if entry.runs}
        if len(contenders) < 2:
            continue
        try:
            best, scores = _best_on_validation(contenders)
        except _NoPickError as reason:
            sentences.append(f"No winner is picked: {reason}.")
            continue
        second = max((name for name in scores if name != best), key=scores.__getitem__)
        where = f" in {group}" if group else ""
        if math.isclose(scores[best], scores[second]):
            sentences.append(f"No winner is picked{where}: {best} and {second} tie on validation.")
            continue
        winners[group] = best
        sentences.append(
            f"Best on validation{where}: {best} ({scores[best]:.2%}; "
            f"next is {second}, {scores[second]:.2%})."
        )
    return winners, list(dict.fromkeys(sentences))


def _summarise(runs: Runs) -> dict[str, dict[str, Any]]:
    metrics = {}
    for name in next((each.figures for each in runs.values()), {}):
        values = [each.figures[name].value for each in runs.values() if name in each.figures]
        metrics[name] = {
            "mean": statistics.fmean(values),
            "std": statistics.stdev(values) if len(values) > 1 else None,
            "min": min(values),
            "max": max(values),
            **_NO_COMPARISON,
        }
    return metrics


def _compare(groups: list[list[_Entry]], notes: list[str]) -> None:
    """Fill in the differences. All of a study's comparisons of one metric are one Holm family."""
    for metric in COMPARED:
        cells, differences = [], []
        for baseline, *others in groups:
            for entry in others:
                seeds = [seed for seed in entry.runs if seed in baseline.runs]
                pairs = [(entry.runs[seed], baseline.runs[seed]) for seed in seeds]
                runs = [run for pair in pairs for run in pair]
                if not runs or any(metric not in run.figures for run in runs):
                    continue
                if metric == "seconds" and (reason := _why_times_differ(runs)):
                    notes.append(f"Times are not comparable: {reason}.")
                    continue
                figures = [(ours.figures[metric], base.figures[metric]) for ours, base in pairs]
                cell = entry.metrics[metric]
                cell["difference"] = statistics.fmean(a.value - b.value for a, b in figures)
                if len(figures) > 1:
                    cells.append(cell)
                    differences.append(paired_difference(figures))
        for cell, interval in zip(cells, holm_intervals(differences), strict=True):
            cell.update(asdict(interval))


def _why_times_differ(runs: list[Measured]) -> str | None:
    places = [place for run in runs for place in run.placements]
    if any(run.is_head for run in runs):
        return "the first head computes the frozen features, and the others reuse them"
    if any(place["shared"] for place in places):
        return "runs shared a processor (use --jobs 1 to time them)"
    if len({place["hardware"] for place in places}) > 1:
        return "runs had different machines or numbers of threads"
    return None


def _listed(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} ({score:.2%})" for name, score in scores.items())
