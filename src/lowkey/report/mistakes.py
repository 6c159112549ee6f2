"""Which classes and which images a model gets wrong."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from matplotlib.colors import LogNorm

from lowkey.audit.metrics import ClassScores, class_scores, confusion_matrix
from lowkey.report.blocks import Block, Chart, Gallery, LeftOut, Table, Thumbnail
from lowkey.report.canvas import (
    INK,
    RIGHT,
    WIDTH,
    add_colour_scale,
    canvas,
    class_labels,
    margin_for,
    series,
)
from lowkey.report.privacy import shown_name
from lowkey.report.reading import NO_HELD_OUT, HeldOut, ShownRun, scored

NAMED_CLASSES = 12  # as many as a phone can show
OVERVIEW_CELLS = 100
PAGE_THUMBNAILS = 24


def mistake_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    tables = []
    for shown_run, held_out in scored(shown_runs):
        predicted, classes = held_out.scaled.predicted, len(shown_run.classes)
        scores = class_scores(predicted, held_out.labels, classes)
        weakest = scores.f1.nan_to_num(2).argsort(stable=True).tolist()
        yield _confusion(shown_run, held_out)
        if classes > NAMED_CLASSES:
            yield _overview(shown_run, held_out)
        yield _class_chart(shown_run, scores, weakest[:NAMED_CLASSES])
        tables.append(_class_table(shown_run, scores, weakest))
    yield from tables
    for shown_run in shown_runs:
        gallery = partial(_gallery, shown_run, PAGE_THUMBNAILS // (2 * len(shown_runs)))
        if shown_run.held_out:
            yield gallery("mistakes", "Most confident mistakes", "It made no mistake.")
        else:
            yield LeftOut(shown_run.titled("Confusion matrix, class scores, mistakes"), NO_HELD_OUT)
        yield gallery("suspects", "Likely wrong labels", "No label looks wrong.")
        if confusions := shown_run.summary.get("confusions"):
            yield Table(
                shown_run.titled("Classes that the labels confuse"),
                ["True class", "Labelled as", "Share of the class"],
                [[each["class"], each["label"], f"{each['share']:.0%}"] for each in confusions],
                "Estimated together with the temperature. A clearer rule for these may help most.",
            )


def _confusion(shown_run: ShownRun, held_out: HeldOut) -> Chart:
    classes = len(shown_run.classes)
    shown = list(range(classes))
    if classes > NAMED_CLASSES:
        confused = [index for pair, _ in held_out.confusions() for index in pair]
        shown = list(dict.fromkeys(confused + shown))[:NAMED_CLASSES]
    place = torch.full((classes,), len(shown))  # all other classes share one more row and column
    place[shown] = torch.arange(len(shown))
    counts = confusion_matrix(
        place[held_out.scaled.predicted], place[held_out.labels], len(shown) + 1
    )
    shares = (100 * counts / counts.sum(1, keepdim=True).clamp(1))[:-1, :-1].numpy()
    names = class_labels(shown_run.classes, shown, 1.05)
    margin = margin_for(names)
    side = min(3.0, WIDTH - margin - RIGHT)
    upright = margin - margin_for([""]) < 0.9 * side / len(shown)
    right, bottom = WIDTH - margin - side, 0.52 if upright else margin
    figure, axes = canvas(
        "Predicted", "Label", left=margin, right=right, bottom=bottom, height=side
    )
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=100, edgecolor="white", linewidth=0.5)
    size = 11 if len(shown) <= 6 else 7.5
    for (row, column), share in np.ndenumerate(shares):
        if share >= 0.5:
            colour = "white" if share > 60 else INK
            x, y = column + 0.5, row + 0.5
            axes.text(x, y, f"{share:.0f}", color=colour, size=size, ha="center", va="center")
    centres = np.arange(len(shown)) + 0.5
    axes.set_xticks(centres, names, rotation=0 if upright else 90)
    axes.set_yticks(centres, names)
    axes.tick_params(length=0, grid_alpha=0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    caption = "Where the images of each label went, in percent of the row."
    if len(shown) < classes:
        caption += f" These are the {len(shown)} most confused of {classes:,} classes."
    return Chart(
        shown_run.named("confusion"), shown_run.titled("Confusion matrix"), caption, figure
    )


def _overview(shown_run: ShownRun, held_out: HeldOut) -> Chart:
    block = math.ceil(len(shown_run.classes) / OVERVIEW_CELLS)
    side = math.ceil(len(shown_run.classes) / block)
    cells = confusion_matrix(
        held_out.scaled.predicted // block, held_out.labels // block, side
    ).numpy()
    figure, axes = canvas("Predicted class number", "Label's class number", right=0.95, height=2.5)
    end = block * side - 0.5
    norm = LogNorm(1, max(10, cells.max()))
    extent = (-0.5, end, end, -0.5)
    axes.imshow(cells, cmap="cividis_r", norm=norm, extent=extent, interpolation="none")
    axes.grid(False)
    add_colour_scale(figure, axes, "Images")
    caption = "All classes, numbered as in the table of class scores."
    if block > 1:
        caption += f" A cell sums {block} × {block} of them."
    title = shown_run.titled("The whole confusion matrix")
    return Chart(shown_run.named("confusion-overview"), title, caption, figure)


def _class_chart(shown_run: ShownRun, scores: ClassScores, shown: list[int]) -> Chart:
    names = class_labels(shown_run.classes, shown, 1.5)
    styles = [{**series(index), "linestyle": "", "markersize": 7 - 2 * index} for index in (0, 1)]
    legend = list(zip(["Recall", "Precision"], styles, strict=True))
    height = 0.5 + 0.22 * len(shown)
    figure, axes = canvas("Score (%)", "Class", legend, left=margin_for(names), height=height)
    for values, style in zip((scores.recall, scores.precision), styles, strict=True):
        axes.plot(100 * values[shown].numpy(), range(len(shown)), clip_on=False, **style)
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlim=(-4, 100), ylim=(len(shown) - 0.5, -0.5))
    caption = "Recall: how many of a class it finds. Precision: how often that answer is right."
    title = "Classes, weakest first" if len(shown) == len(scores.f1) else "The weakest classes"
    return Chart(shown_run.named("class-scores"), shown_run.titled(title), caption, figure)


def _class_table(shown_run: ShownRun, scores: ClassScores, order: list[int]) -> Table:
    images, *shares = (column.tolist() for column in scores)
    rows = [
        [
            shown_run.classes[index],
            str(index),
            f"{images[index]:,}",
            *("–" if math.isnan(share[index]) else f"{share[index]:.1%}" for share in shares),
        ]
        for index in order
    ]
    header = ["Class", "Number", "Images", "Precision", "Recall", "F1"]
    return Table(shown_run.titled("Scores of every class"), header, rows, folded=True)


def _gallery(
    shown_run: ShownRun, most: int, key: str, title: str, if_empty: str
) -> Gallery | LeftOut:
    title = shown_run.titled(title)
    exhibits = shown_run.exhibits.get(key, "The run's folder holds no such pictures.") or if_empty
    if isinstance(exhibits, str):
        return LeftOut(title, exhibits)
    thumbnails = []
    for exhibit in exhibits[:most]:
        label, predicted = (shown_run.classes[exhibit[role]] for role in ("label", "predicted"))
        sureness = f", {exhibit['confidence']:.0%}" if "confidence" in exhibit else ""
        lines = [f"Label: {label}", f"Model: {predicted}{sureness}"]
        thumbnails.append(Thumbnail(exhibit["jpeg"], shown_name(exhibit["name"]), lines))
    note = {
        "mistakes": "Held-out images, as the model saw them. Some may be the label's mistake.",
        "suspects": "The first rows of suspects.csv. Some will be hard images, rightly labelled.",
    }
    return Gallery(title, note[key], thumbnails, folded=not shown_run.alone)
