"""Finding a model's residual blocks: by an adapter for their class, or by their drop-path."""

from dataclasses import dataclass, field

from torch import nn

from lowkey.depth import drop_path
from lowkey.depth.adapters import Adapter, UnknownBlockError, descends_from_known, find_adapter
from lowkey.depth.scaling import last_layers

ADVICE = (
    "Build blocks from lowkey.Residual, give them a drop-path layer, or describe their class "
    "with lowkey.register_adapter."
)


class NoBlocksError(ValueError):
    """The model has no residual block that lowkey knows how to skip."""


@dataclass
class Survey:
    blocks: dict[str, tuple[nn.Module, Adapter]] = field(default_factory=dict)
    unknown: dict[str, nn.Module] = field(default_factory=dict)  # residual, but left as they are
    own_rates: dict[str, float] = field(default_factory=dict)
    replaced_layers: set[nn.Module] = field(default_factory=set)  # whose drop-path is switched off

    def describe_unknown(self) -> str:
        names: dict[str, list[str]] = {}
        for name, module in self.unknown.items():
            names.setdefault(type(module).__name__, []).append(name)
        return "; ".join(f"{kind} ({', '.join(found)})" for kind, found in names.items())


def survey(model: nn.Module, needs_own_rates: bool = False) -> Survey:
    """The model's blocks by name, in the order of their definition."""
    result = Survey()
    known_parts: set[nn.Module] = set()  # of blocks with an adapter
    candidates = {}
    for name, module in model.named_modules():
        try:
            candidates[name] = module, find_adapter(module)
            known_parts.update(module.modules())
        except UnknownBlockError:
            if module not in known_parts and not drop_path.is_container(module):
                if places := drop_path.find_places(module):
                    candidates[name] = module, Adapter(tuple(places), origin="drop-path")
                elif descends_from_known(module):
                    result.unknown[name] = module

    # A block without an adapter cannot hold other blocks, since its trials would run their gates.
    for name, (module, adapter) in list(candidates.items()):
        if name in candidates and adapter and adapter.origin == "drop-path":
            _settle_nest(name, module, candidates, result)

    claimed: set[nn.Module] = set()
    for name, (block, adapter) in reversed(candidates.items()):  # inner blocks first
        layers = {m for m in block.modules() if drop_path.rate_attribute(m)} - claimed
        claimed |= layers
        rate = drop_path.own_rate([*layers, *drop_path.find_places(block).values()])
        if adapter is None:  # it has no shortcut, and never calls its drop-path
            result.replaced_layers |= layers
        elif "forward" in vars(block) or (needs_own_rates and rate is None):
            result.unknown[name] = block
        else:
            _check_parts(block, adapter)
            result.blocks = {name: (block, adapter), **result.blocks}
            result.own_rates[name] = rate or 0.0
            result.replaced_layers |= layers

    result.unknown = {n: m for n, m in model.named_modules() if n in result.unknown}
    if not result.blocks:
        message = f"{type(model).__name__} has no residual block that lowkey knows how to skip."
        if result.unknown:
            message += f" These cannot be skipped exactly: {result.describe_unknown()}."
        raise NoBlocksError(f"{message} {ADVICE}")
    return result


def _settle_nest(
    name: str,
    outer: nn.Module,
    candidates: dict[str, tuple[nn.Module, Adapter | None]],
    result: Survey,
) -> None:
    """Keep the inner blocks, unless only the outer one has drop-path layers."""
    inner = {n: candidates[n] for n, _ in outer.named_modules(prefix=name) if n in candidates}
    del inner[name]
    if not inner:
        return
    drops = drop_path.own_rate(drop_path.find_places(outer).values()) != 0
    if drops and all(
        adapter and adapter.origin == "drop-path" and drop_path.own_rate(block.modules()) == 0
        for block, adapter in inner.values()
    ):
        for key in inner:
            del candidates[key]
    else:
        del candidates[name]
        if drops:
            result.unknown[name] = outer


def _check_parts(block: nn.Module, adapter: Adapter) -> None:
    last_layers(block, adapter)
    for name in filter(None, (adapter.shortcut, adapter.activation)):
        if not hasattr(block, name):
            raise ValueError(f"{type(block).__name__} has no attribute {name!r}.")
    shortcut = getattr(block, adapter.shortcut) if adapter.shortcut else None
    if not isinstance(shortcut, nn.Module | None):
        raise ValueError(f"{type(block).__name__}.{adapter.shortcut} must be a module, or None.")
