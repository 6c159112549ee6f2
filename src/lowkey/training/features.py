"""A frozen backbone's features, computed once and kept on disk."""

import hashlib
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lowkey.console import progress_bar
from lowkey.data.augment import normalize
from lowkey.data.images import ImageSet
from lowkey.devices import inference_batch_size
from lowkey.files import cache_folder, write_bytes
from lowkey.models.inference import fast_linear_layers

PIECE_IMAGES = 2048  # the most that an interruption loses


def extract_features(
    model: Any,
    images: ImageSet,
    mean: Sequence[float],
    std: Sequence[float],
    *,
    device: torch.device,
    dtype: torch.dtype,
    identity: str,
) -> Tensor:
    """What `model` feeds its classifier: float32 (images, features), on the CPU.

    Runs share features when `identity`, which names the model, its weights and the pixels agree.
    """
    model.to(device).eval()
    key = hashlib.sha256(repr((identity, images.key, [*mean, *std], dtype, device.type)).encode())
    for name, tensor in model.backbone.state_dict().items():
        key.update(name.encode())
        key.update(tensor.cpu().contiguous().numpy().data)
    folder = cache_folder() / "features" / key.hexdigest()[:32]
    folder.mkdir(parents=True, exist_ok=True)

    known: dict[int, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        content = path.read_bytes()
        if path.name == _name_of(content):  # a damaged piece is computed again
            piece = safetensors.torch.load(content)
            known.update(zip(piece["rows"].tolist(), piece["features"], strict=True))

    rows = images.rows.tolist()
    missing = [position for position, row in enumerate(rows) if row not in known]
    batch_size = inference_batch_size(images.take(torch.tensor([0]))[0, 0].numel(), device)
    with (
        progress_bar("Computing features", len(missing)) as advance,
        torch.no_grad(),
        torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        fast_linear_layers(device),
    ):
        for start in range(0, len(missing), PIECE_IMAGES):
            part = images.subset(torch.tensor(missing[start : start + PIECE_IMAGES]))
            outputs = []
            for batch in part.batches(batch_size):
                feature_map = model.forward_features(normalize(batch.to(device), mean, std))
                outputs.append(model.forward_head(feature_map, pre_logits=True).float().clone())
                advance(len(batch))
            piece = {"rows": part.rows, "features": torch.cat(outputs).cpu()}
            known.update(zip(part.rows.tolist(), piece["features"], strict=True))
            content = safetensors.torch.save(piece)
            write_bytes(folder / _name_of(content), content)
    return torch.stack([known[row] for row in rows])


def _name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
