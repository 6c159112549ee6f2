import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="needs a torch that takes a backend written in Python",
)
@pytest.mark.skipif(torch.backends.mps.is_available(), reason="torch allows one accelerator")
def test_no_tensor_is_on_the_wrong_device():
    """In a process of its own, since a backend cannot be removed."""
    paths = Path(__file__).with_name("on_second_device.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", paths],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
