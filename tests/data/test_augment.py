from collections import Counter
from dataclasses import asdict, replace
from itertools import product
from threading import current_thread

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import beta, kstest
from torchvision.transforms import functional as TF

from lowkey.augment.pipeline import Augment, normalize
from lowkey.config.schema import AugmentConfig
from lowkey.data.cache import CachedImages
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.errors import UsageError
from lowkey.seeding import stream

EVERYTHING = {"color_jitter": 0.4, "lighting": 0.1, "cutout": 4, "mixup": 0.5}


def image_set(pixels):
    count, channels, height, width = pixels.shape
    source = open_source((pixels.permute(0, 2, 3, 1).numpy(), torch.arange(count).numpy() % 2))
    return load_images(source, View(height, width, channels), uncropped=True).splits["train"]


def noise(count, channels=3, height=10, width=14):
    shape = (count, channels, height, width)
    return torch.randint(1, 256, shape, generator=stream(0, "noise"), dtype=torch.uint8)


def only(channels=3, **settings):
    """Augmentation whose normalisation leaves pixels on 0..255."""
    return Augment(
        [0] * channels, [1 / 255] * channels, 0, **{"crop": "off", "flip": "off"} | settings
    )


def run(augment, images, epoch=0, step=0, **more):
    return augment(images, torch.arange(len(images)), epoch=epoch, step=step, **more)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("mean", "std"), [((0.4, 0.5, 0.6), (0.2, 0.3, 0.1)), ((0.3,), (0.35,))])
def test_normalize_is_torchvisions(mean, std, layout):
    pixels = noise(5, len(mean)).contiguous(memory_format=layout)
    result = normalize(pixels, mean, std)
    torch.testing.assert_close(result, TF.normalize(pixels / 255, mean, std))
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_the_defaults_are_the_configs():
    assert Augment([0], [1], 0) == Augment([0], [1], 0, **asdict(AugmentConfig()))


@pytest.mark.parametrize("channels", [1, 3])
def test_each_image_gets_any_window_and_flip_equally_often(channels):
    pixels = noise(1000, channels)
    batch, mixed = run(only(channels, crop="padded", padding=2, flip="random"), image_set(pixels))
    padded, seen = F.pad(pixels, (2, 2, 2, 2)), Counter()
    for top, left, flipped in product(range(5), range(5), (False, True)):
        window = padded[:, :, top : top + 10, left : left + 14]
        window = window.flip(3) if flipped else window
        seen[top, left, flipped] = int((batch.round() == window).all((1, 2, 3)).sum())
    assert seen.total() == 1000 and mixed is None
    assert min(seen.values()) >= 5 and max(seen.values()) <= 40


def test_alternate_flips_follow_the_image_and_invert_every_epoch():
    images = image_set(noise(200))

    def flipped(images, augment, epoch, step):
        batch, _ = run(augment, images, epoch, step, shard=step)
        return (batch.round() == images.take(torch.arange(len(images))).flip(3)).all((1, 2, 3))

    augment = only(flip="alternate")
    first = flipped(images, augment, 0, 0)
    assert 70 < first.sum() < 130
    assert flipped(images, augment, 1, 5).equal(~first)
    order = torch.randperm(200, generator=stream(0, "order"))[:50]
    assert flipped(images.subset(order), augment, 2, 9).equal(first[order])
    assert not flipped(images, replace(augment, seed=1), 0, 0).equal(first)


@pytest.mark.parametrize("side", [4, 5])
def test_cutout_zeroes_one_square_centred_anywhere(side):
    pixels = noise(600)
    batch, _ = run(only(cutout=side), image_set(pixels))
    hole = batch == 0
    rows, columns = hole.any((1, 3)), hole.any((1, 2))
    assert hole.equal((rows[:, None, :, None] & columns[:, None, None]).expand_as(hole))
    assert batch.round()[~hole].equal(pixels[~hole].float())
    for covered, size in ((rows, 10), (columns, 14)):
        starts = [centre - side // 2 for centre in range(size)]
        expected = {tuple(start <= i < start + side for i in range(size)) for start in starts}
        assert set(map(tuple, covered.tolist())) == expected


def test_mixup_reports_how_it_mixed_each_image():
    pixels = noise(600)
    batch, (partners, weights) = run(only(mixup=0.5), image_set(pixels))
    own = weights.view(-1, 1, 1, 1)
    torch.testing.assert_close(
        batch, own * pixels + (1 - own) * pixels[partners], atol=1e-3, rtol=0
    )
    assert sorted(partners.tolist()) == list(range(600)) != partners.tolist()
    assert kstest(weights, beta(0.5, 0.5).cdf).pvalue > 0.01


def test_lighting_shifts_whole_images_along_imagenets_components():
    pixels = noise(1000, height=4, width=4)
    shifts = (run(only(lighting=0.1), image_set(pixels))[0] - pixels) / 255
    assert shifts.std((2, 3)).max() < 1e-6
    variances, axes = torch.linalg.eigh(shifts.mean((2, 3)).T.cov())
    assert variances.sqrt().tolist() == pytest.approx([0.00045, 0.00188, 0.02175], rel=0.1)
    assert axes[:, 2].abs().tolist() == pytest.approx([0.5675, 0.5808, 0.5836], abs=0.01)


def test_jitter_draws_its_three_factors_for_each_image():
    # Two greys and a colour: brightness scales all, contrast the gaps, saturation the colour alone.
    image = torch.tensor([[60, 120, 110], [60, 120, 80], [60, 120, 80]], dtype=torch.uint8)
    batch, _ = run(only(color_jitter=0.4), image_set(image.view(1, 3, 1, 3).repeat(600, 1, 8, 1)))
    dark, light, colour = batch[:, :, 0].unbind(2)
    brightness = (dark[:, 0] + light[:, 0]) / 180
    contrast = (light[:, 0] - dark[:, 0]) / 60 / brightness
    saturation = (colour[:, 0] - colour[:, 1]) / 30 / brightness / contrast
    factors = torch.stack([brightness, contrast, saturation])
    for quantiles in factors.quantile(torch.tensor([0.1, 0.5, 0.9]), dim=1).T:
        assert quantiles.tolist() == pytest.approx([0.68, 1, 1.32], abs=0.06)
    assert (factors.corrcoef() - torch.eye(3)).abs().max() < 0.15


def test_resized_crops_keep_at_least_the_smallest_area():
    ramp = torch.linspace(0, 255, 32).expand(32, 32)
    pixels = torch.stack([ramp, ramp.T, ramp]).byte().expand(300, -1, -1, -1)
    batch, _ = run(only(crop="resized", min_area=0.3), image_set(pixels))
    areas = (batch.amax((2, 3)) - batch.amin((2, 3)))[:, :2].prod(1) / 255**2
    assert 0.28 < areas.min() < 0.35 and areas.max() > 0.85


@pytest.mark.parametrize("policy", ["autoaugment", "fast-autoaugment"])
@pytest.mark.parametrize("crop", ["padded", "resized"])
@pytest.mark.parametrize("channels", [1, 3])
def test_everything_combines_repeats_and_leaves_the_images_alone(channels, crop, policy):
    pixels = noise(41, channels)
    images = image_set(pixels)
    augment = only(channels, crop=crop, policy=policy, flip="random", **EVERYTHING)
    global_state = torch.get_rng_state()
    for count in (1, 41):
        batch, _ = run(augment, images.subset(torch.arange(count)))
        assert batch.shape == (count, channels, 10, 14) and batch.dtype == torch.float32
        assert batch.is_contiguous(memory_format=torch.channels_last) and batch.isfinite().all()
    assert run(augment, images)[0].equal(batch)
    assert not run(augment, images, step=1)[0].equal(batch)
    assert not run(augment, images, shard=1)[0].equal(batch)
    assert images.take(torch.arange(41)).equal(pixels)
    assert torch.get_rng_state().equal(global_state)


def test_turning_a_technique_on_disturbs_no_other():
    images = image_set(noise(50).clamp(100, 150))
    base = only(crop="padded", flip="random", cutout=3)
    plain, _ = run(base, images)
    assert (run(replace(base, color_jitter=0.2), images)[0] == 0).equal(plain == 0)

    uncut, _ = run(replace(base, cutout=0), images)
    assert uncut[plain != 0].equal(plain[plain != 0])

    batch, mixed = run(replace(base, mixup=1), images)
    expected = plain[mixed.partners].lerp(plain, mixed.weights.view(-1, 1, 1, 1))
    torch.testing.assert_close(batch, expected)
    _, again = run(only(policy="fast-autoaugment", lighting=0.1, mixup=1), images)
    torch.testing.assert_close(again, mixed)


@pytest.mark.parametrize("settings", [{"padding": 10**9}, {"cutout": 27}])
def test_absurd_sizes_are_refused(settings):
    with pytest.raises(UsageError, match=f"augment.{next(iter(settings))}"):
        run(only(crop="padded", **settings), image_set(noise(2)))


@pytest.mark.cuda
@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_cuda_gives_the_cpus_batch_without_synchronising(crop):
    images = image_set(noise(300))
    augment = only(crop=crop, flip="alternate", policy="fast-autoaugment", **EVERYTHING)
    expected, _ = run(augment, images)
    images = images.to(torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch, _ = run(augment, images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (batch.cpu() - expected).abs().mean() < 0.5  # of 255 levels: rounding differs


@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_nothing_is_read_back_from_the_device(crop):
    """On the meta device any read raises, as does mixing in a host tensor."""
    augment = only(crop=crop, flip="alternate", policy="fast-autoaugment", **EVERYTHING)
    batch, mixed = run(augment, image_set(noise(300)).to("meta"))
    assert batch.is_meta and mixed.partners.is_meta and mixed.weights.is_meta


def test_resized_crops_need_no_embedding_bag():
    """torch 2.9 has none on MPS."""
    images = image_set(noise(4, height=70, width=70)).to("meta")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(only(crop="resized"), images)
    names = {event.name for event in profile.events()}
    assert "aten::lerp_" in names and not any("embedding" in name for name in names)


def streamed(crop):
    pixels = noise(40, height=90, width=70).permute(0, 2, 3, 1).numpy()
    source = open_source((pixels, torch.arange(40).numpy() % 2))
    images = load_images(source, View(72, 72, 3), uncropped=crop == "resized").splits["train"]
    return images.subset(torch.arange(39, 3, -1))


@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_prefetched_sets_give_the_same_batches_and_only_threads_read(crop, monkeypatch):
    images, augment = streamed(crop), only(crop=crop, flip="alternate")
    batches = torch.randperm(36, generator=stream(0, "order")).split(3)
    expected = [augment(images, indices, epoch=1, step=2)[0] for indices in batches]
    readers, read = [], CachedImages.read
    monkeypatch.setattr(
        CachedImages, "read", lambda *args: readers.append(current_thread()) or read(*args)
    )
    for ready, indices, batch in zip(images.prefetched(batches), batches, expected, strict=True):
        assert augment(ready, indices, epoch=1, step=2)[0].equal(batch)
    scored = torch.cat(list(images.batches(9)))
    assert len(readers) == 12 + 4 and current_thread() not in readers
    assert scored.equal(images.take(torch.arange(36)))
    assert augment(ready, batches[0], epoch=1, step=2)[0].equal(expected[0])  # not what it holds


def test_a_set_in_memory_is_not_prefetched():
    images = image_set(noise(4))
    assert list(images.prefetched(torch.arange(4).split(2))) == [images, images]


@pytest.mark.cuda
@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_cuda_streams_through_pinned_memory_without_synchronising(crop):
    images, augment = streamed(crop), only(crop=crop, flip="alternate", **EVERYTHING)
    batches, on_gpu, results = torch.arange(36).split(3), images.to("cuda"), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for ready, indices in zip(on_gpu.prefetched(batches), batches, strict=True):
            assert ready.ahead.pixels.is_pinned()
            results.append(augment(ready, indices, epoch=0, step=0)[0])
        scored = torch.cat(list(on_gpu.batches(5)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for result, indices in zip(results, batches, strict=True):
        assert result.equal(augment(on_gpu, indices, epoch=0, step=0)[0])
    assert scored.cpu().equal(images.take(torch.arange(36)))


@pytest.mark.parametrize(("setting", "turns"), [("vertical_flip", 2), ("quarter_turns", 4)])
def test_vertical_flips_and_quarter_turns(load, setting, turns):
    picture = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    images = load((np.stack([picture] * 64), [0, 1] * 32)).splits["train"]
    augment = Augment([0], [1 / 255], 0, crop="off", flip="off", **{setting: True})
    batch, _ = augment(images, torch.arange(64), epoch=0, step=0)
    seen = {image.round().byte().permute(1, 2, 0).numpy().tobytes() for image in batch}
    wanted = [picture, picture[::-1]] if turns == 2 else [np.rot90(picture, k) for k in range(4)]
    assert seen == {each.tobytes() for each in wanted}
