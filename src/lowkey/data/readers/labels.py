"""One label an image, from the cells of a table. Several are refused, however they are written."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lowkey.data.listing import some
from lowkey.errors import UsageError

ONE_COLUMN = " To learn just one of the columns, name it with --label-column."
_MARKS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_BRACKETED = re.compile(r"[\[({].*[\])}]")
_SEPARATORS = r"[;|]|,(?! )"


_MISSING_NUMBER = {"NaN", "nan", "NA", "N/A", "#N/A", "null", "NULL"}  # where the rest are numbers


def several_labels(where: str, evidence: str, advice: str = "") -> UsageError:
    return UsageError(
        f"{where}: {evidence}, and lowkey trains on one label an image, not several. "
        f"Keep one label for each.{advice}"
    )


def as_mark(cell: object) -> bool | None:
    """Whether a cell such as 1, 0.0, TRUE or an empty one says yes. None if it says neither."""
    text = "" if cell is None else str(cell).strip().lower()
    try:
        return {1.0: True, 0.0: False}.get(float(text.replace(",", ".")))
    except ValueError:
        return _MARKS.get(text)


def from_marks(marks: Mapping[str, Sequence[Any]], names: Sequence[str], where: str) -> list[Any]:
    """The class whose column is marked in each row. `names` are the rows' images."""
    labels = []
    for name, *row in zip(names, *marks.values(), strict=True):
        said = dict(zip(marks, map(as_mark, row), strict=True))
        if None in said.values():
            place = list(said.values()).index(None)
            raise UsageError(
                f"{where} seems to have a column for each class, but {list(marks)[place]!r} is "
                f"{row[place]!r} for {name}. Write 0 or 1 there.{ONE_COLUMN}"
            )
        marked = [title for title, is_marked in said.items() if is_marked]
        if len(marked) > 1:
            raise several_labels(where, f"{name} is marked {some(marked)}", ONE_COLUMN)
        labels.append(marked[0] if marked else None)
    return labels


def from_cells(cells: Sequence[Any], title: str, names: Sequence[str], where: str) -> list[Any]:
    labels = [scalar(_parsed(cell)) for cell in cells]
    for name, label in zip(names, labels, strict=True):
        if isinstance(label, list | tuple | set | dict):
            raise several_labels(where, f"{name} has the labels {str(label)[:80]}")
    texts = {label for label in labels if isinstance(label, str)}
    if (words := {text for text in texts if re.search("[^-+. 0-9]", text)}) <= _MISSING_NUMBER:
        has_numbers = any(texts - words) or not all(isinstance(x, str | None) for x in labels)
        missing = words if has_numbers else set()
        labels, texts = [None if x in missing else x for x in labels], texts - missing
    are_tags = title.lower() == "tags" or all(re.fullmatch("[0-9 ]*", text) for text in texts)
    if joined := _joined(texts, are_tags):
        advice = " If that is the name of one class, join its words with _."
        raise several_labels(where, f"{joined!r} looks like a list of labels", advice)
    return labels


def scalar(label: Any) -> Any:
    """A label as a plain value, from a tensor, a list of one, or a one-hot row."""
    if getattr(label, "ndim", 2) < 2:
        label = label.tolist()
    if isinstance(label, list | tuple) and all(isinstance(x, int | float | str) for x in label):
        if len(label) < 2:
            return label[0] if label else None
        if label.count(1) == 1 and label.count(0) == len(label) - 1:
            return label.index(1)
    return label


def _parsed(cell: Any) -> Any:
    """A list that pandas wrote as text. NumPy writes its own without commas."""
    if isinstance(cell, str) and _BRACKETED.fullmatch(cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(re.sub(r"""(?<=[\d.'"]) +(?=[\d'"])""", ",", cell))
            return list(value) if isinstance(value, list | tuple | set) else cell
    return cell


def _joined(labels: Iterable[str], are_tags: bool) -> str | None:
    """A label that joins tags which other labels use too.

    Names of classes hold spaces as well, as `hot dog` does. Unless they `are_tags`, those count
    only if there are more labels than words, and most are another label with one word added.
    """
    for joint in (_SEPARATORS, ", ", "[ +/&]"):
        tags = {text: frozenset(map(str.strip, re.split(joint, text))) for text in sorted(labels)}
        uses, sets = Counter(tag for own in tags.values() for tag in own), set(tags.values())
        shared = [t for t, own in tags.items() if len(own) > 1 and any(uses[x] > 1 for x in own)]
        grown = [text for text in shared if any(tags[text] - {tag} in sets for tag in tags[text])]
        is_list = len(tags) > len(uses) and (joint == ", " or 2 * len(grown) > len(shared))
        if shared and (joint == _SEPARATORS or are_tags or is_list):
            return shared[0]
    return None
