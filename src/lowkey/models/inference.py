"""Faster float32 inference for transformers on x86 processors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


def fast_linear_layers(device: torch.device) -> AbstractContextManager[object]:
    """A context in which linear layers run on oneDNN, where no gradient is needed.

    torch gives float32 products to MKL, which leaves half the speed of AMD's processors unused.
    """
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return _OneDNNLinear() if device.type == "cpu" and has_both else nullcontext()


class _OneDNNLinear(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            function is F.linear
            and args
            and args[0].ndim > 2  # a product for every token; a classifier is too small to gain
            and args[0].dtype == torch.float32
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        ):
            return F.linear(args[0].to_mkldnn(), *args[1:], **(kwargs or {})).to_dense()
        return function(*args, **(kwargs or {}))
