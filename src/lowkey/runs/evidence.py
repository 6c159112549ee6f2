"""What the report needs from the model and the images, saved so that it needs only the folder."""

import base64
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from lowkey.data.images import ImageSet
from lowkey.diagnostics.features import classifier_features, feature_plane
from lowkey.diagnostics.layers import active_units, convolutions, final_layer, weight_histograms
from lowkey.diagnostics.metrics import outcomes
from lowkey.diagnostics.suspects import Suspects
from lowkey.errors import InapplicableError
from lowkey.files import write_text
from lowkey.runs.folder import Run, read_json

FILE = "evidence.json"
THUMBNAILS = 12
THUMBNAIL_SIDE = 160
PLOTTED_CLASSES = 10
PLOTTED_IMAGES = 1000


def save_evidence(
    folder: Path,
    model: nn.Module,
    normalize: Callable[[Tensor], Tensor],
    held_out: ImageSet | None,
    logits: Tensor | None,
    train: ImageSet,
    suspects: Suspects | None,
    *,
    temperature: float,
) -> None:
    """`held_out` is the test split, or else the validation split, and `logits` its raw logits.

    An analysis that does not apply is stored as the sentence that says why.
    """
    analyses: dict[str, Callable[[], object]] = {
        "weights": lambda: _weights(model),
        "active_units": lambda: _active_units(model, normalize, held_out or train, len(train)),
        "suspects": lambda: _suspects(train, suspects),
    }
    if held_out and logits is not None:
        analyses["features"] = lambda: _features(model, logits, held_out.labels)
        analyses["mistakes"] = lambda: _mistakes(held_out, logits, temperature)
    evidence = {}
    for name, analysis in analyses.items():
        try:
            evidence[name] = analysis()
        except InapplicableError as reason:
            evidence[name] = str(reason)
    write_text(folder / FILE, json.dumps(evidence, default=Tensor.tolist))


def load_evidence(folder: Path) -> dict[str, Any]:
    return Run(folder).read(FILE, read_json) if (folder / FILE).exists() else {}


def total_active_units(folder: Path) -> float | None:
    """Equation 3 summed over positions, for a run to which it applies."""
    units = load_evidence(folder).get("active_units")
    return sum(map(sum, units["counts"])) if isinstance(units, dict) else None


def _weights(model: nn.Module) -> dict[str, object]:
    return {role: histogram._asdict() for role, histogram in weight_histograms(model).items()}


def _active_units(
    model: nn.Module, normalize: Callable[[Tensor], Tensor], images: ImageSet, trained_on: int
) -> dict[str, object]:
    if not convolutions(model):
        raise InapplicableError("The model is not built of convolutions.")
    # The paper takes one image. More steady the figure, while they cost under 1% of one pass.
    indices = _evenly(len(images), min(32, max(1, trained_on // 200)))
    parameter = next(model.parameters())
    batch = normalize(images.take(indices)).to(parameter.device, parameter.dtype)
    return {**active_units(model, batch)._asdict(), "images": len(indices)}


def _features(model: nn.Module, logits: Tensor, labels: Tensor) -> dict[str, object]:
    largest = labels.bincount().argsort(descending=True, stable=True)[:PLOTTED_CLASSES]
    rows = labels.argsort(stable=True)
    rows = rows[torch.isin(labels[rows], largest)]
    rows = rows[_evenly(len(rows), PLOTTED_IMAGES)]
    plane = feature_plane(classifier_features(model, logits.cpu()[rows]), labels[rows])
    projected = final_layer(model).weight.shape[1] != 2
    return {**plane._asdict(), "labels": labels[rows], "projected": projected}


def _mistakes(images: ImageSet, logits: Tensor, temperature: float) -> list[dict[str, object]]:
    result = outcomes(logits, images.labels, temperature)
    order = result.confidence.argsort(descending=True, stable=True)
    worst = order[~result.correct[order]][:THUMBNAILS]
    return [
        {**_exhibit(images, row, result.predicted[row]), "confidence": result.confidence[row]}
        for row in worst.tolist()
    ]


def _suspects(images: ImageSet, suspects: Suspects | None) -> list[dict[str, object]]:
    if suspects is None:
        raise InapplicableError("This run did not rank its labels.")
    rows = suspects.indices[:THUMBNAILS].tolist()
    return [_exhibit(images, row, suspects.suggested[rank]) for rank, row in enumerate(rows)]


def _exhibit(images: ImageSet, row: int, predicted: Tensor) -> dict[str, object]:
    pixels = images.take(torch.tensor([row]))[0].permute(1, 2, 0).squeeze(2).cpu()
    picture, jpeg = Image.fromarray(pixels.numpy()), io.BytesIO()
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.save(jpeg, "JPEG", quality=90, subsampling=0)
    return {
        "name": images.names[row],
        "label": images.labels[row],
        "predicted": predicted,
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
    }


def _evenly(total: int, count: int) -> Tensor:
    """At most `count` positions spread over `total`."""
    count = min(count, total)
    return torch.arange(count) * total // count
