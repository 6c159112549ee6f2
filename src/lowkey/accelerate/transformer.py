"""A plain vision transformer's blocks, rearranged for inference on a CPU."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowkey.torch_private import has_packed_linear, packed_linear

# What a block is made of, apart from layers that do nothing at inference. Any other is left alone.
_PARTS = {
    **dict.fromkeys(["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"], "Linear"),
    **dict.fromkeys(["norm1", "norm2"], "LayerNorm"),
    **{"": "Block", "attn": "Attention", "mlp": "Mlp", "mlp.act": "GELU"},
}
_IDLE = ("Identity", "Dropout", "DropPath", "LayerScale")


def has_plain_blocks(model: nn.Module) -> bool:
    """Whether `with_fast_blocks` can take this network."""
    backbone: Any = getattr(model, "backbone", None)
    if type(backbone).__module__ != "timm.models.vision_transformer":
        return False
    is_on_cpu = next(backbone.parameters()).is_cpu
    return is_on_cpu and has_packed_linear() and all(map(_is_plain, backbone.blocks))


def with_fast_blocks(model: Any, dtype: torch.dtype, pooled_blocks: tuple[int, ...]) -> Any:
    """An eval-mode copy whose blocks multiply in `dtype`. All else stays float32."""
    blocks, backbone = list(model.backbone.blocks), model.backbone
    reads_patches = backbone.global_pool != "token" or len(blocks) - 1 in pooled_blocks
    fast = {id(b): FastBlock(b, dtype, reads_patches or b is not blocks[-1]) for b in blocks}
    return copy.deepcopy(model, fast).eval()


def _is_plain(block: Any) -> bool:
    kinds = {name: type(layer).__name__ for name, layer in block.named_modules()}
    parts = {name: kind for name, kind in kinds.items() if kind not in _IDLE}
    return parts == _PARTS and getattr(block.mlp.act, "approximate", "none") == "none"


class FastBlock(nn.Module):
    """Scales are folded into packed weights. Without `keeps_patches`, only the class token leaves.

    An image's result does not depend on the others in its batch.
    """

    @torch.no_grad()
    def __init__(self, block: Any, dtype: torch.dtype, keeps_patches: bool) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self.norm1, self.norm2 = copy.deepcopy((block.norm1, block.norm2))
        self.dtype, self.heads, self.keeps_patches = dtype, attention.num_heads, keeps_patches

        scale = torch.tensor([attention.scale, 1, 1]).repeat_interleave(
            len(attention.qkv.weight) // 3
        )
        weight, bias = _scaled(attention.qkv, scale)
        # The softmax ignores the keys' bias, which in bfloat16 would double the rounding error.
        bias.chunk(3)[1].zero_()
        self.qkv = packed_linear(weight, bias, dtype)
        self.proj = packed_linear(
            *_scaled(attention.proj, getattr(block.ls1, "gamma", None)), dtype
        )
        self.fc1 = packed_linear(*_scaled(mlp.fc1, None), dtype, gelu=True)
        self.fc2 = packed_linear(*_scaled(mlp.fc2, getattr(block.ls2, "gamma", None)), dtype)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x).to(self.dtype))
        query, key, value = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if not self.keeps_patches:
            x, query = x[:, :1], query[:, :, :1]
        if self.dtype == torch.float32:
            mixed = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        else:  # torch's fused attention and its softmax take twice as long in bfloat16
            mixed = (query @ key.mT).to_mkldnn().softmax(-1).to_dense() @ value
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x.add_(self.fc2(self.fc1(self.norm2(x).to(self.dtype))))


def _scaled(layer: nn.Linear, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
    return (layer.weight, bias) if scale is None else (layer.weight * scale[:, None], bias * scale)
