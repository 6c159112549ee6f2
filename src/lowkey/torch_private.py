"""Every use of torch's private functions. Where one is missing, what needs it switches off."""

from contextlib import suppress

import torch


def cpu_has_bfloat16() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def stop_allocating_to_pool(pool: object) -> None:
    """What the end of a capture does, and up to torch 2.11 omits if the capture has failed."""
    if stop := getattr(torch._C, "_cuda_endAllocateToPool", None):
        with suppress(RuntimeError):  # a later torch has stopped already
            stop(torch.cuda.current_device(), pool)
