"""A model's own drop-path layers, which compute a branch and then mask it."""

import re
from collections.abc import Iterable

from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_SAVED_RATE = "lowkey_drop_path"
# At rate 0, libraries leave an Identity or None under the layer's usual name.
_USUAL_NAME = re.compile(r"(\w+_)?(drop_?path|stochastic_depth)_?\d*")


def rate_attribute(module: nn.Module) -> str | None:
    """The attribute that holds the rate, if this is a drop-path layer."""
    kind = type(module).__name__
    if "DropPath" in kind or "StochasticDepth" in kind:
        return next((name for name in ("drop_prob", "p") if hasattr(module, name)), None)
    return None


def find_places(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own drop-path layers by name, or what it has in their place at rate 0."""
    places: dict[str, nn.Module | None] = {}
    for name, child in module._modules.items():
        if child is None:
            continue
        if rate_attribute(child) or (type(child) is nn.Identity and _USUAL_NAME.fullmatch(name)):
            places[name] = child
        elif is_container(child):
            places |= {f"{name}.{key}": layer for key, layer in find_places(child).items()}
    # Beside a real layer, None means that the block lacks that branch.
    names = [name for name, value in (vars(module) | module._modules).items() if value is None]
    return places or {name: None for name in names if _USUAL_NAME.fullmatch(name)}


def is_container(module: nn.Module) -> bool:
    """Whether it only holds layers, or chains them, and so has no shortcut of its own."""
    return any(isinstance(module, c) and type(module).forward is c.forward for c in _CONTAINERS)


def own_rate(layers: Iterable[nn.Module | None]) -> float | None:
    """The rate that these layers share. None if they differ, or if one does not rescale."""
    rates = set()
    for layer in layers:
        name = None if layer is None else rate_attribute(layer)
        rate = float(getattr(layer, name) or 0) if name else 0.0
        if rate and not getattr(layer, "scale_by_keep", True):
            return None
        rates.add(rate)
    return None if len(rates) > 1 else max(rates, default=0.0)


def switch_off(layers: Iterable[nn.Module]) -> int:
    """Zero the rate of those layers that have one, and count them."""
    count = 0
    for layer in layers:
        if (name := rate_attribute(layer)) and getattr(layer, name):
            vars(layer)[_SAVED_RATE] = name, getattr(layer, name)
            setattr(layer, name, 0.0)
            count += 1
    return count


def switch_on(model: nn.Module) -> None:
    for layer in model.modules():
        if _SAVED_RATE in vars(layer):
            setattr(layer, *vars(layer).pop(_SAVED_RATE))
