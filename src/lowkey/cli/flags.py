"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

_DEVICE = "auto, cpu, cuda, cuda:N or mps."
_PATH_COLUMN = "The column of a table that holds the images."
_LABEL_COLUMN = "The column of a table that holds the labels."
_GROUP_COLUMN = "Images with the same value in this column stay on one side of every split."

Device = Annotated[str, typer.Option(metavar="NAME", help=_DEVICE)]
PathColumn = Annotated[str, typer.Option(metavar="NAME", help=_PATH_COLUMN)]
LabelColumn = Annotated[str, typer.Option(metavar="NAME", help=_LABEL_COLUMN)]
GroupColumn = Annotated[str, typer.Option(metavar="NAME", help=_GROUP_COLUMN)]
Recipe = Annotated[
    str | None,
    typer.Option(metavar="NAME|FILE.toml", help="By default, the one that suits the images."),
]
Model = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="The factory of a run with your own network."),
]
Priors = Annotated[
    str,
    typer.Option(
        metavar="data|balanced|CLASS=SHARE,...",
        help="The mix of classes that probabilities assume.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]

_FLAGS: list[tuple[str, Any, str | None, str]] = [
    ("model", str, "NAME", "quicknet, resnet56, timm/NAME, package.module:function."),
    ("init", str, "RUN", "Start from the weights and settings of a finished run."),
    ("epochs", int, "N", "Passes over the training images."),
    ("batch_size", int, "N", "Images a step, over all processes."),
    ("image_size", str, "N|HxW", "The side, or the height and width, that images are resized to."),
    ("output_decay", str, "auto|off|tune|BETA", "The strength of Output Decay."),
    ("depth", str, "off|SCHEDULE", "Stochastic depth: fixed, fixed-to-full, linear:0.5 and more."),
    ("finetune", bool, None, "Train all of a pretrained network, not only its head."),
    ("no_flip", bool, None, "Never mirror images, even where that looks safe."),
    ("label_noise", str, "KIND:RATE", "Corrupt training labels: symmetric:0.2 or pair:0.2."),
    ("corrections", str, "FILE", "Keep, relabel and drop images, as saved by lowkey review."),
    ("per_class", int, "N", "Train on that many images of each class."),
    ("seed", int, "N", "Fixes the weights, the splits, the batches and the noise."),
    ("device", str, "NAME", _DEVICE),
    ("tensorboard", bool, None, "Log each epoch to RUN/tensorboard."),
    ("path_column", str, "NAME", _PATH_COLUMN),
    ("label_column", str, "NAME", _LABEL_COLUMN),
    ("group_column", str, "NAME", _GROUP_COLUMN),
    ("set", list[str], "SECTION.KEY=VALUE", "Any setting of a recipe. May be repeated."),
]


def with_train_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags. Its parameter `flags` receives those that the user typed."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name, *_ in _FLAGS}
        command(flags={name: v for name, v in flags.items() if v is not None}, **arguments)

    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command).parameters.values()
    parameters = [p.replace(kind=keyword) for p in own if p.name != "flags"]
    for name, kind, metavar, text in _FLAGS:
        flag = "--" + name.replace("_", "-")
        option = typer.Option(flag, metavar=metavar, help=text, show_default=False)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
