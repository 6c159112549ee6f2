import pytest
import torch
from torch import nn

from lowkey.depth import Residual


def small_network(blocks=6):
    """Takes (batch, 8). Its third block has a shortcut with weights and statistics."""

    def layer():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    torch.manual_seed(0)
    body = [
        Residual(layer(), layer() if index == 2 else None, nn.ReLU(inplace=True))
        for index in range(blocks)
    ]
    return nn.Sequential(nn.Linear(8, 8), *body, nn.Linear(8, 3))


@pytest.fixture
def network():
    return small_network


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
