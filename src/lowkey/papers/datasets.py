"""The papers' data sets: what they should hold, and the user's copies of them."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple, cast

from lowkey.data.readers.official import canonical_name
from lowkey.data.sources import Source
from lowkey.errors import UsageError


class PaperData(NamedTuple):
    """An entry of `recipes/papers/datasets.toml`."""

    name: str
    classes: int
    images: int  # in the training split
    test_images: int
    side: int
    channels: int
    settings: str = ""

    def outline(self) -> Source:
        """As much of the source as planning reads, for a dry run."""
        facts = SimpleNamespace(name=self.name, location=self.name, channels=self.channels)
        facts.classes, facts.image_size = [*map(str, range(self.classes))], (self.side, self.side)
        return cast(Source, facts)

    def departures(self, source: Source) -> list[str]:
        """How a copy that is not the whole data set differs from it."""
        train = source.splits.get("train")
        found = len(train.labels) if train else 0, len(source.classes)
        if found == (self.images, self.classes):
            return []
        return [
            f"{found[0]:,} training images of {found[1]:,} classes in place of "
            f"{self.name}'s {self.images:,} of {self.classes:,}"
        ]


def locate(needed: Sequence[str], given: Sequence[str]) -> Mapping[str, str]:
    """Where each needed data set is: at its `NAME=PATH`, at a lone `PATH`, or under its name."""
    places = {name: name for name in needed}
    for text in given:
        name, has_name, path = text.partition("=")
        if has_name and (known := canonical_name(name)):
            if known not in places:
                raise UsageError(f"These rows do not use {known}, only {', '.join(needed)}.")
            places[known] = path
        elif len(needed) == len(given) == 1:
            places[needed[0]] = text
        else:
            choices = " ".join(f"--data {name}=PATH" for name in needed)
            raise UsageError(f"Say which data set {text} is: {choices}")
    return places
