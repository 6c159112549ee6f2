"""`lowkey predict` and `lowkey evaluate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lowkey.cli.flags import AsJson, Device, LabelColumn, Model, PathColumn
from lowkey.cli.train import describe_scores
from lowkey.console import note, progress_bar, say, say_table
from lowkey.errors import UsageError
from lowkey.files import write_csv

RunFolder = Annotated[Path, typer.Argument(help="The folder of a finished run.")]


def predict(
    run: RunFolder,
    paths: Annotated[list[Path], typer.Argument(help="Images, or folders of them.")],
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV table.")] = False,
    device: Device = "auto",
    model: Model = None,
) -> None:
    """Classify files or folders."""
    if as_json and as_csv:
        raise UsageError("Choose one of --json and --csv.")
    from lowkey.data.finding import image_files
    from lowkey.devices import keeping_freed_memory
    from lowkey.runs.classifier import load

    classifier, files = load(run, device, model), image_files(paths)
    if not files:
        raise UsageError(f"There are no images in {', '.join(map(str, paths))}.")
    rows: list[dict[str, Any]] = []
    answer: dict[str, Any]
    with keeping_freed_memory(), progress_bar("Classifying", len(files)) as advance:
        for file, result in zip(files, classifier.predict_each(files), strict=True):
            if isinstance(result, str):
                note(f"Cannot read {file}: {result}.")
                answer = {"label": None, "confidence": None, "error": result}
            else:
                best = int(result.argmax())
                answer = {"label": classifier.classes[best], "confidence": float(result[best])}
            rows.append({"path": str(file), **answer})
            advance(1)

    if as_json:
        print(json.dumps(rows))
    elif as_csv:
        header = ["path", "label", "confidence", "error"]
        write_csv(sys.stdout, header, ([row.get(name) for name in header] for row in rows))
    else:
        say_table(["Path", "Label", "Confidence"], map(_table_row, rows))
    if all("error" in row for row in rows):
        raise UsageError("No image could be read.")


def evaluate(
    run: RunFolder,
    data: Annotated[str, typer.Argument(help="Labelled images, in any form that train takes.")],
    split: Annotated[
        str | None, typer.Option(help="By default test, else val, else everything.")
    ] = None,
    path_column: PathColumn = "",
    label_column: LabelColumn = "",
    as_json: AsJson = False,
    device: Device = "auto",
    model: Model = None,
) -> None:
    """Score a finished run on labelled images."""
    from lowkey.runs.classifier import load

    scores = load(run, device, model).evaluate(data, split, path_column, label_column)
    if as_json:
        print(json.dumps(scores))
    else:
        name = scores["split"]
        say(describe_scores("All the images" if name == "all" else f"The {name} split", scores))


def _table_row(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["path"], "(unreadable)", ""]
    return [row["path"], row["label"], f"{row['confidence']:.1%}"]
