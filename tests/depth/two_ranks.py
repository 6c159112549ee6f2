"""One of two processes that train over gloo. test_distributed.py reads its record."""

import itertools
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # before the group is formed, or its threads outlive it and can abort the exit
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lowkey.depth import Residual, StochasticDepth

SETTINGS = {
    "default": {},
    "find-unused": {"find_unused_parameters": True},
    "bucket-view": {"gradient_as_bucket_view": True},
    "static": {"static_graph": True},
    "reentrant": {},
    "non-reentrant": {},
}


class WithoutAdapter(Residual):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.drop_path = nn.Identity()

    def forward(self, x):
        return self.activation(x + self.drop_path(self.branch(x)))


class Network(nn.Module):
    def __init__(self, setting):
        super().__init__()
        self.setting = setting
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(
            kind(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), None, nn.ReLU(inplace=True))
            for kind in (Residual, WithoutAdapter, Residual, WithoutAdapter, Residual)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if self.setting.endswith("reentrant"):
                x = checkpoint(block, x, use_reentrant=self.setting == "reentrant")
            else:
                x = block(x)
        return x


def train(rank, setting, mode):
    torch.manual_seed(rank)  # the ranks agree on the blocks all the same
    model = Network(setting)
    depth = StochasticDepth(model, "half-to-fixed", mode=mode)
    wrapped = DistributedDataParallel(model, **SETTINGS[setting])
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1, fused=True)
    record = {"alive": [], "moved": [], "shares": []}
    for step in range(10):
        depth.step(step / 20)
        before = [block.branch[0].weight.clone() for block in model.blocks]
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        if setting != "static":  # which has no accumulation in its first step
            with wrapped.no_sync():
                wrapped(torch.randn(2, 4)).square().mean().backward()
        wrapped(torch.randn(2 + 2 * rank, 4)).square().mean().backward()
        optimizer.step()
        after = [block.branch[0].weight for block in model.blocks]
        record["moved"].append([not torch.equal(*pair) for pair in zip(before, after, strict=True)])
        record["alive"].append(depth.alive)
        record["shares"].append(depth.shares_run)
    return {**record, "weights": dict(model.named_parameters())}


def with_different_seeds(rank):
    model = Network("default")
    StochasticDepth(model, seed=rank).step(0)
    try:
        DistributedDataParallel(model)(torch.randn(4, 4))
    except RuntimeError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 90))
    cases = itertools.product(SETTINGS, ["batch", "sample"])
    results = {case: train(rank, *case) for case in cases}
    results["seeds"] = with_different_seeds(rank)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
