"""Section 2 of the Output Decay paper: do better pretrained models have smaller outputs?"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lowkey import console
from lowkey.data.decoding import map_whole
from lowkey.data.listing import UNLABELLED, Listing
from lowkey.data.sources import open_source
from lowkey.devices import inference_batch_size, keeping_freed_memory, pick_device
from lowkey.diagnostics.outputs import OutputStatistics
from lowkey.errors import UsageError
from lowkey.files import write_json
from lowkey.papers import imagenet
from lowkey.report import observation
from lowkey.report.page import write_report
from lowkey.runs.folder import discard_if_idle, new_folder
from lowkey.seeding import stream

PAPER_MODELS = tuple(
    f"torchvision/{family}{depth}.IMAGENET1K_V1"
    for family, depths in (
        ("vgg", (11, 13, 16, 19)),
        ("resnet", (18, 34, 50, 101, 152)),
        ("densenet", (121, 161, 169, 201)),
    )
    for depth in depths
)
PAPER_IMAGES = 50_000
MIN_MODELS = 3  # a line through two points always fits


def observe(
    models: Sequence[str],
    data: object,
    out: Path | None = None,
    *,
    device: str = "auto",
    per_class: int = 0,
    as_figure1: bool = False,
) -> Path:
    """Score `models` on `data`, print a table, and return a new folder with the results."""
    names = list(dict.fromkeys(map(imagenet.full_name, models)))
    where, images = _labelled_images(data, per_class)
    target = pick_device(device)
    folder = new_folder("figure1" if as_figure1 else "observe", out)
    results: dict[str, Any] = {"format": 1, "data": where, "models": [], "unavailable": {}}
    for name in names:
        try:
            published = imagenet.load_published(name)
        except imagenet.WeightsUnavailableError as error:
            console.note(f"Left out {name}. {error}")
            results["unavailable"][name] = str(error)
            continue
        with keeping_freed_memory():
            results["models"].append(_measure(name, published, images, target))
        results |= {key: results["models"][0][key] for key in ("images", "classes")}
        results["trends"] = trends(results["models"])
        results["caveat"] = _departures(results) if as_figure1 else ""
        write_json(folder / observation.FILE, results)  # an interruption keeps the models so far
    if not results["models"]:
        discard_if_idle(folder)
        raise UsageError(
            "No model's weights could be loaded, for the reasons above. Cached models need no "
            "network. timm/resnet18.tv_in1k and the like are torchvision's, from Hugging Face."
        )
    write_json(folder / observation.FILE, results)
    if skipped := len(images.labels) - results["images"]:
        console.note(f"Left out {skipped:,} unreadable of {len(images.labels):,} images.")
    table = observation.model_table(results["models"])
    console.say_table(table.header, table.rows)
    console.say("\n".join([*observation.trend_sentences(results), results["caveat"]]).strip())
    return folder


def reproduce_figure1(
    data: object,
    out: Path | None,
    *,
    models: Sequence[str] = (),
    device: str = "auto",
    per_class: int = 0,
) -> Path:
    """Figures 1 and 10, as a page. It says so if the models or the images are not the paper's."""
    models = models or PAPER_MODELS
    folder = observe(models, data, out, device=device, per_class=per_class, as_figure1=True)
    return write_report([folder])


def trends(models: Sequence[dict[str, Any]]) -> dict[str, dict[str, dict[str, float] | str]]:
    """For each family and statistic, its regression on accuracy, or why there is none."""
    return {
        family: {
            statistic: _regression([m for m in models if m["family"] == family], statistic)
            for statistic in observation.STATISTICS
        }
        for family in dict.fromkeys(model["family"] for model in models)
    }


def _regression(models: Sequence[dict[str, Any]], statistic: str) -> dict[str, float] | str:
    x, y = ([model[key] for model in models] for key in ("accuracy", statistic))
    if len(models) < MIN_MODELS:
        return f"Too few models for a regression: {len(models)}, where it takes {MIN_MODELS}."
    if len(set(x)) == 1 or len(set(y)) == 1:
        return "No regression: the models score alike on these images."
    fit = stats.linregress(x, y)
    return {
        "slope": float(fit.slope),
        "intercept": float(fit.intercept),
        "r_squared": float(fit.rvalue**2),
        "p": float(fit.pvalue),
        "models": len(models),
    }


def _departures(results: dict[str, Any]) -> str:
    names, reasons = {model["name"] for model in results["models"]}, []
    if names != set(PAPER_MODELS):
        own = len(names & set(PAPER_MODELS))
        reasons.append(
            f"{own} of the paper's {len(PAPER_MODELS)} models and {len(names) - own} others"
        )
    if (results["images"], results["classes"]) != (PAPER_IMAGES, imagenet.CLASSES):
        reasons.append(f"{results['images']:,} images in place of ImageNet's {PAPER_IMAGES:,}")
    return f"The original was not run: this has {', and '.join(reasons)}." if reasons else ""


def _labelled_images(data: object, per_class: int) -> tuple[str, Listing]:
    """The most held-out split, labelled with positions among ImageNet's classes."""
    source = open_source(data)
    split = next(split for split in ("test", "val", "train") if split in source.splits)
    listing = source.splits[split]
    rows = np.flatnonzero(listing.labels != UNLABELLED)
    if per_class:
        rows = rows[torch.randperm(len(rows), generator=stream(0, "observe")).numpy()]
        labels = listing.labels[rows]
        rows = np.sort(np.concatenate([rows[labels == c][:per_class] for c in np.unique(labels)]))
    listing = listing.select(rows)
    indices = np.array(imagenet.imagenet_indices(listing.classes))
    where = f"{source.name} ({split})" if source.is_split else source.name
    return where, replace(listing, labels=indices[listing.labels])


def _measure(
    name: str, published: imagenet.Published, images: Listing, device: torch.device
) -> dict[str, Any]:
    model = published.model.to(device)
    statistics, correct, seen = OutputStatistics(device), [], []
    with torch.inference_mode(), console.progress_bar(name, len(images.labels)) as advance:
        for batch, labels in _batches(images, published, inference_batch_size(224 * 224, device)):
            logits = model(batch.to(device, memory_format=torch.channels_last))
            statistics.update(logits, labels)
            correct.append(logits.argmax(1) == labels.to(device))
            seen += labels.tolist()
            advance(len(labels))
    if not seen:
        raise UsageError("None of the images can be read. lowkey inspect says why.")
    outputs = statistics.result()
    return {
        "name": name,
        "family": imagenet.family(name),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "images": len(seen),
        "classes": len(set(seen)),
        "accuracy": int(torch.cat(correct).sum()) / len(seen),
        "output_sum": outputs["mean_output"] * imagenet.CLASSES,
        **outputs,
    }


def _batches(
    images: Listing, published: imagenet.Published, size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    results = map_whole(published.preprocess, images.read(np.arange(len(images.labels))))
    for labels in torch.from_numpy(images.labels).split(size):
        prepared = list(itertools.islice(results, size))
        if readable := [pixels for pixels in prepared if pixels is not None]:
            yield torch.stack(readable), labels[[pixels is not None for pixels in prepared]]
