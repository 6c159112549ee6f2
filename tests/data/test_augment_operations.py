"""Each batched operation against Pillow or torchvision, an image at a time."""

from collections import Counter

import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as TF

from lowkey.augment import operations
from lowkey.augment.geometry import draw_boxes, resize_boxes
from lowkey.augment.policies import apply_policy, autoaugment, fast_autoaugment
from lowkey.seeding import stream


def pictures(channels, height=27, width=40):
    """Noise over the whole range, two narrow ranges, and a flat image."""
    noise = torch.rand(4, channels, height, width, generator=stream(0, "pictures"))
    spread, low = torch.tensor([[256, 90, 7, 0], [0, 100, 30, 77]]).view(2, 4, 1, 1, 1)
    return (noise * spread + low).to(torch.uint8)


def affine(matrix):
    return lambda image, amount: image.transform(image.size, Image.AFFINE, matrix(amount))


def enhance(kind):
    return lambda image, factor: kind(image).enhance(factor)


def with_pillow(function, batch, amounts):
    pairs = zip(batch, amounts, strict=True)
    return torch.stack([TF.pil_to_tensor(function(TF.to_pil_image(x), a)) for x, a in pairs])


FACTORS = [0.1, 1.9, 0.7, 1.3]
# The operation, Pillow's, the amounts, and by how many of 255 levels rounding may differ.
COLOR_CASES = [
    (operations.brightness, enhance(ImageEnhance.Brightness), FACTORS, 1),
    (operations.color, enhance(ImageEnhance.Color), FACTORS, 1),
    (operations.contrast, enhance(ImageEnhance.Contrast), FACTORS, 1),
    (operations.sharpness, enhance(ImageEnhance.Sharpness), FACTORS, 1),
    (operations.autocontrast, lambda image, _: ImageOps.autocontrast(image), FACTORS, 1),
    (operations.equalize, lambda image, _: ImageOps.equalize(image), FACTORS, 0),
    (operations.invert, lambda image, _: ImageOps.invert(image), FACTORS, 0),
    (operations.solarize, ImageOps.solarize, [256, 141.7, 33, 0], 0),
    (operations.posterize, ImageOps.posterize, [4, 5, 7, 8], 0),
]
GEOMETRIC_CASES = [
    (operations.shear_x, affine(lambda a: (1, a, 0, 0, 1, 0)), [0.3, -0.27, 0, 0.1]),
    (operations.shear_y, affine(lambda a: (1, 0, 0, a, 1, 0)), [0.3, -0.27, 0, 0.1]),
    (operations.translate_x, affine(lambda a: (1, 0, a, 0, 1, 0)), [14, -3.7, 0.2, -99]),
    (operations.translate_y, affine(lambda a: (1, 0, 0, 0, 1, a)), [14, -3.7, 0.2, -99]),
    (operations.rotate, Image.Image.rotate, [30, -6.7, 0, -21]),
]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(27, 40), (2, 1)])
@pytest.mark.parametrize(("ours", "theirs", "amounts", "levels"), COLOR_CASES)
def test_colour_operations_are_pillows(ours, theirs, amounts, levels, size, channels):
    batch = pictures(channels, *size)
    result = ours(batch, torch.tensor(amounts, dtype=torch.float32))
    torch.testing.assert_close(result, with_pillow(theirs, batch, amounts), atol=levels, rtol=0)
    assert batch.equal(pictures(channels, *size))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("ours", "theirs", "amounts"), GEOMETRIC_CASES)
def test_geometric_operations_are_pillows(ours, theirs, amounts, channels):
    batch = pictures(channels)
    differs = ours(batch, torch.tensor(amounts)) != with_pillow(theirs, batch, amounts)
    assert differs.float().mean() < 0.001  # a source just on the edge between two pixels


def test_autoaugments_amounts_are_torchvisions():
    reference = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)
    space = reference._augmentation_space(10, (32, 50))
    for ours, theirs in zip(autoaugment(32, 50), reference.policies, strict=True):
        for step, (name, probability, level) in zip(ours, theirs, strict=True):
            assert (step.operation, step.probability) == (name, probability)
            if level is not None:
                magnitudes, signed = space[name]
                amount = float(magnitudes[level])
                amount = int(amount) if name.startswith("Translate") else amount
                centre = name in ("Brightness", "Color", "Contrast", "Sharpness")
                expected = (centre - amount, centre + amount) if signed else (amount, amount)
                assert step.amounts == pytest.approx(expected, abs=1e-4)


def test_fast_autoaugments_levels_span_its_own_ranges():
    policy = fast_autoaugment(32, 32)
    assert len(policy) == 493
    contrast, shift = policy[0]  # published: Contrast 0.8321 0.4988, TranslateX 0.4185 0.3940
    assert (contrast.operation, contrast.probability) == ("Contrast", 0.8321)
    assert contrast.amounts == pytest.approx([0.1 + 0.4988 * 1.8] * 2)
    assert sorted(shift.amounts) == pytest.approx([-3.0528, 3.0528])  # (0.394 × 0.9 − 0.45) × 32

    ranges = {"ShearX": (-0.3, 0.3), "TranslateY": (-14.4, 14.4), "Rotate": (-30, 30)}
    ranges |= {"Solarize": (0, 256), "Posterize": (4, 7), "Color": (0.1, 1.9), "Cutout": (1, 7)}
    for name, (low, high) in ranges.items():
        amounts = [a for steps in policy for s in steps if s.operation == name for a in s.amounts]
        assert (min(amounts), max(amounts)) == pytest.approx((low, high), abs=(high - low) / 10)


def test_autoaugment_gives_torchvisions_outcomes_as_often():
    # Smooth, so that outcomes can be told apart by a few statistics, whatever the rounding.
    ramp = torch.linspace(40, 200, 24)
    image = torch.stack([ramp.expand(24, 24), ramp.expand(24, 24).T, ramp.outer(ramp) / 200]).byte()
    reference = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)
    torch.manual_seed(0)
    theirs = torch.stack([TF.pil_to_tensor(reference(TF.to_pil_image(image))) for _ in range(1500)])
    ours = apply_policy(image.expand(1500, -1, -1, -1), "autoaugment", stream(0, "test"))
    for statistic in (
        lambda batch: batch.float().mean((1, 2, 3)).round(),
        lambda batch: batch.float().std((1, 2, 3)).round(),
        lambda batch: (batch[:, :, :12] == 0).all(1).sum((1, 2)),
    ):
        assert ks_2samp(statistic(ours), statistic(theirs)).pvalue > 0.01


def test_fast_autoaugment_treats_each_image_differently():
    image = pictures(3)[1]
    batch = apply_policy(image.expand(400, -1, -1, -1), "fast-autoaugment", stream(0, "test"))
    outcomes = Counter(x.numpy().tobytes() for x in batch)
    untouched = sum((1 - a.probability) * (1 - b.probability) for a, b in fast_autoaugment(27, 40))
    assert outcomes[image.numpy().tobytes()] / 400 == pytest.approx(untouched / 493, abs=0.07)
    assert len(outcomes) > 150


@pytest.mark.parametrize(("aspect", "min_area"), [(1, 0.08), (1.5, 0.08), (0.5, 0.35), (12, 0.5)])
def test_boxes_are_drawn_as_torchvisions(aspect, min_area):
    height, width = 3000, round(3000 * aspect)
    picture = torch.empty(3, height, width, device="meta")
    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    theirs = torch.tensor([draw(picture, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(600)])
    theirs = theirs[:, [1, 0, 3, 2]] / torch.tensor([width, height, width, height])
    ours = draw_boxes(torch.full((3000,), float(aspect)), min_area, 1.0, stream(0, "test"))
    assert (ours >= 0).all() and (ours[:2] + ours[2:] <= 1 + 1e-6).all()
    for mine, other in zip(ours.round(decimals=3), theirs.T.round(decimals=3), strict=True):
        assert ks_2samp(mine, other).pvalue > 0.001


def test_boxes_take_the_shape_of_an_oblong_output():
    _, _, width, height = draw_boxes(torch.full((500,), 2.0), 0.08, 3.0, stream(0, "test"))
    stretch = 2 * width / height / 3
    assert stretch.min() >= 0.749 and stretch.max() <= 1.334


def uncropped(images):
    """Pictures of any sizes, as `take_uncropped` gives them."""
    flat = [image.flatten(1).T for image in images]
    sizes = torch.tensor([image.shape[1:] for image in images])
    return torch.nn.utils.rnn.pad_sequence(flat, batch_first=True, padding_value=255), sizes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("channels", [1, 3])
def test_boxes_are_resized_as_pillow_does(channels, device):
    sizes = [(40, 40), (20, 50), (70, 9), (1, 30), (32, 36)]
    images = [pictures(channels, *size)[0] for size in sizes]
    boxes = [(0, 0, 0.9, 0.8), (0.3, 0.55, 0.7, 0.45), (0.11, 0.2, 0.3, 0.33), *[(0, 0, 1, 1)] * 2]

    def resize(image, box):
        left, top, width, height = (
            share * side for share, side in zip(box, 2 * image.size, strict=True)
        )
        return image.resize((36, 32), Image.BILINEAR, (left, top, left + width, top + height))

    flat, sizes = uncropped(images)
    result = resize_boxes(flat.to(device), sizes, torch.tensor(boxes).T, 32, 36)
    torch.testing.assert_close(result.cpu(), with_pillow(resize, images, boxes), atol=1, rtol=0)


@pytest.mark.parametrize("channels", [1, 3])
def test_large_boxes_are_cut_at_whole_pixels(channels):
    images = [*pictures(channels, 50, 100)[:3], pictures(channels, 70, 30)[0]]
    shares = [(0, 0, 0.9, 0.8), (0.296, 0.55, 0.704, 0.45), (0.999, 0.2, 0.001, 0.3), (0, 0, 1, 1)]
    boxes = [(0, 0, 90, 40), (30, 28, 100, 50), (99, 10, 100, 25), (0, 0, 30, 70)]
    expected = with_pillow(
        lambda image, box: image.crop(box).resize((110, 80), Image.BILINEAR), images, boxes
    )
    result = resize_boxes(*uncropped(images), torch.tensor(shares).T, 80, 110)
    torch.testing.assert_close(result, expected, atol=1, rtol=0)
