"""Pretrained models' outputs against their accuracy: Figures 1 and 10 of the Output Decay paper."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from lowkey.console import counted
from lowkey.report.blocks import Block, Chart, Finding, LeftOut, Page, Table
from lowkey.report.canvas import GREY, INK, canvas, series

FILE = "observation.json"


class Observed(TypedDict):
    name: str
    family: str
    parameters: int
    accuracy: float
    output_sum: float
    output_std: float


class Observations(TypedDict):
    """The file that `lowkey observe` writes."""

    data: str
    images: int
    classes: int
    models: list[Observed]
    unavailable: dict[str, str]
    trends: dict[str, dict[str, dict[str, float] | str]]  # a regression, or why there is none
    caveat: str


STATISTICS = {"output_sum": "Sum of an image's outputs", "output_std": "Mean standard deviation"}
# R² and p as the Output Decay paper gives them for its Figures 1 and 10, by family.
PUBLISHED = {
    "vgg": {"output_sum": (0.983, 0.008), "output_std": (0.956, 0.022)},
    "resnet": {"output_sum": (0.944, 0.006), "output_std": (0.905, 0.013)},
    "densenet": {"output_sum": (0.555, 0.255), "output_std": (0.698, 0.164)},
}


def observation_page(results: dict[str, Any]) -> Page:
    models = results["models"]
    sections: dict[str, list[Block]] = {"Models": [model_table(models)]}
    sections["Models"] += [LeftOut(name, reason) for name, reason in results["unavailable"].items()]
    for family, trends in results["trends"].items():
        members = [model for model in models if model["family"] == family]
        sections[f"Family: {family}"] = [_chart(family, members, *item) for item in trends.items()]
    reading = [
        "The paper found that within a family, both statistics fall as accuracy rises.",
        "A few models that differ in size and training show an association, not its cause.",
        "Softmax ignores a shift that all outputs share, so the sum also reflects the loss that a "
        "model was trained with. Compare weights from one recipe.",
    ]
    findings = [
        Finding("Do better models have smaller outputs?", trend_sentences(results)),
        Finding("What to keep in mind", reading),
    ]
    subtitle = (
        f"{counted(len(models), 'pretrained model')} on {counted(results['images'], 'image')} of "
        f"{results['classes']:,} of ImageNet's classes, from {results['data']}"
    )
    return Page("Outputs against accuracy", subtitle, findings, sections, results["caveat"])


def model_table(models: Sequence[dict[str, Any]]) -> Table:
    rows = [
        [
            model["name"],
            f"{model['parameters'] / 1e6:.1f} M",
            f"{model['accuracy']:.2%}",
            *(f"{model[key]:,.3f}" for key in STATISTICS),
        ]
        for model in models
    ]
    return Table("", ["Model", "Parameters", "Accuracy", "Sum", "Deviation"], rows)


def trend_sentences(results: dict[str, Any]) -> list[str]:
    sentences = [
        f"{family}: {_reading(family, statistic, trend)}"
        for family, trends in results["trends"].items()
        for statistic, trend in trends.items()
    ]
    return list(dict.fromkeys(sentences))


def _reading(family: str, statistic: str, trend: dict[str, float] | str) -> str:
    if isinstance(trend, str):
        return trend
    direction = f"{'falls' if trend['slope'] < 0 else 'rises'} as accuracy rises"
    verdict = direction if trend["p"] < 0.05 else "shows no clear trend"
    numbers = f"R² = {trend['r_squared']:.3f}, p = {trend['p']:.2g}, {trend['models']} models"
    if family in PUBLISHED:
        r_squared, p = PUBLISHED[family][statistic]
        numbers += f"; the paper has R² = {r_squared}, p = {p}"
    return f"The {STATISTICS[statistic].lower()} {verdict} ({numbers})."


def _chart(
    family: str, models: Sequence[dict[str, Any]], statistic: str, trend: dict[str, float] | str
) -> Chart:
    discs = [{**series(index), "marker": "o", "linestyle": ""} for index in range(len(models))]
    legend = [(model["name"], disc) for model, disc in zip(models, discs, strict=True)]
    figure, axes = canvas("Accuracy (%)", STATISTICS[statistic], legend, left=0.95)
    largest = max(model["parameters"] for model in models)
    for model, disc in zip(models, discs, strict=True):
        x, area = 100 * model["accuracy"], max(10, 300 * model["parameters"] / largest)
        axes.scatter(x, model[statistic], area, color=disc["color"], alpha=0.8, edgecolors=INK)
    if not isinstance(trend, str):
        ends = np.sort([model["accuracy"] for model in models])[[0, -1]]
        axes.plot(100 * ends, trend["intercept"] + trend["slope"] * ends, "--", color=GREY)
    axes.margins(0.12)
    caption = f"{_reading(family, statistic, trend)} A marker's area follows the parameter count."
    name = f"{family}-{statistic}".replace("_", "-")
    return Chart(name, f"{STATISTICS[statistic]}: {family}", caption, figure)
