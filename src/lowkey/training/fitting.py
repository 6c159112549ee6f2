"""The ways to fit a classifier: a head on frozen features, or epochs over the whole network."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lowkey.audit.calibration import Calibration, fit_calibration
from lowkey.audit.curve import Curve, fit_curve
from lowkey.audit.suspects import Suspects, suspects_from_logits
from lowkey.config.schema import Config
from lowkey.data.images import ImageSet
from lowkey.data.splits import Splits
from lowkey.decay import auto_beta
from lowkey.devices import pick_dtype
from lowkey.models.registry import build_model
from lowkey.runs.classifier import Classifier
from lowkey.training.features import extract_features
from lowkey.training.head import fit_head
from lowkey.training.loop import Loop


@dataclass(frozen=True)
class Fit:
    """A classifier at its selected epoch, and what fitting it showed."""

    classifier: Classifier
    calibration: Calibration
    suspects: Suspects
    logits_of: Callable[[ImageSet], Tensor]
    val_logits: Tensor | None  # if at hand; out of fold for a head without a validation split
    beta: float
    weight_decay: float
    seconds: float
    images: int
    selected_epoch: int = 1
    metrics: list[dict[str, Any]] = field(default_factory=list)
    curve: Curve | None = None


def fit_frozen(classifier: Classifier, splits: Splits, config: Config) -> Fit:
    def features_of(images: ImageSet, dtype: torch.dtype) -> Tensor:
        model, mean, std = classifier.model, classifier.mean, classifier.std
        return extract_features(
            model,
            images,
            mean,
            std,
            device=classifier.device,
            dtype=dtype,
            identity=config.model.name,
        )

    @torch.no_grad()
    def logits_of(images: ImageSet) -> Tensor:
        """As `predict` computes them, but through the cache, which a study's runs share."""
        features = features_of(images, torch.float32).to(classifier.device)
        logits: Tensor = classifier.model.get_submodule("head")(features)
        return logits.cpu()

    started, train, loss = time.perf_counter(), splits.train, config.loss
    features = features_of(train, pick_dtype(config.train.precision, classifier.device))
    head = fit_head(
        classifier.model,
        features,
        train.labels,
        train.groups,
        output_decay=loss.output_decay,
        # When fine-tuning follows, the configured weight decay is its optimizer's.
        weight_decay=config.optimizer.weight_decay if config.model.mode == "head" else "tune",
        level=loss.level,
        penalty=loss.penalty,
        label_smoothing=loss.label_smoothing,
        confidence_penalty=loss.confidence_penalty,
        seed=config.train.seed,
    )
    return Fit(
        classifier,
        head.calibration,
        suspects_from_logits(head.out_of_fold_logits, train.labels, head.calibration),
        logits_of,
        None if splits.val else head.out_of_fold_logits,
        head.beta,
        head.weight_decay,
        seconds=time.perf_counter() - started,
        images=len(train),
    )


def fit_epochs(loop: Loop, head: Fit | None) -> Fit | None:
    """Run the epochs, after any `head`. Only the leading process gets a result."""
    history, splits = loop.run(), loop.splits
    if not loop.world.leads:
        return None
    model = build_model(loop.classifier.spec).eval()  # plain: no gates and no fast paths
    model.load_state_dict(history.selected_weights)
    classifier = replace(loop.classifier, model=model.to(loop.device))

    val_logits, calibration, curve = None, Calibration(), None
    if splits.val:
        val_logits = classifier.logits(splits.val)
        # A head has judged every training label, which says more than a small validation set.
        known_noise = head.calibration.noise_rate if head else 0.0
        calibration = fit_calibration(val_logits, splits.val.labels, known_noise)
        if head is None:  # on pretrained features a curve gains nothing
            curve = fit_curve(val_logits, splits.val.labels, calibration)
    dynamics, beta = loop.tally.dynamics, loop.config.loss.output_decay
    if isinstance(beta, str):
        beta = auto_beta(len(classifier.classes)) if beta == "auto" else 0.0
    return Fit(
        classifier,
        calibration,
        head.suspects if head else dynamics.suspects(splits.train.labels, calibration.noise_rate),
        classifier.logits,
        val_logits,
        beta,
        float(loop.config.optimizer.weight_decay),
        seconds=sum(row["seconds"] for row in history.metrics) + (head.seconds if head else 0),
        images=sum(row["images"] for row in history.metrics) + (head.images if head else 0),
        selected_epoch=history.selected_epoch,
        metrics=history.metrics,
        curve=curve,
    )
