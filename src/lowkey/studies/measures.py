"""The figures of a finished run, with what each image contributed to them."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowkey.audit.metrics import ECE_BINS, Outcomes, outcomes
from lowkey.runs.exhibits import total_active_units
from lowkey.runs.folder import Run
from lowkey.studies.statistics import Measurement
from lowkey.studies.workers import Placement, placements


@dataclass(frozen=True)
class Measured:
    run: Run
    split: str  # what `figures` were scored on
    figures: dict[str, Measurement]
    validation: bytes | None  # equal in runs that were validated on the same images and labels
    placements: list[Placement]
    is_head: bool


def measure(run: Run, numbering: dict[tuple[str, str], int]) -> Measured:
    """Score on the test split, or else on validation. `numbering` names images across runs."""
    summary = run.summary
    # The epochs alone: the features that fine-tuning starts from are computed once a study.
    seconds = sum(epoch["seconds"] for epoch in run.metrics) or summary["train_seconds"]
    figures = {"seconds": Measurement(seconds)}
    split = "test" if summary["test"] else "val"
    val = run.predictions("val")
    scored = run.predictions("test") if summary["test"] else val
    if scored:
        images = np.array([numbering.setdefault((split, n), len(numbering)) for n in scored.names])
        after = outcomes(scored.logits, scored.labels, calibrate=run.calibrated)
        tempered = outcomes(scored.logits, scored.labels, summary["temperature"])
        terms = {
            "accuracy": after.correct,
            "top5_accuracy": after.in_top5,
            "ece": ece_terms(after),
            "temperature_ece": ece_terms(tempered),
            "uncalibrated_ece": ece_terms(outcomes(scored.logits, scored.labels)),
        }
        for name, values in terms.items():
            array = values.double().numpy()
            figures[name] = Measurement(float(array.mean()), images, array)
    validation = None
    if val and summary["val"]:
        figures["val_accuracy"] = Measurement(summary["val"]["accuracy"])
        validation = hashlib.blake2b(
            ascii((list(val.names), val.labels.tolist())).encode()
        ).digest()
    if best := summary.get("best_test_epoch"):
        figures["best_epoch_accuracy"] = Measurement(best["accuracy"])
    if (units := total_active_units(run.path)) is not None:
        figures["active_units"] = Measurement(units)
    return Measured(
        run, split, figures, validation, placements(run.path), summary["mode"] == "head"
    )


def ece_terms(result: Outcomes) -> Tensor:
    """Each image's gap, signed as its bin's total gap is. Their mean is the ECE."""
    gaps = result.confidence - result.correct.double()
    bins = torch.bucketize(result.confidence, torch.arange(1, ECE_BINS).double() / ECE_BINS)
    return gaps * bins.bincount(gaps).sign()[bins]
