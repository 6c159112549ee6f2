"""The gate of a block that has no adapter. Its first pass finds out how to skip the block."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth import drop_path, trials
from lowkey.depth.bypass import Bypass, Outputs, recording, replaying
from lowkey.depth.calls import Call, map_tensors, tensors_in
from lowkey.depth.gate import SURVIVAL, Gate, is_tracing
from lowkey.depth.probing import Probe
from lowkey.depth.samples import Window
from lowkey.depth.scaling import Scale, Swap, Weight, output_swaps, swapped


@dataclass(eq=False)
class ProbedGate(Gate):
    bypass: Bypass | None = None
    scale_weights: list[str] | None = None
    blanks: dict[Hashable, Outputs] = field(default_factory=dict)

    def branch_parameters(self, block: nn.Module) -> dict[str, nn.Parameter]:
        if self.bypass is None:
            return {}
        named = block.named_parameters(remove_duplicate=False)
        used = {p for name, p in named if self.bypass.needs(name)}
        return {name: p for name, p in block.named_parameters() if p not in used}

    def weights_to_fold(self, block: nn.Module) -> list[Weight] | None:
        if self.scale_weights is None:
            return None
        paths = (path.rpartition(".") for path in self.scale_weights)
        weights = [Weight(block.get_submodule(layer), name) for layer, _, name in paths]
        return weights if all(weight.name in weight.store for weight in weights) else None

    def forward(self, block: nn.Module, call: Call) -> Any:
        is_needed = block.training or not self.scales_training
        if self.is_active and self.bypass is None and is_needed and not is_tracing(call):
            self._probe(block, call)
        if not self.is_active:  # at every pass, since DataParallel makes new replicas each time
            drop_path.switch_on(block)
        return super().forward(block, call)

    def _probe(self, block: nn.Module, call: Call) -> None:
        try:
            if not (isinstance(call.args[0], Tensor) and call.x.is_floating_point()):
                raise trials.InexactError("its first argument is not a tensor of floats")
            with trials.perturbed(block, self.plain_class, call) as (twin, trial):
                probe = Probe(twin, self.adapter.ends, trial)
                bypass = probe.find_bypass(splits_batch=self.per_sample)
                if bypass and not self.scales_training:
                    self.scale_weights = probe.find_scale_weights(bypass, self.tied)
        except Exception as error:  # the trials run the user's code, which can fail in any way
            # A wrong input is no fault of the block: let its own error reach the user.
            with torch.no_grad():
                trials.run(trials.copy_block(block, self.plain_class), call)
            torch.clear_autocast_cache()
            bypass = None
            warnings.warn(
                f"{type(block).__name__} ({self.name}) cannot be skipped exactly, and keeps its "
                f"own drop-path: {str(error).rstrip('.')}.",
                stacklevel=1,
            )
        self.bypass, self.is_active = bypass, bypass is not None
        if not self.is_active:
            for hook in self.hooks:
                hook.remove()
            if not self.scales_training:
                block.get_buffer(SURVIVAL).fill_(1)

    def _scale_swaps(self, block: nn.Module, scale: Scale) -> list[Swap]:
        if not isinstance(scale, Tensor) and scale == 1:
            return []
        return output_swaps(block, self.adapter.ends, scale)

    def _bypass(self, block: nn.Module, call: Call) -> Any:
        assert self.bypass is not None
        if self.bypass.is_identity:
            return call.x.clone()
        return self._without_branch(block, call)(call)

    def _without_branch(self, block: nn.Module, call: Call) -> Callable[[Call], Any]:
        """The block's forward pass without its branch, for this call or any part of its batch."""
        assert self.bypass is not None
        if (signature := call.signature()) not in self.blanks:
            twin = trials.copy_block(block, self.plain_class)
            per_sample = self._per_sample_tensors(block, call)
            self.blanks[signature] = self.bypass.measure(twin, call, per_sample)
        forward = partial(self.plain_class.forward, block)
        return partial(self.bypass.run, block, forward, blanks=self.blanks[signature])

    def _run_window(self, block: nn.Module, window: Window, call: Call) -> Any:
        assert self.bypass is not None
        if self.bypass.is_identity:
            return super()._run_window(block, window, call)
        kept, _ = self._split(block, window, call)
        if window.count == window.total:
            return self._run(block, self.scale, kept)
        without_branch = self._without_branch(block, call)
        if self.bypass.norms:
            # The trunk's BatchNorms see the whole batch once, and the kept samples reuse that.
            normalised: Outputs = {}
            with swapped(recording(block, self.bypass.norms, normalised)):
                skipped = map_tensors(window.skipped, without_branch(call))
            of_kept = map_tensors(lambda tensor: window.split(tensor)[0].clone(), normalised)
            swaps = replaying(block, of_kept, lambda leaf: leaf)
            # Dynamo would compile again for each new stand-in.
            with swapped(swaps + self._scale_swaps(block, self.scale)):
                out = self.plain_class.forward(block, *kept.args, **kept.kwargs)
        else:
            part = call.map(window.skipped, self._per_sample_tensors(block, call))
            skipped, out = without_branch(part), self._run(block, self.scale, kept)
        others = iter(tensors_in(skipped))
        return map_tensors(lambda tensor: window.interleave(tensor, next(others)), out)
