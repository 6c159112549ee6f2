"""`lowkey predict` and `lowkey evaluate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lowkey.cli.flags import AsJson, Device, LabelColumn, Model, PathColumn, Priors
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
    top: Annotated[int, typer.Option(metavar="K", min=1, help="Give the K likeliest classes.")] = 1,
    min_confidence: Annotated[
        float, typer.Option(metavar="P", help="Give no label below this confidence, from 0 to 1.")
    ] = 0.0,
    priors: Priors = "data",
    device: Device = "auto",
    model: Model = None,
) -> None:
    """Classify files or folders."""
    if as_json and as_csv:
        raise UsageError("Choose one of --json and --csv.")
    if not 0 <= min_confidence <= 1:
        raise UsageError(f"--min-confidence is from 0 to 1, as in 0.9, not {min_confidence:g}.")
    from lowkey.data.finding import image_files
    from lowkey.devices import keeping_freed_memory
    from lowkey.runs.classifier import load

    classifier, files = load(run, device, model).with_priors(priors), image_files(paths)
    top = min(top, len(classifier.classes))
    if not files:
        raise UsageError(f"There are no images in {', '.join(map(str, paths))}.")
    rows: list[dict[str, Any]] = []
    answer: dict[str, Any]
    with keeping_freed_memory(), progress_bar("Classifying", len(files)) as advance:
        for file, result in zip(files, classifier.predict_each(files), strict=True):
            if isinstance(result, str):
                note(f"Cannot read {file}: {result}.")
                answer = {"label": None, "confidence": None, "top": [], "unfamiliar": False}
                answer["error"] = result
            else:
                shares, order = result.probabilities.sort(descending=True, stable=True)
                likeliest = [
                    {"label": classifier.classes[index], "confidence": share}
                    for index, share in zip(order[:top].tolist(), shares.tolist(), strict=False)
                ]
                answer = {
                    **likeliest[0],
                    **({"label": None} if float(shares[0]) < min_confidence else {}),
                    "top": likeliest,
                    "unfamiliar": (result.unfamiliarity or 0) > 1,
                    "unfamiliarity": result.unfamiliarity,
                }
            rows.append({"path": str(file), **answer})
            advance(1)

    if as_json:
        print(json.dumps(rows))
    elif as_csv:
        others = [
            f"{name}_{rank + 1}" for rank in range(1, top) for name in ("label", "confidence")
        ]
        header = ["path", "label", "confidence", "error", "unfamiliar"]
        cells = (
            [
                *map(row.get, header),
                *([v for each in row["top"][1:] for v in each.values()] or [None] * len(others)),
            ]
            for row in rows
        )
        write_csv(sys.stdout, header + others, cells)
    else:
        say_table(["Path", "Label", "Confidence", "Notes"], map(_table_row, rows))
    if strange := sum(row["unfamiliar"] for row in rows):
        note(f"Unlike the training images, whatever the confidence: {strange:,} of {len(rows):,}.")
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
    priors: Priors = "data",
) -> None:
    """Score a finished run on labelled images."""
    from lowkey.runs.classifier import load

    classifier = load(run, device, model).with_priors(priors)
    scores = classifier.evaluate(data, split, path_column, label_column)
    if as_json:
        print(json.dumps(scores))
    else:
        name = scores["split"]
        say(describe_scores("All the images" if name == "all" else f"The {name} split", scores))


def _table_row(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["path"], "(unreadable)", "", ""]
    rest = row["top"][row["label"] is not None :]
    notes = ["unfamiliar"] * row["unfamiliar"] + [
        f"{r['label']} {r['confidence']:.1%}" for r in rest
    ]
    return [row["path"], row["label"] or "(unsure)", f"{row['confidence']:.1%}", ", ".join(notes)]
