"""A tuned ResNet-20: channels-last, whole-batch augmentation and one cycle of fused SGD."""

import sys

import numpy as np
import torch
import torch.nn.functional as F

from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model

# The best of a few settings, on training images that the benchmark does not use.
RATE, DECAY, SHIFT, BATCH = 0.2, 2e-3, 2, 128


def train(file, device, dtype, epochs, seed):
    torch.manual_seed(seed)
    data = {key: torch.from_numpy(array).to(device) for key, array in np.load(file).items()}
    x, y = data["x_train"].float(), data["y_train"]
    mean, std = x.mean((0, 1, 2)), x.std((0, 1, 2))
    count, side, _, channels = x.shape
    padded = F.pad((x - mean) / std, (0, 0, *[SHIFT] * 4))
    model = build_model(ModelSpec("resnet20", 10, channels, (side, side)))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, 0.9, 0, DECAY, nesterov=True, fused=True)
    steps = count // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, epochs * steps, pct_start=0.2, anneal_strategy="linear"
    )

    def logits(images):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            return model(images.permute(0, 3, 1, 2)).float()

    for _ in range(epochs):
        for rows in torch.randperm(count).tensor_split(steps):
            down, across = torch.randint(2 * SHIFT + 1, (2, len(rows), 1)) + torch.arange(side)
            across = across.where(torch.rand(len(rows), 1) < 0.5, across.flip(1))
            images = padded[rows[:, None, None], down[:, :, None], across[:, None, :]]
            optimizer.zero_grad()
            F.cross_entropy(logits(images), y[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        answers = [logits((part - mean) / std).argmax(1) for part in data["x_test"].split(BATCH)]
    return (torch.cat(answers) == data["y_test"]).float().mean().item()


if __name__ == "__main__":
    file, device, dtype, epochs, seed = sys.argv[1:]
    print(train(file, device, getattr(torch, dtype), int(epochs), int(seed)))
