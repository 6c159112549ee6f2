"""Learning from trial passes how to skip any block that has drop-path.

Masking a block means that its drop-path layers return zeros. A layer belongs to the branch if the
block's output then stays finite although that layer returns NaN. All other layers are the trunk.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence, Set
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth import trials
from lowkey.depth.bypass import Bypass, StandIn, is_within, masking, recording
from lowkey.depth.calls import Call, map_tensors, tensors_in
from lowkey.depth.drop_path import is_container, rate_attribute
from lowkey.depth.scaling import Swap, swap_layer, swapped
from lowkey.depth.trials import InexactError, agree
from lowkey.torch_private import is_batch_norm

EXACT = 1e-6  # doubling a float is exact, so a linear layer needs almost no tolerance


class Probe:
    """Experiments on a copy of a block from `trials.perturbed`, with drop-path at `places`."""

    def __init__(self, twin: nn.Module, places: Sequence[str], call: Call) -> None:
        self.twin, self.places, self.call = twin, places, call
        self._set_training(True)
        self.layers = self._find_layers(twin, self._find_called())
        self.weights = {
            f"{path}.{name}".removeprefix("."): (store, name)
            for path, layer in twin.named_modules()
            for store, name in trials.float_tensors(layer)
            if store is not layer._buffers
        }

    def find_bypass(self, splits_batch: bool) -> Bypass | None:
        """How to skip the block. None if it proves to be no residual block, and drops nothing."""
        calls = Counter(place for place, _ in self._branch_outputs())
        self._set_training(False)
        if calls != Counter(place for place, _ in self._branch_outputs()):
            raise InexactError("it has other branches in training than in evaluation")
        if not calls:
            return None
        if not _is_finite(self._masked()):
            raise InexactError("its output is not made of finite tensors")
        if _is_finite(self._masked(call=self.call.map(_poison_floats))):
            if any(map(rate_attribute, self.twin.modules())):
                raise InexactError("it has no shortcut")
            return None
        if not all(map(self._reaches_output, range(calls.total()))):
            # The inner branch would run whenever the outer one does, and still be scaled up.
            raise InexactError("it has drop-path inside a branch that has drop-path")
        parents = (self.twin.get_submodule(p.rpartition(".")[0]) for p in self.layers if "." in p)
        loops = any(map(is_container, parents))
        if loops and max(calls.values()) > 1:
            raise InexactError("one of its drop-path layers serves a whole stack of branches")
        per_sample = trials.find_per_sample(self.twin, self.call)
        self.call = trials.resize(self.call, per_sample, 2)

        self._set_training(True)
        if self._is_recomputed():
            raise InexactError(
                "it checkpoints its own inside, rather than being checkpointed whole"
            )
        bypass = self._divide(splits_batch)
        self._set_training(False)
        blanks = bypass.measure(self.twin, self.call, per_sample)
        call = self.call.map(torch.clone)
        if not agree(bypass.run(self.twin, self.twin.forward, call, blanks), self._masked()):
            raise InexactError("its output without the branch is not its output when masked")
        return bypass

    def find_scale_weights(self, bypass: Bypass, tied: Set[str]) -> list[str] | None:
        """Weights that, when doubled, double each branch once and change nothing else."""
        groups: dict[str, list[str]] = {}
        for path in self.weights:
            if not bypass.needs(path):
                layer = path.rpartition(".")[0]
                groups.setdefault(layer or path, []).append(path)
        before = [out for _, out in self._branch_outputs()]
        found, unscaled = [], set(range(len(before)))
        for group in reversed([group for group in groups.values() if tied.isdisjoint(group)]):
            after = [out for _, out in self._branch_outputs(self._multiplying(group, 2))]
            changed = {i for i, out in enumerate(before) if not agree(after[i], out, EXACT)}
            doubled = {i for i in changed & unscaled if agree(after[i], 2 * before[i], EXACT)}
            if changed and changed == doubled:
                found += group
                unscaled -= doubled
                if not unscaled:
                    return found
        return None

    def _find_called(self) -> set[nn.Module]:
        called: set[nn.Module] = set()
        hooks = [
            layer.register_forward_pre_hook(lambda layer, _: called.add(layer))
            for layer in self.twin.modules()
        ]
        self._masked()
        for hook in hooks:
            hook.remove()
        return called

    def _find_layers(self, part: nn.Module, called: Set[nn.Module], prefix: str = "") -> list[str]:
        """The largest parts that the block calls as a whole, and that hold no drop-path."""
        layers = []
        for name, child in part._modules.items():
            if child is None or (path := prefix + name) in self.places:
                continue
            if child in called and not any(is_within(place, [path]) for place in self.places):
                layers.append(path)
            else:
                layers += self._find_layers(child, called, f"{path}.")
        return layers

    def _divide(self, splits_batch: bool) -> Bypass:
        masked = self._masked()
        trunk = [path for path in self.layers if self._is_needed(path)]
        branch = [path for path in self.layers if path not in trunk]
        loose = [path for path in self.weights if not is_within(path, self.layers)]
        trunk_weights = [path for path in loose if self._is_needed(path)]
        if self.weights and all(is_within(p, trunk + trunk_weights) for p in self.weights):
            raise InexactError("it needs the layers of its branch even when masked")

        layers = {path: self.twin.get_submodule(path) for path in trunk}
        norms = [path for path, m in layers.items() if any(map(is_batch_norm, m.modules()))]
        if splits_batch and not all(map(self._precedes_branches, norms)):
            raise InexactError("a BatchNorm after its branch needs the whole batch")
        is_identity = (
            all(isinstance(layer, nn.Identity) for layer in layers.values())
            and isinstance(masked, Tensor)
            and torch.equal(masked, self.call.x)
        )
        return Bypass(self.places, branch, trunk + trunk_weights, norms, is_identity)

    def _is_needed(self, path: str) -> bool:
        """Whether the masked block's output depends on this layer or weight."""
        swaps = self._multiplying([p for p in self.weights if is_within(p, [path])], math.nan)
        if path in self.layers:
            layer = self.twin.get_submodule(path)
            swaps.append(swap_layer(self.twin, path, StandIn(layer, partial(_poisoned, layer))))
        try:
            return not _is_finite(self._masked(swaps))
        except Exception:  # NaN does not fit into integers, and a block may check for it
            return True

    def _reaches_output(self, index: int) -> bool:
        """Whether the branch of this call of a drop-path counts while all others are masked."""
        calls = itertools.count()

        def mask(out: Tensor) -> Tensor:
            return _nan(out) if next(calls) == index else torch.zeros_like(out)

        return not _is_finite(self._masked(masking(self.twin, self.places, mask)))

    def _is_recomputed(self) -> bool:
        """Whether a backward pass calls a drop-path layer, which by then would have no scale."""
        calls = []

        def note(out: Tensor) -> Tensor:
            calls.append(out)
            return out

        # These hooks hide the trial from any checkpoint around the block.
        hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.enable_grad(), hidden, swapped(masking(self.twin, self.places, note)):
            x = self.call.x.detach().requires_grad_()
            outputs = tensors_in(trials.run(self.twin, self.call.with_x(x)))
            calls.clear()
            torch.autograd.grad([y.sum() for y in outputs if y.requires_grad], x, allow_unused=True)
        return bool(calls)

    def _precedes_branches(self, path: str) -> bool:
        outputs: dict[str, list[Any]] = {}
        with swapped(masking(self.twin, self.places, _nan) + recording(self.twin, [path], outputs)):
            trials.run(self.twin, self.call)
        return _is_finite(outputs) and all(len(t) == len(self.call.x) for t in tensors_in(outputs))

    def _masked(self, swaps: Sequence[Swap] = (), call: Call | None = None) -> Any:
        with swapped([*masking(self.twin, self.places), *swaps]):
            return trials.run(self.twin, call or self.call)

    def _branch_outputs(self, swaps: Sequence[Swap] = ()) -> list[tuple[str, Tensor]]:
        """What each call of a drop-path layer gets while the block is masked."""
        outputs = []

        def note(place: str, out: Tensor) -> Tensor:
            outputs.append((place, out.clone()))
            return torch.zeros_like(out)

        noting = [s for p in self.places for s in masking(self.twin, [p], partial(note, p))]
        self._masked([*noting, *swaps])
        return outputs

    def _multiplying(self, paths: Sequence[str], factor: float) -> list[Swap]:
        return [(*self.weights[path], attrgetter(path)(self.twin) * factor) for path in paths]

    def _set_training(self, training: bool) -> None:
        for layer in self.twin.modules():  # a SyncBatchNorm in training would wait for other ranks
            layer.training = training and not is_batch_norm(layer)


def _is_finite(output: Any) -> bool:
    tensors = tensors_in(output)
    return bool(tensors) and all(tensor.isfinite().all() for tensor in tensors)


def _nan(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan)


def _poison_floats(tensor: Tensor) -> Tensor:
    return _nan(tensor) if tensor.is_floating_point() else tensor


def _poisoned(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return map_tensors(_nan, layer(*args, **kwargs))
