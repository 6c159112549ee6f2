import io
import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from lowkey.data.decoding import UnreadableImageError, decode_batches, to_pixels
from lowkey.data.finding import image_files
from lowkey.data.view import View
from lowkey.errors import UsageError

pillow_heif.register_heif_opener()

COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
QUADRANTS = COLOURS.repeat(48, 0).repeat(64, 1)  # 96 high, 128 wide
VIEW = View(12, 16, 3)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer, format, **options)
    return buffer.getvalue()


def corners(pixels):
    return pixels[[1, -2]][:, [1, -2]].astype(int)


def png_header(width, height):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    "name", ["a.JPG", "a.jpeg", "a.Png", "a.webp", "a.BMP", "a.tif", "a.TIFF", "a.gif", "a.HEIC"]
)
def test_every_format_is_found_and_read_unless_truncated(tmp_path, name):
    Image.fromarray(QUADRANTS).save(tmp_path / name)
    (path,) = image_files([tmp_path])
    assert np.abs(corners(to_pixels(path, VIEW)) - COLOURS).max() <= 6
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    with pytest.raises(UnreadableImageError):
        to_pixels(path, VIEW)


# What a camera stores for each EXIF orientation, from the standard's table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.transpose(1, 0, 2),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_exif_orientation_is_applied_once(format):
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = encoded(store(QUADRANTS).copy(), format, exif=exif.tobytes())
        for picture in (content, Image.open(io.BytesIO(content))):
            assert np.abs(corners(to_pixels(picture, VIEW)) - COLOURS).max() <= 6, orientation


def test_damaged_exif_does_not_hide_a_good_picture():
    content = encoded(QUADRANTS, exif=b"Exif\0\0not a TIFF header")
    assert (corners(to_pixels(content, VIEW)) == COLOURS).all()


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")])
def test_palette_and_cmyk(mode, format):
    image = Image.fromarray(QUADRANTS).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(corners(to_pixels(encoded(image, format), VIEW)) - COLOURS).max() <= 3


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(format):
    deep = np.array([[0, 257 * 10], [257 * 128, 65535]], np.uint16)
    assert to_pixels(encoded(deep, format), View(2, 2, 3))[..., 1].tolist() == [[0, 10], [128, 255]]


def test_transparency_of_every_kind_lies_on_white():
    palette = Image.new("P", (2, 2))
    palette.putpalette([9, 9, 9])
    for content in (
        encoded(Image.new("RGBA", (2, 2), (9, 9, 9, 0))),
        encoded(Image.new("LA", (2, 2), (9, 0))),
        encoded(Image.new("RGB", (2, 2), (9, 9, 9)), transparency=(9, 9, 9)),
        encoded(np.full((2, 2), 900, np.uint16), transparency=900),
        encoded(palette, transparency=0),
        encoded(palette, "GIF", transparency=0),
    ):
        assert (to_pixels(content, View(2, 2, 3)) == 255).all()
    half_red = encoded(Image.new("RGBA", (2, 2), (255, 0, 0, 128)))
    assert to_pixels(half_red, View(1, 1, 3)).ravel().tolist() == [255, 127, 127]


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "xGRB".encode("utf-16-be"))
    seen = corners(to_pixels(encoded(QUADRANTS, icc_profile=swapped), VIEW))
    assert np.abs(seen - COLOURS[..., [1, 0, 2]]).max() <= 2
    assert (corners(to_pixels(encoded(QUADRANTS, icc_profile=b"junk"), VIEW)) == COLOURS).all()


def test_a_profile_is_judged_by_what_it_does_and_not_by_its_name():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    curve = srgb.index(b"para")  # shared by the three channels; make it a power of one
    linear = srgb[: curve + 8] + bytes([0, 0, 0, 0, 0, 1, 0, 0]) + srgb[curve + 16 :]
    grey = np.full((8, 8, 3), 55, np.uint8)
    for profile, level in ((srgb, 55), (linear, 128)):
        assert (to_pixels(encoded(grey, icc_profile=profile), VIEW) == level).all()


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop", [1.0, 0.8])
def test_crop_modes_and_interpolations_are_timms(crop, crop_mode, interpolation):
    from timm.data import create_transform

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8))
    settings = {"crop_mode": crop_mode, "interpolation": interpolation}
    transform = create_transform(
        120, crop_pct=crop, mean=(0.2, 0.4, 0.6), normalize=False, **settings
    )
    ours = to_pixels(picture, View(120, 120, 3, crop, border="#336699", **settings))
    assert np.abs(ours - transform(picture).permute(1, 2, 0).int().numpy()).max() <= 2


def test_the_crop_is_central():
    framed = np.zeros((40, 80), np.uint8)
    framed[8:32, 28:52] = 200
    assert (to_pixels(framed, View(10, 10, 1, crop=0.5)) == 200).all()
    assert (to_pixels(framed, View(40, 40, 1))[..., 0] == framed[:, 20:60]).all()


def test_every_kind_of_input_gives_the_same_pixels(tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(array).save(path := tmp_path / "a.png")
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    expected = to_pixels(path, VIEW)
    for picture in (
        *(str(path), path.read_bytes(), Image.open(path), array, array / 255, array.astype(int)),
        *(array.transpose(2, 0, 1), tensor, (tensor / 255).requires_grad_(), torch.tensor(array)),
    ):
        assert (to_pixels(picture, VIEW) == expected).all()
    assert (to_pixels(array[..., 0], View(40, 50, 3)) == array[..., :1]).all()


@pytest.mark.parametrize("side", [12, 3])  # within what the JPEG decoder can shrink, and beyond
def test_a_jpeg_opened_by_the_caller_matches_its_file_and_is_left_alone(tmp_path, side):
    rows, columns = np.mgrid[:96, :128]
    Image.fromarray((rows + columns).astype(np.uint8)).save(path := tmp_path / "a.jpg", quality=95)
    view = View(side, side, 1)
    with Image.open(path) as image:
        assert (to_pixels(image, view) == to_pixels(path, view)).all()
        assert image.size == (128, 96)
        image.load()
        assert np.abs(to_pixels(image, view).astype(int) - to_pixels(path, view)).max() <= 1


@pytest.mark.parametrize(
    ("picture", "reason"),
    [
        (encoded(QUADRANTS, "JPEG")[:-200], "truncated"),
        (encoded(QUADRANTS)[:-120], "truncated"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (png_header(20_000, 20_000), "limit of 250,000,000"),
        (png_header(90_000, 90_000), "limit of 250,000,000"),
        (png_header(16_320, 12_240), "truncated"),  # a phone's largest passes the limit
        ("no such file.jpg", "No such file|not found|cannot find"),
        (np.full((4, 4), -1.5), "normalised"),
        (np.full((4, 4), np.nan), "nan"),
        (np.zeros((5, 5, 5)), "shape"),
        (7, "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unreadable_pictures_name_their_fault(picture, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        to_pixels(picture, VIEW)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadableImageError, match="not a file"):
        to_pixels(tmp_path / "pipe.jpg", VIEW)


@pytest.mark.parametrize("side", [3, 120])  # one after another; in threads
def test_batches_keep_their_order_around_unreadable_items(side):
    items = [b"bad" if 10 <= i < 23 else np.full((side, side), i, np.uint8) for i in range(95)]
    batches = list(decode_batches(items, View(3, 3, 1), 10))
    assert torch.cat([b for b, _ in batches])[:, 0, 0, 0].tolist() == [*range(10), *range(23, 95)]
    errors = [error for _, errors in batches for error in errors]
    assert [i for i, error in enumerate(errors) if error] == list(range(10, 23))
    assert batches[1][0].shape == (0, 1, 3, 3)


def test_image_files_leave_junk_out(write_images):
    root = write_images("b.png", "a/c.png", ".d.png", "__MACOSX/e.png", ".ipynb_checkpoints/f.png")
    (root / "Thumbs.db").touch()
    (root / "a" / "circle").symlink_to(root)
    assert image_files([root]) == [root / "b.png", root / "a" / "c.png"]
    with pytest.raises(UsageError, match="does not exist"):
        image_files([root / "absent"])
