"""Scoring a fitted classifier, and writing the files of a finished run."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lowkey.config.schema import Config
from lowkey.data.images import ImageSet
from lowkey.data.loading import Dataset
from lowkey.data.splits import Splits
from lowkey.files import replacing, write_csv, write_json
from lowkey.runs.exhibits import save_exhibits
from lowkey.runs.folder import FORMAT, SUMMARY, SUSPECTS, Predictions, write_metrics
from lowkey.training.fitting import Fit


def write_results(fit: Fit, config: Config, name: str, dataset: Dataset, splits: Splits) -> None:
    """`name` is the data's. The summary comes last, since it marks the run as finished."""
    classifier = replace(fit.classifier, temperature=fit.calibration.temperature, curve=fit.curve)
    folder = classifier.path
    classifier.save()

    held_out: dict[str, tuple[ImageSet, Tensor]] = {}
    if fit.val_logits is not None:
        held_out["val"] = splits.val or splits.train, fit.val_logits
    elif splits.val:
        held_out["val"] = splits.val, fit.logits_of(splits.val)
    if splits.test:
        held_out["test"] = splits.test, fit.logits_of(splits.test)
    scores: dict[str, Any] = {"val": None, "test": None}
    for split, (images, logits) in held_out.items():
        Predictions(logits, images.labels, images.names).save(folder, split)
        scores[split] = classifier.score(logits, images.labels)

    shown, shown_logits = held_out.get("test") or held_out.get("val") or (None, None)
    save_exhibits(classifier, shown, shown_logits, splits.train, fit.suspects)
    _write_suspects(fit, splits.train)
    write_metrics(folder, fit.metrics)
    summary = {
        "format": FORMAT,
        "classes": dataset.classes,
        "data": name,
        "fingerprint": dataset.fingerprint,
        "model": config.model.name,
        "mode": config.model.mode,
        "parameters": sum(parameter.numel() for parameter in classifier.model.parameters()),
        **scores,
        **classifier.calibration,
        "noise_rate": fit.calibration.noise_rate,
        "suspect_count": len(fit.suspects.indices),
        "output_decay": fit.beta,
        "weight_decay": fit.weight_decay,
        "depth": _depth(fit.metrics, config.depth.schedule),
        "step": fit.metrics[-1].get("step") if fit.metrics else None,
        "epochs": len(fit.metrics),
        "selected_epoch": fit.selected_epoch,
        "best_test_epoch": _best_test_epoch(fit.metrics),
        "train_images": fit.images,
        "train_seconds": fit.seconds,
        "skipped": dataset.skipped,
    }
    write_json(folder / SUMMARY, summary)


def _write_suspects(fit: Fit, train: ImageSet) -> None:
    classes, suspects = fit.classifier.classes, fit.suspects
    columns = suspects.indices.tolist(), suspects.suggested.tolist(), suspects.scores.tolist()
    rows = [
        (train.names[row], classes[train.labels[row]], classes[suggested], round(strength, 4))
        for row, suggested, strength in zip(*columns, strict=True)
    ]
    with (
        replacing(fit.classifier.path / SUSPECTS) as scratch,
        # Without the byte-order mark, Excel misreads names that are not ASCII.
        scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        write_csv(file, ["path", "label", "suggested", "score"], rows)


def _depth(metrics: list[dict[str, Any]], schedule: str) -> dict[str, Any] | None:
    if schedule == "off":
        return None
    return {"schedule": schedule, "blocks": len(metrics[0]["depth"]["death_rates"])}


def _best_test_epoch(metrics: list[dict[str, Any]]) -> dict[str, Any] | None:
    if not metrics or "test" not in metrics[0]:
        return None
    best = max(metrics, key=lambda row: row["test"]["accuracy"])
    return {"epoch": best["epoch"], "accuracy": best["test"]["accuracy"]}
