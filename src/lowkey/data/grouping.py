"""Merging groups of images. A group is a number that its images share."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor


def joined(groups: Tensor, pairs: Tensor) -> Tensor:
    """Each image's group, once the groups of all `pairs` of rows, (2, pairs), are one."""
    ids, group_of = groups.unique(return_inverse=True)
    links = coo_array((np.ones(pairs.shape[1]), tuple(group_of[pairs].numpy())), (len(ids),) * 2)
    return torch.from_numpy(connected_components(links, directed=False)[1]).long()[group_of]


def pairs_of(groups: Tensor) -> Tensor:
    """Each image with the first of its group."""
    _, first, group_of = np.unique(groups.numpy(), return_index=True, return_inverse=True)
    return torch.stack([torch.arange(len(groups)), torch.from_numpy(first[group_of])])
