"""One block's gate: this batch's draw, and the forward pass that follows from it."""

import itertools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowkey.depth import distributed
from lowkey.depth.adapters import Adapter
from lowkey.depth.checkpointing import RecomputeGuard
from lowkey.depth.residual import Residual, out_of_place
from lowkey.depth.samples import Computed, Window, draw_window
from lowkey.depth.scaling import Scale, Swap, Weight, foldable_weights, scalar, scale_swaps, swapped

SURVIVAL = "lowkey_survival"  # the buffer that scales a branch in evaluation
STEP_ADVICE = "Call depth.step(progress) before every training batch."
MAX_PASSES = 256  # on one draw; far beyond what gradient accumulation needs
MAX_PASSES_WITHOUT_GRADIENTS = 4  # as when BatchNorm's statistics are estimated afresh
FEW_SAMPLES = 8  # for a rank to keep so many where another keeps none takes 3.5 times its batch

_calls = itertools.count(1)
_evaluation_lock = threading.RLock()  # a served model must not see another thread's swapped weights


@dataclass
class Usage:
    """Whether a branch has earned a gradient since the optimizer last stepped."""

    ran: bool | None = True  # in the latest pass; None where only the gradients can tell
    idle: bool = False  # in all passes since the last update
    updated: bool = True
    evaluated: bool = False  # the latest pass was in eval mode
    updates: int = 0  # on the current draw

    def note_pass(self, ran: bool | None, evaluated: bool = False) -> None:
        self.ran, self.idle = ran, ran is False and (self.idle or self.updated)
        self.updated, self.evaluated = False, evaluated

    def note_update(self) -> None:
        self.updates += not self.updated
        self.updated = True

    def is_dead(self, parameters: list[nn.Parameter]) -> bool:
        if self.ran:
            return False
        # What an earlier batch left may have been zeroed since, as after a skipped update.
        return self.idle or not any(p.grad is not None and p.grad.any() for p in parameters)


@dataclass(eq=False)
class Gate:
    """It lives on its block, so that a copy of the model has gates of its own."""

    adapter: Adapter
    plain_class: Any
    per_sample: bool
    fewest_samples: int
    tied: frozenset[str]  # parameters that other parts of the model use as well
    scales_training: bool = True
    compiled: Callable[..., Tensor] | None = None
    hooks: list[RemovableHandle] = field(default_factory=list)

    # The draw.
    rate: float = 0.0
    alive: bool = True
    luck: tuple[float, float] | None = None  # uniform numbers: for survival, and for which samples
    guard: RecomputeGuard = field(default_factory=RecomputeGuard)

    # What has happened since.
    passes: int = 0
    passes_without_gradients: int = 0
    share_run: float = 1.0
    first_call: int = 0
    is_checked: bool = False
    usage: Usage = field(default_factory=Usage)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": None, "usage": Usage()}

    def draw(self, rate: float, luck: tuple[float, float], drawn_at: int) -> None:
        self.rate, self.luck, self.guard.drawn_at = rate, luck, drawn_at
        self.alive = rate < 1 if self.per_sample else luck[0] >= rate
        self.share_run = 1 - rate if self.per_sample else float(self.alive)
        self.passes = self.passes_without_gradients = self.usage.updates = 0

    def shortcut(self, block: nn.Module) -> nn.Module | None:
        shortcut = getattr(block, self.adapter.shortcut) if self.adapter.shortcut else None
        return None if type(shortcut) is nn.Identity else shortcut

    def activation(self, block: nn.Module) -> Callable[[Tensor], Tensor] | None:
        activation = getattr(block, self.adapter.activation) if self.adapter.activation else None
        return None if type(activation) is nn.Identity else activation

    def branch_parameters(self, block: nn.Module) -> dict[str, nn.Parameter]:
        """The parameters that take no part while the block is dead."""
        bypass = (self.shortcut(block), self.activation(block))
        used = {p for part in bypass if isinstance(part, nn.Module) for p in part.parameters()}
        return {name: p for name, p in block.named_parameters() if p not in used}

    def weights_to_fold(self, block: nn.Module) -> list[Weight] | None:
        return foldable_weights(block, self.adapter, self.tied)

    def forward(self, block: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        recomputing = self.guard.enter(block)
        self.first_call = self.first_call or next(_calls)
        if not block.training or (self.luck is None and not torch.is_grad_enabled()):
            if torch.is_grad_enabled():  # a block in eval mode may be training too
                self.usage.note_pass(None, evaluated=True)
            if self.scales_training:
                return self._run(block, 1.0, [], x, args, kwargs)
            with _evaluation_lock:
                return self._run(block, block.get_buffer(SURVIVAL), [], x, args, kwargs)
        if self.luck is None:
            raise RuntimeError(f"Stochastic depth has drawn no blocks yet. {STEP_ADVICE}")
        if recomputing:
            self.passes_without_gradients = 0
        else:
            self._check_pass(x)
        if not self.is_checked:
            distributed.check_same_draw((self.rate, self.luck))
            if self.adapter.is_users:
                self._check_adapter(block, x, args, kwargs)
            self.is_checked = True

        window = None
        runs = self.alive
        is_certain = True
        if runs and self.per_sample:
            window = draw_window(len(x), 1 - self.rate, self.luck, self.fewest_samples)
            self.share_run = window.count / max(1, len(x))
            runs = window.count > 0
            # Among few samples, one rank may keep none and another some. Their gradient is shared.
            is_certain = window.count >= FEW_SAMPLES or not distributed.is_active()
        self.usage.note_pass(runs if is_certain else None)
        if not runs:
            return self._bypass(block, x)
        scale = 1 / (1 - self.rate) if self.scales_training else 1.0
        if window is None or (window.count == len(x) and self.compiled is None):
            return self._run(block, scale, [], x, args, kwargs)
        return self._run_window(block, scale, window, x, args, kwargs)

    def _check_pass(self, x: object) -> None:
        if not isinstance(x, Tensor) or torch._C._is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError(
                "Tracing a model in training mode would fix one draw of its blocks for good. "
                "Call model.eval() or depth.remove() first."
            )
        self.passes += 1
        self.passes_without_gradients += not torch.is_grad_enabled()
        if (
            self.usage.updates > 1
            or self.passes > MAX_PASSES
            or self.passes_without_gradients > MAX_PASSES_WITHOUT_GRADIENTS
        ):
            warnings.warn(
                f"Training goes on with the same draw of blocks. {STEP_ADVICE} "
                "To run a copy of the model whole, call lowkey.remove_stochastic_depth(copy).",
                RuntimeWarning,
                stacklevel=1,
            )

    @torch.no_grad()
    def _check_adapter(
        self, block: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """If a block is as described, multiplying its branch by 0 is the same as skipping it."""
        in_eval_mode: list[Swap] = [
            (vars(part), "training", False) for part in block.modules() if "training" in vars(part)
        ]
        with swapped(in_eval_mode + scale_swaps(block, self.adapter, self.tied, 0.0)):
            out = self.plain_class.forward(block, x.clone(), *args, **kwargs)
            skipped = self._bypass(block, x)
        torch.clear_autocast_cache()  # weights that were cast here would get no gradient
        fits = isinstance(out, Tensor) and out.shape == skipped.shape
        if not fits or ((out - skipped).abs() > 0.02 * skipped.abs().max()).any():
            raise ValueError(
                f"{type(block).__name__} does not compute activation(shortcut(x) + branch(x)) as "
                "it was registered. Check ends=, shortcut=, activation= and when=."
            )

    def _run(
        self,
        block: nn.Module,
        scale: Scale,
        swaps: list[Swap],
        x: Tensor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor:
        """The block's own forward pass, with its branch multiplied by `scale`."""
        forward: Callable[..., Tensor] = self.plain_class.forward
        # Dynamo would compile once more for a lone kept sample.
        if self.compiled is not None and (len(x) > 1 or not self.per_sample):
            forward = self.compiled
            if not isinstance(scale, Tensor):  # a float would be compiled in as a constant
                scale = scalar(scale, like=x)
        elif isinstance(block, Residual) and not isinstance(scale, Tensor):
            with swapped(swaps):
                return block.combine(x, scale)
        if isinstance(scale, Tensor) or scale != 1:
            swaps = swaps + scale_swaps(block, self.adapter, self.tied, scale)
        with swapped(swaps):
            return forward(block, x, *args, **kwargs)

    def _bypass(self, block: nn.Module, x: Tensor) -> Tensor:
        if isinstance(block, Residual):
            out = block.bypass(x)
        else:
            shortcut = self.shortcut(block)
            out = out_of_place(self.activation(block), x if shortcut is None else shortcut(x))
        if distributed.expects_every_gradient():
            return distributed.tether(out, self.branch_parameters(block).values())
        return out

    def _run_window(
        self,
        block: nn.Module,
        scale: float,
        window: Window,
        x: Tensor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor:
        kept, skipped = window.split(x, dynamic=self.compiled is not None)
        swaps: list[Swap] = []
        if (shortcut := self.shortcut(block)) is not None and self.adapter.shortcut:
            # Every sample takes the shortcut, so its BatchNorm must see them all, and once.
            shortcut_kept, skipped = window.split(shortcut(x), dynamic=self.compiled is not None)
            swaps.append((block._modules, self.adapter.shortcut, Computed(shortcut_kept)))
        args = tuple(map(window.select, args))
        kwargs = {name: window.select(value) for name, value in kwargs.items()}
        out = self._run(block, scale, swaps, kept, args, kwargs)
        if (activation := self.activation(block)) is not None:
            skipped = [out_of_place(activation, part) for part in skipped]
        return window.merge(out, skipped)
