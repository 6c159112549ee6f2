"""Weights, active units and features, from the evidence that each run saved."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from lowkey.console import counted
from lowkey.report.blocks import Block, Chart, LeftOut
from lowkey.report.canvas import WIDTH, canvas, class_labels, series, whole_numbers
from lowkey.report.reading import NO_HELD_OUT, ShownRun, legend_of

LAYERS = {
    "early": "Early convolution",
    "middle": "Middle convolution",
    "last": "Last convolution",
    "classifier": "Classifier",
}
MAX_BARS = 16  # along each side
NOT_RECORDED = "The run's folder does not record them."


def internal_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    yield from _weight_blocks(shown_runs)
    for key, title, draw in (
        ("active_units", "Active units", _units),
        ("features", "Features", _plane),
    ):
        for shown_run in shown_runs:
            missing = NOT_RECORDED if shown_run.held_out else NO_HELD_OUT
            found = shown_run.exhibits.get(key, missing)
            if isinstance(found, str):
                yield LeftOut(shown_run.titled(title), found)
            else:
                yield draw(shown_run, found)


def _weight_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    recorded = []
    for shown_run in shown_runs:
        layers = shown_run.exhibits.get("weights", NOT_RECORDED)
        if isinstance(layers, str):
            yield LeftOut(shown_run.titled("Weights"), layers)
            continue
        recorded.append((shown_run, layers))
        if "early" not in layers:
            reason = "The model is not built of convolutions."
            yield LeftOut(shown_run.titled("Weights of convolutions"), reason)
    for role in LAYERS:
        if runs := [(shown_run, layers[role]) for shown_run, layers in recorded if role in layers]:
            yield _weights(role, runs)


def _weights(role: str, runs: Sequence[tuple[ShownRun, dict[str, Any]]]) -> Chart:
    figure, axes = canvas("Weight", "Density", legend_of([shown_run for shown_run, _ in runs]))
    for shown_run, histogram in runs:
        edges, counts = np.array(histogram["edges"]), np.array(histogram["counts"])
        density = counts / counts.sum() / np.diff(edges)
        axes.stairs(
            density, edges, color=shown_run.style["color"], fill=shown_run.alone, linewidth=1.3
        )
        if not shown_run.alone:
            peak = density.argmax()
            axes.plot(edges[peak : peak + 2].mean(), density[peak], **shown_run.style)
    spreads, largest = (", ".join(f"{h[key]:.3g}" for _, h in runs) for key in ("std", "largest"))
    layers = ", ".join(dict.fromkeys(histogram["layer"] for _, histogram in runs))
    caption = f"Layer {layers}. Standard deviation: {spreads}. Largest magnitude: {largest}."
    return Chart(f"weights-{role}", f"Weights: {LAYERS[role].lower()}", caption, figure)


def _units(shown_run: ShownRun, units: dict[str, Any]) -> Chart:
    counts, channels = torch.tensor(units["counts"]), units["channels"]
    height, width = counts.shape
    rows, columns = min(height, MAX_BARS), min(width, MAX_BARS)
    bars = torch.nn.functional.adaptive_avg_pool2d(counts[None], (rows, columns)).flatten().numpy()
    dy, dx = height / rows, width / columns
    y, x = np.indices((rows, columns)).reshape(2, -1)
    figure = Figure((WIDTH, 3.2))
    axes: Any = figure.add_axes((0, 0.08, 0.92, 0.95), projection="3d")
    colour = shown_run.style["color"]
    axes.bar3d(0.6 + x * dx, 0.6 + y * dy, 0, 0.8 * dx, 0.8 * dy, bars, color=colour)
    axes.set(xlabel="Column", ylabel="Row", zlabel="Active channels", zlim=(0, channels))
    for axis in (axes.xaxis, axes.yaxis, axes.zaxis):
        axis.set_major_locator(whole_numbers(4))
        axis.set_pane_color("white")
    active, total = float(counts.sum()), channels * height * width
    caption = (
        f"{active:,.0f} of the last feature map's {total:,} units are above 0 "
        f"({active / total:.0%}), averaged over {counted(units['images'], 'image')}."
    )
    return Chart(shown_run.named("active-units"), shown_run.titled("Active units"), caption, figure)


def _plane(shown_run: ShownRun, plane: dict[str, Any]) -> Chart:
    points, labels = np.array(plane["points"]), np.array(plane["labels"])
    classes, flat = np.unique(labels), points.shape[1] == 1
    styles = [{**series(index), "linestyle": ""} for index in range(len(classes))]
    legend = list(zip(class_labels(shown_run.classes, classes.tolist(), 1.5), styles, strict=True))
    axis = "Projected axis" if plane["projected"] else "Unit"
    figure, axes = canvas(f"{axis} 1", "Images" if flat else f"{axis} 2", legend)
    for label, style in zip(classes, styles, strict=True):
        own = points[labels == label]
        if flat:
            counts, edges = np.histogram(own, 30, (points.min(), points.max()))
            axes.stairs(counts, edges, color=style["color"], fill=True, alpha=0.6)
            axes.yaxis.set_major_locator(whole_numbers())
        else:
            axes.plot(*own.T, markersize=3.5, markeredgewidth=0, alpha=0.8, **style)
            axes.set_aspect("equal", "datalim")
    source = "The two-unit layer's outputs"
    if plane["projected"]:
        source = "A projection of the features that the classifier reads,"
    caption = (
        f"{source} for {counted(len(points), 'held-out image')} of {len(classes)} classes. "
        f"Spread within a class: {plane['within']:.3g}. "
        f"Distance between classes: {plane['between']:.3g}."
    )
    title = "Features, projected" if plane["projected"] else "Two-unit features"
    return Chart(shown_run.named("features"), shown_run.titled(title), caption, figure)
