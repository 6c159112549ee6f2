import errno
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from lowkey.data import cache, decoding
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.errors import UsageError

NAMES = [f"data/{label}/{number}.png" for label in "ab" for number in range(5)]
SMALL, PHOTO = View(8, 8, 3), View(72, 72, 3, crop=0.875)  # held in memory; streamed
both_ways = pytest.mark.parametrize("view", [SMALL, PHOTO], ids=["memory", "streamed"])


@pytest.fixture
def data(write_images, tmp_path, monkeypatch):
    monkeypatch.setenv("LOWKEY_CACHE", str(tmp_path / "cache"))
    return write_images(*NAMES) / "data"


@pytest.fixture
def decoded(monkeypatch):
    """The files decoded so far."""
    seen, decode = [], decoding._decode

    def counted(picture, *args, **kwargs):
        seen.append(picture)
        return decode(picture, *args, **kwargs)

    monkeypatch.setattr(decoding, "_decode", counted)
    return seen


def direct(data, view):
    return np.stack([decoding.to_pixels(path, view) for path in decoding.image_files([data])])


def cached_files(data, pattern):
    return list((data.parent / "cache").rglob(pattern))


@both_ways
def test_batches_hold_the_pixels_that_prediction_sees(data, load, view):
    images = load(data, view).splits["train"].subset(torch.tensor([9, 3, 4, 0])).to("cpu")
    batch = images.take(torch.tensor([3, 1, 2, 1, 0]))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert (batch.permute(0, 2, 3, 1).numpy() == direct(data, view)[[0, 3, 4, 3, 9]]).all()
    assert (images.names[0], images.rows.tolist()) == ("b/4.png", [9, 3, 4, 0])
    assert [len(batch) for batch in images.batches(3)] == [3, 1]
    assert images.take(torch.arange(0)).shape == (0, 3, view.height, view.width)
    mean, std = images.mean_std()
    values = direct(data, view)[[9, 3, 4, 0]].reshape(-1, 3) / 255
    assert [*mean, *std] == pytest.approx([*values.mean(0), *values.std(0)])


@pytest.mark.cuda
@both_ways
def test_batches_on_a_gpu(data, load, view):
    images, indices = load(data, view).splits["train"], torch.tensor([7, 1])
    batch = images.to("cuda").take(indices)
    assert batch.is_cuda and torch.equal(batch.cpu(), images.take(indices))


def test_uncropped_pictures_are_whole(data):
    edged = np.zeros((40, 120), np.uint8)
    edged[:, :20] = 255
    Image.fromarray(edged).save(data / "b" / "4.png")
    (data / "a" / "0.png").write_text("damaged")
    images = load_images(open_source(data), View(14, 14, 1), uncropped=True).splits["train"]
    whole, aspects = images.take_uncropped(torch.tensor([8, 0]))
    assert (whole.shape, aspects.tolist()) == ((2, 1, 16, 16), [3, 1])
    assert whole[0, 0, :, 0].min() == 255 and images.take(torch.tensor([8])).max() == 0


def test_only_new_and_changed_files_are_decoded(data, load, decoded, write_images, pixels_of):
    Image.new("RGB", (8, 8), "red").save(changed := data / "a" / "x.bmp")
    load(data, PHOTO)
    load(data, PHOTO)
    assert len(decoded) == 11
    before = changed.stat()
    while changed.stat().st_ctime_ns == before.st_ctime_ns and os.name == "posix":
        Image.new("RGB", (8, 8), "blue").save(changed)  # of the same size, and as if never touched
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    if os.name != "posix":  # there is no change time
        Image.new("RGB", (8, 8), "blue").save(changed)
    write_images("data/a/00.png")
    (data / "b" / "0.png").unlink()
    images = load(data, PHOTO).splits["train"]
    assert {path.name for path in decoded[11:]} == {"00.png", "x.bmp"}
    assert (pixels_of(images) == direct(data, PHOTO)).all()


def test_outdated_pixels_are_dropped_under_a_reader_without_harm(data, load, pixels_of):
    reader, expected = load(data, PHOTO).splits["train"], direct(data, PHOTO)
    for path in decoding.image_files([data]):
        Image.new("RGB", (9, 9)).save(path)
    assert not pixels_of(load(data, PHOTO).splits["train"]).any()
    if os.name == "posix":  # Windows keeps a file that is being read
        assert [file.stat().st_size for file in cached_files(data, "*.pixels")] == [expected.nbytes]
    assert (pixels_of(reader) == expected).all()


DAMAGE = {
    "flipped bit": lambda content: content[:300] + bytes([content[300] ^ 1]) + content[301:],
    "cut short": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
}


@both_ways
@pytest.mark.parametrize("file", ["*.pixels", "index.npz"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_never_gives_wrong_pixels(
    data, load, pixels_of, decoded, view, file, damage
):
    load(data, view)
    (path,) = cached_files(data, file)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    expected = direct(data, view)
    for _ in ("noticed", "rebuilt", "warm"):
        decoded.clear()
        assert (pixels_of(load(data, view).splits["train"]) == expected).all()
    assert not decoded


def test_damage_that_cannot_be_mended_is_named(data, load, pixels_of):
    images = load(data, PHOTO).splits["train"]
    (path,) = cached_files(data, "*.pixels")
    path.write_bytes(DAMAGE["zeroed"](path.read_bytes()))
    (data / "b" / "2.png").unlink()
    with pytest.raises(UsageError, match=r"cache is damaged, and b/2\.png has changed"):
        pixels_of(images)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_load_that_is_cut_off_keeps_what_it_saved(data, load, decoded, pixels_of, error):
    saves, save = [], np.savez

    def save_once(*args, **kwargs):
        if saves:
            raise error
        saves.append(save(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_SAVE_EVERY", 4)
        patch.setattr(np, "savez", save_once)
        with pytest.raises((UsageError, KeyboardInterrupt)) as caught:
            load(data, PHOTO)
    assert caught.type is KeyboardInterrupt or caught.match("No space left.*LOWKEY_CACHE")
    expected = direct(data, PHOTO)
    decoded.clear()
    assert (pixels_of(load(data, PHOTO).splits["train"]) == expected).all()
    assert len(decoded) == 6


def test_too_little_space_is_found_before_decoding(data, load, decoded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match="Not enough space"):
        load(data, PHOTO)
    assert not decoded


def test_a_cache_that_cannot_be_written(data, load, monkeypatch):
    monkeypatch.setenv("LOWKEY_CACHE", str(data / "a" / "0.png" / "cache"))
    with pytest.raises(UsageError, match="LOWKEY_CACHE"):
        load(data, PHOTO)


SHARER = """
import sys, torch
from lowkey.data import decoding, loading, sources, view
calls, decode = [], decoding._decode
decoding._decode = lambda *args: calls.append(1) or decode(*args)
print("ready", flush=True), input()
dataset = loading.load_images(sources.open_source(sys.argv[1]), view.View(200, 200, 3))
print(len(calls), sum(int(batch.sum()) for batch in dataset.splits["train"].batches(50)))
"""


@pytest.mark.slow
def test_two_processes_share_one_cache(data, write_images):
    write_images(*(f"data/c/{number}.png" for number in range(290)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([sys.executable, "-c", SHARER, data], **pipes) for _ in range(2)]
    assert [process.stdout.readline() for process in both] == ["ready\n"] * 2
    for process in both:
        print(file=process.stdin, flush=True)
    results = [list(map(int, process.communicate(timeout=120)[0].split())) for process in both]
    total = direct(data, View(200, 200, 3)).sum(dtype=np.int64)
    assert sorted(results) == [[0, total], [300, total]]
