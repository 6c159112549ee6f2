import json
from urllib.error import URLError

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from scipy import stats
from torch import nn
from typer.testing import CliRunner

from lowkey.cli import app
from lowkey.errors import UsageError
from lowkey.papers import imagenet, observe
from lowkey.report.blocks import Chart
from lowkey.report.page import build_page

FOLDERS = {"n01443537": 1, "n03594734 jean": 608}


@pytest.fixture
def data(tmp_path):
    random = np.random.default_rng(0)
    for name in FOLDERS:
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(3):
            pixels = random.integers(0, 255, (30, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "data" / name / f"{index}.png")
    (tmp_path / "data" / "n01443537" / "1-broken.png").write_bytes(b"not a picture")
    return tmp_path / "data"


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.Linear(27, 1000))
    model[2].bias.data[608] = 50
    return model


@pytest.fixture
def offline(monkeypatch):
    """Small stand-ins for the downloads; torchvision's VGGs cannot be had."""

    def from_torchvision(name, weights):
        if name.startswith("vgg"):
            raise URLError("no network")
        return small_model()

    def from_timm(name, pretrained):
        model = small_model()
        model.pretrained_cfg = timm.models.get_pretrained_cfg(name).to_dict()
        return model

    monkeypatch.setattr(torchvision.models, "get_model", from_torchvision)
    monkeypatch.setattr(timm, "create_model", from_timm)


def test_each_model_gets_its_own_preprocessing_and_folders_map_to_classes(data, tmp_path, offline):
    weights = torchvision.models.ResNet50_Weights
    preprocessing = {
        "resnet50": weights.IMAGENET1K_V1.transforms(),
        "torchvision/resnet50.IMAGENET1K_V2": weights.IMAGENET1K_V2.transforms(),
        "timm/vit_base_patch16_224.augreg_in1k": timm.data.create_transform(
            224, interpolation="bicubic", mean=(0.5,) * 3, std=(0.5,) * 3, crop_pct=0.9
        ),
    }
    flags = ["--data", str(data), "--out", str(tmp_path / "out"), "--device", "cpu"]
    result = CliRunner().invoke(app, ["observe", *preprocessing, *flags])
    assert result.exit_code == 0 and "1 unreadable of 7" in result.stderr
    assert "Too few models for a regression: 2" in result.stdout
    assert "Too few models" in (tmp_path / "out" / "report.html").read_text("utf-8")
    models = json.loads((tmp_path / "out" / "observation.json").read_text())["models"]
    pictures = [Image.open(path).convert("RGB") for path in data.glob("*/?.png")]
    for found, transform in zip(models, preprocessing.values(), strict=True):
        logits = small_model()(torch.stack([transform(each) for each in pictures])).detach().numpy()
        assert (found["accuracy"], found["images"], found["parameters"]) == (0.5, 6, 28_000)
        assert found["output_sum"] == pytest.approx(logits.sum() / 6, rel=1e-4)
        assert found["output_std"] == pytest.approx(logits.std(1).mean(), rel=1e-5)


def test_figure1_says_when_the_original_was_not_run(data, tmp_path, offline):
    html = observe.reproduce_figure1(data, tmp_path / "out", per_class=1).read_text("utf-8")
    assert "The original was not run: this has 9 of the paper&#39;s 13 models" in html
    assert "vgg19.IMAGENET1K_V1" in html and "no network" in html


def test_no_weights_at_all_is_an_error_that_leaves_no_folder(data, tmp_path, offline):
    with pytest.raises(UsageError, match="No model's weights"):
        observe.observe(["vgg11"], data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_one_regression_a_family_with_markers_sized_by_parameters(tmp_path):
    accuracy, sums = [0.69, 0.70, 0.716, 0.724], [9.0, 8.1, 7.4, 6.2]
    models = [
        {"name": f"vgg{n}", "family": "vgg", "parameters": n, "accuracy": x, "output_sum": y}
        for n, x, y in zip((11, 13, 16, 22), accuracy, sums, strict=True)
    ]
    models.append({**models[0], "family": "resnet"})
    models = [{**model, "output_std": 2.0} for model in models]
    trends = observe.trends(models)
    fit, expected = trends["vgg"]["output_sum"], stats.pearsonr(accuracy, sums)
    assert (fit["r_squared"], fit["p"]) == pytest.approx((expected[0] ** 2, expected[1]))
    assert [fit["slope"], fit["intercept"]] == pytest.approx(np.polyfit(accuracy, sums, 1))
    assert "alike" in trends["vgg"]["output_std"] and "Too few" in trends["resnet"]["output_sum"]

    results = {"models": models, "trends": trends, "unavailable": {}, "caveat": ""}
    results |= {"images": 9, "classes": 2, "data": "photos"}
    (tmp_path / "observation.json").write_text(json.dumps(results))
    chart = build_page([tmp_path]).sections["Family: vgg"][0]
    assert isinstance(chart, Chart) and "falls as accuracy rises (R² = 0.951" in chart.caption
    assert "4 models; the paper has R² = 0.983, p = 0.008)" in chart.caption
    areas = [points.get_sizes()[0] for points in chart.figure.axes[0].collections]
    assert areas[-1] == 2 * areas[0]


def test_class_names():
    assert imagenet.imagenet_indices(["n01440764", "N02085620-Chihuahua"]) == [0, 151]
    assert imagenet.imagenet_indices([str(n) for n in range(1000)]) == list(range(1000))
    for strangers in (["0", "1"], ["n01440764", "shirt"]):
        with pytest.raises(UsageError, match="WordNet id"):
            imagenet.imagenet_indices(strangers)


def test_model_names_and_families():
    assert tuple(map(imagenet.full_name, observe.PAPER_MODELS)) == observe.PAPER_MODELS
    assert imagenet.full_name("resnet50") == "torchvision/resnet50.IMAGENET1K_V1"
    assert imagenet.full_name("timm/resnet18") == "timm/resnet18.a1_in1k"
    names = ["torchvision/vgg16_bn.X", "timm/wide_resnet50_2.x", "timm/vit_base_patch16_224.x"]
    assert list(map(imagenet.family, names)) == ["vgg", "wide_resnet", "vit"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet1", "Did you mean 'resnet18'"),
        ("resnet18.a1_in1k", "write timm/resnet18.a1_in1k"),
        ("resnet26", "timm/resnet26"),
        ("timm/resnet18.nothing", "Unknown timm model"),
        ("timm/vit_small_patch14_dinov2", "1,000 classes"),
        ("someone/resnet18", "torchvision/NAME or timm/NAME"),
    ],
)
def test_bad_model_names(name, cause):
    with pytest.raises(UsageError, match=cause):
        imagenet.full_name(name)
