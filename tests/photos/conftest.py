import pytest
import safetensors.torch
import timm
import torch


@pytest.fixture(scope="session")
def vit_weights(tmp_path_factory):
    """A file like those that timm publishes, with a classifier, for `timm/test_vit`."""
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), path)
    return path
