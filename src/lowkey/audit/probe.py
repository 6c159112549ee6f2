"""Whether mirroring is safe, asked of a quick classifier: ridge regression on random filters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey.data.images import ImageSet
from lowkey.data.related import thumbnails
from lowkey.data.splits import balanced_sample, stratified_folds
from lowkey.seeding import stream

IMAGES = 2000
FOLDS = 5
RIDGE = 0.3  # for features of unit length
SIDE, FILTERS = 32, 48
SIGMAS = 3.0


def mirroring_is_safe(train: ImageSet) -> bool:
    """Whether a classifier that never saw a mirrored image does as well on them, in every class.

    Where it does not, mirroring either changes labels or makes images unlike any real one.
    """
    images = train.subset(balanced_sample(train.labels, IMAGES))
    pixels = thumbnails(images, SIDE)
    plain, mirrored = (
        logits.argmax(1) == images.labels
        for logits in _out_of_fold(images, _edges(pixels), _edges(pixels.flip(3)))
    )
    lost, gained = (images.labels.bincount(m.float()) for m in (plain > mirrored, plain < mirrored))
    # Sign tests, of all images and of each class. Among many classes, one is unlucky by chance.
    overall = (lost - gained).sum() / (lost + gained).sum().clamp(min=1).sqrt()
    by_class = (lost - gained) / (lost + gained).clamp(min=1).sqrt()
    return bool(overall < SIGMAS and by_class.max() < SIGMAS + 0.5)


def _edges(pixels: Tensor) -> Tensor:
    """What random filters find at two scales: in each quarter, and at most anywhere."""
    filters = torch.randn(FILTERS, pixels.shape[1], 5, 5, generator=stream(0, "filters"))
    filters -= filters.mean((2, 3), keepdim=True)

    def pooled(batch: Tensor) -> Tensor:
        maps = [F.conv2d(each, filters).relu_() for each in (batch, F.avg_pool2d(batch, 2))]
        parts = [F.adaptive_avg_pool2d(m, side) for m in maps for side in (1, 2)]
        return torch.cat([part.flatten(1) for part in (*parts, *(m.amax((2, 3)) for m in maps))], 1)

    return torch.cat([pooled(batch) for batch in pixels.split(64)]).sqrt()


def _out_of_fold(images: ImageSet, features: Tensor, *variants: Tensor) -> Tensor:
    """For `features` and each variant of them, every image's scores from a fit without its fold."""
    inputs = F.pad(
        F.normalize(torch.stack([features, *variants]) - features.mean(0), dim=2), (0, 1), value=0.3
    )
    kernels, targets = inputs @ inputs[0].T, F.one_hot(images.labels).float()
    fold_of = stratified_folds(images.labels, images.groups, FOLDS, 0)
    scores = torch.zeros(len(inputs), *targets.shape)
    for held in fold_of.unique()[:, None] == fold_of:
        gram = kernels[0, ~held][:, ~held]
        weights = torch.linalg.solve(gram + RIDGE * torch.eye(len(gram)), targets[~held])
        scores[:, held] = kernels[:, held][:, :, ~held] @ weights
    return scores
