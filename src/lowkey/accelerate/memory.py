"""Keeping inference within the memory of a GPU."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lowkey.errors import is_out_of_memory

WIDEST_VALUES = 2**26  # 256 MB of float32 for a layer's output, which is enough to fill a GPU


@torch.no_grad()
def images_that_fit(model: nn.Module, image: Tensor) -> int:
    """How many such images to score at a time, from the largest output of any layer."""
    sizes = [image.numel()]

    def measure(layer: nn.Module, inputs: object, out: object) -> None:
        sizes.append(out.numel() if isinstance(out, Tensor) else 0)

    with ExitStack() as undo:
        for layer in model.modules():
            undo.enter_context(layer.register_forward_hook(measure))
            undo.callback(setattr, layer, "training", layer.training)
        model.eval()(image)
    return max(1, WIDEST_VALUES // max(sizes))


def halving(forward: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """`forward(batch)`, in as many halves as it takes to fit in memory."""
    try:
        return forward(batch)
    except RuntimeError as error:
        if len(batch) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback holds the failed pass's tensors.
    return torch.cat([halving(forward, half) for half in batch.tensor_split(2)])
