"""From a name to a network."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lowkey.errors import UsageError, unknown
from lowkey.models.custom import Factory, build_custom, is_custom
from lowkey.models.densenet import densenet
from lowkey.models.mobilenet import mobilenet, mobilenet_v2
from lowkey.models.network import ModelSpec
from lowkey.models.preresnet import preresnet, wide_resnet
from lowkey.models.pyramidnet import basic_pyramidnet, bottleneck_pyramidnet
from lowkey.models.quicknet import quicknet
from lowkey.models.resnet import basic_resnet, bottleneck_resnet
from lowkey.models.resnext import resnext29
from lowkey.models.vgg import vgg19


@dataclass(frozen=True)
class Family:
    template: str  # its names, with {} for each number
    build: Callable[..., nn.Module]  # takes the spec, then the numbers
    numbers: dict[str, range]  # what each number means, and its valid values
    residual: bool = True

    def match(self, name: str) -> list[int] | None:
        found = re.fullmatch(self.template.replace("{}", "(0|[1-9][0-9]*)"), name)
        return [int(number) for number in found.groups()] if found else None


def _depths(step: int, offset: int, limit: int) -> range:
    return range(step + offset, limit + 1, step)


# The limits lie well past the largest published networks, and under a billion parameters.
_BASIC = _depths(6, 2, 2000)
_BOTTLENECK = _depths(9, 2, 2000)
_FAMILIES = (
    Family("resnet{}", basic_resnet, {"depth": _BASIC}),
    Family("resnet{}-basic", basic_resnet, {"depth": _BASIC}),
    Family("resnet{}-bottleneck", bottleneck_resnet, {"depth": _BOTTLENECK}),
    Family("preresnet{}-bottleneck", preresnet, {"depth": _BOTTLENECK}),
    Family("wrn{}-{}", wide_resnet, {"depth": _depths(6, 4, 100), "widening": range(1, 21)}),
    Family("resnext29-{}x{}", resnext29, {"cardinality": range(1, 65), "width": range(1, 129)}),
    Family(
        "pyramidnet{}-{}", basic_pyramidnet, {"depth": _depths(6, 2, 500), "alpha": range(1, 601)}
    ),
    Family(
        "pyramidnet{}-{}-bottleneck",
        bottleneck_pyramidnet,
        {"depth": _depths(9, 2, 500), "alpha": range(1, 601)},
    ),
    Family(
        "densenet{}-{}",
        densenet,
        {"depth": _depths(6, 4, 400), "growth rate": range(1, 65)},
        residual=False,
    ),
    Family("vgg19-bn", vgg19, {}, residual=False),
    Family("mobilenet", mobilenet, {}, residual=False),
    Family("mobilenetv2", mobilenet_v2, {}),
    Family("quicknet", quicknet, {}),
    Family("quicknet{}", quicknet, {"width": range(1, 513)}),
)
_EXAMPLES = (
    "quicknet",
    "resnet20",
    "resnet56",
    "resnet110",
    "resnet29-bottleneck",
    "resnet56-bottleneck",
    "resnet110-bottleneck",
    "preresnet56-bottleneck",
    "vgg19-bn",
    "mobilenet",
    "mobilenetv2",
    "densenet100-12",
    "wrn28-10",
    "resnext29-8x64",
    "pyramidnet110-270",
    "pyramidnet200-240-bottleneck",
    "timm/resnet50",
)
# Names that mean ImageNet networks to most people, and the closest CIFAR network to each.
_IMAGENET_NAMES = {
    "resnet18": "resnet20",
    "resnet34": "resnet32",
    "resnet50": "resnet50-basic",
    "resnet101": "resnet101-bottleneck",
    "resnet152": "resnet152-basic",
}
_LONGEST_NAME = 200


def build_model(spec: ModelSpec, factory: Factory | None = None) -> nn.Module:
    """The network that `spec` names, with random weights from torch's global generator."""
    if is_custom(spec.name):
        return build_custom(spec, factory)
    if spec.name.startswith("timm/"):
        from lowkey.models.pretrained import build_timm

        return build_timm(spec)
    family, numbers = _parse(spec.name)
    return family.build(spec, *numbers)


def check_model_name(name: str) -> None:
    """Refuse a name that `build_model` would refuse, without building anything."""
    if name.startswith("timm/"):
        from lowkey.models.pretrained import pretrained_input

        pretrained_input(name)
    elif not is_custom(name):
        _parse(name)


def has_residual_blocks(name: str) -> bool:
    """Whether stochastic depth can act. For others' networks, only attaching it can tell."""
    return not is_built_in(name) or _parse(name)[0].residual


def is_built_in(name: str) -> bool:
    return not (name.startswith("timm/") or is_custom(name))


def _parse(name: str) -> tuple[Family, list[int]]:
    if len(name) > _LONGEST_NAME:
        raise UsageError(f"A model's name has at most {_LONGEST_NAME} characters.")
    if name in _IMAGENET_NAMES:
        raise UsageError(
            f"The model {name!r} is ambiguous. Choose 'timm/{name}' for the ImageNet network, "
            f"or {_IMAGENET_NAMES[name]!r} for a CIFAR network."
        )
    for family in _FAMILIES:
        numbers = family.match(name)
        if numbers is not None:
            _check_numbers(name, family, numbers)
            return family, numbers
    raise unknown("model", name, _alternatives(name))


def _alternatives(name: str) -> list[str]:
    """What an unknown name may have meant: ours as papers spell it, timm's, or else any example."""
    respelled = re.sub(r"(?<=[a-z])-(?=[0-9])", "", name.strip().lower().replace("_", "-"))
    for family in _FAMILIES:
        if (numbers := family.match(respelled)) is not None:
            return [_nearest(family, numbers)]

    import timm

    return [f"timm/{name}"] if timm.is_model(name) else list(_EXAMPLES)


def _check_numbers(name: str, family: Family, numbers: list[int]) -> None:
    for number, (meaning, valid) in zip(numbers, family.numbers.items(), strict=True):
        if number not in valid:
            form = f"{valid.step}n+{valid.start % valid.step}, " if valid.step > 1 else ""
            raise UsageError(
                f"There is no model {name!r}: its {meaning} must be {form}from {valid[0]} to "
                f"{valid[-1]}. Did you mean {_nearest(family, numbers)!r}?"
            )


def _nearest(family: Family, numbers: list[int]) -> str:
    """The valid name closest to these numbers. The papers write ResNet-29 for a bottleneck net."""
    if family.template == "resnet{}" and numbers[0] not in _BASIC and numbers[0] in _BOTTLENECK:
        return f"resnet{numbers[0]}-bottleneck"
    closest = [
        min(valid, key=lambda choice: abs(choice - number))
        for number, valid in zip(numbers, family.numbers.values(), strict=True)
    ]
    name = family.template.format(*closest)
    return _IMAGENET_NAMES.get(name, name)
