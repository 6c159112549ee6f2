"""From a config to a plan, in which nothing is left to choose but by training."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lowkey.config.schema import (
    AugmentConfig,
    Config,
    DepthConfig,
    LossConfig,
    Mode,
    OptimizerConfig,
    TrainConfig,
)
from lowkey.config.settings import Settings, flatten
from lowkey.data.corrections import Corrections, read_corrections
from lowkey.data.loading import Dataset
from lowkey.data.splits import Splits, check_not_blank, check_trainable, make_splits
from lowkey.decay import auto_beta
from lowkey.devices import has_wrong_bfloat16_gradients, pick_device, pick_dtype
from lowkey.errors import InapplicableError
from lowkey.models.custom import Factory, architecture_digest, is_custom
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model
from lowkey.training.earlier import Earlier, open_earlier
from lowkey.training.inputs import Inputs

# What `tune` tries, as multiples of Output Decay's `auto`. From scratch, each is a whole training.
TUNED_FACTORS = {"scratch": (0.0, 1.0, 3.0), "head": (0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)}


@dataclass(frozen=True)
class Training:
    """How a network is trained. The first three fields settle what the sections leave open."""

    device: torch.device
    dtype: torch.dtype
    beta: float  # of Output Decay; 0 for none
    train: TrainConfig
    optimizer: OptimizerConfig
    augment: AugmentConfig
    loss: LossConfig
    depth: DepthConfig


@dataclass(frozen=True)
class Plan:
    folder: Path
    settings: Settings  # to be recorded, and compared when the run goes on
    data_name: str
    choice: str  # why this recipe, if a trial chose it
    dataset: Dataset
    corrections: Corrections
    splits: Splits
    split: Callable[[Dataset], Splits]  # made them, and can again once more groups are known
    spec: ModelSpec
    factory: Factory | None  # of a network of the user's own
    mode: Mode
    weights: str  # a file of pretrained weights, in place of the download
    earlier: Earlier | None  # the run that this one goes on from
    start: str  # identifies what the settings only name: a custom network, the earlier weights
    fits_head: bool
    tunes_features: bool
    betas: tuple[float, ...]  # of several, held-out images choose
    head_weight_decay: float | None  # None where held-out images choose
    training: Training

    def build(self) -> nn.Module:
        """The network with random weights, from torch's global generator."""
        return build_model(self.spec, self.factory)

    @property
    def needs_trials(self) -> bool:
        """Without a head to choose among the strengths, each takes a run of its own."""
        return len(self.betas) > 1 and not self.fits_head


def resolve(config: Config, inputs: Inputs, folder: Path) -> Plan:
    """Load and split the data, and settle the network, the device, the precision and strengths."""
    model, dataset = config.model, inputs.dataset(config)
    check_trainable(dataset)
    check_not_blank(dataset.splits["train"])
    view, factory = dataset.view, inputs.factories.get(model.name)
    spec = ModelSpec(
        model.name,
        len(dataset.classes),
        view.channels,
        (view.height, view.width),
        model.feature_units,
        normalized_head=model.mode != "scratch",
    )
    earlier = open_earlier(model.init, factory) if model.init else None
    if earlier:
        spec = replace(spec, pooled_blocks=earlier.classifier.spec.pooled_blocks)
    # Features of a backbone that has trained on these images would flatter a new head.
    fits_head = model.mode != "scratch" and not (earlier and earlier.trained_backbone)
    betas = strengths(config, spec.classes, fits_head)
    corrections = read_corrections(config.data.corrections, dataset)
    uncorrected = partial(
        make_splits,
        validation=config.data.validation,
        per_class=config.data.per_class,
        label_noise=config.data.label_noise,
        seed=config.train.seed,
        seen=earlier.has_trained_on(dataset.splits["train"]) if earlier else None,
    )

    def split(dataset: Dataset) -> Splits:
        return corrections.apply(uncorrected(dataset))

    training = settle(config, spec.classes)
    if training.augment.flip == "auto":
        is_safe = model.mode != "head" and inputs.can_mirror(dataset)
        augment = replace(training.augment, flip="alternate" if is_safe else "off")
        training = replace(training, augment=augment)

    start = [earlier.digest] if earlier else []
    is_at_risk = training.device.type == "cpu" and training.dtype == torch.bfloat16
    if is_custom(model.name) or (is_at_risk and model.mode != "head"):
        with torch.random.fork_rng([]):
            network = build_model(spec, factory)
        start += [architecture_digest(network)] if is_custom(model.name) else []
        if is_at_risk and has_wrong_bfloat16_gradients(network, (view.channels, *spec.image_size)):
            training = replace(training, dtype=torch.float32)

    # When fine-tuning follows, the configured weight decay is its optimizer's.
    decay = config.optimizer.weight_decay if model.mode == "head" else "tune"
    plan = Plan(
        folder=folder,
        settings=flatten(config),
        data_name=inputs.source.name,
        choice=inputs.choice,
        dataset=dataset,
        corrections=corrections,
        splits=split(dataset),
        split=split,
        spec=spec,
        factory=factory,
        mode=model.mode,
        weights=model.weights,
        earlier=earlier,
        start=hashlib.sha256(" ".join(start).encode()).hexdigest()[:32] if start else "",
        fits_head=fits_head,
        tunes_features=fits_head and model.features == "tune" and not earlier,
        betas=betas,
        head_weight_decay=None if isinstance(decay, str) else decay,
        training=training,
    )
    _check_validation(plan)
    return plan


def settle(config: Config, classes: int) -> Training:
    """Under `tune`, with the strength that a search starts from."""
    device, asked = pick_device(config.train.device), config.loss.output_decay
    beta = asked if not isinstance(asked, str) else 0.0 if asked == "off" else auto_beta(classes)
    sections = config.train, config.optimizer, config.augment, config.loss, config.depth
    return Training(device, pick_dtype(config.train.precision, device), beta, *sections)


def strengths(config: Config, classes: int, fits_head: bool) -> tuple[float, ...]:
    is_tuned = config.loss.output_decay == "tune"
    factors = TUNED_FACTORS["head" if fits_head else "scratch"] if is_tuned else (1.0,)
    return tuple(factor * settle(config, classes).beta for factor in factors)


def _check_validation(plan: Plan) -> None:
    if plan.splits.val is not None or plan.mode == "head":
        return
    if plan.needs_trials or plan.training.train.select == "best":
        setting = "--output-decay tune" if plan.needs_trials else "train.select=best"
        raise InapplicableError(
            f"{setting} needs validation images, and none are held out. "
            "Raise data.validation, as in --set data.validation=0.1."
        )
