"""Inside a model: its weights and its active units, Figures 4 and 5 of the Output Decay paper."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowkey.errors import InapplicableError

# ReLU stops at 0, and its smooth relatives (GELU, SiLU, ELU) above -1.
_RECTIFIER_FLOOR = -1.0


class WeightHistogram(NamedTuple):
    layer: str
    edges: Tensor
    counts: Tensor
    std: float
    largest: float  # in magnitude; a few outliers may lie beyond the edges


class ActiveUnits(NamedTuple):
    counts: Tensor  # (height, width): channels above 0 at each position, averaged over images
    channels: int


def weight_histograms(model: nn.Module, bins: int = 60) -> dict[str, WeightHistogram]:
    """Up to `bins` bins each for `early`, `middle`, `last` (convolutions) and `classifier`.

    Layers are taken in the order in which the model defines them, and frozen ones only if all
    are. A model with fewer than three convolutions, such as a ViT, gets only `classifier`.
    """
    names = {module: name for name, module in model.named_modules()}
    chosen: dict[str, nn.Linear | nn.Conv2d] = {}
    if found := convolutions(model):
        found = [layer for layer in found if layer.weight.requires_grad] or found
        chosen = {"early": found[0], "middle": found[len(found) // 2], "last": found[-1]}
    chosen["classifier"] = final_layer(model)
    return {role: _histogram(names[layer], layer.weight, bins) for role, layer in chosen.items()}


def _histogram(layer: str, weight: Tensor, bins: int) -> WeightHistogram:
    values = weight.detach().float().cpu().flatten()
    bins = min(bins, math.isqrt(len(values)) + 1)  # a small layer would look like a comb
    sizes = values.abs()
    largest = sizes.max().item()
    typical = sizes.kthvalue(math.ceil(0.99 * len(sizes))).values.item()
    reach = min(largest, 1.5 * typical) or largest or 1.0  # outliers would squeeze all into one bin
    edges = torch.linspace(-reach, reach, bins + 1)
    counts = values.histc(bins, -reach, reach).long()
    return WeightHistogram(layer, edges, counts, values.std(correction=0).item(), largest)


def convolutions(model: nn.Module) -> list[nn.Conv2d]:
    """Those of the main path; none if there are under three, as with a ViT's patch embedding."""
    classifier = final_layer(model)
    found = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Conv2d)
        and module is not classifier
        and not {"shortcut", "downsample"} & set(name.split("."))
    ]
    return found if len(found) >= 3 else []


def final_layer(model: nn.Module) -> nn.Linear | nn.Conv2d:
    """The last linear layer or convolution, within `model.get_classifier()` if there is one."""
    head = model.get_classifier() if hasattr(model, "get_classifier") else None  # type: ignore[operator]
    searched = head if isinstance(head, nn.Module) else model
    layers = [module for module in searched.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    if not layers:
        raise InapplicableError("The model has no linear classifier.")
    return layers[-1]


def active_units(model: nn.Module, images: Tensor, layer: nn.Module | None = None) -> ActiveUnits:
    """Equation 3: how many channels of the last feature map are above 0 at each position.

    `images` is a batch as the model takes it. The map is the output of `layer` if given, else of
    `model.forward_features`, else the input of the model's last adaptive pooling.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            feature_map = _feature_map(model.eval(), images, layer)
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(feature_map, Tensor) or feature_map.ndim != 4:
        raise InapplicableError("The model does not end on a convolutional feature map.")
    if layer is None and feature_map.min() < _RECTIFIER_FLOOR:
        raise InapplicableError("No rectifier switches off the units of the last feature map.")
    return ActiveUnits((feature_map > 0).sum(1).float().mean(0).cpu(), feature_map.shape[1])


def _feature_map(model: nn.Module, images: Tensor, layer: nn.Module | None) -> object:
    if layer is None and hasattr(model, "forward_features"):
        return model.forward_features(images)  # type: ignore[operator]
    seen: list[Tensor] = []
    if layer is not None:
        hook = layer.register_forward_hook(lambda _, __, output: seen.append(output))
    elif pools := [m for m in model.modules() if isinstance(m, nn.AdaptiveAvgPool2d)]:
        hook = pools[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    else:
        raise InapplicableError("Pass the layer that makes the last feature map as `layer`.")
    with hook:
        model(images)
    return seen[-1] if seen else None
