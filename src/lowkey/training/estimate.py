"""How long a run would take on this machine."""

import time

import torch

from lowkey.devices import keeping_freed_memory, pick_device, repeatable_kernels, synchronize
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model
from lowkey.training.config import Config
from lowkey.training.learner import Learner
from lowkey.training.settings import apply_settings
from lowkey.training.world import ALONE

CPU_BATCH_PIXELS = 16_384  # a CPU's time is in proportion to the batch, so a small one will do
TIMED_STEPS = 3


def estimate_seconds(
    config: Config, classes: int, channels: int, image_size: tuple[int, int], images: int
) -> float:
    """The training time for that many images an epoch, from a few steps on random pixels."""
    device, batch = pick_device(config.train.device), config.train.batch_size
    if device.type == "cpu":
        batch = min(batch, max(2, CPU_BATCH_PIXELS // (image_size[0] * image_size[1])))
    spec = ModelSpec(config.model.name, classes, channels, image_size, config.model.feature_units)
    with repeatable_kernels(device), keeping_freed_memory():
        # In a run of one short epoch, the steps span any schedule of depth.
        brief = apply_settings(config, {"train.epochs": 1})
        learner = Learner(build_model(spec), brief, 1 + TIMED_STEPS, device, ALONE)
        pixels = torch.randn(batch, *image_size, channels, device=device).permute(0, 3, 1, 2)
        labels = torch.randint(classes, (batch,), device=device)
        clock = []
        for _ in range(learner.total_steps):
            learner.step(pixels, labels, None)
            synchronize(device)
            clock.append(time.perf_counter())
    return (clock[-1] - clock[0]) / (TIMED_STEPS * batch) * images * config.train.epochs
