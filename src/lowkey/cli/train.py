"""`lowkey train` and `lowkey resume`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lowkey.cli.flags import AsJson, Recipe, with_train_flags
from lowkey.console import counted, say
from lowkey.errors import UsageError, quoted


@with_train_flags
def train(
    flags: dict[str, Any],
    data: Annotated[
        str | None,
        typer.Argument(
            help="A folder, a CSV, Parquet or NPZ file, or a name such as cifar10. "
            "Without it, the embedded sample of Fashion-MNIST."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, a new runs/NAME-N.")
    ] = None,
    recipe: Recipe = None,
    as_json: AsJson = False,
) -> None:
    """Train one classifier."""
    from lowkey.api import start_run
    from lowkey.training.context import Context
    from lowkey.training.world import join_world

    with join_world() as world:
        folder, _ = start_run(data, out, recipe, flags, Context(world))
    if world.leads:
        _show(folder, as_json)


def resume(
    run: Annotated[Path, typer.Argument(help="The folder of a run or a study.")],
    data: Annotated[str | None, typer.Option(help="Where a run's data is, if it moved.")] = None,
    device: Annotated[str | None, typer.Option(help="Another device for a run.")] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Your own network's factory; repeat it for a study with several.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Finish an interrupted run or study."""
    from lowkey.api import resume_run
    from lowkey.runs.folder import STUDY
    from lowkey.training.context import Context
    from lowkey.training.world import join_world

    run = run.expanduser()
    if (run / STUDY).exists():
        if data or device or as_json:
            raise UsageError("--data, --device and --json act on a run, not on a study.")
        from lowkey.studies.execution import resume_study

        raise typer.Exit(0 if resume_study(run, model or []) else 1)
    with join_world() as world:
        resume_run(run, data, device, model[-1] if model else None, Context(world))
    if world.leads:
        _show(run, as_json)


def describe_scores(split: str, scores: Mapping[str, Any], trained_on: Sequence[int] = (1,)) -> str:
    """`trained_on` is the size of each class in training."""
    from lowkey.audit.priors import is_uneven

    balanced, counts = "", [each["count"] for each in scores.get("classes", {}).values()]
    if counts and (is_uneven(counts) or is_uneven(trained_on)):
        recalls = {n: c["recall"] for n, c in scores["classes"].items() if c["count"]}
        weakest = min(recalls, key=recalls.__getitem__)
        balanced = (
            f"balanced accuracy {scores['balanced_accuracy']:.2%} "
            f"(it finds {recalls[weakest]:.0%} of {weakest!r}), "
        )
    return (
        f"{split}: {balanced}accuracy {scores['accuracy']:.2%} "
        f"on {counted(scores['count'], 'image')}, "
        f"calibration error {scores['ece']:.3f} "
        f"({scores['uncalibrated_ece']:.3f} before calibration)"
    )


def _show(folder: Path, as_json: bool) -> None:
    from lowkey.runs.folder import Run

    summary = Run(folder).summary
    if as_json:
        print(json.dumps({"path": str(folder), **summary}))
    else:
        _say_summary(summary, folder)


def _say_summary(summary: Mapping[str, Any], folder: Path) -> None:
    from lowkey.audit.priors import is_uneven
    from lowkey.runs.folder import REPORT, SUSPECTS

    counts = summary.get("class_counts", [1])
    say(f"Trained in {summary['train_seconds']:,.1f} s.")
    if summary["suspect_count"]:
        say(f"Images worth a look: {summary['suspect_count']:,}, in {folder / SUSPECTS}")
        say(f"To go through them: lowkey review {quoted(str(folder))}")
    for split, title in (("val", "Validation"), ("test", "Test")):
        if summary[split]:
            say(describe_scores(title, summary[split], counts))
    if is_uneven(counts) and (scores := summary["test"] or summary["val"]):
        would = scores["with_balanced_priors"]
        say(
            f"With --priors balanced: balanced accuracy {would['balanced_accuracy']:.2%}, "
            f"accuracy {would['accuracy']:.2%}"
        )
    say(f"Report: {folder / REPORT}")
    say(f"Run: {folder}")
