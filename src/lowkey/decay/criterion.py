"""Output Decay around any criterion."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowkey.decay import penalties
from lowkey.decay.penalties import DEFAULT_LEVEL, Beta, Penalty

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear-up": lambda progress: progress,
    "linear-down": lambda progress: 1 - progress,
    "warm-up": lambda progress: min(progress / 0.25, (1 - progress) / 0.75),
}

_CROSS_ENTROPY = (nn.CrossEntropyLoss, F.cross_entropy)
_MULTI_LABEL = (nn.MultiLabelSoftMarginLoss, F.multilabel_soft_margin_loss)
_BINARY = (
    *(nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits),
    *(nn.SoftMarginLoss, F.soft_margin_loss),
    *_MULTI_LABEL,
)
_NOT_ON_LOGITS = (
    *(nn.NLLLoss, F.nll_loss),
    *(nn.BCELoss, F.binary_cross_entropy),
    *(nn.KLDivLoss, F.kl_div),
)


class OutputDecay(nn.Module):
    """`criterion(logits, target)` plus `output_decay(logits)`, reduced as the criterion is.

    Positions that the criterion ignores are not penalised. Class weights act on the criterion
    alone. `beta`, `level` and `penalty` are those of `output_decay`.

    Args:
        level: May also be "epoch-mean", the previous epoch's mean logit: call `end_epoch()`.
        schedule: How `beta` moves over training. Any but "constant" needs `step(progress)`.
        dim: The class dimension. For torch's cross-entropy it is 1 unless given, and any other
            is moved there, so that `dim=-1` takes (batch, tokens, classes).
        binary: Each logit feeds a sigmoid of its own. Unless given, a criterion that is not
            torch's is tried on three constant inputs, once, to tell it from a softmax.
        reduction, ignore_index: Read from the criterion; give them where it hides them.

    >>> criterion = OutputDecay(nn.CrossEntropyLoss(), beta=1.0, level=0.0)
    >>> criterion(torch.tensor([[2.0, 2.0]]), torch.tensor([0]))  # ln 2 + 2
    tensor(2.6931)
    """

    def __init__(
        self,
        criterion: Callable[..., Tensor],
        beta: Beta = "auto",
        level: float | Literal["batch-mean", "epoch-mean"] = DEFAULT_LEVEL,
        *,
        penalty: Penalty = "l2",
        schedule: str = "constant",
        dim: int | None = None,
        binary: bool | None = None,
        reduction: str | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__()
        penalties.check_options(beta, DEFAULT_LEVEL if level == "epoch-mean" else level, penalty)
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {tuple(SCHEDULES)}, not {schedule!r}.")
        if reduction not in (None, "mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        if _is_one_of(criterion, _NOT_ON_LOGITS):
            raise ValueError(
                "This criterion takes probabilities or their logarithms, and Output Decay acts on "
                "logits. Use CrossEntropyLoss or BCEWithLogitsLoss, or add output_decay(logits)."
            )
        self.criterion = criterion
        self.beta, self.level, self.penalty, self.schedule = beta, level, penalty, schedule
        self.dim = dim
        self.binary = _is_one_of(criterion, _BINARY) if binary is None else binary
        is_known = binary is not None or _is_one_of(criterion, _CROSS_ENTROPY)
        self._has_softmax = True if is_known or (beta != "auto" and penalty != "kl") else None
        self.reduction = reduction or _setting(criterion, "reduction", "mean")
        self.ignore_index = (
            _setting(criterion, "ignore_index", -100) if ignore_index is None else ignore_index
        )
        # Plain Output Decay has no state, and adds no key to its owner's state_dict.
        self.history = _History() if schedule != "constant" or level == "epoch-mean" else None

    def step(self, progress: float) -> None:
        """Set the progress of the whole training, from 0 to 1."""
        if not 0 <= progress <= 1:
            raise ValueError(f"Progress runs from 0 to 1, and cannot be {progress}.")
        if self.history is not None:
            if progress < self.history.progress:
                raise ValueError(
                    f"Progress went back from {self.history.progress:.4g} to {progress:.4g}. "
                    "It covers the whole training, not one epoch."
                )
            self.history.progress = float(progress)
            self.history.set(factor=SCHEDULES[self.schedule](progress))

    def end_epoch(self) -> None:
        """Make the mean logit seen in training since the last call the "epoch-mean" level."""
        if self.history is not None:
            self.history.end_epoch()

    def make_capturable(self, device: torch.device) -> dict[str, Tensor]:
        """Keep all that changes in training in tensors on `device`, as a CUDA graph needs.

        Returns them by name. Call `step` and `end_epoch` outside the graph.
        """
        return {} if self.history is None else self.history.keep_on(device)

    def forward(self, logits: Tensor, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        dim = self.dim
        if _is_one_of(self.criterion, _CROSS_ENTROPY):
            if dim is not None and logits.ndim > 1:
                logits = logits.movedim(dim, 1)
                target = target.movedim(dim, 1) if target.ndim == logits.ndim else target
            dim = min(1, logits.ndim - 1)
        dim = penalties.softmax_dim(logits, dim, self.binary)
        if self._has_softmax is None and dim is not None:
            self._has_softmax = _ignores_shifts(
                lambda constant: self.criterion(constant, target, *args, **kwargs), logits
            )
        softmax = dim if self._has_softmax else None
        loss = self.criterion(logits, target, *args, **kwargs)

        mask = _counted(logits, target, dim, kwargs.get("ignore_index", self.ignore_index))
        logits, mask = penalties.prepare(logits, mask, dim)
        terms = penalties.penalty_terms(logits, self._level(logits, mask), self.penalty, softmax)
        beta = penalties.strength(self.beta, logits, softmax) * self._schedule_factor()
        reduction = kwargs.get("reduction", self.reduction)
        return loss + beta * self._reduce(terms, mask, dim, loss, reduction)

    def _level(self, logits: Tensor, mask: Tensor | None) -> float | Tensor:
        if not isinstance(self.level, str):
            return self.level
        mean = penalties.masked_mean(logits.detach(), mask)
        if self.level == "batch-mean" or self.history is None:
            return mean
        if self.training:
            self.history.add(mean, logits.numel() if mask is None else mask.sum())
        return self.history.level

    def _schedule_factor(self) -> float | Tensor:
        if self.history is not None and self.history.tensors and self.schedule != "constant":
            return self.history.factor
        progress = 0.0 if self.history is None else self.history.progress
        if progress < 0 and self.schedule != "constant" and self.training:
            raise RuntimeError(
                f"The schedule {self.schedule!r} needs criterion.step(progress) as training goes."
            )
        return SCHEDULES[self.schedule](max(0.0, progress))

    def _reduce(
        self, terms: Tensor, mask: Tensor | None, dim: int | None, loss: Tensor, reduction: str
    ) -> Tensor:
        if loss.ndim == 0 and reduction != "sum":
            return penalties.masked_mean(terms, mask)
        if mask is not None:
            terms = terms.where(mask, 0)
        if loss.shape == terms.shape:
            return terms
        if dim is not None:
            terms = terms.mean(dim)
        elif _is_one_of(self.criterion, _MULTI_LABEL):
            terms = terms.mean(-1)
        if loss.ndim == 0:
            return terms.sum()
        if loss.numel() != terms.numel() and loss.shape != terms.shape[: loss.ndim]:
            raise ValueError(
                f"A loss of shape {tuple(loss.shape)} has no value for each sample or position."
            )
        return terms.reshape(*loss.shape, -1).mean(-1)


class _History(nn.Module):
    """What resuming needs. It is no buffer, since casting a model to half would round it."""

    def __init__(self) -> None:
        super().__init__()
        self.progress = -1.0  # not stepped yet
        self.factor: float | Tensor = 0.0  # the schedule's, at that progress
        self.level: float | Tensor = DEFAULT_LEVEL
        self.total: float | Tensor = 0.0
        self.count: int | Tensor = 0
        self.tensors: dict[str, Tensor] = {}

    def keep_on(self, device: torch.device) -> dict[str, Tensor]:
        names = "factor", "level", "total", "count"
        self.tensors = {name: torch.as_tensor(vars(self)[name], device=device) for name in names}
        vars(self).update(self.tensors)
        return self.tensors

    def set(self, **values: float | Tensor) -> None:
        for name, value in values.items():
            self.tensors[name].fill_(value) if self.tensors else setattr(self, name, value)

    def add(self, mean: Tensor, count: int | Tensor) -> None:
        # A batch that overflowed is skipped by the gradient scaler, and must not spoil the level.
        count = count * mean.isfinite()
        self.set(total=self.total + mean.nan_to_num() * count, count=self.count + count)

    def end_epoch(self) -> None:
        if self.count:
            self.set(level=float(self.total) / int(self.count))
        self.set(total=0.0, count=0)

    def get_extra_state(self) -> Tensor:
        values = [self.progress, float(self.level), float(self.total), int(self.count)]
        return torch.tensor(values, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.progress, level, total, count = state.tolist()
        self.set(level=level, total=total, count=int(count))


def _counted(logits: Tensor, target: Any, dim: int | None, ignored: int | None) -> Tensor | None:
    """Where the criterion counts a position, if the target has one label for each."""
    shape = [1 if axis == dim else size for axis, size in enumerate(logits.shape)]
    if ignored is None or not isinstance(target, Tensor) or target.numel() != math.prod(shape):
        return None
    if ignored < 0 and not target.dtype.is_signed:
        return None  # in uint8, -100 would stand for class 156
    return target.ne(ignored).reshape(shape)


@torch.no_grad()
def _ignores_shifts(loss: Callable[[Tensor], Tensor], logits: Tensor) -> bool:
    """A softmax is the same when a number is added to every logit, and a sigmoid is not."""
    zero, *shifted = (loss(torch.full_like(logits, value)).mean() for value in (0, -2, 2))
    torch.clear_autocast_cache()  # a criterion's weights, cast here, would get no gradient
    return all(torch.allclose(each, zero, rtol=0.05, equal_nan=True) for each in shifted)


def _is_one_of(criterion: object, kinds: tuple[object, ...]) -> bool:
    function = criterion.func if isinstance(criterion, partial) else criterion
    return function in kinds or any(base in kinds for base in type(criterion).__mro__)


def _setting(criterion: Callable[..., Tensor], name: str, default: Any) -> Any:
    """An option of a criterion: a module's attribute, or a function's default for that keyword."""
    if inspect.isfunction(criterion) or isinstance(criterion, partial):
        parameter = inspect.signature(criterion).parameters.get(name)
        if parameter is not None and parameter.default is not parameter.empty:
            return parameter.default
    return getattr(criterion, name, default)
