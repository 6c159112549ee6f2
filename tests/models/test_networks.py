import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lowkey.depth import StochasticDepth
from lowkey.depth.residual import Residual
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model, has_residual_blocks

# Every network of the two papers: its residual blocks, and its feature map for a 32 px image.
PAPER_NETWORKS = {
    "vgg19-bn": (0, (512, 1, 1)),
    "mobilenet": (0, (1024, 4, 4)),
    "mobilenetv2": (10, (1280, 4, 4)),
    "resnet110": (54, (64, 8, 8)),
    "resnet29-bottleneck": (9, (256, 8, 8)),
    "resnet56-bottleneck": (18, (256, 8, 8)),
    "resnet110-bottleneck": (36, (256, 8, 8)),
    "preresnet56-bottleneck": (18, (256, 8, 8)),
    "densenet100-12": (0, (342, 8, 8)),
    "wrn28-10": (12, (640, 8, 8)),
    "resnext29-8x64": (9, (1024, 8, 8)),
    "pyramidnet110-270": (54, (286, 8, 8)),
    "pyramidnet200-240-bottleneck": (66, (1024, 8, 8)),
}
SMALLEST_OF_EACH_FAMILY = [
    "vgg19-bn",
    "mobilenet",
    "mobilenetv2",
    "resnet8",
    "resnet11-bottleneck",
    "preresnet11-bottleneck",
    "densenet10-3",
    "wrn10-1",
    "resnext29-2x2",
    "pyramidnet8-1",
    "pyramidnet11-5-bottleneck",
    "quicknet8",
]


def skeleton(name, classes=10):
    with torch.device("meta"):
        return build_model(ModelSpec(name, classes))


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def layers_of(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


# From the tables of github.com/osmr/imgclsmob, chainer_/README.md. Its basic ResNets have two
# projections, of 2,752 parameters together, where Huang et al.'s shortcuts have none.
@pytest.mark.parametrize(
    ("name", "classes", "published"),
    [
        ("resnet20", 10, 272_474 - 2_752),
        ("resnet110", 100, 1_736_564 - 2_752),
        ("resnet164-bottleneck", 100, 1_727_284),
        ("preresnet164-bottleneck", 100, 1_726_388),
        ("densenet100-12", 100, 800_032),
        ("wrn28-10", 100, 36_536_884),
        ("resnext29-16x64", 100, 68_247_460),
        ("pyramidnet110-48", 10, 1_772_706),
        ("pyramidnet110-270", 100, 28_511_307),
        ("pyramidnet200-240-bottleneck", 100, 26_844_952),
        ("mobilenet", 1000, 4_231_976),
    ],
)
def test_parameter_counts_are_the_published_ones(name, classes, published):
    assert parameters(skeleton(name, classes)) == published


# From the CIFAR table of github.com/bearpaw/pytorch-classification, README.md.
@pytest.mark.parametrize(
    ("name", "millions"),
    [("vgg19-bn", 20.04), ("resnext29-8x64", 34.43), ("densenet190-40", 25.62)],
)
def test_parameter_counts_round_to_the_published_ones(name, millions):
    assert round(parameters(skeleton(name)) / 1e6, 2) == millions


# The same tables of imgclsmob. They also count normalisation and activations, hence the margin.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("resnet110", 255.70),
        ("resnet164-bottleneck", 255.31),
        ("preresnet164-bottleneck", 255.08),
        ("densenet100-12", 298.45),
        ("wrn28-10", 5246.98),
        ("resnext29-16x64", 10709.34),
        ("pyramidnet110-270", 4730.60),
        ("pyramidnet200-240-bottleneck", 4563.40),
    ],
)
def test_strides_give_the_published_multiplications(name, millions):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        skeleton(name).eval()(torch.empty(1, 3, 32, 32, device="meta"))
    assert 0.96 * millions < counter.get_total_flops() / 2e6 <= millions


def copy_weights(ours, theirs):
    for kind in (nn.Conv2d, nn.BatchNorm2d):
        for mine, other in zip(layers_of(ours, kind), layers_of(theirs, kind), strict=True):
            nn.init.normal_(other.weight)
            mine.weight = other.weight


def test_vgg_computes_what_torchvision_does():
    from torchvision.models import vgg

    ours, theirs = build_model(ModelSpec("vgg19-bn", 10)), vgg.make_layers(vgg.cfgs["E"], True)
    copy_weights(ours, theirs)
    for layer in layers_of(theirs, nn.Conv2d):
        layer.bias = None  # the normalisation that follows cancels it
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(ours.forward_features(images), theirs(images))


def test_mobilenet_v2_is_torchvisions_without_two_strides():
    from torchvision.models import mobilenet_v2

    ours, theirs = build_model(ModelSpec("mobilenetv2", 1000)), mobilenet_v2()
    copy_weights(ours, theirs)
    for layer in [layer for layer in layers_of(theirs, nn.Conv2d) if layer.stride == (2, 2)][:2]:
        layer.stride = (1, 1)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours.forward_features(images), theirs.features(images))
    assert parameters(ours) == parameters(theirs) == 3_504_872


@pytest.mark.parametrize("name", SMALLEST_OF_EACH_FAMILY)
def test_every_family_takes_any_image_and_says_whether_it_is_residual(name):
    for size in [(28, 28), (13, 19), (2, 3)]:
        model = build_model(ModelSpec(name, 7, channels=1, image_size=size, feature_units=2))
        assert has_residual_blocks(name) == bool(layers_of(model, Residual))
        with torch.no_grad():
            feature_map = model.forward_features(torch.randn(2, 1, *size))
            features = model.forward_head(feature_map, pre_logits=True)
            assert features.shape == (2, 2)
            assert model.get_classifier()(features).shape == (2, 7)


def training_step(model):
    """The parameters that one step of SGD left as they were."""
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    loss = F.cross_entropy(model(torch.randn(2, 3, 32, 32)), torch.tensor([0, 1]))
    loss.backward()
    assert loss.isfinite()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
    optimizer.step()
    optimizer.zero_grad()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return {p for name, p in model.named_parameters() if p.equal(before[name]) and p.any()}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER_NETWORKS)
def test_every_network_takes_a_training_step_with_and_without_skipping(name):
    torch.manual_seed(0)
    block_count, feature_map = PAPER_NETWORKS[name]
    model = build_model(ModelSpec(name, 100))
    with torch.no_grad():
        assert model.forward_features(torch.randn(2, 3, 32, 32)).shape[1:] == feature_map
    assert not training_step(model)
    blocks = layers_of(model, Residual)
    assert len(blocks) == block_count
    if blocks:
        depth = StochasticDepth(model, "linear:0.5", seed=0)
        depth.step(0.25)
        dead = [block for block, alive in zip(blocks, depth.alive, strict=True) if not alive]
        assert 0 < len(dead) < len(blocks)
        skipped = {p for block in dead for p in block.branch.parameters() if p.any()}
        assert training_step(model) == skipped
