"""Every adapter against the library's own forward pass, on small models with random weights."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from lowkey.depth import StochasticDepth
from lowkey.depth.samples import draw_window

pytestmark = pytest.mark.slow
close = torch.testing.assert_close


def torchvision(name, **options):
    from torchvision import models

    return models.get_model(name, num_classes=3, **options)


def torchvision_resnet(**options):
    from torchvision.models.resnet import Bottleneck, ResNet

    return ResNet(Bottleneck, [2, 1, 1, 1], num_classes=3, **options)


def torchvision_convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(8, 16, 2), CNBlockConfig(16, None, 2)], 0.2, num_classes=3)


def torchvision_efficientnet_v2():
    from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig

    fused = [FusedMBConvConfig(1, 3, 1, 8, 8, 1), FusedMBConvConfig(2, 3, 2, 8, 16, 2)]
    return EfficientNet([*fused, MBConvConfig(2, 3, 2, 16, 24, 2)], 0, num_classes=3)


def torchvision_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 8, 3, 2, 16, 32, num_classes=3)


def timm(name, **options):
    from timm import create_model

    return create_model(name, num_classes=3, **{"drop_path_rate": 0.2, **options})


def timm_vit(name="vit_tiny_patch16_224", **options):
    return timm(name, img_size=32, depth=3, embed_dim=24, num_heads=2, **options)


def hugging_face(family, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=3, **options)
    return getattr(transformers, f"{family}ForImageClassification")(config)


TIMM_RESNET = {"layers": (2, 1, 1, 1), "channels": (16, 32, 32, 32)}
TIMM_CONVNEXT = {"depths": (1, 1, 2, 1), "dims": (8, 16, 16, 32)}
HF_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
HF_VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32}

# Each model, and how many residual blocks its architecture has.
MODELS = {
    "resnet": (lambda: torchvision("resnet18"), 8),
    "resnext": (lambda: torchvision_resnet(groups=4, width_per_group=4), 5),
    "wide-resnet": (lambda: torchvision_resnet(width_per_group=80), 5),
    "convnext": (torchvision_convnext, 4),
    "efficientnet": (lambda: torchvision("efficientnet_b0", dropout=0), 9),
    "efficientnet-v2": (torchvision_efficientnet_v2, 3),
    "mobilenet-v2": (lambda: torchvision("mobilenet_v2", dropout=0), 10),
    "mobilenet-v3": (lambda: torchvision("mobilenet_v3_small", dropout=0), 6),
    "regnet": (lambda: torchvision("regnet_y_400mf"), 16),
    "vit": (torchvision_vit, 3),
    "timm-resnet": (lambda: timm("resnet18", drop_path_rate=0, **TIMM_RESNET), 5),
    "timm-resnet-d": (lambda: timm("resnet50d", **TIMM_RESNET), 5),
    "timm-se-resnet": (lambda: timm("seresnet50", **TIMM_RESNET), 5),
    "timm-eca-resnet": (lambda: timm("ecaresnet26t", **TIMM_RESNET), 5),
    "timm-convnext": (lambda: timm("convnext_tiny", **TIMM_CONVNEXT), 5),
    "timm-convnext-v2": (lambda: timm("convnextv2_atto", **TIMM_CONVNEXT), 5),
    "timm-efficientnet": (lambda: timm("tf_efficientnet_b1"), 16),
    "timm-efficientnet-v2": (lambda: timm("tf_efficientnetv2_b1"), 21),
    "timm-mobilenet-v3": (lambda: timm("mobilenetv3_large_100"), 10),
    "timm-mobilenet-v4": (lambda: timm("mobilenetv4_hybrid_medium"), 27),
    "timm-vit": (timm_vit, 3),
    "timm-vit-post-norm": (lambda: timm_vit("vit_base_patch16_rpn_224"), 3),
    "timm-vit-parallel": (lambda: timm_vit("vit_base_patch16_xp_224"), 3),
    "timm-vit-two-wide": (lambda: timm_vit("vit_small_patch16_18x2_224"), 3),
    "timm-vit-differential": (lambda: timm_vit("vit_dpwee_patch16_reg1_gap_256"), 3),
    "timm-dinov2": (lambda: timm_vit("vit_small_patch14_dinov2"), 3),
    "timm-deit3": (lambda: timm_vit("deit3_small_patch16_224"), 3),
    "timm-deit-distilled": (lambda: timm_vit("deit_tiny_distilled_patch16_224"), 3),
    "hf-resnet": (lambda: hugging_face("ResNet", layer_type="basic", **HF_RESNET), 4),
    "hf-resnet-bottleneck": (lambda: hugging_face("ResNet", **HF_RESNET), 4),
    "hf-vit": (lambda: hugging_face("ViT", intermediate_size=32, **HF_VIT), 3),
}


@pytest.fixture(params=MODELS)
def subject(request):
    """A model in eval mode in which no weight is 0 or 1, and its count of blocks."""
    make, blocks = MODELS[request.param]
    model = make().double()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.9
    with torch.no_grad():
        model.train()(images(8))
    return model.eval(), blocks


def images(count=4):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 3, 32, 32, dtype=torch.float64, generator=generator)


def logits(model):
    out = model(images())
    return getattr(out, "logits", out)


def attach(model, schedule, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "The model's own drop-path")
        return StochasticDepth(model, schedule, seed=0, **options)


def drop_path_rates(model):
    masks = [
        m for m in model.modules() if type(m).__name__.endswith(("DropPath", "StochasticDepth"))
    ]
    return [m.drop_prob if hasattr(m, "drop_prob") else m.p for m in masks]


@torch.no_grad()
def test_attaching_and_removing_change_nothing(subject):
    model, blocks = subject
    expected, keys, rates = logits(model), list(model.state_dict()), drop_path_rates(model)
    classes = [type(module) for module in model.modules()]
    depth = attach(model, "fixed")
    depth.step(0)
    assert len(depth.death_rates) == blocks and not any(drop_path_rates(model))
    assert torch.equal(logits(model), expected) and list(model.state_dict()) == keys
    depth.remove()
    assert [type(module) for module in model.modules()] == classes
    assert torch.equal(logits(model), expected) and drop_path_rates(model) == rates


@torch.no_grad()
def test_the_scale_folds_into_the_librarys_own_model(subject):
    model, _ = subject
    plain, unscaled = copy.deepcopy(model), logits(model)
    depth = attach(model, "half-to-fixed")
    depth.step(0)
    expected = logits(model)
    assert not torch.allclose(expected, unscaled)
    close(logits(pickle.loads(pickle.dumps(model))), expected)
    with pytest.raises(RuntimeError, match="lowkey_survival"):
        plain.load_state_dict(model.state_dict())
    plain.load_state_dict(depth.plain_state_dict())
    close(logits(plain), expected)
    depth.remove()
    close(logits(model), expected)


def block_calls(model, names):
    """The first argument that each block gets."""
    calls = {}
    handles = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, args, name=name: calls.update({name: args[0].clone()})
        )
        for name in names
    ]
    logits(model)
    for handle in handles:
        handle.remove()
    return calls


@torch.no_grad()
def test_a_branch_is_scaled_as_a_whole_and_bypassed_as_if_scaled_by_zero(subject):
    model, _ = subject
    for module in model.modules():  # without the last activation, a block is linear in its scale
        for name in ("relu", "act2", "act3", "activation"):
            if hasattr(module, name) and any(module.children()):
                setattr(module, name, nn.Identity())
    plain = copy.deepcopy(model)
    depth = attach(model, lambda position, progress: 1 - progress, scaling="eval")
    blocks = {name: model.get_submodule(name) for name in depth.names}
    inputs = block_calls(plain, depth.names)

    def outputs(blocks):
        return [block(inputs[name]) for name, block in blocks.items()]

    depth.step(0)
    at_zero = outputs(blocks)
    for block in blocks.values():
        block.training = True  # the gate alone, and not its norms
    close(outputs(blocks), at_zero)
    model.eval()
    depth.step(1e-6)
    slopes = [(y - zero) / 1e-6 for y, zero in zip(outputs(blocks), at_zero, strict=True)]
    depth.step(1)
    whole = outputs({name: plain.get_submodule(name) for name in blocks})
    close(outputs(blocks), whole)
    for block, zero, slope, y in zip(blocks.values(), at_zero, slopes, whole, strict=True):
        if len(block.lowkey_gate.adapter.ends) == 1:
            close(zero + slope, y, rtol=0, atol=1e-5 * y.abs().max().item())


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_only_live_branches_run_and_only_on_their_samples(subject, mode):
    model, _ = subject
    depth = attach(model.float().train(), "fixed:0.7", mode=mode)
    seen = {}
    for name in depth.names:
        block = model.get_submodule(name)
        own = set(block.lowkey_gate.branch_parameters(block).values())
        for layer in block.modules():
            if own & set(layer.parameters(recurse=False)) and layer is not block:
                layer.register_forward_pre_hook(
                    lambda module, args, name=name: seen[name].add(len(args[0]))
                )
    for _ in range(2):
        seen.update({name: set() for name in depth.names})
        depth.step(0)
        model.zero_grad()
        out = model(images().float())
        getattr(out, "logits", out).square().mean().backward()
        for name, share in zip(depth.names, depth.shares_run, strict=True):
            block = model.get_submodule(name)
            assert seen[name] == {round(4 * share)} - {0}
            for parameter in block.lowkey_gate.branch_parameters(block).values():
                assert parameter.grad.isfinite().all() if share else parameter.grad is None


@pytest.mark.parametrize("make", [timm_vit, torchvision_vit, MODELS["hf-vit"][0]])
@torch.no_grad()
def test_both_branches_of_a_transformer_are_scaled(make):
    model = make().eval()
    plain = copy.deepcopy(model)
    name = (depth := attach(model, "fixed", scaling="eval")).names[-1]
    depth.step(0)
    reference, x = plain.get_submodule(name), torch.randn(2, 5, 24 if make is timm_vit else 16)
    attention = next(m for key, m in reference.named_children() if "att" in key)
    for branch in (attention, reference.mlp):
        branch.register_forward_hook(
            lambda module, args, out: (out[0] / 2, None) if isinstance(out, tuple) else out / 2
        )
    close(model.get_submodule(name)(x), reference(x))


@pytest.mark.parametrize("shape", [(4, 1, 4, 4), (4, 4)])
def test_an_attention_mask_follows_the_kept_samples(shape):
    block = timm_vit(drop_path_rate=0).blocks[0]
    x, mask = torch.randn(4, 4, 24), torch.randn(shape)
    whole = block(x, attn_mask=mask)
    attach(block, "fixed", mode="sample", scaling="eval").step(0)
    out = block(x, attn_mask=mask)
    kept = (out != x).flatten(1).any(1)
    assert kept.sum() == 2
    close(out[kept], whole[kept])


def test_switching_drop_path_off_is_announced():
    with pytest.warns(UserWarning, match="drop-path .* switched off"):
        StochasticDepth(timm_vit())


def torchvision_swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], stochastic_depth_prob=0.4)


def timm_eva(name):
    """It has 4 patches, so its rotary embedding is as long as the batch."""
    return timm(name, img_size=32, patch_size=16, depth=4, embed_dim=32, num_heads=2)


HF_SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2]}
HF_CONVNEXT = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 2]}
TIMM_SWIN = {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2)}

# Models whose blocks have no adapter, and are found by their drop-path.
DROP_PATH_MODELS = {
    "swin": torchvision_swin,
    "timm-swin": lambda: timm("swin_tiny_patch4_window7_224", window_size=2, **TIMM_SWIN),
    "timm-swin-v2": lambda: timm("swinv2_tiny_window8_256", window_size=2, **TIMM_SWIN),
    "timm-eva-02": lambda: timm_eva("eva02_tiny_patch14_224"),
    "timm-dinov3": lambda: timm_eva("vit_small_patch16_dinov3"),
    "timm-beit": lambda: timm_vit("beit_base_patch16_224", use_shared_rel_pos_bias=True),
    "timm-maxvit": lambda: timm("maxvit_pico_rw_256", img_size=32, depths=(1, 1, 1, 1)),
    "timm-regnet": lambda: timm("regnety_002"),
    "timm-resnet-v2": lambda: timm("resnetv2_18"),
    "hf-convnext": lambda: hugging_face("ConvNext", drop_path_rate=0.4, **HF_CONVNEXT),
    "hf-swin": lambda: hugging_face("Swin", drop_path_rate=0.4, window_size=2, **HF_SWIN),
    "hf-dinov2": lambda: hugging_face("Dinov2", drop_path_rate=0.4, **HF_VIT),
}


@pytest.fixture(params=DROP_PATH_MODELS)
def drop_path_model(request):
    model = DROP_PATH_MODELS[request.param]().double()
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("mode", ["batch", "sample"])
@torch.no_grad()
def test_own_gives_what_the_librarys_drop_path_gives(drop_path_model, mode):
    model, masked = drop_path_model, copy.deepcopy(drop_path_model)
    depth = attach(model, "own", mode=mode)
    names, factors = depth.names, {}
    for name in names:
        model.get_submodule(name).training = True  # the gate alone, and not its norms
        for layer in masked.get_submodule(name).modules():
            if drop_path_rates(layer) and not any(layer.children()):
                layer.register_forward_hook(
                    lambda m, _, out, name=name: (out.movedim(0, -1) * factors[name]).movedim(-1, 0)
                )
    rates = [max(drop_path_rates(masked.get_submodule(name)), default=0) for name in names]
    assert depth.death_rates == rates and not any(drop_path_rates(model))
    for _ in range(4):
        depth.step(0)
        for name, rate in zip(names, rates, strict=True):
            gate = model.get_submodule(name).lowkey_gate
            window = draw_window(4, 1 - rate, gate.uniforms, gate.fewest_samples)
            kept = (torch.arange(4) < window.count).roll(window.start)
            factors[name] = (kept.double() if mode == "sample" else gate.alive) / (1 - rate)
        close(logits(model), logits(masked))
    assert depth.names == names


@torch.no_grad()
def test_the_scale_folds_into_a_model_without_adapters(drop_path_model):
    model, plain = drop_path_model, copy.deepcopy(drop_path_model)
    depth = attach(model, "half-to-fixed")
    depth.step(0.5)
    expected = logits(model)
    assert not torch.allclose(expected, logits(plain))
    plain.load_state_dict(depth.plain_state_dict())
    close(logits(plain), expected)


@pytest.mark.parametrize("targets", [["qkv"], ["proj", "fc2"]])
def test_a_lora_adapter_reloads_as_it_was_trained(targets, tmp_path):
    import peft

    base = timm_vit().double()
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    depth = attach(model, "half-to-fixed")
    depth.step(1)
    expected = logits(model.eval())
    depth.remove()
    model.save_pretrained(tmp_path)
    close(logits(peft.PeftModel.from_pretrained(base, tmp_path).eval()), expected)


@pytest.mark.parametrize("name", ["timm-vit", "hf-vit", "timm-eva-02", "hf-swin"])
@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_the_libraries_own_checkpointing(name, mode):
    model = (DROP_PATH_MODELS.get(name) or MODELS[name][0])().double()
    depth = attach(model, "fixed", mode=mode)
    gradients = []
    depth.step(0)
    for _ in range(2):
        model.zero_grad()
        logits(model).square().sum().backward()
        gradients.append([p.grad for p in model.parameters()])
        (getattr(model, "set_grad_checkpointing", None) or model.gradient_checkpointing_enable)()
    close(*gradients)
