"""The code in docs/export.md, run against `predict`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms
from safetensors import safe_open

import lowkey
from lowkey.cli.export import export
from lowkey.data.decoding import to_pixels
from lowkey.data.view import View
from lowkey.errors import UsageError
from lowkey.runs.export import export_model


@pytest.fixture(scope="module")
def manual():
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert not re.search("import.*lowkey|from lowkey", code)
    names = {}
    exec(code, names)
    return names


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    pillow_heif.register_heif_opener()
    folder = tmp_path_factory.mktemp("pictures")
    noise = np.random.default_rng(0).integers(256, size=(13, 17, 4), dtype=np.uint8)
    layered = Image.fromarray(noise).resize((301, 203))
    colour = layered.convert("RGB")
    turned = Image.Exif()
    turned[0x0112] = 6
    # A profile that is not sRGB: the same one with its red and blue swapped.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")

    colour.resize((1203, 901)).save(folder / "large.jpg")
    colour.resize((20, 27)).save(folder / "small.bmp")
    for suffix in ("jpg", "tiff", "webp", "heic"):
        colour.save(folder / f"turned.{suffix}", exif=turned.tobytes())
    colour.save(folder / "profile.jpg", icc_profile=swapped)
    colour.convert("CMYK").save(folder / "cmyk.jpg")
    colour.convert("L").save(folder / "grey.jpg")
    colour.convert("P").save(folder / "palette.gif", transparency=0)
    layered.save(folder / "alpha.png", exif=turned)
    Image.fromarray(np.asarray(colour)[..., 0].astype(np.uint16) * 250).save(folder / "deep.png")
    return sorted(folder.iterdir())


def trained(folder, channels, **flags):
    torch.manual_seed(0)
    labels = torch.arange(120) % 3
    images = torch.randint(150, (120, channels, 32, 32)) + 50 * labels[:, None, None, None]
    names = [["chemise é", "=1+1", "猫"][label] for label in labels]
    return lowkey.train((images.byte(), names), out=folder / "run", device="cpu", **flags)


@pytest.fixture(scope="module")
def photos(tmp_path_factory, vit_weights):
    # Exports are float32, and only a run in float32 predicts exactly as they do.
    settings = {"model.weights": vit_weights, "train.precision": "float32"}
    flags = {"model": "timm/test_vit", "image_size": 32, "set": settings}
    classifier = trained(tmp_path_factory.mktemp("photos"), 3, **flags)
    assert classifier.temperature != 1
    return classifier


@pytest.mark.parametrize(
    "view",
    [
        View(32, 32, 3),
        View(28, 40, 1, 0.875),
        View(168, 168, 3),
        View(32, 32, 3, levels=(900, 41_000), background="#000000"),
        View(28, 40, 3, 0.9, "squash", "bilinear"),
        View(40, 28, 3, 0.9, "border", border="#7c7468"),
        View(32, 32, 1, 1, "border", border="#7c7468"),
    ],
)
def test_the_manual_makes_the_same_pixels(manual, pictures, view):
    for path in pictures:
        np.testing.assert_array_equal(
            manual["pixels"](path, **vars(view)), to_pixels(path, view), path.name
        )


def test_safetensors_predicts_without_lowkey(manual, pictures, photos, tmp_path):
    export(photos.path, out=tmp_path / "new/model.safetensors")
    classes, probabilities = manual["predict_safetensors"](
        tmp_path / "new/model.safetensors", pictures
    )
    assert classes == photos.classes
    np.testing.assert_allclose(probabilities, photos.predict(pictures), atol=1e-4)


def test_safetensors_carries_other_priors(manual, pictures, photos, tmp_path):
    export(photos.path, out=tmp_path / "model.safetensors", priors="猫=0.9")
    _, probabilities = manual["predict_safetensors"](tmp_path / "model.safetensors", pictures)
    expected = photos.with_priors("猫=0.9").predict(pictures)
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_another_view_is_stated_so_that_code_for_centre_crops_fails(
    manual, pictures, photos, tmp_path
):
    cropping = replace(photos, view=View(32, 32, 3, 0.9))
    for classifier, key in ((cropping, "crop"), (photos, "crop_pct")):
        export_model(classifier, "safetensors", file := tmp_path / key)
        with safe_open(file, "pt") as stored:
            assert json.loads(stored.metadata()["preprocessing"]).keys() & {"crop", "crop_pct"} == {
                key
            }
            assert json.loads(stored.metadata()["license"]) == "apache-2.0"
        _, probabilities = manual["predict_safetensors"](file, pictures)
        np.testing.assert_allclose(probabilities, classifier.predict(pictures), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["photos", "quicknet", "resnet8"])
def test_onnx_predicts_without_lowkey(model, manual, pictures, photos, tmp_path, capfd):
    classifier = photos if model == "photos" else trained(tmp_path, 1, model=model, epochs=2)
    capfd.readouterr()
    export(classifier.path, format="onnx", out=tmp_path / "out/model.onnx", priors="猫=0.9")
    classifier = classifier.with_priors("猫=0.9")
    [file] = (tmp_path / "out").iterdir()
    assert capfd.readouterr() == (f"{file}\n", "")
    assert b"site-packages" not in file.read_bytes()
    for batch in (pictures[:1], pictures):
        classes, probabilities, unfamiliarity = manual["predict_onnx"](file, batch)
        assert classes == classifier.classes
        np.testing.assert_allclose(probabilities, classifier.predict(batch), atol=1e-4)
        np.testing.assert_allclose(unfamiliarity, classifier.unfamiliarity(batch), rtol=0.01)


def test_only_force_replaces_a_file(photos, tmp_path):
    target = tmp_path / "model.safetensors"
    target.write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        export(photos.path, out=target)
    assert target.read_text() == "mine"
    export(photos.path, out=target, force=True)
    assert target.stat().st_size > 10_000


@pytest.mark.parametrize(
    ("format", "name", "message"),
    [
        ("safetensors", "model.safetensors", "part of the run"),
        ("safetensors", "predictions-val.safetensors", "part of the run"),
        ("onnx", "summary.json", "part of the run"),
        ("onnx", ".", "is a folder"),
        ("safetensors", "summary.json/model", "Cannot write"),
        ("onnx", "other.safetensors", "named as a safetensors file"),
        ("onx", "other.onnx", "Did you mean 'onnx'"),
    ],
)
def test_mistakes_leave_the_run_as_it_was(photos, format, name, message):
    before = {path: path.read_bytes() for path in photos.path.iterdir()}
    with pytest.raises(UsageError, match=message):
        export(photos.path, format=format, out=photos.path / name, force=True)
    assert {path: path.read_bytes() for path in photos.path.iterdir()} == before
