"""A training step, and the same step as graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from lowkey.accelerate.graphs import CudaGraphs, Replay
from lowkey.accelerate.pieces import Forward, Piece

T = TypeVar("T")
Targets = Sequence[Tensor]  # each with a row for every image
Gradients = list[tuple[nn.Parameter, Tensor]]


@dataclass(frozen=True)
class Step:
    """The eager form. It returns the logits and the loss."""

    pieces: Sequence[Piece]
    parameters: Sequence[nn.Parameter]
    dtype: torch.dtype
    loss: Callable[[Tensor, Targets], tuple[Tensor, Tensor]]  # the logits to record, and the loss
    update: Callable[[], None]  # of the parameters that have a gradient, which it clears
    loss_scale: int = 1

    def __call__(self, x: Tensor, targets: Targets, alive: Sequence[bool]) -> tuple[Tensor, Tensor]:
        for piece in self.pieces:
            x = self.forward(piece.chosen(alive), x)
        result = self.backward(x, targets)
        self.update()
        return result

    def forward(self, function: Forward, x: Tensor) -> Tensor:
        if x.requires_grad:
            # Between pieces, a graph cannot follow the draw's layout, and layout affects rounding.
            x.register_hook(_channels_last)
            x = _channels_last(x)
        is_mixed = self.dtype != torch.float32
        with torch.autocast(x.device.type, self.dtype, is_mixed, cache_enabled=False):
            return function(x)

    def backward(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        logits, loss = self.loss(logits.float(), targets)
        loss.backward(torch.full_like(loss, self.loss_scale))
        return logits.detach(), loss.detach()


class Program:
    """A step's graphs for one shape of batch, called as the step is.

    A step of one piece is one graph. Otherwise each piece has a graph for each direction, and a
    gated block has two more for its bypass, which write to the same tensors. The update then
    stays eager: a graph for it would be fixed to one draw, and one for each block is slower.
    """

    def __init__(self, step: Step, images: Tensor, targets: Targets, graphs: CudaGraphs) -> None:
        self.step, self.capture = step, graphs.capture
        self.inputs = [torch.zeros_like(tensor) for tensor in (images, *targets)]
        # In order of replay: the gate or None, whether it is alive, the graph and what it fills.
        self.graphs: list[tuple[int | None, bool, Replay, Gradients]] = []
        if len(step.pieces) == 1:
            replay, self.results = self.capture(partial(step, self.inputs[0], self.inputs[1:], ()))
            self.graphs.append((None, True, replay, []))
        else:
            self._capture_pieces()

    def __call__(self, x: Tensor, targets: Targets, alive: Sequence[bool]) -> tuple[Tensor, Tensor]:
        for static, given in zip(self.inputs, (x, *targets), strict=True):
            static.copy_(given)
        for gate, if_alive, replay, gradients in self.graphs:
            if gate is None or alive[gate] == if_alive:
                replay()
                for parameter, gradient in gradients:
                    parameter.grad = gradient
        if len(self.step.pieces) > 1:
            self.step.update()
        logits, loss = self.results
        return logits.clone(), loss.clone()  # the next replay overwrites them

    def _capture_pieces(self) -> None:
        step, (x, *targets) = self.step, self.inputs
        *pieces, head = step.pieces
        tape = []
        for forward, gate, bypass in pieces:
            out = self._add(gate, True, partial(step.forward, forward, x))
            bypassed = bypass and self._add(gate, False, partial(self._bypass, bypass, x, out))
            tape.append((gate, x, out, bypassed))
            x = out.detach().requires_grad_()
        self.results = self._add(
            None, True, lambda: step.backward(step.forward(head.forward, x), targets)
        )
        gradient = x.grad
        while tape:
            gate, x, out, bypassed = tape.pop()
            passed_on = self._add(gate, True, partial(_pass_back, x, out, gradient, None))
            if bypassed is not None:
                self._add(gate, False, partial(_pass_back, x, bypassed, gradient, passed_on))
            gradient = passed_on

    def _add(self, gate: int | None, if_alive: bool, work: Callable[[], T]) -> T:
        replay, result = self.capture(work)
        gradients = [(p, p.grad) for p in self.step.parameters if p.grad is not None]
        for parameter, _ in gradients:
            parameter.grad = None
        self.graphs.append((gate, if_alive, replay, gradients))
        return result

    def _bypass(self, bypass: Forward, x: Tensor, out: Tensor) -> Tensor:
        bypassed = self.step.forward(bypass, x)
        out.data.copy_(bypassed.detach())  # through `data`, or autograd would call `out` changed
        return bypassed


def _channels_last(x: Tensor) -> Tensor:
    return x.to(memory_format=torch.channels_last)


def _pass_back(
    x: Tensor, out: Tensor, gradient: Tensor | None, into: Tensor | None
) -> Tensor | None:
    """The gradient of `x` for that of `out`. The images have none."""
    if out is not x:
        out.backward(gradient)
        gradient, x.grad = x.grad, None
    return gradient if into is None or gradient is None else into.copy_(gradient)
