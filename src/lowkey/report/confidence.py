"""Reliability diagrams, and accuracy against the share of images kept."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowkey.audit.curve import stored_calibration
from lowkey.audit.metrics import Outcomes, confidence_for, coverage, reliability
from lowkey.report.blocks import Block, Chart, LeftOut, Table
from lowkey.report.canvas import GREY, canvas, whole_numbers
from lowkey.report.reading import NO_HELD_OUT, HeldOut, ShownRun, legend_of, scored

BINS = 25
WANTED = (0.8, 0.9, 0.95, 0.98, 0.99)


class Threshold(NamedTuple):
    wanted: float
    confidence: float
    kept: float
    accuracy: float


def thresholds(shown_run: ShownRun, held_out: HeldOut) -> list[Threshold]:
    """For each accuracy that abstaining can reach, the confidence to abstain below."""
    found, val, result = [], shown_run.validation, held_out.scaled
    for wanted in WANTED:
        least = val and confidence_for(val.scaled.confidence, val.scaled.correct, wanted)
        if isinstance(least, float) and least and (kept := result.confidence >= least).any():
            shares = kept.double().mean(), result.correct[kept].double().mean()
            found.append(Threshold(wanted, least, *map(float, shares)))
    return found


def confidence_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    for shown_run in shown_runs:
        if not shown_run.held_out:
            yield LeftOut(shown_run.titled("Calibration"), NO_HELD_OUT)
    if not (runs := scored(shown_runs)):
        return
    raw = [(shown_run, held_out.raw) for shown_run, held_out in runs]
    scaled = [(shown_run, held_out.scaled) for shown_run, held_out in runs]
    yield _reliability(raw, "before", "The network's own softmax.")
    yield _reliability(scaled, "after", "What lowkey predict returns.")
    yield _coverage(scaled)
    for shown_run, held_out in runs:
        if found := thresholds(shown_run, held_out):
            yield Table(
                shown_run.titled("When to abstain"),
                ["Accuracy wanted", "--min-confidence", "Images kept", "Accuracy on them"],
                [
                    [f"{t.wanted:.0%}", f"{t.confidence:g}", f"{t.kept:.0%}", f"{t.accuracy:.1%}"]
                    for t in found
                ],
                f"Chosen on the validation images, and scored on the {held_out.name} images.",
            )
    rows = []
    for shown_run, held_out in runs:
        before, after = held_out.raw.score(), held_out.scaled.score()
        changes = [f"{before[key]:.3f} → {after[key]:.3f}" for key in ("ece", "nll", "brier")]
        temperature, curve = stored_calibration(shown_run.summary)
        exponent = f"{curve.exponent:.2f}" if curve else "–"
        rows.append([shown_run.label, f"{temperature:.3g}", exponent, *changes])
    yield Table(
        "Before → after calibration",
        ["Run", "Temperature", "Curve's exponent", "ECE", "NLL", "Brier score"],
        rows,
        "Lower is better. ECE is top-label, over 15 equal bins.",
    )


def _reliability(runs: Sequence[tuple[ShownRun, Outcomes]], when: str, meaning: str) -> Chart:
    legend = legend_of([shown_run for shown_run, _ in runs])
    figure, axes = canvas("", "Accuracy (%)", legend, bottom=1.25, height=2.1)
    counts = axes.inset_axes((0, -0.35, 1, 0.26), xlabel="Confidence (%)", ylabel="Images")
    axes.plot([0, 100], [0, 100], color=GREY, linewidth=1, linestyle="--")
    for shown_run, result in runs:
        bins = reliability(result.confidence, result.correct, BINS)
        filled = bins.counts > 0
        x, y = 100 * bins.confidence[filled].numpy(), 100 * bins.accuracy[filled].numpy()
        areas = 6 + 60 * (bins.counts[filled] / bins.counts.max()).sqrt().numpy()
        colour = shown_run.style["color"]
        axes.plot(x, y, color=colour, linewidth=0.8, alpha=0.5)
        axes.scatter(x, y, areas, linewidths=0, zorder=3, clip_on=False, **shown_run.style)
        edges = np.linspace(0, 100, BINS + 1)
        counts.stairs(bins.counts.numpy(), edges, color=colour, fill=shown_run.alone)
    axes.set(xlim=(0, 100), ylim=(0, 100))
    axes.tick_params(labelbottom=False)
    counts.set_xlim(0, 100)
    counts.yaxis.set_major_locator(whole_numbers(2, at_least=2))
    caption = f"{meaning} Points below the diagonal are too sure; larger ones hold more images."
    return Chart(f"reliability-{when}", f"Reliability {when} calibration", caption, figure)


def _coverage(runs: Sequence[tuple[ShownRun, Outcomes]]) -> Chart:
    legend = legend_of([shown_run for shown_run, _ in runs])
    figure, axes = canvas("Images kept (%)", "Accuracy on them (%)", legend, height=2.83)
    caption = "Answering only where the confidence is above a threshold, which rises to the left."
    for shown_run, result in runs:
        threshold, kept, accuracy = (v.numpy() for v in coverage(result.confidence, result.correct))
        # The first few images would swing the curve over the whole axis.
        drawn = np.unique(np.searchsorted(kept, np.linspace(0.05, 1, 191)))
        every = max(1, len(drawn) // 5)
        axes.plot(100 * kept[drawn], 100 * accuracy[drawn], markevery=every, **shown_run.style)
        if shown_run.alone:
            for level in (0.5, 0.9):
                if (last := int((threshold >= level).sum()) - 1) >= 0:
                    caption += f" At {level:.0%}, it keeps {kept[last]:.0%}"
                    caption += f" and scores {accuracy[last]:.1%}."
    axes.set_xlim(0, 102)
    axes.set_ylim(max(-1, min(axes.get_ylim()[0], 95)), 100.5)
    return Chart("coverage", "Accuracy against images kept", caption, figure)
