"""How far an image lies from all that a model was trained on."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowkey.audit.evidence import Scored

NEIGHBOUR = 3  # so that one stray training image makes nothing familiar
FAMILIAR_SHARE = 0.98  # of held-out images, with every class counting alike


class Familiar(NamedTuple):
    bank: Tensor  # some training images' features
    limit: Tensor  # the distance to the bank beyond which an image is unfamiliar

    def unfamiliarity(self, features: Tensor) -> Tensor:
        """A score an image, which is above 1 for an unfamiliar one."""
        return _to_neighbour(_distances(features.float(), self.bank)) / self.limit


def fit_familiar(train: Scored, val: Scored | None) -> Familiar | None:
    """`train` is a sample of the training images."""
    if train.features is None or len(train.images.groups.unique()) <= NEIGHBOUR:
        return None
    bank = train.features.bfloat16().float()  # as it is stored
    own = distances_apart(train, train)
    limit = _balanced_quantile(own, train.images.labels)
    if val and val.features is not None:  # a network draws its own training images together
        unscaled = Familiar(bank, torch.ones(()))
        held = torch.cat([unscaled.unfamiliarity(part) for part in val.features.split(1024)])
        limit = limit.maximum(_balanced_quantile(held, val.images.labels))
    return Familiar(bank, limit.clamp(min=1e-4))


def distances_apart(train: Scored, known: Scored) -> Tensor:
    """Each training image's distance to the `known` ones outside its own group."""
    assert train.features is not None and known.features is not None
    parts = []
    for features, groups in zip(
        train.features.split(1024), train.images.groups.split(1024), strict=True
    ):
        distances = _distances(features, known.features)
        distances[groups[:, None] == known.images.groups] = torch.inf
        parts.append(_to_neighbour(distances))
    return torch.cat(parts)


def _distances(features: Tensor, bank: Tensor) -> Tensor:
    """`|a - b|² / 2|a||b|`: the cosine distance, and more where the lengths differ too."""
    own, theirs = (each.norm(dim=1).clamp(min=1e-6) for each in (features, bank))
    ratios = own[:, None] / theirs
    distances: Tensor = (ratios + 1 / ratios) / 2 - features @ bank.T / (own[:, None] * theirs)
    return distances


def _to_neighbour(distances: Tensor) -> Tensor:
    return distances.topk(NEIGHBOUR, largest=False).values[:, -1]


def _balanced_quantile(distances: Tensor, labels: Tensor) -> Tensor:
    """A rare class has few neighbours, and must not be unfamiliar for that."""
    ordered, order = distances.sort()
    weights = (1 / labels.bincount()[labels[order]]).cumsum(0)
    return ordered[(weights < FAMILIAR_SHARE * weights[-1]).sum()]
