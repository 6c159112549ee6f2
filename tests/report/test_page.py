import base64
import itertools
import json
import re
import shutil
import xml.etree.ElementTree as ElementTree
from html import unescape

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from PIL import Image
from typer.testing import CliRunner

import lowkey
from lowkey.cli import app
from lowkey.report.blocks import Chart, Gallery, LeftOut, Page
from lowkey.report.canvas import house_style
from lowkey.report.page import build_page, write_report
from lowkey.report.reading import read_folders
from lowkey.report.rendering import write_page
from lowkey.runs.exhibits import total_active_units
from lowkey.runs.folder import Run


@pytest.fixture(autouse=True)
def styled():
    with house_style():
        yield


def contents(*folders):
    """The charts by name, and the reasons for what is left out by title."""
    blocks = [block for section in build_page(folders).sections.values() for block in section]
    charts = {block.name: block for block in blocks if isinstance(block, Chart)}
    return charts, {block.title: block.reason for block in blocks if isinstance(block, LeftOut)}


def text_boxes(action):
    """Each text that `action` draws, and where it last drew it."""
    boxes, draw = {}, Text.draw

    def recording(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_text(), text.get_window_extent(renderer).padded(-0.5)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", recording)
        action()
    return list(boxes.values())


def overlaps(boxes):
    return [(a[0], b[0]) for a, b in itertools.combinations(boxes, 2) if a[1].overlaps(b[1])]


def assert_legible(chart):
    """Axes are labelled, and all text is on the figure and clear of other text."""
    boxes = text_boxes(FigureCanvasAgg(chart.figure).draw)
    axes, frame = chart.figure.axes[0], chart.figure.bbox
    assert axes.get_ylabel() and any(each.get_xlabel() for each in [axes, *axes.child_axes])
    for text, box in boxes:
        assert frame.contains(*box.min) and frame.contains(*box.max), (chart.name, text)
    if axes.name != "3d":  # the upright boxes of slanted text overlap where the letters do not
        assert not overlaps(boxes), chart.name


def test_two_runs_get_every_analysis_and_each_is_legible(runs):
    charts, _ = contents(runs / "plain", runs / "grown")
    parts = ("training", "validation", "test")
    assert set(charts) == {
        *("reliability-before", "reliability-after", "coverage", "depth", "time", "death-rates-2"),
        *(f"{kind}-{part}" for kind in ("error", "outputs", "true-output") for part in parts),
        *(f"weights-{layer}" for layer in ("early", "middle", "last", "classifier")),
        *(
            f"{k}-{n}"
            for k in ("confusion", "class-scores", "active-units", "features")
            for n in "12"
        ),
    }
    for chart in charts.values():
        assert_legible(chart)
    assert "projection" in charts["features-1"].caption
    assert "two-unit" in charts["features-2"].caption
    assert "time than plain" in charts["time"].caption


def test_figures_draw_the_recorded_numbers(runs):
    run = Run(runs / "grown")
    charts, _ = contents(run.path)
    curve, selected, tested = charts["error-validation"].figure.axes[0].lines
    errors = [100 * (1 - line["val"]["accuracy"]) for line in run.metrics]
    epoch = run.summary["selected_epoch"]
    assert curve.get_ydata() == pytest.approx(errors)
    assert selected.get_xydata()[0] == pytest.approx([epoch, errors[epoch - 1]])
    test_error = 100 * (1 - run.summary["test"]["accuracy"])
    assert tested.get_xydata()[0] == pytest.approx([epoch, test_error])
    rates = charts["death-rates"].figure.axes[0].images[0].get_array()
    assert rates.T.tolist() == [line["depth"]["death_rates"] for line in run.metrics]
    counts = charts["reliability-after"].figure.axes[0].child_axes[0].patches[0].get_data().values
    confidence = (run.predictions("test").logits / run.summary["temperature"]).softmax(1).amax(1)
    assert counts.tolist() == np.histogram(confidence, 25, (0, 1))[0].tolist()
    total = total_active_units(run.path)
    assert f"{total:,.0f} of the last feature map's 576 units" in charts["active-units"].caption


def test_the_true_class_and_the_others_are_drawn_as_absolute_values(runs, tmp_path):
    run = Run(shutil.copytree(runs / "plain", tmp_path / "run"))
    signed = {"true_output": 2.0, "other_output": -0.5}
    lines = [json.dumps(line | {"train": line["train"] | signed}) + "\n" for line in run.metrics]
    (run.path / "metrics.jsonl").write_text("".join(lines))
    chart = contents(run.path)[0]["true-output-training"]
    assert [set(line.get_ydata()) for line in chart.figure.axes[0].lines] == [{2.0}, {0.5}]


def test_the_gallery_holds_the_surest_mistakes(runs):
    run = Run(runs / "plain")
    test = run.predictions("test")
    confidence, predicted = (test.logits.double() / run.summary["temperature"]).softmax(1).max(1)
    wrong = sorted(np.flatnonzero(predicted != test.labels), key=lambda row: -confidence[row])
    gallery = next(b for b in build_page([run.path]).sections["Mistakes"] if isinstance(b, Gallery))
    assert [each.name for each in gallery.thumbnails] == [test.names[row] for row in wrong[:12]]


def test_names_stay_text_in_the_page_and_in_its_figures(runs):
    html = (runs / "plain" / "report.html").read_text(encoding="utf-8")
    names = Run(runs / "plain").summary["classes"]
    assert "<script" not in html and all(name in unescape(html) for name in names)
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.*?)"', html))
    figures = re.findall(r'svg\+xml;base64,(.*?)"', html)
    words = {w for svg in figures for w in ElementTree.fromstring(base64.b64decode(svg)).itertext()}
    assert {"$5 to $\\bad{", "_猫 & قطة"} <= words


@pytest.mark.parametrize("classes", [2, 13, 1000])
def test_class_figures_are_legible_for_few_classes_and_many(run_with, calibrated, classes):
    logits, labels = calibrated(2000, classes)
    logits[:300, classes - 1], labels[:300] = 99, classes - 2
    names = [f"a\x1b long shared start {index} and a long shared end" for index in range(classes)]
    charts, _ = contents(run_with(logits, labels, classes=names))
    assert ("confusion-overview" in charts) == (classes > 2)
    for name in charts.keys() & {"confusion", "confusion-overview", "class-scores", "coverage"}:
        assert_legible(charts[name])
    rows = [label.get_text() for label in charts["confusion"].figure.axes[0].get_yticklabels()]
    assert [row.split()[0] for row in rows[:2]] == [str(classes - 2), str(classes - 1)]
    shares = charts["confusion"].figure.axes[0].collections[0].get_array()
    mistaken = logits.argmax(1)[labels == classes - 2] == classes - 1
    assert shares[0, 1] == pytest.approx(100 * mistaken.float().mean().item())


def test_a_single_image_and_full_confidence(run_with):
    charts, _ = contents(run_with(torch.tensor([[900.0, 0.0]]), torch.tensor([0])))
    for name in ("reliability-after", "coverage", "class-scores"):
        assert_legible(charts[name])


def test_what_does_not_apply_is_left_out_with_its_reason(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (8, 8, 8), dtype=np.uint8)
    flags = {"model": "resnet8", "epochs": 1, "set": {"data.validation": 0}}
    lowkey.train((images, [0, 1] * 4), out=tmp_path / "run", **flags)
    charts, left_out = contents(tmp_path / "run")
    assert left_out["Calibration"] == left_out["Features"] == "No images were held out."
    assert left_out["Death rates, depth and time saved"] == "Stochastic depth was off."
    assert "confusion" not in charts
    assert_legible(charts["error-training"])


@pytest.mark.slow
def test_a_head_on_a_frozen_transformer_with_two_classes(tmp_path):
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "weights.safetensors")
    labels = np.arange(40) % 2
    noise = np.random.default_rng(0).integers(0, 150, (40, 80, 80, 3))
    images = (noise + 100 * labels[:, None, None, None]).astype(np.uint8)
    weights = {"model.weights": str(tmp_path / "weights.safetensors")}
    flags = {"model": "timm/test_vit", "image_size": 160, "set": weights}
    lowkey.train((images, labels), out=tmp_path / "run", **flags)
    charts, left_out = contents(tmp_path / "run")
    assert {"Active units", "Weights of convolutions", "Curves of errors and outputs"} <= {
        *left_out
    }
    assert {"confusion", "features", "weights-classifier", "reliability-after"} <= {*charts}
    for chart in charts.values():
        assert_legible(chart)


def test_a_study_shows_intervals_and_a_band_over_images_a_class(study_of):
    arms = [
        (
            f"{count} a class",
            name,
            {"data.per_class": count, "loss.output_decay": beta},
            mean + gain,
        )
        for count, mean in ((100, 0.5), (20, 0.3))
        for name, beta, gain in (("plain", "off", 0), ("decay", 1.0, 0.05))
    ]
    charts, left_out = contents(study_of(arms, ["data.per_class"]))
    sweep = charts["sweep-data-per_class"].figure.axes[0]
    np.testing.assert_allclose([line.get_ydata() for line in sweep.lines], [[30, 50], [35, 55]])
    band = sweep.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((29, 53))
    *intervals, _zero = charts["difference-accuracy"].figure.axes[0].lines
    np.testing.assert_allclose([line.get_xdata() for line in intervals], [[3, 5, 7]] * 2)
    assert "Time saved or lost" in left_out
    for name in ("sweep-data-per_class", "arms", "difference-accuracy"):
        assert_legible(charts[name])


def test_sweeps_of_level_and_beta_each_get_a_panel_with_the_baseline(study_of):
    defaults, arms = {"loss.level": 1e-3, "loss.output_decay": 1.0}, []
    for key in defaults:
        arms.append((key, "plain", defaults | {"loss.output_decay": "off"}, 0.7))
        values = [10.0**power for power in range(-7, 3)]
        arms += [(key, f"{value:g}", defaults | {key: value}, 0.72) for value in values]
    charts, _ = contents(study_of(arms, list(defaults)))
    sweeps = [chart for name, chart in charts.items() if name.startswith("sweep")]
    assert [chart.title for chart in sweeps] == ["Decay level c", "Decay coefficient β"]
    for chart in sweeps:
        curve, baseline = chart.figure.axes[0].lines
        assert (len(curve.get_xdata()), baseline.get_ydata()[0]) == (10, pytest.approx(70))
        assert_legible(chart)


def test_a_reduced_study_says_so_on_the_page_and_on_every_saved_figure(study_of, tmp_path):
    folder = study_of([("", "plain", {}, 0.5)], reduced="Shortened.")
    html = write_report([folder], figures=tmp_path / "figures", format="svg").read_text("utf-8")
    assert "Shortened." in html and "It &lt;b&gt;won" in html
    saved = list((tmp_path / "figures").iterdir())
    assert saved and all("Shortened." in path.read_text("utf-8") for path in saved)


def test_runs_of_one_name_are_told_apart_and_those_past_ten_are_counted(runs, tmp_path):
    copies = [shutil.copytree(runs / "plain", tmp_path / str(n) / "seed-0") for n in range(12)]
    _, shown_runs, hidden = read_folders([*copies, copies[0]])
    assert ([each.label for each in shown_runs[:2]], hidden) == (["0/seed-0", "1/seed-0"], 2)


@pytest.mark.parametrize("format", ["png", "pdf"])
def test_the_command_saves_each_figure(runs, tmp_path, format):
    page, figures = tmp_path / "new" / "page.html", tmp_path / "figures"
    flags = ["--out", page, "--figures", figures, "--format", format]
    result = CliRunner().invoke(app, list(map(str, ["report", runs / "plain", *flags])))
    assert (result.exit_code, result.stdout.strip()) == (0, str(page))
    assert len(list(figures.glob(f"*.{format}"))) == page.read_text("utf-8").count("image/svg")
    if format == "png":
        with Image.open(figures / "confusion.png") as picture:
            assert picture.width > 1000
    else:
        assert (figures / "confusion.pdf").read_bytes().startswith(b"%PDF")


def test_a_saved_figure_keeps_its_title_clear_of_its_legend(runs, tmp_path):
    chart = contents(runs / "plain")[0]["features"]
    page = Page("", "", [], {"Only": [chart]}, "A caveat.")
    boxes = text_boxes(lambda: write_page(page, tmp_path, figures=tmp_path))
    assert chart.title in dict(boxes) and not overlaps(boxes)


def test_the_callers_matplotlib_settings_neither_reach_the_page_nor_change(runs, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        page = write_report([runs / "plain"], tmp_path)
        assert matplotlib.rcParams["font.size"] == 30
    assert page.read_bytes() == (runs / "plain" / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "not a folder"),
        (["."], "not the folder of a run"),
        (["unfinished"], "lowkey resume"),
        (["study"], "lowkey resume"),
        (["damaged"], "evidence.json is damaged"),
        (["run", "--format", "pdf"], "--figures"),
        (["run", "--figures", "f", "--format", "gif"], "format 'gif'"),
        (["run", "--out", "run/summary.json"], "Could not write"),
    ],
)
def test_mistakes_are_named_and_lose_nothing(runs, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "unfinished", "damaged"):
        shutil.copytree(runs / "plain", tmp_path / name)
    (tmp_path / "unfinished" / "summary.json").unlink()
    (tmp_path / "damaged" / "evidence.json").write_text("{")
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "study.json").write_text("{}")
    result = CliRunner().invoke(app, ["report", *arguments])
    assert result.exit_code == 2 and cause in result.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["classes"]


@pytest.mark.slow
def test_chromium_shows_the_page_without_errors_or_requests(runs, tab, tmp_path):
    (page, events), both = tab, write_report([runs / "plain", runs / "grown"], tmp_path)
    for path, width in itertools.product([runs / "plain" / "report.html", both], [1280, 360]):
        events.clear()
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        shown = page.evaluate("[...document.images].map(i => i.naturalWidth > 0 && !!i.alt)")
        assert len(shown) > 20 and all(shown)
