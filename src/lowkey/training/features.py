"""A frozen backbone's features, computed once and kept on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowkey.accelerate.inference import fast_linear_layers
from lowkey.augment.pipeline import normalize
from lowkey.console import progress_bar
from lowkey.data.eviction import Lease, explaining_disk_errors, make_room
from lowkey.data.images import ImageSet
from lowkey.data.listing import Rows
from lowkey.data.packs import Packs
from lowkey.devices import inference_batch_size


def extract_features(
    model: Any,
    images: ImageSet,
    mean: Sequence[float],
    std: Sequence[float],
    *,
    device: torch.device,
    dtype: torch.dtype,
    identity: str,
    spare_blocks: tuple[int, ...] = (),
) -> Tensor:
    """What `model` feeds its classifier: float32 (images, features), on the CPU.

    Runs share an image's features when its pixels, the weights and `identity`, which names the
    model, agree. `spare_blocks` are pooled and stored too, for a head that may want them.
    """
    model.to(device).eval()
    view, blocks = images.store.view, model.pooled_blocks or spare_blocks
    width = model.width_with(blocks)
    weights = hashlib.sha256()
    for name, tensor in model.backbone.state_dict().items():
        weights.update(name.encode())
        weights.update(tensor.cpu().contiguous().numpy().data)
    how = identity, weights.hexdigest(), view.shape, [*mean, *std], blocks, dtype, device.type

    def computed(rows: Rows) -> Iterator[Tensor]:
        batch_size = inference_batch_size(view.height * view.width, device)
        batches = images.subset(torch.from_numpy(rows)).batches(batch_size)
        with progress_bar("Computing features", len(rows)) as advance:
            for batch in batches:
                inputs = normalize(batch.to(device), mean, std)
                yield from model.features_with(inputs, blocks).float().cpu()
                advance(len(batch))

    rows, features = np.arange(len(images)), torch.empty(len(images), width, dtype=torch.float32)
    with (
        explaining_disk_errors(),
        torch.no_grad(),
        torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        fast_linear_layers(device),
    ):
        packs = Packs("features", how, images.digests, Lease())
        make_room(len(packs.missing(rows)) * features[:1].nbytes)
        packs.fill(rows, lambda new: ((row.numpy().tobytes(), (0, 0, 0)) for row in computed(new)))
        damaged = rows[~packs.read(rows, features.numpy().view(np.uint8))]
        if len(damaged):
            features[damaged] = torch.stack(list(computed(damaged)))
    return features[:, : model.get_classifier().in_features].contiguous()
