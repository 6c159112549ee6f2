"""What the report needs from the model and the images, saved so that it needs only the folder."""

import base64
import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from lowkey.audit.evidence import Scored
from lowkey.audit.metrics import outcomes
from lowkey.audit.suspects import Suspect
from lowkey.data.images import ImageSet
from lowkey.diagnostics.features import classifier_features, feature_plane
from lowkey.diagnostics.layers import active_units, convolutions, final_layer, weight_histograms
from lowkey.errors import InapplicableError
from lowkey.files import write_text
from lowkey.runs.classifier import Classifier
from lowkey.runs.folder import Run
from lowkey.runs.records import Exhibits

FILE = "evidence.json"
THUMBNAILS = 12
THUMBNAIL_SIDE = 160
PLOTTED_CLASSES = 10
PLOTTED_IMAGES = 1000


def save_exhibits(
    classifier: Classifier,
    held_out: Scored | None,
    images: Mapping[str, ImageSet],
    suspects: Sequence[Suspect],
) -> None:
    """`held_out` is the test split, or else the validation split.

    An analysis that does not apply is stored as the sentence that says why.
    """
    train = images["train"]
    model, shown = classifier.model, held_out.images if held_out else train
    analyses: dict[str, Callable[[], object]] = {
        "weights": lambda: _weights(model),
        "active_units": lambda: _active_units(classifier, shown, len(train)),
        "suspects": lambda: _suspects(images, suspects),
    }
    if held_out:
        analyses["features"] = lambda: _features(model, held_out.logits, shown.labels)
        analyses["mistakes"] = lambda: _mistakes(shown, held_out.logits, classifier)
    exhibits = {}
    for name, analysis in analyses.items():
        try:
            exhibits[name] = analysis()
        except InapplicableError as reason:
            exhibits[name] = str(reason)
    write_text(classifier.path / FILE, json.dumps(exhibits, default=Tensor.tolist))


def load_exhibits(folder: Path) -> Exhibits:
    return Run(folder).record(FILE, Exhibits) if (folder / FILE).exists() else {}


def total_active_units(folder: Path) -> float | None:
    """Equation 3 summed over positions, for a run to which it applies."""
    units = load_exhibits(folder).get("active_units")
    return sum(map(sum, units["counts"])) if isinstance(units, dict) else None


def thumbnail(images: ImageSet, row: int, side: int = THUMBNAIL_SIDE) -> str:
    """An image as the model saw it, as a JPEG in base 64."""
    pixels = images.take(torch.tensor([row]))[0].permute(1, 2, 0).squeeze(2).cpu()
    picture, jpeg = Image.fromarray(pixels.numpy()), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(jpeg, "JPEG", quality=90, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()


def _weights(model: nn.Module) -> dict[str, object]:
    return {role: histogram._asdict() for role, histogram in weight_histograms(model).items()}


def _active_units(classifier: Classifier, images: ImageSet, trained_on: int) -> dict[str, object]:
    if not convolutions(classifier.model):
        raise InapplicableError("The model is not built of convolutions.")
    # The paper takes one image. More steady the figure, while they cost under 1% of one pass.
    indices = _evenly(len(images), min(32, max(1, trained_on // 200)))
    batch = classifier.normalize(images.take(indices))
    return {**active_units(classifier.model, batch)._asdict(), "images": len(indices)}


def _features(model: nn.Module, logits: Tensor, labels: Tensor) -> dict[str, object]:
    largest = labels.bincount().argsort(descending=True, stable=True)[:PLOTTED_CLASSES]
    rows = labels.argsort(stable=True)
    rows = rows[torch.isin(labels[rows], largest)]
    rows = rows[_evenly(len(rows), PLOTTED_IMAGES)]
    plane = feature_plane(classifier_features(model, logits.cpu()[rows]), labels[rows])
    projected = final_layer(model).weight.shape[1] != 2
    return {**plane._asdict(), "labels": labels[rows], "projected": projected}


def _mistakes(images: ImageSet, logits: Tensor, classifier: Classifier) -> list[dict[str, object]]:
    result = outcomes(logits, images.labels, calibrate=classifier.calibrated)
    order = result.confidence.argsort(descending=True, stable=True)
    worst = order[~result.correct[order]][:THUMBNAILS]
    return [
        {**_exhibit(images, row, result.predicted[row]), "confidence": result.confidence[row]}
        for row in worst.tolist()
    ]


def _suspects(images: Mapping[str, ImageSet], suspects: Sequence[Suspect]) -> list[object]:
    first = [suspect for suspect in suspects if suspect.suggested is not None][:THUMBNAILS]
    return [_exhibit(images[each.split], each.row, each.suggested) for each in first]


def _exhibit(images: ImageSet, row: int, predicted: object) -> dict[str, object]:
    return {
        "name": images.names[row],
        "label": images.labels[row],
        "predicted": predicted,
        "jpeg": thumbnail(images, row),
    }


def _evenly(total: int, count: int) -> Tensor:
    """At most `count` positions spread over `total`."""
    count = min(count, total)
    return torch.arange(count) * total // count
