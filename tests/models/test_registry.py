import pytest
import torch

from lowkey.errors import UsageError
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model, check_model_name, has_residual_blocks


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("resnet21", "resnet20"),
        ("resnet29", "resnet29-bottleneck"),
        ("resnet49", "resnet50-basic"),
        ("resnet2", "resnet8"),
        ("resnet0", "resnet8"),
        ("resnet50-bottleneck", "resnet47-bottleneck"),
        ("ResNet-56", "resnet56"),
        ("ResNet-32", "resnet32"),
        ("WRN-40-4", "wrn40-4"),
        ("resnet56_bottleneck", "resnet56-bottleneck"),
        ("resnext29-8x64d", "resnext29-8x64"),
        ("vgg19_bn", "vgg19-bn"),
        ("MobileNet_V2", "mobilenetv2"),
        ("wrn27-10", "wrn28-10"),
        ("wrn28-0", "wrn28-1"),
        ("wrn28-100000", "wrn28-20"),
        ("densenet101-12", "densenet100-12"),
        ("pyramidnet110", "pyramidnet110-270"),
        ("resnet" + "9" * 40, "resnet2000"),
        ("quicknet100000", "quicknet512"),
        ("convnext_tiny", "timm/convnext_tiny"),
        ("densenet121", "timm/densenet121"),
        ("timm/resnet_50", "timm/resnet50"),
    ],
)
def test_a_wrong_name_is_refused_with_a_right_one(name, advice):
    with pytest.raises(UsageError, match=f"Did you mean '{advice}'"):
        check_model_name(name)
    check_model_name(advice)


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_imagenet_names_are_refused_with_both_choices(depth):
    with pytest.raises(UsageError, match=f"'timm/resnet{depth}'") as refusal:
        build_model(ModelSpec(f"resnet{depth}", 10))
    check_model_name(str(refusal.value).split("'")[-2])


def test_the_refusal_gives_the_rule():
    with pytest.raises(UsageError, match=r"depth must be 6n\+4, from 10 to 100"):
        check_model_name("wrn26-10")


@pytest.mark.parametrize("name", ["", "resnet20\n", "resnet" + "9" * 5000, "timm/"])
def test_nonsense_is_refused(name):
    with pytest.raises(UsageError):
        check_model_name(name)


def test_the_basic_suffix_names_the_same_network():
    weights = []
    for name in ("resnet8", "resnet8-basic"):
        torch.manual_seed(0)
        weights.append(build_model(ModelSpec(name, 10)).state_dict())
    torch.testing.assert_close(*weights)


def test_timm_names_go_to_timm():
    with torch.device("meta"):
        model = build_model(ModelSpec("timm/resnet50", 1000, image_size=(224, 224)))
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032
    assert has_residual_blocks("timm/resnet50")
