"""Published ImageNet classifiers, each with its own preprocessing, and ImageNet's classes."""

import contextlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import timm
import torchvision
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn

from lowkey.data.listing import some
from lowkey.errors import UsageError, unknown
from lowkey.models.pretrained import download_advice, note_licence

CLASSES = 1000


class WeightsUnavailableError(UsageError):
    """The model exists, but its weights could not be had."""


class Published(NamedTuple):
    model: nn.Module
    preprocess: Callable[[Image.Image], Tensor]


def full_name(name: str) -> str:
    """`LIBRARY/ARCHITECTURE.WEIGHTS`. The paper's library and weights are the defaults."""
    library, _, bare = name.rpartition("/")
    architecture, _, tag = bare.partition(".")
    if library == "timm":
        return f"timm/{architecture}.{_timm_tag(architecture, tag)}"
    if library not in ("", "torchvision"):
        raise UsageError(f"Unknown model {name!r}. Write torchvision/NAME or timm/NAME.")
    if architecture not in (known := torchvision.models.list_models(torchvision.models)):
        if timm.is_model(architecture):
            raise UsageError(f"torchvision has no {architecture!r}. Did you mean 'timm/{bare}'?")
        raise unknown("torchvision model", architecture, known)
    tags = [weights.name for weights in torchvision.models.get_model_weights(architecture)]
    if tag and tag.upper() not in tags:
        hint = f" For timm's, write timm/{bare}." if bare in timm.list_pretrained() else ""
        raise UsageError(f"torchvision's {architecture} has the weights {', '.join(tags)}.{hint}")
    return f"torchvision/{architecture}.{tag.upper() or tags[0]}"


def _timm_tag(architecture: str, tag: str) -> str:
    name = f"{architecture}.{tag}" if tag else architecture
    if name not in (known := [*timm.list_pretrained(), *timm.list_models()]):
        raise unknown("timm model", name, known)
    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.has_weights or config.num_classes != CLASSES:
        raise UsageError(f"timm/{name} has no weights that classify ImageNet's 1,000 classes.")
    return config.tag or ""


def family(name: str) -> str:
    """The letters that an architecture's name starts with: `vgg`, `resnet`, `wide_resnet`."""
    return str(re.findall(r"/((?:wide_|tf_|legacy_)?[a-z]+)", name)[0])


def load_published(name: str) -> Published:
    """`name` comes from `full_name`. Each library downloads to its own cache."""
    library, bare = name.split("/")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # torch announces downloads on stdout
            if library == "timm":
                note_licence(name.removesuffix("."))
                model = timm.create_model(bare.removesuffix("."), pretrained=True)
                config = resolve_model_data_config(model)
                return Published(model.eval(), create_transform(**config))
            architecture, tag = bare.split(".")
            weights = torchvision.models.get_model_weights(architecture)[tag]
            model = torchvision.models.get_model(architecture, weights=weights)
            return Published(model.eval(), weights.transforms())
    except Exception as error:  # the download clients' errors share no base class
        cause = " ".join(str(error).split())[:200]
        if isinstance(error, HfHubHTTPError):
            cause = f"{download_advice(error)}."
        raise WeightsUnavailableError(f"Its weights could not be loaded: {cause}") from error


def imagenet_indices(classes: Sequence[str]) -> list[int]:
    """Where each class stands among a model's outputs.

    A name starts with its WordNet id, or else all 1,000 are there in ImageNet's own order.
    """
    if len(classes) == CLASSES and (
        classes[0].startswith("tench") or list(classes) == list(map(str, range(CLASSES)))
    ):
        return list(range(CLASSES))
    synsets = timm.data.ImageNetInfo().label_names()  # type: ignore[attr-defined]
    index = {synset: position for position, synset in enumerate(synsets)}
    ids = [re.split(r"[\W_]", name.lower())[0] for name in classes]
    if strangers := [name for name, id in zip(classes, ids, strict=True) if id not in index]:
        raise UsageError(
            f"These classes are not among ImageNet's 1,000: {some(strangers)}. "
            "Name each folder by its WordNet id, as in n03594734 for jeans."
        )
    return [index[id] for id in ids]
