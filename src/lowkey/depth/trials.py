"""Trial passes through a copy of a block, which leave no trace in the model or in training."""

import itertools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth.calls import Call, tensors_in

NOISE = 0.02  # the usual standard deviation of a new transformer's weights
ROUNDING = 0.02  # of the largest value: well above the error of TF32 kernels on a GPU


class InexactError(ValueError):
    """Skipping would not give what masking gives. The message says why."""


def copy_block(block: nn.Module, plain_class: Any = None) -> nn.Module:
    """A copy in eval mode that shares the block's tensors, but not its attributes or caches."""
    twin: nn.Module = object.__new__(plain_class or type(block))
    for name, value in vars(block).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict | list | set) else value
    for name, child in block._modules.items():
        twin._modules[name] = None if child is None else copy_block(child)
    twin.training = False
    return twin


def run(block: nn.Module, call: Call) -> Any:
    """The block's output, without its hooks. It gets copies, since it may work in place."""
    call = call.map(torch.clone)
    return block.forward(*call.args, **call.kwargs)


@contextmanager
def perturbed(block: nn.Module, plain_class: Any, call: Call) -> Iterator[tuple[nn.Module, Call]]:
    """A copy with noise in its weights, and a call with a random `x`, in float32 or better.

    New weights are often exactly 0 or 1. Without the noise, a check could pass only because of
    that, and be wrong once they have been trained.
    """
    device = call.x.device
    generator = torch.Generator(device).manual_seed(0)

    def widen(tensor: Tensor) -> Tensor:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.to(wide) if tensor.is_floating_point() else tensor

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device=device).to(like.device)

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        twin = copy_block(block, plain_class)
        for layer in twin.modules():
            for store, name in float_tensors(layer):
                change = NOISE * noise(store[name])
                # A buffer may be a variance, which must stay positive.
                change = change.abs() if store is layer._buffers else change
                store[name] = widen(store[name]) + change
        call = call.map(widen)
        yield twin, call.with_x(torch.empty_like(call.x).copy_(noise(call.x)))


def float_tensors(layer: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where a layer's own tensors are. DataParallel's replicas keep weights as attributes."""
    stores: list[dict[str, Any]] = [layer._parameters, layer._buffers, vars(layer)]
    return [
        (store, name)
        for store in stores
        for name, value in store.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    ]


def agree(first: Any, second: Any, tolerance: float = ROUNDING) -> bool:
    """Whether two outputs are equal, up to this share of their largest value."""
    ones, others = tensors_in(first), tensors_in(second)
    return len(ones) == len(others) > 0 and all(
        a.shape == b.shape and bool(((a - b).abs() <= tolerance * b.abs().max()).all())
        for a, b in zip(ones, others, strict=True)
    )


def resize(call: Call, per_sample: Container[int], size: int) -> Call:
    """The call with a batch of this size."""
    return call.map(_last_samples(size, len(call.x)), per_sample)


def find_per_sample(twin: nn.Module, call: Call) -> frozenset[int]:
    """Which of the call's tensors have a row for each sample.

    Shapes alone cannot tell: a rotary embedding of 16 positions looks like a batch of 16. So this
    finds the fewest tensors to cut for a few samples to get the output that they get in the batch.
    """
    total = len(call.x)
    size = 3 if total == 2 else 2  # a tensor that is wrongly cut, or not cut, then does not fit
    expected = tensors_in(run(twin, call))
    for count in range(len(places := batch_sized(call)) + 1):
        for chosen in itertools.combinations(places, count):
            with suppress(Exception):  # a wrong choice can fail in any way
                out = run(twin, resize(call, {0, *chosen}, size))
                if agree(out, list(map(_last_samples(size, total), expected))):
                    return frozenset({0, *chosen})
    raise InexactError("it computes something else on a part of the batch")


def batch_sized(call: Call) -> list[int]:
    """The tensors after `x` whose first dimension is as long as the batch."""
    return [i for i, t in enumerate(call.tensors) if i and t.shape[:1] == call.x.shape[:1]]


def _last_samples(size: int, total: int) -> Callable[[Tensor], Tensor]:
    """Picks samples, with repeats if too few. A sample may have several rows, as windows do."""
    chosen = [(total - 1 - index) % total for index in range(size)]
    return lambda tensor: tensor.unflatten(0, (total, -1))[chosen].flatten(0, 1)
