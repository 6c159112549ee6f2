"""Descriptions of known classes of block: lowkey's, other libraries' and those users register.

Blocks are matched by the name of the class that defines their `forward`. So no library is
imported, and a subclass that computes something else is never taken for its parent.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn


@dataclass(frozen=True)
class Adapter:
    """The parts of `activation(shortcut(x) + branch(x))`, by attribute name.

    `ends` has an entry for each branch: its last layers in order, separated by spaces.
    """

    ends: tuple[str, ...]
    shortcut: str | None = None
    activation: str | None = None
    # A "drop-path" block has no entry here. Its `ends` are its drop-path layers.
    origin: Literal["built-in", "registered", "drop-path"] = "built-in"


def _adapter(*ends: str, shortcut: str | None = None, activation: str | None = None) -> Adapter:
    return Adapter(ends, shortcut, activation)


def _when(flag: str, *ends: str) -> Callable[[Any], Adapter | None]:
    """For classes whose blocks are residual only where the shape stays the same."""
    return lambda block: _adapter(*ends) if getattr(block, flag) else None


def _timm_mobile_attention(block: Any) -> Adapter | None:
    if block.conv_cpe_dw is not None:
        raise UnknownBlockError  # its position encoding is a second branch, ahead of the shortcut
    return _adapter("attn layer_scale") if block.has_skip else None


def _timm_parallel_scaling(block: Any) -> Adapter:
    if getattr(block, "out_proj", None) is None:
        return _adapter("attn_out_proj", "mlp_out_proj")
    return _adapter("out_proj ls")


def _timm_parallel_things(block: Any) -> Adapter:
    branches = range(len(block.attns))
    return _adapter(*(f"{kind}.{index}" for kind in ("attns", "ffns") for index in branches))


def _hugging_face_vit(block: Any) -> Adapter:
    if hasattr(block, "mlp"):
        return _adapter("attention", "mlp")
    return _adapter("attention.output.dense", "output.dense")


class UnknownBlockError(Exception):
    """A block of a known class, in a configuration that cannot be skipped."""


_TORCHVISION = "torchvision.models"
_MOBILE = "timm.models._efficientnet_blocks"
_TIMM_VIT = "timm.models.vision_transformer"
_HF_RESNET = "transformers.models.resnet.modeling_resnet"
_HF_RESNET_ADAPTER = _adapter("layer", shortcut="shortcut", activation="activation")

_ADAPTERS: dict[str, Adapter | Callable[[Any], Adapter | None]] = {
    "lowkey.depth.residual.Residual": _adapter(
        "branch", shortcut="shortcut", activation="activation"
    ),
    f"{_TORCHVISION}.resnet.BasicBlock": _adapter("bn2", shortcut="downsample", activation="relu"),
    f"{_TORCHVISION}.resnet.Bottleneck": _adapter("bn3", shortcut="downsample", activation="relu"),
    f"{_TORCHVISION}.regnet.ResBottleneckBlock": _adapter(
        "f", shortcut="proj", activation="activation"
    ),
    f"{_TORCHVISION}.convnext.CNBlock": _adapter("block layer_scale"),
    f"{_TORCHVISION}.efficientnet.MBConv": _when("use_res_connect", "block"),
    f"{_TORCHVISION}.efficientnet.FusedMBConv": _when("use_res_connect", "block"),
    f"{_TORCHVISION}.mobilenetv2.InvertedResidual": _when("use_res_connect", "conv"),
    f"{_TORCHVISION}.mobilenetv3.InvertedResidual": _when("use_res_connect", "block"),
    f"{_TORCHVISION}.vision_transformer.EncoderBlock": _adapter("self_attention", "mlp"),
    "timm.models.resnet.BasicBlock": _adapter("bn2 se", shortcut="downsample", activation="act2"),
    "timm.models.resnet.Bottleneck": _adapter("bn3 se", shortcut="downsample", activation="act3"),
    "timm.models.convnext.ConvNeXtBlock": _adapter("mlp gamma", shortcut="shortcut"),
    f"{_MOBILE}.ConvBnAct": _when("has_skip", "bn1 aa"),
    f"{_MOBILE}.DepthwiseSeparableConv": _when("has_skip", "bn2"),
    f"{_MOBILE}.InvertedResidual": _when("has_skip", "bn3"),
    f"{_MOBILE}.CondConvResidual": _when("has_skip", "bn3"),
    f"{_MOBILE}.EdgeResidual": _when("has_skip", "bn2"),
    f"{_MOBILE}.UniversalInvertedResidual": _when("has_skip", "pw_proj dw_end layer_scale"),
    f"{_MOBILE}.MobileAttention": _timm_mobile_attention,
    f"{_TIMM_VIT}.Block": _adapter("attn ls1", "mlp ls2"),
    f"{_TIMM_VIT}.ResPostBlock": _adapter("norm1", "norm2"),
    f"{_TIMM_VIT}.ParallelScalingBlock": _timm_parallel_scaling,
    f"{_TIMM_VIT}.DiffParallelScalingBlock": _timm_parallel_scaling,
    f"{_TIMM_VIT}.ParallelThingsBlock": _timm_parallel_things,
    f"{_HF_RESNET}.ResNetBasicLayer": _HF_RESNET_ADAPTER,
    f"{_HF_RESNET}.ResNetBottleNeckLayer": _HF_RESNET_ADAPTER,
    "transformers.models.vit.modeling_vit.ViTLayer": _hugging_face_vit,
}
_REGISTERED: dict[type, Adapter | Callable[[Any], Adapter | None]] = {}


def register_adapter(
    block_class: type[nn.Module],
    *,
    ends: str | Sequence[str],
    shortcut: str | None = None,
    activation: str | None = None,
    when: Callable[[Any], bool] = lambda block: True,
) -> None:
    """Teach `StochasticDepth` a block that computes `activation(shortcut(x) + branch(x))`.

    The block takes `x` as its first argument, with the samples along the first dimension, and
    returns one tensor. Its parts are given by attribute name.

    Args:
        ends: The layer whose output is added to the shortcut, leaving dropout aside. It must be
            called once in the block. A transformer's block has two branches, and names two.
        shortcut: The module on the shortcut. Without one, or where it is None, the identity.
        activation: The module or function applied after the sum, if any.
        when: Whether a given block of this class is residual.
    """
    if not (isinstance(block_class, type) and issubclass(block_class, nn.Module)):
        raise ValueError(f"register_adapter takes a module's class, not {block_class!r}.")
    if not ends:
        raise ValueError("ends= must name the last layer of the block's branch.")
    names = (ends,) if isinstance(ends, str) else tuple(ends)
    adapter = Adapter(names, shortcut, activation, origin="registered")
    _REGISTERED[block_class] = lambda block: adapter if when(block) else None


def find_adapter(block: nn.Module) -> Adapter | None:
    """The block's adapter, or None for a known block without a shortcut."""
    if "forward" not in vars(block):  # a forward set on the instance would bypass the gate
        for cls in _classes_sharing_forward(block):
            if entry := _REGISTERED.get(cls) or _ADAPTERS.get(_full_name(cls)):
                return entry if isinstance(entry, Adapter) else entry(block)
    raise UnknownBlockError


def descends_from_known(block: nn.Module) -> bool:
    return any(cls in _REGISTERED or _full_name(cls) in _ADAPTERS for cls in type(block).__mro__)


def forward_owner(layer: nn.Module) -> str:
    """The full name of the class that wrote the layer's `forward`."""
    forward = inspect.unwrap(type(layer).forward)
    return f"{forward.__module__}.{forward.__qualname__.removesuffix('.forward')}"


def _classes_sharing_forward(block: nn.Module) -> list[type]:
    forward = inspect.unwrap(type(block).forward)
    classes = [cls for cls in type(block).__mro__ if issubclass(cls, nn.Module)]
    return [cls for cls in classes if inspect.unwrap(cls.forward) is forward]


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
