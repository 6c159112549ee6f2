"""Images worth a person's look: wrong labels, off-topic pictures and copies that conflict."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey.audit.calibration import MIN_NOISE_RATE, Calibration
from lowkey.audit.evidence import Scored
from lowkey.audit.noise import Noise
from lowkey.audit.softmax import softmax
from lowkey.data.images import ImageSet
from lowkey.data.splits import balanced_sample

Reason = Literal["wrong-label", "off-topic", "conflicting-copy"]

# The doubt from which a label is listed under noise. It is under a half, because the labels that
# people get wrong are mostly those of images that the model is unsure of too.
WORTH_A_LOOK = 0.2
SHORT_LIST = 30
NEIGHBOUR = 10  # so that a few off-topic images cannot vouch for each other
BANK = 4096  # images among which neighbours are looked for
CHUNK = 2**20  # logits or cosines at a time, within the processor's cache


class Suspect(NamedTuple):
    split: str
    row: int
    reason: Reason
    suggested: int | None
    score: float  # from 0 to 1


class Opinion(NamedTuple):
    """Of each image's label."""

    doubt: Tensor  # the posterior probability that it is wrong
    predicted: Tensor
    listed: Tensor


def judge_labels(
    logits_of: Callable[[Tensor], Tensor], labels: Tensor, classes: int, calibration: Calibration
) -> Opinion:
    """`logits_of` gives the logits of some rows, from a model that has not memorised them."""
    noise = calibration.noise or Noise.uniform(MIN_NOISE_RATE, classes)
    doubt, of_label, confidence = torch.zeros(3, len(labels))
    predicted = torch.zeros_like(labels)
    for rows in torch.arange(len(labels)).split(max(1, CHUNK // classes)):
        logits, own = logits_of(rows).cpu() / calibration.temperature, labels[rows, None]
        doubt[rows] = noise.posterior(logits, labels[rows]).scatter_(1, own, 0).sum(1)
        probabilities = softmax(logits)
        of_label[rows] = probabilities.gather(1, own)[:, 0]
        confidence[rows], predicted[rows] = probabilities.max(1)
    sizes = labels.bincount(minlength=classes)
    # Nothing can vouch for a class's only image, and logits that all tie say nothing.
    is_rival = (confidence > of_label) & (sizes[labels] > 1)
    if calibration.noise:
        return Opinion(doubt, predicted, is_rival & (doubt > WORTH_A_LOOK))
    # The test can miss noise. So list a few images that look more like another class than that
    # class's own images do on average (Northcutt et al., arXiv 1911.00068).
    typical = (labels.bincount(of_label, classes) / sizes).clamp(min=0.5)
    listed = is_rival & ((doubt > 0.5) | (confidence >= typical[predicted]))
    most = max(SHORT_LIST, math.ceil(MIN_NOISE_RATE * len(labels)))
    listed[(doubt * listed).argsort(descending=True, stable=True)[most:]] = False
    return Opinion(doubt, predicted, listed)


def off_topic(scored: Scored, among: Scored) -> Tensor:
    """The rows that lie far from all images `among`, both for their set and for their class."""
    if scored.features is None or among.features is None or len(among.images) <= 2 * NEIGHBOUR:
        return torch.zeros(0, dtype=torch.int64)
    sample, labels = balanced_sample(among.images.labels, BANK), scored.images.labels
    bank, copies = F.normalize(among.features[sample].float()), among.images.copies[sample]
    distances = torch.zeros(len(labels))
    for rows in torch.arange(len(labels)).split(CHUNK // len(bank)):
        cosines = F.normalize(scored.features[rows].float()) @ bank.T
        cosines.masked_fill_(scored.images.copies[rows, None] == copies, -1)
        distances[rows] = 1 - cosines.topk(NEIGHBOUR).values[:, -1]
    far = distances > _far_out(distances, 3.0)
    for label in labels[far].unique():  # a rare or varied class has few near neighbours
        far[labels == label] &= distances[labels == label] > _far_out(
            distances[labels == label], 1.5
        )
    return far.nonzero()[:, 0][distances[far].argsort(descending=True)]


def list_suspects(
    images: Mapping[str, ImageSet],
    opinions: Mapping[str, Opinion],
    strays: Mapping[str, Tensor],
    reviewed: Mapping[str, Tensor],
) -> list[Suspect]:
    """Worst first, each image once, and none that a person has reviewed. All go by split."""
    found = [
        Suspect(split, row, "off-topic", None, 1.0)
        for split, rows in strays.items()
        for row in rows.tolist()
    ]
    found += _conflicts(images, opinions)
    for split, (doubt, predicted, listed) in opinions.items():
        columns = (each[listed].tolist() for each in (torch.arange(len(doubt)), predicted, doubt))
        rows = zip(*columns, strict=True)
        found += [Suspect(split, row, "wrong-label", rival, score) for row, rival, score in rows]
    once: dict[tuple[str, int], Suspect] = {}
    for suspect in found:
        if not reviewed[suspect.split][suspect.row]:
            once.setdefault((suspect.split, suspect.row), suspect)
    return sorted(once.values(), key=lambda suspect: -suspect.score)


def _conflicts(
    images: Mapping[str, ImageSet], opinions: Mapping[str, Opinion]
) -> Iterator[Suspect]:
    """Copies of one picture under several labels, but for a majority that the model agrees with."""
    pairs = torch.cat([torch.stack([each.copies, each.labels], 1) for each in images.values()])
    pictures, sizes = pairs[:, 0].unique(return_counts=True)
    votes: dict[int, Counter[int]] = {}
    for picture, label in pairs[torch.isin(pairs[:, 0], pictures[sizes > 1])].tolist():
        votes.setdefault(picture, Counter())[label] += 1
    contested = torch.tensor([p for p, count in votes.items() if len(count) > 1], dtype=torch.int64)
    for split, each in images.items():
        for row in torch.isin(each.copies, contested).nonzero()[:, 0].tolist():
            count, label = votes[int(each.copies[row])], int(each.labels[row])
            rival = next(other for other, _ in count.most_common() if other != label)
            if count[label] <= count[rival] or opinions[split].listed[row]:
                score = max(0.5, float(opinions[split].doubt[row]))
                yield Suspect(split, row, "conflicting-copy", rival, score)


def _far_out(distances: Tensor, reach: float) -> Tensor:
    """Tukey's fence: `reach` interquartile ranges above the third quartile.

    In a varied set that could pass 1, the distance of unrelated images, so it stops short of that.
    """
    low, high = distances.quantile(0.25), distances.quantile(0.75)
    return high + (reach * (high - low)).minimum(2 / 3 * (1 - high).abs()) + 1e-4  # for rounding
