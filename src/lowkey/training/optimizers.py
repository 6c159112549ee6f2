"""Optimizers, and the learning rate as a function of progress."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from lowkey.config.schema import OptimizerConfig

MUON_OTHERS_RATE = 0.05  # AdamW's rate for what Muon leaves, as a share of Muon's
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s quintic


def rate_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    """The share of the full learning rate at `step`, counted from 0."""
    if config.schedule == "step":
        return config.gamma ** sum(step >= round(share * steps) for share in config.milestones)
    peak = max(1, round(config.warmup * steps))
    return min((step + 1) / peak, (steps - step) / (steps - peak + 1))


class Optimizers:
    """The optimizers that share a model's parameters. If `capturable`, their rates are tensors."""

    def __init__(
        self, model: nn.Module, config: OptimizerConfig, dtype: torch.dtype, capturable: bool
    ) -> None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.all = _build(parameters, config, dtype)
        self._is_cuda = parameters[0].is_cuda
        self._peak_rates = [group["lr"] for group in self._groups()]
        if capturable:
            for group in self._groups():
                group["lr"] = torch.zeros((), device=parameters[0].device)
        self._start_momentum()

    def set_rates(self, share_of_peak: float) -> None:
        for group, peak in zip(self._groups(), self._peak_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * share_of_peak)
            else:
                group["lr"] = peak * share_of_peak

    def update(self) -> None:
        if self._is_cuda:  # AdamW refuses a capture without this flag, and warns of it outside one
            for group in self._groups():
                group["capturable"] = torch.cuda.is_current_stream_capturing()
        for optimizer in self.all:
            optimizer.step()
            optimizer.zero_grad()

    def moments(self) -> list[Tensor]:
        states = [state for optimizer in self.all for state in optimizer.state.values()]
        return [moment for state in states for moment in state.values()]

    def state_dict(self) -> list[dict[int, Any]]:
        """The moments alone, since options and layouts depend on the device."""
        return [optimizer.state_dict()["state"] for optimizer in self.all]

    def load_state_dict(self, saved: list[dict[int, Any]]) -> None:
        for optimizer, state in zip(self.all, saved, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            for weight, moments in optimizer.state.items():
                for name, moment in moments.items():
                    if moment.ndim == 4:  # a fused optimizer needs the weight's own layout
                        moments[name] = torch.empty_like(weight).copy_(moment)
        self._start_momentum()

    def _start_momentum(self) -> None:
        """Fused SGD fails on a weight whose first gradient comes later than the others' did."""
        for optimizer in self.all:
            if isinstance(optimizer, SGD) and optimizer.defaults["momentum"]:
                for weight in optimizer.param_groups[0]["params"]:
                    optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))

    def _groups(self) -> list[dict[str, Any]]:
        """Looked up each time, since loading an optimizer's state replaces its groups."""
        return [group for optimizer in self.all for group in optimizer.param_groups]


def _build(
    parameters: list[nn.Parameter], config: OptimizerConfig, dtype: torch.dtype
) -> list[Optimizer]:
    rate, momentum, decay = config.learning_rate, config.momentum, float(config.weight_decay)
    fused = parameters[0].device.type in ("cpu", "cuda")  # elsewhere, torch's own choice
    if config.name == "sgd":
        return [
            SGD(parameters, rate, momentum, 0, decay, nesterov=momentum > 0, fused=fused or None)
        ]
    if config.name == "adamw":
        return [_adamw(parameters, rate, momentum, decay, fused)]
    filters = [parameter for parameter in parameters if parameter.ndim == 4]
    others = [parameter for parameter in parameters if parameter.ndim != 4]
    return [
        Muon(filters, rate, momentum, decay, dtype),
        _adamw(others, rate * MUON_OTHERS_RATE, 0.9, decay, fused),
    ]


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
        rate = group["lr"]
        kept = 1 - rate * group["weight_decay"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
            # In channels-last order, the filters are the rows of a matrix without a copy.
            ahead = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)
            update = orthogonalize(ahead.flatten(1).to(self.dtype)).reshape(ahead.shape)
            if isinstance(rate, Tensor):  # `alpha=` would read it on the host
                weight.mul_(kept).addcmul_(update.permute(0, 3, 1, 2), rate, value=-1)
            else:
                weight.mul_(kept).add_(update.permute(0, 3, 1, 2), alpha=-rate)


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
