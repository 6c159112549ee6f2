"""Capturing a step, and comparing it with the eager one before a run trusts it."""

import pickle
import random
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lowkey.accelerate.graphs import CaptureError, CudaGraphs
from lowkey.accelerate.step import Program, Step, Targets

# Both forms run the same kernels, so they are nearly always equal. Where a kernel sums in no
# fixed order, they may differ by this share of the step's change, and by this many times the
# difference between two eager steps.
SHARE_OF_CHANGE, TIMES_NOISE = 0.01, 4
# What the schedules are set to. A number that a graph has frozen gives a different result.
AT_CAPTURE, AT_COMPARISON = 0.25, 0.5


class Trainee(Protocol):
    model: nn.Module

    def state(self) -> list[Tensor]:
        """Every tensor that a step changes in place."""

    def rehearse(self, value: float) -> None:
        """Seed the random numbers, and set all that follows a schedule by a value from 0 to 1."""


class _Case(NamedTuple):
    images: Tensor
    targets: Targets
    alive: Sequence[bool]


def capture_checked(
    step: Step,
    trainee: Trainee,
    images: Tensor,
    targets: Targets,
    sizes: Collection[int],
    graphs: CudaGraphs,
) -> dict[int, Program]:
    """A program for each batch size. Whether or not that succeeds, the state is left as it was."""
    cases = _cases(step, images, targets, sizes)
    before = {tensor: tensor.detach().to("cpu", copy=True) for tensor in trainee.state()}
    buffers = [(m, *named) for m in trainee.model.modules() for named in m.named_buffers("", False)]

    @torch.no_grad()
    def restore() -> None:
        for module, name, buffer in buffers:
            if getattr(module, name) is not buffer:  # a forward pass has put another in its place
                setattr(module, name, buffer)
        # Optimizers make their moments at the first step. Zeros act as no moments do.
        for tensor in trainee.state():
            tensor.copy_(before[tensor]) if tensor in before else tensor.zero_()
        for parameter in step.parameters:
            parameter.grad = None

    def outcome(work: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        restore()
        trainee.rehearse(AT_COMPARISON)
        return [t.detach().to("cpu", torch.float32, copy=True) for t in (*work(), *trainee.state())]

    def as_if_captured(case: _Case) -> tuple[Tensor, Tensor]:
        before = _host_generators(case.images)
        with graphs.forbidding_host_reads():
            result = step(*case)
        if _host_generators(case.images) != before:
            raise CaptureError("the network draws random numbers on the host")
        return result

    try:
        with graphs.side_stream():
            trainee.rehearse(AT_COMPARISON)
            for case in cases:  # this compiles the kernels, and makes every moment
                step(*case)
            start = outcome(lambda: [torch.zeros(())] * 2)
            references = []
            for case in cases:
                exact, again = (outcome(partial(as_if_captured, case)) for _ in range(2))
                change, noise = _distances(exact, start), _distances(exact, again)
                references.append((exact, SHARE_OF_CHANGE * change + TIMES_NOISE * noise))

            graphs.make_room()
            trainee.rehearse(AT_CAPTURE)
            batches = {len(case.images): case[:2] for case in cases}
            programs = {size: Program(step, *batch, graphs) for size, batch in batches.items()}
            for case, (exact, allowed) in zip(cases, references, strict=True):
                errors = _distances(exact, outcome(partial(programs[len(case.images)], *case)))
                # An eager step that overflows is the training's fault, and is reported there.
                if not ((errors <= allowed) | ~allowed.isfinite()).all():
                    raise CaptureError("the captured step differs from the eager one")
    finally:
        restore()
    return programs


def _cases(step: Step, images: Tensor, targets: Targets, sizes: Collection[int]) -> list[_Case]:
    """The batch at each size, with draws that together take every block and every bypass."""
    gates = range(sum(piece.gate is not None for piece in step.pieces))
    draws = [[gate % 2 == odd for gate in gates] for odd in range(2 if gates else 1)]
    cases = []
    for size in sorted(sizes, reverse=True):  # a smaller batch then reuses the larger's memory
        rows = torch.arange(size, device=images.device) % len(images)
        resized = images[rows].contiguous(memory_format=torch.channels_last)
        cases += [_Case(resized, [target[rows] for target in targets], draw) for draw in draws]
    return cases


def _host_generators(images: Tensor) -> bytes:
    """Their state. A graph would repeat one draw from them for good."""
    of_torch = None if images.is_cpu else torch.get_rng_state().numpy().tobytes()
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))


def _distances(these: list[Tensor], those: list[Tensor]) -> Tensor:
    return torch.stack([this.dist(that) for this, that in zip(these, those, strict=True)])
