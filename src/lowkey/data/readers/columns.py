"""Which columns of a table hold the images, the labels and the splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowkey.data.listing import SPLIT_WORDS, some
from lowkey.errors import UsageError

PATH_NAMES = re.compile(
    r"(image|img|photo|picture|file)s?(file)?(path|name|id)?|(rel|relative|full)?paths?|fname"
)
LABEL_NAMES = re.compile(r"(fine)?labels?|labelname|class(es|name|label)?|category|targets?")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. Empty ones are worked out."""

    path: str = ""
    label: str = ""


def simplified(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def matching(pattern: re.Pattern[str], header: Sequence[str]) -> list[str]:
    return [name for name in header if pattern.fullmatch(simplified(name))]


def choose_column(
    role: str, given: str, header: Sequence[str], where: str, *guesses: Sequence[str]
) -> str:
    """The column that was `given`, or else the only one in the first guess that has any."""
    if given:
        alike = [name for name in header if simplified(name) == simplified(given)]
        candidates: Sequence[str] = [name for name in header if name == given] or alike
        if not candidates:
            raise UsageError(f"{where} has no column {given!r}, only {some(header, 20)}.")
    else:
        candidates = next(filter(None, guesses), [])
    if len(candidates) != 1:
        raise UsageError(
            f"{where}: cannot tell which column holds the {role}s: "
            f"{some(candidates or header, 20)}. Name it with --{role}-column."
        )
    return candidates[0]


def choose_label(given: str, header: Sequence[str], where: str, others: Sequence[str]) -> str:
    """Among the columns not in `others`: the one with a label's name, or the only one."""
    rest = [name for name in header if name not in others]
    return choose_column("label", given, header, where, matching(LABEL_NAMES, rest), rest)


def split_column(cells: Mapping[str, Sequence[object]], label: str) -> str | None:
    """The column called `split`, or one that holds little else than the names of several splits."""
    for name, values in cells.items():
        splits = [SPLIT_WORDS.get(str(value).strip().lower()) for value in values]
        is_telling = len(set(filter(None, splits))) > 1 and splits.count(None) < len(splits) / 2
        is_label = simplified(name) == simplified(label) or LABEL_NAMES.fullmatch(simplified(name))
        if not is_label and (simplified(name) == "split" or is_telling):
            return name
    return None
