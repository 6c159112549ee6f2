"""The page on which a person keeps, relabels or drops each suspect. `review.js` is its script."""

import base64
import hashlib
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from lowkey.console import counted, printable
from lowkey.data.corrections import COLUMNS
from lowkey.files import write_csv, write_text
from lowkey.report.rendering import html_path, packaged, render, writing
from lowkey.runs.folder import Run
from lowkey.runs.review import load_review

PAGE = "review.html"
_REASONS = {
    "wrong-label": "The label looks wrong",
    "off-topic": "Unlike the other images",
    "conflicting-copy": "A copy has another label",
}
_HELD_OUT = {"val": " (validation)", "test": " (test)"}


def write_review(path: Path, out: Path | None = None) -> Path:
    """Write to `out`, an HTML file or a folder, by default the run's. Returns the page's path."""
    run = Run(path)
    summary, stored = run.summary, load_review(run)
    classes = [
        {"name": printable(name), "cell": _csv([[name]])[:-1], "examples": examples}
        for name, examples in zip(summary["classes"], stored["examples"], strict=True)
    ]
    suspects = [
        {
            "name": printable(suspect["path"]) + _HELD_OUT.get(suspect["split"], ""),
            "cells": _csv([[suspect["split"], suspect["path"]]])[:-1],
            "reason": _REASONS[suspect["reason"]],
            "source": "The copy's label"
            if suspect["reason"] == "conflicting-copy"
            else "Suggested",
            "label": suspect["label"],
            "suggested": suspect["suggested"],
            "jpeg": suspect["jpeg"],
        }
        for suspect in stored["suspects"]
    ]
    review = {
        # The browser keeps decisions under this, so that they never pass to other images.
        "id": hashlib.sha256(ascii((summary["classes"], suspects)).encode()).hexdigest()[:16],
        "classes": classes,
        "suspects": suspects,
        "header": _csv([COLUMNS]),
        "earlier": _csv(stored["corrections"]),
    }
    script, left_out = packaged("review.js"), summary["suspect_count"] - len(suspects)
    html = render(
        PAGE,
        title=printable(run.path.resolve().name),
        count=counted(len(suspects), "suspect image"),
        left_out=left_out and counted(left_out, "suspect"),
        review=review,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    out = html_path(Path(out or run.path).expanduser(), PAGE)
    with writing(out, "review"):
        write_text(out, html)
    return out


def _csv(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    write_csv(text, (), rows)
    return text.getvalue().removeprefix("\n")
