"""Skipping blocks under DistributedDataParallel."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowkey.depth.calls import map_tensors
from lowkey.torch_private import running_ddp_module


def is_active() -> bool:
    return dist.is_available() and dist.is_initialized()


def from_rank_zero(value: int) -> int:
    values = [value]
    if is_active():
        dist.broadcast_object_list(values, src=0)
    return values[0]


def check_same_draw(draw: object) -> None:
    """Inside a DDP model's forward pass, stop unless all its ranks have drawn alike."""
    if is_active() and (wrapper := running_ddp_module()) is not None:
        draws = [draw] * dist.get_world_size(wrapper.process_group)
        dist.all_gather_object(draws, draw, wrapper.process_group)
        if any(other != draw for other in draws):
            raise RuntimeError(
                "The ranks would skip different blocks. Give StochasticDepth the same seed on "
                "all of them, or none, and call step with the same progress."
            )


def expects_every_gradient() -> bool:
    """Whether the ranks would wait for a gradient that a dead block never sends."""
    if not is_active() or not torch.is_grad_enabled():
        return False
    wrapper = running_ddp_module()
    return wrapper is None or not wrapper.find_unused_parameters


def with_zero_gradients(out: Any, parameters: Iterable[Tensor]) -> Any:
    """`out`, whose backward pass gives the parameters zero gradients without running a branch."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return map_tensors(lambda x: _ZeroGradients.apply(x, *trained), out) if trained else out


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *map(torch.zeros_like, ctx.parameters)
