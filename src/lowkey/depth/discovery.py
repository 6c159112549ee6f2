"""Finding a model's residual blocks, and those that look residual but are not known."""

import dis
import inspect
from dataclasses import dataclass, field

from torch import nn

from lowkey.depth.adapters import Adapter, UnknownBlockError, descends_from_known, find_adapter
from lowkey.depth.scaling import last_layers

ADVICE = "Build them from lowkey.Residual, or describe their class with lowkey.register_adapter."


class NoBlocksError(ValueError):
    """The model has no residual block that lowkey knows how to skip."""


@dataclass
class Survey:
    blocks: dict[str, tuple[nn.Module, Adapter]] = field(default_factory=dict)
    unknown: dict[str, nn.Module] = field(default_factory=dict)

    def describe_unknown(self) -> str:
        names: dict[str, list[str]] = {}
        for name, module in self.unknown.items():
            names.setdefault(type(module).__name__, []).append(name)
        return "; ".join(f"{kind} ({', '.join(found)})" for kind, found in names.items())


def survey(model: nn.Module) -> Survey:
    """The model's blocks by name, in the order of their definition."""
    result = Survey()
    known: set[nn.Module] = set()
    others = {}
    for name, module in model.named_modules():
        try:
            adapter = find_adapter(module)
        except UnknownBlockError:
            others[name] = module
            continue
        known.add(module)
        if adapter is not None:
            _check_parts(module, adapter)
            result.blocks[name] = module, adapter

    explained = {part for block in known for part in block.modules()}
    for name, module in others.items():
        is_candidate = name and module not in explained and _looks_residual(module)
        if is_candidate and known.isdisjoint(module.modules()):
            result.unknown[name] = module
            explained.update(module.modules())

    if not result.blocks:
        message = f"{type(model).__name__} has no residual block that lowkey knows how to skip."
        if result.unknown:
            message += f" These look residual: {result.describe_unknown()}. {ADVICE}"
        else:
            message += f" Stochastic depth needs blocks with a shortcut. {ADVICE}"
        raise NoBlocksError(message)
    return result


def drop_path_attribute(module: nn.Module) -> str | None:
    """The attribute that holds the rate, if this is a layer that masks a branch."""
    kind = type(module).__name__
    if "DropPath" in kind or "StochasticDepth" in kind:
        return next((name for name in ("drop_prob", "p") if hasattr(module, name)), None)
    return None


def _check_parts(block: nn.Module, adapter: Adapter) -> None:
    last_layers(block, adapter)
    for name in filter(None, (adapter.shortcut, adapter.activation)):
        if not hasattr(block, name):
            raise ValueError(f"{type(block).__name__} has no attribute {name!r}.")
    shortcut = getattr(block, adapter.shortcut) if adapter.shortcut else None
    if not isinstance(shortcut, nn.Module | None):
        raise ValueError(f"{type(block).__name__}.{adapter.shortcut} must be a module, or None.")


def _looks_residual(module: nn.Module) -> bool:
    """A guess, for the notice alone: layers with weights, and a sum in `forward`."""
    if descends_from_known(module):
        return True
    children = list(module.children())
    has_layers = any(True for child in children for _ in child.parameters())
    if not has_layers or any(word in type(module).__name__ for word in ("Embed", "Pool")):
        return False
    if any(drop_path_attribute(child) for child in children):
        return True
    forward = inspect.unwrap(type(module).forward)
    return inspect.isfunction(forward) and any(
        step.argrepr in ("+", "+=") or step.argval in ("add", "add_")
        for step in dis.get_instructions(forward)
    )
