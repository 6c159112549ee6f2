"""How classes lie in feature space: Figure 6 of the Output Decay paper."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowkey.diagnostics.layers import final_layer
from lowkey.errors import InapplicableError

# Along a direction that the classifier barely reads, undoing it would only magnify rounding.
_WEAKEST_DIRECTION = 0.01


class FeaturePlane(NamedTuple):
    points: Tensor  # (images, 2), or (images, 1) where the features span a line
    within: float  # root mean square distance of a point from its class's centre
    between: float  # mean distance between the centres of two classes


def classifier_features(model: nn.Module, logits: Tensor) -> Tensor:
    """The features behind `logits`, as far as the model's linear classifier reads them.

    No image passes through the model again. Behind a two-unit layer these are the features
    themselves. Otherwise they are their orthogonal projection on the classifier's rows, in
    coordinates that keep distances.
    """
    layer = final_layer(model)
    weight = layer.weight.detach().flatten(1).cpu().double()
    logits = torch.as_tensor(logits).detach().cpu().double()
    if len(weight) != logits.shape[1]:
        raise InapplicableError("The model's last layer does not make its logits.")
    if layer.bias is not None:
        logits = logits - layer.bias.detach().cpu()
    left, strengths, right = torch.linalg.svd(weight, full_matrices=False)
    read = strengths > _WEAKEST_DIRECTION * strengths[0]
    features: Tensor = logits @ left[:, read] / strengths[read]
    return (features @ right[read] if weight.shape[1] == 2 else features).float()


def feature_plane(features: Tensor, labels: Tensor) -> FeaturePlane:
    """Two-unit features as they are, wider ones on their first two principal components.

    The spread and the distance are those of the returned points.
    """
    points = torch.as_tensor(features).detach().cpu().double()
    _, member, sizes = torch.as_tensor(labels).cpu().unique(return_inverse=True, return_counts=True)
    if len(sizes) < 2 or not points.shape[1]:
        raise InapplicableError("It takes features of two classes or more.")
    if points.shape[1] > 2:
        points = points - points.mean(0)
        points = points @ torch.linalg.svd(points, full_matrices=False).Vh[:2].T
    centres = points.new_zeros(len(sizes), points.shape[1]).index_add(0, member, points)
    centres /= sizes[:, None]
    within = (points - centres[member]).square().sum(1).mean().sqrt()
    return FeaturePlane(points.float(), within.item(), torch.pdist(centres).mean().item())
