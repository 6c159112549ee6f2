"""Optimizers, and the learning rate as a function of progress."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from lowkey.training.config import OptimizerConfig

MUON_OTHERS_RATE = 0.05  # AdamW's rate for what Muon leaves, as a share of Muon's
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s quintic


def rate_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    """The share of the full learning rate at `step`, counted from 0."""
    if config.schedule == "step":
        return config.gamma ** sum(step >= round(share * steps) for share in config.milestones)
    peak = max(1, round(config.warmup * steps))
    return min((step + 1) / peak, (steps - step) / (steps - peak + 1))


def build_optimizers(
    model: nn.Module, config: OptimizerConfig, dtype: torch.dtype
) -> list[Optimizer]:
    """Optimizers that share the model's parameters. Each group keeps its full rate as `peak_lr`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate, momentum, decay = config.learning_rate, config.momentum, float(config.weight_decay)
    fused = parameters[0].device.type == "cpu"  # elsewhere, torch's own choice
    optimizers: list[Optimizer]
    if config.name == "sgd":
        optimizers = [
            SGD(parameters, rate, momentum, 0, decay, nesterov=momentum > 0, fused=fused or None)
        ]
    elif config.name == "adamw":
        optimizers = [_adamw(parameters, rate, momentum, decay, fused)]
    else:
        filters = [parameter for parameter in parameters if parameter.ndim == 4]
        others = [parameter for parameter in parameters if parameter.ndim != 4]
        optimizers = [
            Muon(filters, rate, momentum, decay, dtype),
            _adamw(others, rate * MUON_OTHERS_RATE, 0.9, decay, fused),
        ]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def _adamw(
    parameters: list[nn.Parameter], rate: float, momentum: float, decay: float, fused: bool
) -> AdamW:
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, rate, (momentum, 0.99), fused=fused or None)


class Muon(Optimizer):
    """Nesterov momentum, made nearly orthogonal before each update (Jordan et al., 2024).

    torch's own Muon takes no convolutions, and always multiplies in bfloat16, which is very slow
    on a CPU without instructions for it.
    """

    def __init__(
        self,
        filters: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__([{"params": filters}], defaults)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
            # In channels-last order, the filters are the rows of a matrix without a copy.
            ahead = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)
            update = orthogonalize(ahead.flatten(1).to(self.dtype)).reshape(ahead.shape)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.permute(0, 3, 1, 2), alpha=-group["lr"])


def orthogonalize(matrix: Tensor, steps: int = 3) -> Tensor:
    """`matrix` with its singular values drawn towards 1, by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
