"""How arms and rows are written: `name: flag=value flag=a,b`, and the grids of `--vary`."""

import itertools
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lowkey.config.settings import Settings, to_settings
from lowkey.errors import UsageError
from lowkey.studies.plan import check_size

# Commas separate values, except in brackets and in a ramp's two rates.
_VALUE = re.compile(r"\s*(ramp:[^,]*,[^,]*|\[[^\]]*\]|[^,]+)")
_FIXED = {
    "train.seed": "Arms share their seeds: use --seed and --seeds.",
    "train.device": "The study places its runs: use --device and --jobs.",
    **dict.fromkeys(
        ("data.source", "data.path_column", "data.label_column", "data.group_column"),
        "A comparison has one data set.",
    ),
}
# Without the method named first, the settings after it do nothing.
_DETAILS = {
    "loss.output_decay": ("loss.level", "loss.penalty", "loss.schedule"),
    "depth.schedule": ("depth.scaling", "depth.mode", "depth.progress"),
}


class Variant(NamedTuple):
    name: str
    choices: list[Settings]  # changes to the shared settings; of several, validation picks one


def parse_variant(text: str) -> Variant:
    """Read `name`, `name: flag=value ...`, or the settings alone, which then are the name too."""
    named = re.fullmatch(r"(.*?):(\s.*|)", text, re.DOTALL)
    named = named or re.fullmatch(r"([^=]*):([^=:]+=.*)", text, re.DOTALL)
    name, settings = named.groups() if named else (text, text if "=" in text else "")
    if not name.strip():
        raise UsageError(f"{text!r} needs a name, as in 'strong: output-decay=2'.")
    flags = [word.partition("=")[0] for word in words(settings)]
    if len(set(flags)) < len(flags):
        raise UsageError(f"{text!r} sets a flag twice. To let validation choose, write FLAG=A,B.")
    return Variant(name.strip(), [point.choices[0] for point in grid(words(settings))])


def words(text: str) -> list[str]:
    """Split at spaces, but not inside quotes or a list of numbers, nor beside `=`."""
    lexer = shlex.shlex(re.sub(r"\s*(=|,(?=\s*[-.\d]*\d))\s*", r"\1", text), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return [word.removesuffix(",") for word in lexer]
    except ValueError as error:
        raise UsageError(f"Cannot read {text!r}: {error}.") from error


def grid(assignments: Iterable[str]) -> list[Variant]:
    """Every combination of the values that `flag=value` texts give, in the order given."""
    axes: dict[tuple[str, ...], list[tuple[str, Settings]]] = {}
    for assignment in assignments:
        flag, has_value, text = (part.strip() for part in assignment.partition("="))
        flag = flag.removeprefix("--")
        for value in _values(flag, text) if has_value else [True]:
            settings = to_settings({flag: value})
            for key in settings.keys() & _FIXED.keys():
                raise UsageError(f"{flag} cannot differ within a study. {_FIXED[key]}")
            name = f"{flag}={value}" if has_value else flag
            # A switch that is off sets nothing, and still belongs to its axis.
            keys = tuple(settings or to_settings({flag: True}))
            axes.setdefault(keys, []).append((name, settings))
    check_size(math.prod(map(len, axes.values())))
    points = {}
    for combination in itertools.product(*axes.values()):
        settings = without_idle_details(_merged(part for _, part in combination))
        names = [name for name, part in combination if part.keys() <= settings.keys()]
        points[" ".join(names)] = settings
    return [Variant(name, [settings]) for name, settings in points.items()]


def without_idle_details(settings: Settings) -> Settings:
    """Drop the details of a method that is off, so that "off" is one arm and a valid one."""
    idle = {
        key for method, keys in _DETAILS.items() if settings.get(method) == "off" for key in keys
    }
    return {key: value for key, value in settings.items() if key not in idle}


def _values(flag: str, text: str) -> Sequence[str]:
    values = [text] if flag.endswith("milestones") and "[" not in text else _VALUE.findall(text)
    if not values:
        raise UsageError(f"{flag} needs a value, as in {flag}=VALUE.")
    return [value.strip() for value in values]


def _merged(parts: Iterable[Mapping[str, Any]]) -> Settings:
    return {key: value for part in parts for key, value in part.items()}
