"""Seeded holdouts, subsets, folds and label noise. Each has a random stream of its own."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowkey.data.images import ImageSet
from lowkey.data.listing import some
from lowkey.data.loading import Dataset
from lowkey.errors import UsageError
from lowkey.seeding import stream


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    val: ImageSet | None
    test: ImageSet | None


def make_splits(
    dataset: Dataset,
    *,
    validation: float,
    per_class: int = 0,
    label_noise: str = "off",
    seed: int = 0,
    seen: Tensor | None = None,
) -> Splits:
    """The images to train on, validate on and test on.

    Where the data has no `val`, `validation` of the training images are held out: a share, or from
    1 a count. `per_class` then limits what is trained on. Noise never touches the test split.
    Training images that `seen` marks are known to the network already, and are not held out.
    """
    check_trainable(dataset)
    noise, classes = parse_noise(label_noise), len(dataset.classes)
    train = _with_noise(dataset.splits["train"], noise, classes, stream(seed, "noise", "train"))
    val, test = (
        dataset.splits[split].subset(dataset.fair_rows(split)) if split in dataset.splits else None
        for split in ("val", "test")
    )
    if val is not None:
        val = _with_noise(val, noise, classes, stream(seed, "noise", "val"))
    elif validation > 0:
        count = round(validation if validation >= 1 else validation * len(train))
        if validation >= len(train):
            raise UsageError(
                f"data.validation asks for {count:,} of the {len(train):,} training images. "
                "Give a smaller count, or a share such as 0.1."
            )
        draws, is_grouped = stream(seed, "holdout"), train.store.groups is not None
        held = _hold_out(train.true_labels, train.groups, count, draws, seen, is_grouped)
        if held.any():
            train, val = train.subset(_where(~held)), train.subset(_where(held))
    if per_class:
        train = train.subset(_first_of_each_class(train, per_class, stream(seed, "per-class")))
    return Splits(train, val, test)


def check_trainable(dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        raise UsageError(f"The data has no training split, only {', '.join(dataset.splits)}.")
    present = {split: set(images.labels.tolist()) for split, images in dataset.splits.items()}
    if len(present["train"]) < 2:
        raise UsageError(
            "Training needs at least two classes, and the training images are all "
            f"{dataset.classes[min(present['train'])]!r}. Put each class in a folder of its own."
        )
    for split, labels in present.items():
        if unknown := [dataset.classes[label] for label in sorted(labels - present["train"])]:
            known = [dataset.classes[label] for label in sorted(present["train"])]
            raise UsageError(
                f"The {split} split has classes without a readable training image: "
                f"{some(unknown)}. The training classes are {some(known, 20)}."
            )


def check_not_blank(train: ImageSet) -> None:
    """One flat colour may be a class, but not most of the images of several."""
    _, kind_of, counts = train.copies.unique(return_inverse=True, return_counts=True)
    rows = _where(kind_of == counts.argmax())
    if 2 * len(rows) > len(train) and len(train.labels[rows].unique()) > 1:
        pixels = train.take(rows[:1]).flatten(2)
        if (pixels == pixels[..., :1]).all():
            raise UsageError(
                f"{len(rows):,} of the {len(train):,} training images come out blank, such as "
                f"{train.names[int(rows[0])]}. They are empty, or too faint for 8 bits: of 16-bit "
                "colour files only the upper 8 are read. Save them in grey, or pass arrays."
            )


def parse_noise(text: str) -> tuple[str, float]:
    """The kind and the rate of `off`, `symmetric:RATE` or `pair:RATE`."""
    if text == "off":
        return "off", 0.0
    kind, _, number = text.partition(":")
    try:
        if kind in ("symmetric", "pair") and 0 <= float(number) <= 1:
            return kind, float(number)
    except ValueError:
        pass
    raise UsageError(
        f"Label noise {text!r} should be off, symmetric:RATE or pair:RATE, "
        "with a rate from 0 to 1, as in symmetric:0.2."
    )


def stratified_folds(labels: Tensor, groups: Tensor, folds: int, seed: int) -> Tensor:
    """The fold of each image: every class is dealt out evenly, and duplicates stay together."""
    group_of, order, group_labels, sizes = _shuffled_groups(labels, groups, stream(seed, "folds"))
    totals = [0] * folds
    of_class = {label: [0] * folds for label in set(group_labels)}
    fold_of = [0] * len(order)
    for group in sorted(order, key=lambda group: (group_labels[group], -sizes[group])):
        counts = of_class[group_labels[group]]
        fold = fold_of[group] = min(zip(counts, totals, range(folds), strict=True))[2]
        counts[fold] += sizes[group]
        totals[fold] += sizes[group]
    return torch.tensor(fold_of, dtype=torch.int64)[group_of]


def balanced_sample(labels: Tensor, count: int) -> Tensor:
    """Up to `count` rows, always the same, in which rare classes keep most of their images."""
    weights = 1 / labels.bincount()[labels]
    return weights.multinomial(min(count, len(labels)), generator=stream(0, "sample")).sort().values


def _with_noise(
    images: ImageSet, noise: tuple[str, float], classes: int, generator: torch.Generator
) -> ImageSet:
    """Symmetric noise moves a label to any other class, pair noise to the next one."""
    kind, rate = noise
    if not rate:
        return images
    is_wrong = torch.rand(len(images), generator=generator) < rate
    shift = torch.randint(
        1, classes if kind == "symmetric" else 2, is_wrong.shape, generator=generator
    )
    return replace(images, labels=(images.true_labels + is_wrong * shift) % classes)


def _hold_out(
    labels: Tensor,
    groups: Tensor,
    count: int,
    generator: torch.Generator,
    seen: Tensor | None,
    overshoot: bool,
) -> Tensor:
    """A mask of about `count` images, in whole groups, that leaves every class in training."""
    group_of, order, group_labels, sizes = _shuffled_groups(labels, groups, generator)
    room = _quotas(labels.bincount(), count, generator)
    # Each class keeps one group, whichever of its own comes last, so the draw stays uniform.
    rank = torch.tensor(order).argsort()[group_of]
    last = torch.full((len(room),), -1).scatter_reduce(0, labels, rank, "amax")
    kept = {order[place] for place in last.tolist() if place >= 0}
    kept |= set() if seen is None else set(group_of[seen].tolist())
    held = [False] * len(order)
    for group in order:
        if sizes[group] <= room[group_labels[group]] and group not in kept:
            room[group_labels[group]] -= sizes[group]
            held[group] = True
    if overshoot:  # a class whose groups are all too large would otherwise go unchecked
        unchecked = set(group_labels) - set(labels[torch.tensor(held)[group_of]].tolist())
        for group in sorted(order, key=sizes.__getitem__):
            label = group_labels[group]
            if label in unchecked and room[label] > 0 and group not in kept:
                held[group] = True
                unchecked -= set(labels[group_of == group].tolist())
    return torch.tensor(held)[group_of]


def _quotas(class_sizes: Tensor, count: int, generator: torch.Generator) -> list[int]:
    """`count` shared out in proportion. What rounding leaves goes to the largest remainders."""
    total = int(class_sizes.sum())
    quotas, remainders = class_sizes * count // total, class_sizes * count % total
    order = torch.randperm(len(class_sizes), generator=generator)
    order = order[remainders[order].argsort(descending=True, stable=True)]
    order = order[quotas[order] + 1 < class_sizes[order]]
    quotas[order[: count - int(quotas.sum())]] += 1
    return quotas.tolist()


def _shuffled_groups(
    labels: Tensor, groups: Tensor, generator: torch.Generator
) -> tuple[Tensor, list[int], list[int], list[int]]:
    """Each image's group, the groups in random order, and each group's label and size."""
    _, group_of, sizes = groups.unique(return_inverse=True, return_counts=True)
    # Groups are known by their first image: their numbers depend on the view, and this must not.
    first = torch.full_like(sizes, len(labels))
    first = first.scatter_reduce(0, group_of, torch.arange(len(labels)), "amin")
    order = first.argsort()[torch.randperm(len(sizes), generator=generator)]
    return group_of, order.tolist(), labels[first].tolist(), sizes.tolist()


def _first_of_each_class(images: ImageSet, count: int, generator: torch.Generator) -> Tensor:
    """The first `count` of each class in one random order, so that smaller subsets nest."""
    order = torch.randperm(len(images), generator=generator)
    labels, by_class = images.true_labels[order].sort(stable=True)
    place_in_class = torch.arange(len(images)) - torch.searchsorted(labels, labels)
    return order[by_class[place_in_class < count]].sort().values


def _where(mask: Tensor) -> Tensor:
    return mask.nonzero().flatten()
