"""A training step of each family of networks, batch 32, float32, 100 classes"""

import torch
import torch.nn.functional as F

from benchmarks.harness import in_process, print_table, seconds_of
from benchmarks.method_costs import make_learner
from lowkey.devices import keeping_freed_memory
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model

NAMES = [
    *("vgg19-bn", "mobilenet", "mobilenetv2", "preresnet56-bottleneck", "densenet100-12"),
    *("wrn28-10", "resnext29-8x64", "pyramidnet110-270", "pyramidnet200-240-bottleneck"),
]
BATCH = 32


def plain_seconds(name, device):
    model = build_model(ModelSpec(name, 100)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, nesterov=True)
    images = torch.randn(BATCH, 3, 32, 32, device=device)
    labels = torch.randint(100, (BATCH,), device=device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return seconds_of(step, device, 2, min)


@keeping_freed_memory()
def lowkey_seconds(name, device):
    return seconds_of(make_learner(name, device, BATCH)[1], device, 2, min)


def main(options):
    rows = []
    for name in NAMES:
        plain, ours = (in_process(f, name, options.device) for f in (plain_seconds, lowkey_seconds))
        rows.append([name, f"{BATCH / plain:.1f}", f"{BATCH / ours:.1f}", f"{plain / ours:.2f}×"])
    print_table(["Images a second", "Plain", "lowkey", "Ratio"], rows)
