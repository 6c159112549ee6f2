"""A reproduction at a reduced scale, and the words that say so."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowkey.config.settings import Settings
from lowkey.errors import UsageError
from lowkey.studies.plan import BFLOAT16, INCIDENTAL, differing
from lowkey.studies.variants import words

_LIMITS = ("epochs", "per-class", "seeds")


@dataclass(frozen=True)
class Reduction:
    """Upper limits, where 0 is none. Milestones are shares of training, so they follow."""

    share: float = 1.0  # of the paper's epochs
    epochs: int = 0
    per_class: int = 0
    seeds: int = 0

    @classmethod
    def parse(cls, text: str) -> "Reduction":
        """Read `0.1`, `epochs=30,per-class=100,seeds=2`, or any of those together."""
        share, limits = 1.0, {}
        try:
            for part in ",".join(words(text)).split(","):
                name, has_value, value = part.replace("_", "-").partition("=")
                if not has_value and 0 < float(part) <= 1:
                    share = float(part)
                elif name in _LIMITS and int(value) > 0:
                    limits[name.replace("-", "_")] = int(value)
                else:
                    raise ValueError(part)
        except ValueError:
            raise UsageError(
                f"Cannot read --reduce {text!r}. Give a share of the epochs, as in 0.1, or limits "
                "of at least 1, as in epochs=30,per-class=100,seeds=2."
            ) from None
        return cls(share, **limits)

    def seed_count(self, seeds: int) -> int:
        return min(seeds, self.seeds or seeds)

    def excludes(self, paper: Settings) -> bool:
        """A row that is about its number of images cannot be run with fewer."""
        return bool(0 < self.per_class < paper["data.per_class"])

    def settings(self, paper: Settings) -> Settings:
        epochs = max(1, round(self.share * paper["train.epochs"]))
        return {
            "train.epochs": min(epochs, self.epochs or epochs),
            "data.per_class": paper["data.per_class"] or self.per_class,
        }


def describe_departures(
    pairs: Sequence[tuple[Settings, Settings]], seeds: int, paper_seeds: int
) -> list[str]:
    """How each (ours, the paper's) pair of configs differs."""
    phrases = {
        _phrase(key, ours[key], paper[key]): None
        for ours, paper in pairs
        for key in differing([ours, paper])
        if key not in INCIDENTAL
    }
    return [*phrases, *([f"{seeds} of {paper_seeds} seeds"] if seeds < paper_seeds else [])]


def _phrase(key: str, ours: int, paper: int) -> str:
    if key == "train.epochs" and ours < paper:
        return f"{ours} of {paper} epochs"
    if key == "train.precision":
        return BFLOAT16
    if key == "data.per_class" and not paper:
        return f"{ours} images a class"
    return f"{key}={ours} in place of {paper}"
