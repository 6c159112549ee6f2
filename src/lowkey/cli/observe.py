"""`lowkey observe`."""

from pathlib import Path
from typing import Annotated

import typer

from lowkey import console
from lowkey.cli.flags import Device


def observe(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="ImageNet classifiers: torchvision/NAME (or just NAME), or timm/NAME.",
        ),
    ],
    data: Annotated[str, typer.Option(help="Images in folders named by WordNet id.")],
    out: Annotated[
        Path | None, typer.Option(help="A new folder; runs/observe-N by default.")
    ] = None,
    per_class: Annotated[int, typer.Option(min=0, help="Images a class; 0 for all.")] = 0,
    device: Device = "auto",
) -> None:
    """Plot the size and spread of pretrained models' outputs against their accuracy."""
    from lowkey.papers import observe as study
    from lowkey.report.page import write_report

    folder = study.observe(models, data, out, device=device, per_class=per_class)
    console.say(f"Report: {write_report([folder])}")
