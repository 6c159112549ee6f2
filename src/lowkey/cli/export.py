"""`lowkey export`."""

from pathlib import Path
from typing import Annotated

import typer

from lowkey import console
from lowkey.cli.flags import Model, Priors
from lowkey.errors import UsageError

FORMATS = ("onnx", "safetensors")


def export(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    format: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="onnx|safetensors", help="By default --out's extension, or onnx."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write; by default RUN/exported.FORMAT.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is there.")] = False,
    model: Model = None,
    priors: Priors = "data",
) -> None:
    """Write a model that runs without lowkey, with its classes, preprocessing and calibration."""
    extension = out.suffix.lower()[1:] if out else ""
    format = (format or (extension if extension in FORMATS else "onnx")).lower()
    if format in FORMATS and extension in FORMATS and format != extension:
        raise UsageError(f"--format is {format}, but {out} is named as a {extension} file.")
    from lowkey.runs.classifier import load
    from lowkey.runs.export import export_model

    path = out.expanduser() if out else run / f"exported.{format}"
    export_model(load(run, "cpu", model).with_priors(priors), format, path, force=force)
    console.say(str(path))
