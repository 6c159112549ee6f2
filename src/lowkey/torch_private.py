"""All that lowkey needs of torch's private functions. Any release may drop one of them.

Where one is missing, its wrapper returns None, and the check or hint that uses it is off.
"""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def autograd_node_count() -> int | None:
    """How many nodes autograd has made in this thread. It numbers them in that order."""
    count: int | None = _call(torch, "_C._autograd._get_sequence_nr")
    return count


def running_autograd_node() -> int | None:
    """The number of the node that a backward pass is running now, if there is one."""
    number: int | None = _call(_call(torch, "_C._current_autograd_node"), "_sequence_nr")
    return number


def running_ddp_module() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward pass is running now, if there is one."""
    wrapper: DistributedDataParallel | None = _call(
        DistributedDataParallel, "_get_active_ddp_module"
    )
    return wrapper


def mark_batch_dynamic(x: Tensor) -> None:
    """Ask `torch.compile` for one graph that serves every batch size."""
    _call(torch, "_dynamo.maybe_mark_dynamic", x, 0)


def break_graph(message: str) -> None:
    """End the graph that is being compiled. `fullgraph=True` fails with this message."""
    if hasattr(torch._dynamo, "graph_break"):  # Dynamo must see the call itself
        torch._dynamo.graph_break(msg=message)


def is_data_parallel_replica(module: nn.Module) -> bool:
    return hasattr(module, "_is_replica")


def is_batch_norm(module: nn.Module) -> bool:
    return any(cls.__name__ == "_BatchNorm" for cls in type(module).__mro__)


def cpu_has_bfloat16() -> bool:
    return bool(_call(torch, "cpu._is_avx512_bf16_supported"))


def has_packed_linear() -> bool:
    names = "_reorder_linear_weight", "_linear_pointwise"
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, n) for n in names)


def packed_linear(
    weight: Tensor, bias: Tensor, dtype: torch.dtype, gelu: bool = False
) -> Callable[[Tensor], Tensor]:
    """A linear layer for inference, with its weights in oneDNN's layout and any GELU fused."""
    rows = 1024  # of a usual input, for which oneDNN chooses the layout
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype), rows)
    bias, after = bias.detach().to(dtype), "gelu" if gelu else "none"
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, after, [], "none")


def stop_allocating_to_pool(pool: object) -> None:
    """What the end of a capture does, and up to torch 2.11 omits if the capture has failed."""
    with suppress(RuntimeError):  # a later torch has stopped already
        _call(torch, "_C._cuda_endAllocateToPool", torch.cuda.current_device(), pool)


def _call(owner: object, name: str, *args: object) -> Any:
    try:
        function = attrgetter(name)(owner)
    except AttributeError:
        return None
    return function(*args)
