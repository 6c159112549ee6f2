"""Independent random streams, each a pure function of the run's seed and a name.

No stream keeps state, so resuming is exact, and turning one method on disturbs no other.
"""

import hashlib

import torch


def derive_seed(seed: int, *key: str | int) -> int:
    digest = hashlib.blake2b(repr((seed, *key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *key: str | int) -> torch.Generator:
    """A CPU generator for one purpose, as in `stream(seed, "crop", step)`."""
    return torch.Generator().manual_seed(derive_seed(seed, *key))
