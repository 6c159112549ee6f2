"""From a config to the data and the untrained classifier of a run."""

from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from lowkey.config.recipes import view_of
from lowkey.config.schema import Config
from lowkey.data.images import ImageSet
from lowkey.data.loading import Dataset, load_images
from lowkey.data.sources import Source
from lowkey.data.splits import Splits, make_splits
from lowkey.data.view import View
from lowkey.devices import pick_device
from lowkey.errors import InapplicableError
from lowkey.models.network import ModelSpec
from lowkey.models.quicknet import Whitening
from lowkey.models.registry import build_model
from lowkey.runs.classifier import Classifier
from lowkey.seeding import derive_seed

WHITENING_PIXELS = 500_000


class Inputs:
    """Keeps a source's decoded images from one run to the next."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._loaded: dict[tuple[View, bool], Dataset] = {}

    def dataset(self, config: Config) -> Dataset:
        view, uncropped = key = view_of(config, self.source), config.augment.crop == "resized"
        if key not in self._loaded:
            self._loaded[key] = load_images(self.source, view, uncropped=uncropped)
            self._loaded[key].note_skipped()
        return self._loaded[key]

    def splits(self, config: Config) -> Splits:
        data = config.data
        splits = make_splits(
            self.dataset(config),
            validation=data.validation,
            per_class=data.per_class,
            label_noise=data.label_noise,
            seed=config.train.seed,
        )
        if splits.val is None and config.model.mode != "head":
            for needs_it, setting in [
                (config.train.select == "best", "train.select=best"),
                (is_tuned_by_trials(config), "--output-decay tune"),
            ]:
                if needs_it:
                    raise InapplicableError(
                        f"{setting} needs validation images, and none are held out. "
                        "Raise data.validation, as in --set data.validation=0.1."
                    )
        return splits


def is_tuned_by_trials(config: Config) -> bool:
    """Otherwise `tune` is settled out of fold, by the head."""
    return config.loss.output_decay == "tune" and config.model.mode == "scratch"


def new_classifier(config: Config, dataset: Dataset, train: ImageSet, folder: Path) -> Classifier:
    """With pretrained weights where the mode asks for them, and otherwise seeded random ones."""
    view, is_pretrained = dataset.view, config.model.mode != "scratch"
    spec = ModelSpec(
        config.model.name,
        len(dataset.classes),
        view.channels,
        (view.height, view.width),
        config.model.feature_units,
        normalized_head=is_pretrained,
    )
    torch.default_generator.manual_seed(derive_seed(config.train.seed, "weights"))
    model = build_model(spec)
    if is_pretrained:
        from lowkey.models.pretrained import load_pretrained, pretrained_input

        load_pretrained(model, spec, config.model.weights)
        mean, std = pretrained_input(spec.name)[2:]
    else:
        mean, std = train.mean_std()
    device = pick_device(config.train.device)
    classifier = Classifier(
        model.to(device), spec, dataset.classes, view, mean, std, folder, device
    )
    for stem in model.modules():
        if isinstance(stem, Whitening):
            count = max(1, WHITENING_PIXELS // (view.height * view.width))
            stem.fit(classifier.normalize(train.take(torch.randperm(len(train))[:count])))
    return classifier


@torch.no_grad()
def needs_float32(classifier: Classifier) -> bool:
    """Whether a strided convolution on the CPU meets a map that is one pixel wide.

    In bfloat16, torch 2.14 leaves part of such a filter's gradient uninitialised.
    """
    layers = [m for m in classifier.model.modules() if isinstance(m, nn.Conv2d) and m.stride[1] > 1]
    if classifier.device.type != "cpu" or not layers:
        return False
    widths = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[3]))
            )
        classifier.model.eval()(
            torch.zeros(1, classifier.spec.channels, *classifier.spec.image_size)
        )
    return 1 in widths
