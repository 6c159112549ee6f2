"""`StochasticDepth`: attaches to a model, and draws its blocks for each batch."""

import copy
import random
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lowkey.depth import attachment, distributed, drop_path
from lowkey.depth.compiling import compile_blocks
from lowkey.depth.discovery import ADVICE, survey
from lowkey.depth.folding import fold_scales
from lowkey.depth.gate import SURVIVAL, Gate
from lowkey.depth.schedules import Schedule, own, parse_schedule
from lowkey.torch_private import autograd_node_count

MODERATE_RATE = 0.75  # beyond it, dividing by the survival rate makes training unstable


class StochasticDepth:
    """Skip a model's residual blocks at random while it trains, at rates that follow a schedule.

    A dead block's branch is not computed and not trained; its shortcut still runs.

    Args:
        model: Changed in place, until `remove()`.
        schedule: A string for `parse_schedule`, or a function `(position, progress) -> rate`.
            "own" takes each block's rate from the model's drop-path.
        seed: With the count of steps, it fixes every draw. By default it is torch's, on rank 0.
        scaling: "train" divides a branch by its survival rate in training, and evaluates the
            plain model. "eval" trains unscaled, and multiplies by that rate in evaluation.
            "auto" is "train" for "own", and while no death rate exceeds 0.75.
        mode: "batch" skips a block for the whole batch. "sample" skips it for part of the batch,
            and runs the branch on the rest alone.

    >>> from lowkey.depth import Residual
    >>> model = nn.Sequential(*(Residual(nn.Linear(8, 8)) for _ in range(4)))
    >>> depth = StochasticDepth(model, "half-to-full", seed=0)
    >>> depth.step(0.5)
    >>> depth.death_rates
    [0.125, 0.25, 0.375, 0.5]
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: str | Schedule = "fixed",
        *,
        seed: int | None = None,
        scaling: Literal["auto", "train", "eval"] = "auto",
        mode: Literal["batch", "sample"] = "batch",
    ) -> None:
        if scaling not in ("auto", "train", "eval"):
            raise ValueError(f"scaling must be 'auto', 'train' or 'eval', not {scaling!r}.")
        if mode not in ("batch", "sample"):
            raise ValueError(f"mode must be 'batch' or 'sample', not {mode!r}.")
        if not (isinstance(schedule, str) or callable(schedule)):
            raise ValueError(f"A schedule is a string, as in 'fixed:0.2', not {schedule!r}.")
        if attachment.gated_blocks(model):
            raise ValueError(
                "This model has stochastic depth already. Call depth.remove() first, or "
                "lowkey.remove_stochastic_depth(model) on a copy."
            )
        self.model = model
        self.schedule = parse_schedule(schedule) if isinstance(schedule, str) else schedule
        self.mode = mode
        self.seed = torch.initial_seed() if seed is None else int(seed)
        self.steps = 0
        self.progress = 0.0
        self._seed_agreed = seed is not None
        self._order_known = False

        found = survey(model, needs_own_rates=self.schedule is own)
        self._own_rates = found.own_rates
        if self.schedule is own and not any(found.own_rates.values()):
            raise ValueError(
                "The schedule 'own' needs a model with drop-path. Create the model with a "
                "drop_path_rate above 0, or use a schedule such as 'fixed:0.1'."
            )
        gates = attachment.make_gates(model, found, per_sample=mode == "sample")
        self._blocks = {name: (found.blocks[name][0], gate) for name, gate in gates.items()}
        self._defined = list(gates)
        self._asked_scaling = scaling
        self.scaling = self._choose_scaling(scaling)
        self._frozen = self._find_frozen()
        if found.unknown:
            warnings.warn(
                f"Stochastic depth acts on {len(gates)} blocks. These cannot be skipped exactly, "
                f"and keep any drop-path of their own: {found.describe_unknown()}. {ADVICE}",
                stacklevel=2,
            )
        for (block, gate), rate in zip(self._blocks.values(), self._rates(0.0), strict=True):
            gate.rate = rate
            attachment.attach(block, gate)
        count = drop_path.switch_off(found.replaced_layers)
        if count and self.schedule is not own:
            warnings.warn(
                f"The model's own drop-path ({count} layers) is switched off until remove(). "
                "The schedule 'own' would keep its rates.",
                stacklevel=2,
            )

    @property
    def names(self) -> list[str]:
        """The blocks' names in the model, in forward order, as all these lists are."""
        return [gate.name for gate in self._gates]

    @property
    def death_rates(self) -> list[float]:
        return [gate.rate for gate in self._gates]

    @property
    def alive(self) -> list[bool]:
        """Whether each block runs in this batch. In "sample" mode, only rate 1 rules that out."""
        return [gate.alive for gate in self._gates]

    @property
    def shares_run(self) -> list[float]:
        """The share of this batch that each branch runs on."""
        return [gate.share_run for gate in self._gates]

    def step(self, progress: float) -> None:
        """Draw the blocks for the next batch. `progress` covers the whole training, from 0 to 1."""
        self._check_attached()
        progress = float(progress)
        if not 0 <= progress <= 1:
            raise ValueError(f"Progress runs from 0 to 1, and cannot be {progress}.")
        if progress < self.progress:
            raise ValueError(
                f"Progress went backwards, from {self.progress:.4g} to {progress:.4g}. It covers "
                "the whole training, not one epoch: epoch / max(1, epochs - 1), for example."
            )
        if not self._seed_agreed:  # only now, since the process group may start after attaching
            self.seed, self._seed_agreed = distributed.from_rank_zero(self.seed), True
        if not self._gates:
            warnings.warn("No block of this model can be skipped.", RuntimeWarning, stacklevel=2)
        if not self.steps:  # weights may have been frozen since attaching
            self._frozen = self._find_frozen()
        self._follow_forward_order()
        self._draw(self.steps + 1, progress)

    def compile(self, **options: Any) -> None:
        """Compile each block with `torch.compile(**options)`. Draws and rates stay outside."""
        self._check_attached()
        compile_blocks(self._blocks.values(), options)

    def remove(self) -> None:
        """Make the model plain again. It computes what it did in eval mode."""
        if self.attached:
            attachment.remove_stochastic_depth(self.model)

    @property
    def attached(self) -> bool:
        block, gate = next(iter(self._blocks.values()))
        return vars(block).get(attachment.GATE) is gate

    def plain_state_dict(self) -> dict[str, Any]:
        """A copy of the weights that `remove()` would leave. Training can go on."""
        state = self.model.state_dict()
        fold_scales(self.model, state)
        if unfolded := [key for key in state if key.endswith(SURVIVAL)]:
            raise ValueError(
                f"No weights are known that can take the scale {unfolded[0]}, so no plain model "
                "can hold it. If the model has not run yet, pass it a batch first. Otherwise use "
                "scaling='train', with rates below 1."
            )
        for key, value in state.items():
            state[key] = value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        return state

    def state_dict(self) -> dict[str, Any]:
        """With the model's and the optimizer's, all that resuming needs."""
        self._follow_forward_order()
        return {
            "seed": self.seed,
            "steps": self.steps,
            "progress": self.progress,
            "scaling": self.scaling,
            "mode": self.mode,
            "order": [self._defined.index(name) for name in self._blocks],
            "frozen": self._frozen if self.steps else self._find_frozen(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_attached()
        if "frozen" not in state:  # it is from version 0.2.0 or before
            self._release_blocks_without_adapter()
        saved = len(state["order"]), state["scaling"], state["mode"]
        if saved != (actual := (len(self._blocks), self.scaling, self.mode)):
            raise ValueError(f"The state is for (blocks, scaling, mode) = {saved}, not {actual}.")
        self._frozen = list(state.get("frozen", []))
        names = [self._defined[index] for index in state["order"]]
        self._blocks = {name: self._blocks[name] for name in names}
        self.seed, self.steps, self.progress = state["seed"], state["steps"], state["progress"]
        if self.steps:
            self._seed_agreed = True
            self._draw(self.steps, self.progress)

    @property
    def _gates(self) -> list[Gate]:
        return [gate for _, gate in self._blocks.values() if gate.is_active]

    def _check_attached(self) -> None:
        if not self.attached:
            raise RuntimeError("This StochasticDepth has been removed from its model.")

    def _rates(self, progress: float) -> list[float]:
        if self.schedule is own:
            return [self._own_rates[name] for name in self._blocks]
        count = len(self._blocks)
        rates = [float(self.schedule(block / count, progress)) for block in range(1, count + 1)]
        for rate in rates:
            if not 0 <= rate <= 1:
                raise ValueError(
                    f"The schedule gave a death rate of {rate} at progress {progress:.4g}. "
                    "Rates run from 0 to 1."
                )
        return rates

    def _choose_scaling(self, asked: str) -> str:
        grid = [self._rates(percent / 100) for percent in range(101)]
        peaks = [max(rates) for rates in zip(*grid, strict=True)]
        if asked == "train" and max(peaks) == 1:
            raise ValueError(
                "scaling='train' divides by the survival rate, which this schedule takes to 0. "
                "Use scaling='eval' or 'auto'."
            )
        is_moderate = max(peaks) <= MODERATE_RATE or (self.schedule is own and max(peaks) < 1)
        scaling = asked if asked != "auto" else "train" if is_moderate else "eval"
        for (block, gate), peak in zip(self._blocks.values(), peaks, strict=True):
            # A block that may have no weights to take a scale stays plain if it scales in training.
            gate.scales_training = scaling == "train" or (
                asked == "auto" and peak <= MODERATE_RATE and gate.weights_to_fold(block) is None
            )
        return scaling

    def _find_frozen(self) -> list[int]:
        """The blocks whose scale would end up in frozen weights. They scale in training instead.

        Frozen weights must not change, since an adapter such as LoRA is saved without them.
        """
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            return []
        frozen = []
        for name, (block, gate) in self._blocks.items():
            weights = [w.tensor for w in gate.weights_to_fold(block) or []] or block.parameters()
            if not (gate.scales_training or all(weight.requires_grad for weight in weights)):
                if self._asked_scaling == "eval":
                    raise ValueError(
                        f"scaling='eval' would leave a scale in the frozen weights of {name}, "
                        "which a saved adapter would lose. Use scaling='auto'."
                    )
                frozen.append(self._defined.index(name))
        return frozen

    def _release_blocks_without_adapter(self) -> None:
        """Older versions attached to no such block, and their runs must resume as they began."""
        released = [n for n, (_, g) in self._blocks.items() if g.adapter.origin == "drop-path"]
        if len(released) < len(self._blocks):
            for name in released:
                attachment.remove_stochastic_depth(self._blocks.pop(name)[0])
                self._defined.remove(name)

    def _follow_forward_order(self) -> None:
        """Sort the blocks by their first calls, once a forward pass has reached them all."""
        if not self._order_known and all(gate.first_call for gate in self._gates):
            self._order_known = True
            self._blocks = dict(sorted(self._blocks.items(), key=lambda b: b[1][1].first_call))

    def _draw(self, steps: int, progress: float) -> None:
        rates = self._rates(progress)
        self.steps, self.progress = steps, progress
        uniform = random.Random(f"depth {self.seed} {steps}").random
        drawn_at = autograd_node_count()
        frozen = {self._defined[index] for index in self._frozen}
        final_rates = self._rates(1.0) if frozen else rates
        for (block, gate), rate, final in zip(
            self._blocks.values(), rates, final_rates, strict=True
        ):
            scale, survival = 1.0, 1 - rate
            if rate < 1 and gate.scales_training:
                scale = 1 / survival
            elif gate.name in frozen:
                # A rate near 1 would give a huge scale, so it is capped unless it lasts.
                least = min(1 - MODERATE_RATE, 1 - final)
                scale, survival = 1 / max(survival, least) if rate < 1 else 1.0, 1.0
            gate.draw(rate, scale, (uniform(), uniform()), drawn_at)
            if not gate.scales_training:
                getattr(block, SURVIVAL).fill_(survival if gate.is_active else 1)
