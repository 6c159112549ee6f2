"""From flags, `--set` and recipe files to a checked `Config`."""

import math
import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from lowkey.config.schema import Config, Side, Sides
from lowkey.errors import UsageError, unknown
from lowkey.runs.folder import CONFIG, Run

Settings = dict[str, Any]  # by dotted key, as in "train.epochs"

RECIPES = Path(__file__).parents[1] / "recipes"
MAX_RECIPE_BYTES = 2**20

FLAGS = {
    "model": "model.name",
    "init": "model.init",
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "image_size": "data.image_size",
    "output_decay": "loss.output_decay",
    "depth": "depth.schedule",
    "label_noise": "data.label_noise",
    "corrections": "data.corrections",
    "per_class": "data.per_class",
    "path_column": "data.path_column",
    "label_column": "data.label_column",
    "group_column": "data.group_column",
    "seed": "train.seed",
    "device": "train.device",
}
SWITCHES: dict[str, Settings] = {
    "finetune": {"model.mode": "finetune"},
    "no_flip": {"augment.flip": "off"},
    "tensorboard": {"train.tensorboard": True},
}

_TYPES = {
    f"{section}.{key}": kind
    for section, fields in get_type_hints(Config).items()
    for key, kind in get_type_hints(fields, include_extras=True).items()
}


def to_settings(flags: Mapping[str, Any]) -> Settings:
    """Checked values for flags or dotted keys. `set` holds more, as "key=value" or a mapping."""
    settings: Settings = {}
    for spelled, value in flags.items():
        name = spelled.strip().lstrip("-").replace("-", "_")
        if value is None:
            continue
        if name == "set":
            settings |= to_settings(value if isinstance(value, Mapping) else _assignments(value))
        elif name in SWITCHES:
            settings |= SWITCHES[name] if _parse(name, bool, value) else {}
        elif (key := FLAGS.get(name, name)) in _TYPES:
            settings[key] = _parse(key, _TYPES[key], value)
        else:
            in_a_section = [key for key in _TYPES if key.endswith("." + name.split(".")[-1])]
            raise unknown("setting", spelled, in_a_section or [*FLAGS, *SWITCHES, *_TYPES])
    return settings


def apply_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    for dotted, value in to_settings(settings).items():
        section, key = dotted.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{key: value})})
    return config


def flatten(config: Config) -> Settings:
    return from_sections(asdict(config))


def from_sections(sections: Mapping[str, Any]) -> Settings:
    """Checked settings for a TOML document."""
    settings: Settings = {}
    for section, keys in sections.items():
        if isinstance(keys, Mapping):
            settings |= {f"{section}.{key}": value for key, value in keys.items()}
        else:
            settings[section] = keys
    return to_settings(settings)


def stored_config(run: Run) -> Config:
    def parse(path: Path) -> Config:
        try:
            sections = tomllib.loads(path.read_text("utf-8-sig"))
            return apply_settings(Config(), from_sections(sections))
        except UsageError as error:
            raise UsageError(f"{path} is damaged: {error}") from error

    return run.read(CONFIG, parse)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def read_recipe(recipe: str | os.PathLike[str]) -> Settings:
    """The settings of one of lowkey's recipes, or of a TOML file."""
    path = RECIPES / f"{recipe}.toml" if recipe in recipe_names() else Path(recipe).expanduser()
    if not path.suffix and not path.is_file():
        raise unknown("recipe", str(recipe), recipe_names())
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise UsageError("it is over 1 MB")
        return from_sections(tomllib.loads(path.read_text("utf-8-sig")))
    except UnicodeError as error:
        raise UsageError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot use the recipe {path}: {error}") from error


def _assignments(texts: str | list[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in ([texts] if isinstance(texts, str) else texts)]
    for key, equals, _ in pairs:
        if not equals:
            raise UsageError(f"--set takes section.key=value, and {key!r} has no value.")
    return {key: value.strip() for key, _, value in pairs}


def _parse(key: str, kind: Any, value: Any) -> Any:
    try:
        return _convert(kind, value)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{key} must be {_describe(kind)}, not {value!r}.") from None


def _convert(kind: Any, value: Any) -> Any:
    """`value`, or the text that spells it, as the annotated type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if Sides in arguments:
        parts = re.split("[xX×]", value) if isinstance(value, str) else value
        sides = [
            _convert(Side, side) for side in (parts if isinstance(parts, list | tuple) else [parts])
        ]
        if len(sides) == 1 or (len(sides) == 2 and all(sides)):
            return sides[0] if sides[0] == sides[-1] else f"{sides[0]}x{sides[1]}"
    elif origin is Union:
        number, words = arguments
        return value if value in get_args(words) else _convert(number, value)
    elif origin is Literal:
        return arguments[arguments.index(value)]
    elif origin is Annotated:
        number = _convert(arguments[0], value)
        if arguments[1].low <= number <= arguments[1].high:
            return number
    elif origin is tuple:
        items = value.strip("[]()").replace(",", " ").split() if isinstance(value, str) else value
        return tuple(_convert(arguments[0], item) for item in items)
    elif kind is bool:
        return bool(("false", "true").index(str(value).lower()))
    elif kind is str:
        return os.fspath(value)
    elif isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = kind(value)
        if math.isfinite(number) and (isinstance(value, str) or number == value):
            return number
    raise ValueError(value)


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return ", or ".join(map(_describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is Annotated:
        base, limits = arguments
        upper = f"to {limits.high:,}" if math.isfinite(limits.high) else "up"
        return f"{_describe(base)} from {limits.low} {upper}"
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    if kind is Sides:
        return "a height and a width, as in 112x336"
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
