"""One block's gate: this batch's draw, and the forward pass that follows from it."""

import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowkey.depth import distributed, trials
from lowkey.depth.adapters import Adapter
from lowkey.depth.calls import Call, tensors_in
from lowkey.depth.checkpointing import RecomputeGuard
from lowkey.depth.residual import Residual, out_of_place
from lowkey.depth.samples import Computed, Window, draw_window
from lowkey.depth.scaling import (
    Scale,
    Swap,
    Weight,
    foldable_weights,
    last_layers,
    output_swaps,
    scalar,
    swap_layer,
    swapped,
)

SURVIVAL = "lowkey_survival"  # the buffer that scales a branch in evaluation
STEP_ADVICE = "Call depth.step(progress) before every training batch."
MAX_USES = 2  # of one draw; SAM updates twice on a batch, and a teacher may see two views of it
# Under DDP, a rank that keeps this many samples knows that every rank keeps some, unless their
# batch sizes differ by a factor of 3.5 or more.
ENOUGH_SAMPLES = 8

_calls = itertools.count(1)
_evaluation_lock = threading.RLock()  # a served model must not see another thread's swapped weights


@dataclass
class Usage:
    """Whether a branch has run since the optimizer last stepped, and so may have a gradient."""

    ran: bool | None = True  # in the latest pass; None where only the gradients can tell
    idle: bool = False  # in all passes since the last update
    updated: bool = True  # the optimizer has stepped since the latest pass
    modes: set[bool] = field(default_factory=set)  # `training` in the passes on this draw
    uses: int = 0  # of this draw: updates, and training passes without gradients

    def note_draw(self) -> None:
        self.modes, self.uses = set(), 0
        if self.updated:  # the next gradients may be computed without the gate, and must be kept
            self.ran = True

    def note_pass(self, ran: bool | None, training: bool = True) -> None:
        self.ran, self.idle = ran, ran is False and (self.idle or self.updated)
        self.updated = False
        self.modes.add(training)

    def note_update(self) -> None:
        self.uses += not self.updated
        self.updated = True

    def is_dead(self, parameters: list[nn.Parameter]) -> bool:
        if self.ran:
            return False
        # An earlier batch's gradient may have been zeroed since, as after a skipped update.
        return self.idle or not any(p.grad is not None and p.grad.any() for p in parameters)


@dataclass(eq=False)
class Gate:
    """It is an attribute of its block, so that a copy of the model has gates of its own."""

    name: str
    adapter: Adapter
    plain_class: Any
    per_sample: bool
    fewest_samples: int
    tied: frozenset[str]  # parameters that other parts of the model use as well
    scales_training: bool = True  # if not, the block has the buffer `SURVIVAL`
    is_active: bool = True  # until the block proves impossible to skip
    compiled: Callable[..., Tensor] | None = None
    hooks: list[RemovableHandle] = field(default_factory=list)

    # The draw.
    rate: float = 0.0
    scale: float = 1.0  # of the branch, in training
    alive: bool = True
    uniforms: tuple[float, float] | None = None  # random numbers: for survival, and which samples
    guard: RecomputeGuard = field(default_factory=RecomputeGuard)

    # What its passes have shown.
    share_run: float = 1.0
    first_call: int = 0
    is_checked: bool = False
    usage: Usage = field(default_factory=Usage)
    per_sample_tensors: dict[Hashable, frozenset[int]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": None, "usage": Usage()}

    def draw(
        self, rate: float, scale: float, uniforms: tuple[float, float], drawn_at: int | None
    ) -> None:
        self.rate, self.scale, self.uniforms, self.guard.drawn_at = rate, scale, uniforms, drawn_at
        self.alive = rate < 1 if self.per_sample else uniforms[0] >= rate
        self.share_run = 1 - rate if self.per_sample else float(self.alive)
        self.usage.note_draw()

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

    def forward(self, block: nn.Module, call: Call) -> Any:
        recomputing = self.guard.enter(block)
        self.first_call = self.first_call or next(_calls)
        if not self.is_active:
            return self.plain_class.forward(block, *call.args, **call.kwargs)
        if not block.training or (self.uniforms is None and not torch.is_grad_enabled()):
            return self._evaluate(block, call)
        if self.uniforms is None:
            raise RuntimeError(f"Stochastic depth has drawn no blocks yet. {STEP_ADVICE}")
        if recomputing:  # reentrant checkpointing made its first pass without gradients
            self.usage.uses = 0
        else:
            self._check_pass(call)
        if not self.is_checked:
            distributed.check_same_draw((self.rate, self.uniforms))
            if self.adapter.origin == "registered":
                self._check_adapter(block, call)
            self.is_checked = True

        total = len(call.x)
        window = None
        runs = self.alive
        is_certain = True
        if runs and self.per_sample:
            window = draw_window(total, 1 - self.rate, self.uniforms, self.fewest_samples)
            self.share_run = window.count / max(1, total)
            runs = window.count > 0
            # With few samples, one rank may keep none while another keeps some. DDP then gives
            # both a real gradient.
            is_certain = window.count >= ENOUGH_SAMPLES or not distributed.is_active()
        self.usage.note_pass(runs if is_certain else None)
        if not runs:
            return self._skip(block, call)
        if window is None or (window.count == total and self.compiled is None):
            return self._run(block, self.scale, call)
        return self._run_window(block, window, call)

    def _evaluate(self, block: nn.Module, call: Call) -> Any:
        if torch.is_grad_enabled():  # a block in eval mode may be training too
            self.usage.note_pass(None, training=False)
        if self.scales_training:
            return self._run(block, 1.0, call)
        with _evaluation_lock:
            return self._run(block, block.get_buffer(SURVIVAL), call)

    def _check_pass(self, call: Call) -> None:
        if is_tracing(call):
            raise RuntimeError(
                "Tracing a model in training mode would fix one draw of its blocks for good. "
                "Call model.eval() or depth.remove() first."
            )
        if self.usage.uses > MAX_USES:
            warnings.warn(
                f"Training goes on with the same draw of blocks. {STEP_ADVICE} "
                "To run a copy of the model whole, call lowkey.remove_stochastic_depth(copy).",
                RuntimeWarning,
                stacklevel=1,
            )
        self.usage.uses += not torch.is_grad_enabled()

    def _check_adapter(self, block: nn.Module, call: Call) -> None:
        """If a block is as described, multiplying its branch by 0 is the same as skipping it."""
        with trials.perturbed(block, self.plain_class, call) as (twin, trial):
            with swapped(self._scale_swaps(twin, 0.0)):
                out = trials.run(twin, trial)
            if not (isinstance(out, Tensor) and trials.agree(out, self._bypass(twin, trial))):
                raise ValueError(
                    f"{type(block).__name__} does not compute activation(shortcut(x) + branch(x)) "
                    "as it was registered. Check ends=, shortcut=, activation= and when=."
                )

    def _scale_swaps(self, block: nn.Module, scale: Scale) -> list[Swap]:
        """What to put in place while the block runs, to multiply its branches by `scale`."""
        if not isinstance(scale, Tensor) and scale == 1:
            return []
        if (weights := self.weights_to_fold(block)) is None:
            return output_swaps(block, last_layers(block, self.adapter), scale)
        return [(weight.store, weight.name, weight.scaled(scale)) for weight in weights]

    def _run(self, block: nn.Module, scale: Scale, call: Call, swaps: Sequence[Swap] = ()) -> Any:
        """The block's own forward pass, with its branch multiplied by `scale`."""
        forward: Callable[..., Tensor] = self.plain_class.forward
        # A single kept sample runs uncompiled, because Dynamo would compile again for it.
        if self.compiled is not None and (len(call.x) > 1 or not self.per_sample):
            forward = self.compiled
            if not isinstance(scale, Tensor):  # a float would be compiled in as a constant
                scale = scalar(scale, like=call.x)
        elif isinstance(block, Residual) and not isinstance(scale, Tensor):
            with swapped(swaps):
                return block.combine(call.x, scale)
        with swapped([*swaps, *self._scale_swaps(block, scale)]):
            return forward(block, *call.args, **call.kwargs)

    def _skip(self, block: nn.Module, call: Call) -> Any:
        out = self._bypass(block, call)
        if not torch.is_grad_enabled():
            return out
        # If every trainable weight so far is skipped, `backward` would have nothing to act on.
        if distributed.expects_every_gradient() or not tensors_in(out)[0].requires_grad:
            return distributed.with_zero_gradients(out, self.branch_parameters(block).values())
        return out

    def _bypass(self, block: nn.Module, call: Call) -> Any:
        """The block's output without its branch."""
        if isinstance(block, Residual):
            return block.bypass(call.x)
        shortcut = self.shortcut(block)
        x = call.x if shortcut is None else shortcut(call.x)
        return out_of_place(self.activation(block), x)

    def _run_window(self, block: nn.Module, window: Window, call: Call) -> Any:
        """The block's output with its branch run on the window's samples alone."""
        kept, skipped = self._split(block, window, call)
        swaps: list[Swap] = []
        if (shortcut := self.shortcut(block)) is not None and self.adapter.shortcut:
            # Every sample takes the shortcut, so its BatchNorm must see them all, and only once.
            shortcut_kept, skipped = window.split(shortcut(call.x), self.compiled is not None)
            swaps.append(swap_layer(block, self.adapter.shortcut, Computed(shortcut_kept)))
        out = self._run(block, self.scale, kept, swaps)
        if (activation := self.activation(block)) is not None:
            skipped = [out_of_place(activation, part) for part in skipped]
        return window.merge(out, skipped)

    def _split(self, block: nn.Module, window: Window, call: Call) -> tuple[Call, list[Tensor]]:
        """The call on the kept samples, and the skipped runs of `x`."""
        kept, skipped = window.split(call.x, dynamic=self.compiled is not None)
        others = self._per_sample_tensors(block, call) - {0}
        return call.map(lambda tensor: window.split(tensor)[0], others).with_x(kept), skipped

    def _per_sample_tensors(self, block: nn.Module, call: Call) -> frozenset[int]:
        if not trials.batch_sized(call):
            return frozenset({0})
        if (signature := call.signature()) not in self.per_sample_tensors:
            with trials.perturbed(block, self.plain_class, call) as (twin, trial):
                try:
                    self.per_sample_tensors[signature] = trials.find_per_sample(twin, trial)
                except trials.InexactError as error:
                    raise ValueError(f"The block {self.name} cannot be skipped: {error}.") from None
        return self.per_sample_tensors[signature]


def is_tracing(call: Call) -> bool:
    is_symbolic = isinstance(call.args[0], torch.fx.Proxy)
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_symbolic or is_traced or torch.compiler.is_exporting()
