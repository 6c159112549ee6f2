"""Multiplying a branch by a number.

Nearly every branch ends in a layer that is linear in its weights. Scaling those few weights costs
no pass over the activations, and the same weights take the scale for good when it is folded in.
"""

from collections.abc import Iterator, MutableMapping, Sequence, Set
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowkey.depth.adapters import Adapter, forward_owner

Scale = float | Tensor
Swap = tuple[MutableMapping[str, Any], str, Any]

_TORCH = "torch.nn.modules"
_AFFINE = "weight bias"

# Layers, by the class that defines their `forward`, and the attributes that they apply last.
# An empty entry means that a positive factor on the layer's input is the same factor on its output.
_ENDINGS = {
    f"{_TORCH}.linear.Linear": _AFFINE,
    **{f"{_TORCH}.conv.Conv{kind}{n}d": _AFFINE for kind in ("", "Transpose") for n in (1, 2, 3)},
    f"{_TORCH}.batchnorm._BatchNorm": _AFFINE,
    f"{_TORCH}.batchnorm.SyncBatchNorm": _AFFINE,
    f"{_TORCH}.instancenorm._InstanceNorm": _AFFINE,
    f"{_TORCH}.normalization.GroupNorm": _AFFINE,
    f"{_TORCH}.normalization.LayerNorm": _AFFINE,
    f"{_TORCH}.normalization.RMSNorm": "weight",
    f"{_TORCH}.activation.MultiheadAttention": "out_proj",
    f"{_TORCH}.activation.ReLU": "",
    f"{_TORCH}.activation.LeakyReLU": "",
    f"{_TORCH}.linear.Identity": "",
    **{f"{_TORCH}.dropout.Dropout{kind}": "" for kind in ("", "1d", "2d", "3d")},
    "torchvision.ops.misc.FrozenBatchNorm2d": _AFFINE,
    "torchvision.ops.misc.Permute": "",
    "torchvision.ops.stochastic_depth.StochasticDepth": "",
    "timm.layers.drop.DropPath": "",
    "timm.layers.linear.Linear": _AFFINE,
    "timm.layers.norm.LayerNorm": _AFFINE,
    "timm.layers.norm.GroupNorm": _AFFINE,
    **{
        f"timm.layers.norm_act.{name}": "weight bias drop act"
        for name in ("BatchNormAct2d", "SyncBatchNormAct", "GroupNormAct", "LayerNormAct2d")
    },
    "timm.layers.conv_bn_act.ConvNormAct": "conv bn aa",
    "timm.layers.attention.Attention": "proj",
    "timm.layers.layer_scale.LayerScale": "gamma",
    "timm.layers.layer_scale.LayerScale2d": "gamma",
    "timm.models._efficientnet_blocks.LayerScale2d": "gamma",  # where timm 1.0.20 has these two
    "timm.models.vision_transformer.LayerScale": "gamma",
    **{
        f"timm.layers.mlp.{name}": "fc2"
        for name in ("Mlp", "GluMlp", "SwiGLU", "GlobalResponseNormMlp")
    },
    "transformers.models.resnet.modeling_resnet.ResNetConvLayer": "normalization activation",
    "transformers.models.vit.modeling_vit.ViTAttention": "o_proj",
    "transformers.models.vit.modeling_vit.ViTMLP": "fc2",
}

# `x * gate(x)` passes on a factor on `x` if the gate's first weight is divided by that factor.
_CHANNEL_GATES = {"timm.layers.squeeze_excite.SEModule": "fc1", "timm.layers.eca.EcaModule": "conv"}


class Weight(NamedTuple):
    owner: nn.Module
    name: str
    inverse: bool = False

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.owner, self.name)
        return tensor

    @property
    def store(self) -> MutableMapping[str, Any]:
        owner = self.owner
        return owner._parameters if self.name in owner._parameters else owner._buffers

    def scaled(self, scale: Scale, value: Tensor | None = None) -> Tensor:
        """The weight, or a saved value of it, once it has taken the scale."""
        value = self.tensor if value is None else value
        return value / (scale + (scale == 0)) if self.inverse else value * scale


def foldable_weights(block: nn.Module, adapter: Adapter, tied: Set[str]) -> list[Weight] | None:
    """The weights that can take the scale of all the block's branches, and do nothing else."""
    weights: list[Weight] = []
    if not all(_find_weights(block, end.split(), weights) for end in adapter.ends):
        return None
    shared = {_get(block, name) for name in tied}
    return weights if shared.isdisjoint(weight.tensor for weight in weights) else None


def output_swaps(block: nn.Module, paths: Sequence[str], scale: Scale) -> list[Swap]:
    """Swaps that multiply these layers' outputs by `scale`. None counts as the identity."""
    return [swap_layer(block, path, _Scaled(_get(block, path), scale)) for path in paths]


def swap_layer(block: nn.Module, path: str, stand_in: nn.Module) -> Swap:
    parent, _, name = path.rpartition(".")
    owner = block.get_submodule(parent)
    return owner._modules if name in owner._modules else vars(owner), name, stand_in


def last_layers(block: nn.Module, adapter: Adapter) -> list[str]:
    """For each branch, the layer whose output is scaled where no weights can be."""
    if adapter.origin == "drop-path":
        return list(adapter.ends)
    paths = []
    for end in adapter.ends:
        layers = [name for name in end.split() if isinstance(_get(block, name), nn.Module)]
        if not layers:
            raise ValueError(f"{type(block).__name__} has no layer named {end!r}.")
        paths.append(layers[-1])
    return paths


def scalar(value: float, like: Tensor) -> Tensor:
    """`value` on the tensor's device, in float32 or better."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.full((), value, dtype=dtype, device=like.device)


def scale_output(output: Any, scale: Scale) -> Any:
    # Attention layers return their weights second.
    return (output[0] * scale, *output[1:]) if isinstance(output, tuple) else output * scale


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    """Replace attributes for the length of a call, as `torch.func.functional_call` does."""
    originals = [(store, name, store[name]) for store, name, _ in swaps]
    try:
        for store, name, value in swaps:
            store[name] = value
        yield
    finally:
        for store, name, original in originals:
            store[name] = original


class _Scaled(nn.Module):
    def __init__(self, layer: nn.Module | None, scale: Scale) -> None:
        super().__init__()
        self.layer, self.scale = nn.Identity() if layer is None else layer, scale

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return scale_output(self.layer(*args, **kwargs), self.scale)


def _get(module: nn.Module, name: str) -> Any:
    """The part with this dotted name, which may be None. NotImplemented if there is none."""
    try:
        return attrgetter(name)(module)
    except AttributeError:
        return NotImplemented


def _find_weights(module: nn.Module, names: list[str], found: list[Weight]) -> bool | None:
    """Go backwards through the named parts, and collect weights that can take a scale.

    True once they are found, False at a layer that is not linear, and None to look further back.
    """
    for name in reversed(names):
        part = _get(module, name)
        if part is None:
            if name == "weight":  # a norm without weights undoes any factor before it
                return False
        elif isinstance(part, Tensor):
            found.append(Weight(module, name))
            if name not in found[-1].store:  # computed on the fly, as under weight normalisation
                return False
            if name != "bias":
                return True
        elif (outcome := _enter(part, found)) is not None:
            return outcome
    return None


def _enter(layer: Any, found: list[Weight]) -> bool | None:
    if not isinstance(layer, nn.Module) or "forward" in vars(layer):
        return False
    owner = forward_owner(layer)
    if owner == f"{_TORCH}.container.Sequential":
        return _find_weights(layer, list(layer._modules), found)
    if owner in _CHANNEL_GATES:
        found.append(Weight(getattr(layer, _CHANNEL_GATES[owner]), "weight", inverse=True))
        return None if "weight" in found[-1].store else False
    return _find_weights(layer, _ENDINGS[owner].split(), found) if owner in _ENDINGS else False
