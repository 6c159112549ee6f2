"""Choosing a recipe for the data, and refusing what cannot work before any work is done."""

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lowkey.augment.pipeline import Augment
from lowkey.config.schema import Config, DataConfig
from lowkey.config.settings import (
    Settings,
    apply_settings,
    flatten,
    read_recipe,
    recipe_names,
    stored_config,
    to_settings,
)
from lowkey.console import counted
from lowkey.data.sources import Source
from lowkey.data.splits import parse_noise
from lowkey.data.view import View
from lowkey.depth import parse_schedule
from lowkey.devices import pick_device
from lowkey.errors import InapplicableError, UsageError, require_extra
from lowkey.models.custom import is_custom
from lowkey.models.registry import check_model_name, has_residual_blocks
from lowkey.runs.folder import Run

SMALL_IMAGES = 64  # px; anything larger is a photo
CUSTOM_PHOTO_SIZE = 224  # what nearly every published network for photos takes
# Bicubic centre crops, as timm has them. Importing it would double the time of `inspect`.
KNOWN_CROPS = {"timm/vit_small_patch14_dinov2.lvd142m": 1.0}
FEWEST_STEPS, MOST_EPOCHS = 300, 60  # of the small-image recipe, on a small set

_OF_THE_NETWORK = (
    *("model.name", "model.mode", "model.feature_units", "model.features"),
    *("data.image_size", "data.crop_mode", "data.interpolation", "data.levels"),
)
_NOT_INHERITED = (
    *("data.source", "data.path_column", "data.label_column", "data.per_class", "data.label_noise"),
    *("data.group_column", "data.groups", "data.corrections"),
    *("model.weights", "model.init", "train.device", "train.tensorboard"),
)
_NEED_EPOCHS = (
    *("train.epochs", "train.batch_size", "train.select", "train.track_test", "loss.schedule"),
    *("train.step", "train.tensorboard"),
    *("optimizer.", "augment.", "depth."),
)


def choose_config(
    source: Source, recipe: str | os.PathLike[str] | None, settings: Settings
) -> Config:
    """The whole config: a recipe of lowkey's, then the user's recipe file, then `settings`."""
    settings = to_settings(settings)
    from_file = read_recipe(recipe) if recipe and recipe not in recipe_names() else {}
    given = from_file | settings
    if given.get("model.init"):
        given["model.init"] = str(Path(given["model.init"]).expanduser().resolve())
    inherited = _inherited(given)
    name = recipe_name(source, recipe, given)
    base = read_recipe(name) | inherited
    if "train.precision" not in base and _is_for_cuda(given.get("train.device", "auto")):
        base["train.precision"] = "auto"  # float32 would leave most of the card unused
    config = apply_settings(Config(), base | given | {"data.source": source.location})
    if "model.name" in given:
        check_model_name(config.model.name)

    if config.model.name != base.get("model.name") and "data.image_size" not in given | inherited:
        # A recipe's image size was chosen for the recipe's model, and this is another.
        config = apply_settings(config, {"data.image_size": 0})
    if not config.data.image_size and not inherited:
        config = apply_settings(config, {"data.image_size": _usual_size(config, source)})
    if config.model.mode != "scratch" and not inherited:
        interpolation = given.get("data.interpolation", _own_interpolation(config.model.name))
        config = apply_settings(config, {"data.interpolation": interpolation})
    if name == "small" and "train.epochs" not in given | inherited:
        config = apply_settings(config, {"train.epochs": _enough_epochs(config, source)})
    for key in ("model.weights", "data.corrections"):
        if file := flatten(config)[key]:
            config = apply_settings(config, {key: Path(file).expanduser().resolve()})

    # A run's config.toml spells out every setting of its release, also those nobody asked for.
    sections = {key.partition(".")[0] for key in from_file}
    is_a_runs = "data.source" in from_file and sections == vars(config).keys()
    unasked = flatten(Config()) | base if is_a_runs else {}
    asked = {key: value for key, value in from_file.items() if value != unasked.get(key)}
    _check_applicable(config, asked | settings)
    _check_values(config, source)
    return config


def recipe_name(source: Source, recipe: str | os.PathLike[str] | None, settings: Settings) -> str:
    """The recipe asked for by name, or else the one that suits the model and the images."""
    settings = _inherited(settings) | settings
    if isinstance(recipe, str) and recipe in recipe_names():
        asks_more = recipe == "photos" and settings.get("model.mode") == "finetune"
        return "finetune" if asks_more else recipe
    model, mode = settings.get("model.name", ""), settings.get("model.mode")
    if mode in ("head", "finetune"):
        return "photos" if mode == "head" else "finetune"
    if model.startswith("timm/"):
        return "resnet" if mode == "scratch" else "photos"
    if model:
        return "small" if model.startswith("quicknet") else "resnet"
    size = max(DataConfig(image_size=settings.get("data.image_size", 0)).sides) or max(
        source.image_size
    )
    return "small" if size <= SMALL_IMAGES or mode == "scratch" else "photos"


def view_of(config: Config, source: Source) -> View:
    if config.model.init:
        return Run(config.model.init).description["view"]
    data = config.data
    height, width = data.sides if data.image_size else source.image_size
    channels = source.channels if config.model.mode == "scratch" else 3
    if data.crop_mode == "whole":
        return View(height, width, channels, 1.0, "squash", data.interpolation)
    view = View(height, width, channels, 1.0, data.crop_mode, data.interpolation)
    if config.model.mode == "scratch":
        # ImageNet's convention: train on resized crops, evaluate on the central 224 of 256 px.
        return replace(view, crop=0.875) if config.augment.crop == "resized" else view
    if data.crop_mode == "border":  # timm fills it with the mean colour
        mean = bytes(round(255 * value) for value in _pretrained_input(config).mean)
        view = replace(view, border=f"#{mean.hex()}")
    crop = KNOWN_CROPS.get(config.model.name) or _pretrained_input(config).crop
    return replace(view, crop=crop)


def describe(config: Config) -> str:
    """The settings that matter most, in a sentence for the user."""
    beta = config.loss.output_decay
    if config.model.mode == "head":
        return f"a linear head on frozen {config.model.name} features; output decay {beta}"
    start = "from scratch" if config.model.mode == "scratch" else "fine-tuned"
    start = f"from {config.model.init}" if config.model.init else start
    flips = {"off": "off", "auto": "if it looks safe"}.get(config.augment.flip, "on")
    return (
        f"{config.model.name} {start}, {counted(config.train.epochs, 'epoch')} of "
        f"{config.optimizer.name} in batches of {config.train.batch_size}; output decay {beta}; "
        f"stochastic depth {config.depth.schedule}; mirroring {flips}"
    )


def _inherited(given: Settings) -> Settings:
    """The settings that `--init` takes over: how its run saw pictures and, if it did, trained."""
    if not given.get("model.init"):
        return {}
    run = Run(given["model.init"])
    summary, earlier = run.summary, flatten(stored_config(run))
    for key in given.keys() & _OF_THE_NETWORK:
        is_free = key == "model.name" and is_custom(given[key])  # its function may have moved
        is_free |= key == "model.mode" and (earlier[key], given[key]) == ("head", "finetune")
        if given[key] != earlier[key] and not is_free:
            raise InapplicableError(f"--init keeps the {key} of its run. Leave that setting out.")
    if summary["mode"] == "head":
        return {key: earlier[key] for key in _OF_THE_NETWORK}
    if earlier["loss.output_decay"] == "tune":
        earlier["loss.output_decay"] = summary["output_decay"]
    return {key: value for key, value in earlier.items() if key not in _NOT_INHERITED}


def _is_for_cuda(device: str) -> bool:
    """A named device need not be here: a cluster may train the run."""
    return (pick_device().type if device == "auto" else device).startswith("cuda")


def _pretrained_input(config: Config) -> Any:
    from lowkey.models.pretrained import pretrained_input

    return pretrained_input(config.model.name)


def _own_interpolation(name: str) -> str:
    if name in KNOWN_CROPS or not name.startswith("timm/"):
        return "bicubic"
    from lowkey.models.pretrained import pretrained_interpolation

    return pretrained_interpolation(name)


def _usual_size(config: Config, source: Source) -> int:
    is_timm = config.model.name.startswith("timm/")
    if config.model.mode == "scratch" and max(source.image_size) <= SMALL_IMAGES:
        return 0
    if is_custom(config.model.name):
        return CUSTOM_PHOTO_SIZE
    return _pretrained_input(config).size if is_timm else SMALL_IMAGES


def _enough_epochs(config: Config, source: Source) -> int:
    images = len(next(iter(source.splits.values())).labels)
    if config.data.per_class:
        images = min(images, config.data.per_class * len(source.classes))
    wanted = math.ceil(FEWEST_STEPS / math.ceil(images / config.train.batch_size))
    return max(config.train.epochs, min(wanted, MOST_EPOCHS))


def _check_applicable(config: Config, settings: Settings) -> None:
    model, depth = config.model, config.depth.schedule
    if model.mode != "scratch" and not model.name.startswith("timm/"):
        raise InapplicableError(
            f"{model.name} has no pretrained weights to start from. Choose a timm/NAME model, "
            "or train it from scratch with --recipe resnet."
        )
    if is_custom(model.name) and model.feature_units:
        raise InapplicableError("model.feature_units cannot act on a network of your own.")
    if model.mode == "scratch" and model.weights:
        raise InapplicableError("model.weights cannot act on a network trained from scratch.")
    if model.mode == "head":
        asked = settings | {"depth.schedule": depth}
        for key, value in asked.items():
            needs_epochs = key.startswith(_NEED_EPOCHS) and key != "optimizer.weight_decay"
            if needs_epochs and value not in ("off", 0):
                raise InapplicableError(
                    f"{key}={value} cannot act on a frozen backbone, whose features are "
                    "computed once. Add --finetune to train the whole network."
                )
        return
    if depth != "off" and not has_residual_blocks(model.name):
        raise InapplicableError(f"{model.name} has no residual blocks for --depth to skip.")
    if config.optimizer.weight_decay == "tune":
        raise InapplicableError(
            "Only a head on frozen features tunes its weight decay. For a whole network, use "
            "lowkey compare --vary optimizer.weight_decay=VALUE."
        )


def _check_values(config: Config, source: Source) -> None:
    if config.train.tensorboard:
        require_extra("tensorboard", "tensorboard")
    parse_noise(config.data.label_noise)
    view = view_of(config, source)
    Augment((), (), 0, **asdict(config.augment)).check(view.height, view.width)
    if config.depth.schedule != "off":
        try:
            parse_schedule(config.depth.schedule)
        except ValueError as error:
            raise UsageError(str(error)) from error
