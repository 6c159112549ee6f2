"""Turning an attached model's `state_dict` into that of the plain model."""

from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth.attachment import GATE
from lowkey.depth.gate import SURVIVAL


@torch.no_grad()
def fold_scales(model: nn.Module, state: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Replace each survival rate in `state` by scaled weights, and return the entries as they were.

    A rate that no weights can take stays in `state`. The model's own tensors are not changed.
    """
    originals = {}
    for name, block in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        key = f"{name}.{SURVIVAL}".removeprefix(".")
        if GATE not in vars(block) or key not in state:
            continue
        if state[key] != 1:
            if (weights := vars(block)[GATE].weights_to_fold(block)) is None:
                continue
            for path, layer in block.named_modules(prefix=name, remove_duplicate=False):
                for weight in (weight for weight in weights if weight.owner is layer):
                    entry = f"{path}.{weight.name}".removeprefix(".")
                    originals[entry] = state[entry]
                    state[entry] = weight.scaled(state[key], state[entry])
        originals[key] = state.pop(key)
    return originals
