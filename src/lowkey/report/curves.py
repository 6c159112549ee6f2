"""Training, epoch by epoch: errors, the size of the outputs, and depth."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lowkey.report.blocks import Block, Chart, LeftOut
from lowkey.report.canvas import GREY, INK, Legend, add_colour_scale, canvas, whole_numbers
from lowkey.report.reading import SPLIT_NAMES, ShownRun, legend_of

NO_EPOCHS = "A head on frozen features is fitted in one go, without epochs."
SOLID, DASHED = {"color": GREY}, {"color": GREY, "linestyle": "--"}
SELECTED: dict[str, Any] = {"marker": "o", "markersize": 10, "fillstyle": "none", "linestyle": ""}
TESTED: dict[str, Any] = {"marker": "*", "markersize": 12, "mec": INK, "mew": 0.6, "linestyle": ""}

Array = NDArray[np.float64]


def _history(shown_run: ShownRun, part: str, key: str) -> tuple[Array, Array]:
    lines = [line for line in shown_run.epochs if line.get(part)]
    return np.array([line["epoch"] for line in lines]), np.array(
        [line[part][key] for line in lines]
    )


def _with(shown_runs: Sequence[ShownRun], part: str) -> list[ShownRun]:
    return [
        shown_run for shown_run in shown_runs if any(line.get(part) for line in shown_run.epochs)
    ]


def _epoch_canvas(runs: Sequence[ShownRun], ylabel: str, extra: Legend = ()) -> tuple[Figure, Axes]:
    figure, axes = canvas("Epoch", ylabel, [*legend_of(runs), *extra])
    last = max(len(shown_run.epochs) for shown_run in runs)
    axes.set_xlim(min(0.7, 1 - 0.03 * last), last + max(0.3, 0.04 * last))
    axes.xaxis.set_major_locator(whole_numbers())
    return figure, axes


def _draw(axes: Axes, shown_run: ShownRun, epochs: Array, values: Array, **style: Any) -> None:
    axes.plot(epochs, values, markevery=max(1, len(epochs) // 8), **shown_run.style, **style)


def error_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    for shown_run in shown_runs:
        if not shown_run.epochs:
            yield LeftOut(shown_run.titled("Curves of errors and outputs"), NO_EPOCHS)
    for part in SPLIT_NAMES:
        if runs := _with(shown_runs, part):
            yield _errors(runs, part)


def _errors(runs: Sequence[ShownRun], part: str) -> Chart:
    tested = [shown_run for shown_run in runs if part == "val" and shown_run.summary["test"]]
    extra = [("Selected epoch", {**SELECTED, "color": INK})]
    extra += [("Its test error", {**TESTED, "color": "white"})] if tested else []
    figure, axes = _epoch_canvas(runs, "Error (%)", extra)
    for shown_run in runs:
        epochs, accuracy = _history(shown_run, part, "accuracy")
        errors, selected = 100 * (1 - accuracy), shown_run.summary["selected_epoch"]
        _draw(axes, shown_run, epochs, errors)
        axes.plot(epochs[epochs == selected], errors[epochs == selected], color=INK, **SELECTED)
        if shown_run in tested and (test := shown_run.summary["test"]):
            error = 100 * (1 - test["accuracy"])
            axes.plot(selected, error, color=shown_run.style["color"], zorder=3, **TESTED)
    caption = {
        "train": "On the batches trained on, with their augmentation.",
        "val": "The saved weights and the test score belong to the selected epoch.",
        "test": "For the record only: the test split selects nothing.",
    }
    name = SPLIT_NAMES[part]
    return Chart(f"error-{name}", f"{name.capitalize()} error", caption[part], figure)


def output_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    parts = {part: runs for part in SPLIT_NAMES if (runs := _with(shown_runs, part))}
    if "train" in parts and len(parts) == 1:
        yield LeftOut("Held-out errors and outputs by epoch", "No held-out images were scored.")
    for part, runs in parts.items():
        name = SPLIT_NAMES[part]
        figure, axes = _epoch_canvas(runs, "Mean absolute output")
        for shown_run in runs:
            _draw(axes, shown_run, *_history(shown_run, part, "mean_abs_output"))
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        caption = "Over all classes and images. Output Decay holds this down."
        yield Chart(f"outputs-{name}", f"Size of the outputs, {name}", caption, figure)
    for part, runs in parts.items():
        name = SPLIT_NAMES[part]
        figure, axes = _epoch_canvas(
            runs, "Absolute mean output", [("True class", SOLID), ("Others", DASHED)]
        )
        for shown_run in runs:
            for key, style in (("true_output", {}), ("other_output", {"linestyle": "--"})):
                epochs, means = _history(shown_run, part, key)
                _draw(axes, shown_run, epochs, np.abs(means), **style)
        caption = "The labelled class's mean logit and the other classes', each without its sign."
        yield Chart(f"true-output-{name}", f"True class against others, {name}", caption, figure)


def depth_blocks(shown_runs: Sequence[ShownRun]) -> Iterator[Block]:
    runs = _with(shown_runs, "depth")
    if not runs:
        yield LeftOut("Death rates, depth and time saved", "Stochastic depth was off.")
        return
    figure, axes = _epoch_canvas(
        runs, "Blocks run (%)", [("Realised", SOLID), ("Expected", DASHED)]
    )
    for shown_run in runs:
        epochs, realized = _history(shown_run, "depth", "realized")
        _draw(axes, shown_run, epochs, 100 * realized, alpha=0.7)
        expected = 100 * _history(shown_run, "depth", "expected")[1]
        axes.plot(epochs, expected, color=shown_run.style["color"], linestyle="--", marker="_")
    axes.set_ylim(0, 103)
    caption = "The share of residual blocks that the schedule asked for, and that the draws ran."
    yield Chart("depth", "Expected and realised depth", caption, figure)
    yield _time(_with(shown_runs, "train"), runs)
    yield from map(_death_rates, runs)


def _death_rates(shown_run: ShownRun) -> Chart:
    rates = _history(shown_run, "depth", "death_rates")[1].T
    figure, axes = canvas("Progress of training (%)", "Block, from the input", right=0.95)
    extent = (0, 100, 0.5, len(rates) + 0.5)
    axes.imshow(rates, "cividis", vmin=0, vmax=1, extent=extent, origin="lower", aspect="auto")
    axes.images[0].set_interpolation("none")
    axes.yaxis.set_major_locator(whole_numbers())
    axes.grid(False)
    add_colour_scale(figure, axes, "Death rate")
    schedule = shown_run.config.depth.schedule
    caption = f"Each block's chance of being skipped at the end of each epoch, under {schedule}."
    return Chart(shown_run.named("death-rates"), shown_run.titled("Death rates"), caption, figure)


def _time(runs: Sequence[ShownRun], stochastic: Sequence[ShownRun]) -> Chart:
    figure, axes = _epoch_canvas(runs, "Training time so far (s)")
    for shown_run in runs:
        seconds = np.cumsum([line["seconds"] for line in shown_run.epochs])
        _draw(axes, shown_run, _history(shown_run, "train", "loss")[0], seconds)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    caption = " ".join(_saving(shown_run, runs) for shown_run in stochastic)
    caption += " Times are by the clock, so other work on the machine counts too."
    return Chart("time", "Time saved", caption, figure)


def _saving(shown_run: ShownRun, runs: Sequence[ShownRun]) -> str:
    """Time is compared only with a run of the same work at constant depth."""
    skipped = 1 - _history(shown_run, "depth", "realized")[1].mean()
    sentence = f"{shown_run.label} skipped {skipped:.0%} of its blocks"
    for other in runs:
        if _workload(other) == _workload(shown_run) and not other.summary["depth"]:
            change = shown_run.summary["train_seconds"] / other.summary["train_seconds"] - 1
            amount = f"{abs(change):.0%} {'more' if change > 0 else 'less'}"
            return f"{sentence} and took {amount} time than {other.label}."
    return f"{sentence}; no run at constant depth is here to time it against."


def _workload(shown_run: ShownRun) -> list[object]:
    work = [shown_run.summary[key] for key in ("model", "fingerprint", "train_images")]
    return [*work, *(shown_run.run.origin[key] for key in ("device", "threads", "processes"))]
