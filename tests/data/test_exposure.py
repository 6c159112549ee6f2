"""Deep and transparent pictures keep what they show."""

import numpy as np
import pytest
from PIL import Image

import lowkey
from lowkey.data.decoding import UnreadableImageError, to_pixels
from lowkey.data.exposure import fitted
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.errors import UsageError

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def view_for(pictures):
    source = open_source((pictures, np.arange(len(pictures)) % 2))
    return fitted(View(16, 16, 1), source.leading)


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("uint16", 0, 510), ("uint16", 29_000, 30_020), ("int32", -1000, 3080), ("float32", -3, 21.5)],
)
def test_any_range_fills_eight_bits(tmp_path, as_file, dtype, low, high):
    pictures = [(low + (high - low) * ramp).round(3).astype(dtype) for ramp in (RAMP, RAMP / 2)]
    if as_file:
        for number, values in enumerate(pictures):
            Image.fromarray(values).save(tmp_path / f"{number}.tif")
        pictures = sorted(tmp_path.glob("*.tif"))
    view = view_for(pictures)
    # One range for all, so the darker picture stays darker.
    for picture, ramp in zip(pictures, (RAMP, RAMP / 2), strict=True):
        np.testing.assert_allclose(to_pixels(picture, view)[..., 0], 255 * ramp, atol=1)


@pytest.mark.parametrize("flaw", ["hot pixel", "not a number", "no data"])
def test_flaws_leave_the_range_usable(flaw):
    values = (100 + 50 * RAMP).astype("float32")
    if flaw == "hot pixel":
        values[3, 3] = 60_000
    else:
        values[4:8, 4:8] = np.nan if flaw == "not a number" else np.finfo("float32").min
    assert len(np.unique(to_pixels(values, view_for([values, values])))) > 100


def test_floats_to_one_read_as_their_files_do():
    assert view_for([0.1 + 0.8 * RAMP] * 2).levels == (0, 1)


def test_values_on_another_scale_are_refused():
    with pytest.raises(UnreadableImageError, match="far outside"):
        to_pixels(255 * RAMP, view_for([RAMP, RAMP]))


@pytest.mark.parametrize(
    ("inks", "background"), [((0, 40), "#ffffff"), ((255, 250), "#000000"), ((0, 255), "#808080")]
)
def test_the_background_shows_every_drawing(inks, background):
    alpha = 255 * (RAMP > 0.5)
    drawings = [np.dstack([np.full((16, 16, 3), ink), alpha]).astype("uint8") for ink in inks]
    assert view_for(list(map(Image.fromarray, drawings))).background == background


def test_the_range_is_kept_for_predict_and_init(shapes, tmp_path):
    images, labels = shapes["train"]
    deep = 7000 + images[..., :1].astype("int16") + images[..., 1:2]
    flags = {"model": "quicknet8", "epochs": 1}
    run = lowkey.train((deep, labels), out=tmp_path / "first", **flags)
    assert run.view.levels == (deep.min(), deep.max())
    assert run.predict(deep).std(0).min() > 0
    later = lowkey.train((deep + 9, labels), out=tmp_path / "later", init=run.path, epochs=1)
    assert later.view == run.view


def test_blank_images_stop_the_run(tmp_path):
    with pytest.raises(UsageError, match="blank"):
        lowkey.train((np.zeros((20, 8, 8), np.uint8), [0, 1] * 10), out=tmp_path / "run", epochs=1)
