"""One training step: the model with its loss, its optimizers and its stochastic depth."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowkey.data.augment import Mixed
from lowkey.decay import OutputDecay, confidence_penalty
from lowkey.depth import NoBlocksError, StochasticDepth
from lowkey.devices import pick_dtype
from lowkey.errors import InapplicableError, UsageError
from lowkey.seeding import derive_seed
from lowkey.training.config import Config, LossConfig
from lowkey.training.fusion import fuse_blocks
from lowkey.training.optimizers import build_optimizers, rate_factor
from lowkey.training.world import World


class Learner:
    """Takes the steps of a run of `steps_per_epoch` steps an epoch. None waits for the device."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        steps_per_epoch: int,
        device: torch.device,
        world: World,
    ) -> None:
        self.config, self.device, self.world = config, device, world
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = steps_per_epoch * config.train.epochs
        self.steps_taken = 0
        self.dtype = pick_dtype(config.train.precision, device)
        self.model = model.to(device)
        if device.type == "cpu":
            model.to(memory_format=torch.channels_last)
            if self.dtype == torch.float32 and config.depth.mode == "batch":
                fuse_blocks(model)
        self.depth = _attach_depth(model, config)
        self.criterion = _criterion(config.loss)
        self.optimizers = build_optimizers(model, config.optimizer, self.dtype)
        self.wrapped = world.wrap(model)

    def step(self, images: Tensor, labels: Tensor, mixed: Mixed | None) -> tuple[Tensor, Tensor]:
        """Train on this process's `images`. `labels` and the returned logits cover all processes.

        Each process computes the whole batch's loss, so that it is the loss of a lone process.
        """
        self._advance_schedules()
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.wrapped(images)
        logits = self.world.gather(logits.float(), len(labels))
        loss = self.criterion(logits, self._targets(labels, mixed, logits.shape[1]))
        if weight := self.config.loss.confidence_penalty:
            loss = loss + confidence_penalty(logits, weight)
        (loss * self.world.size).backward()  # DDP averages what should be summed
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.steps_taken += 1
        if isinstance(self.criterion, OutputDecay) and not self.steps_taken % self.steps_per_epoch:
            self.criterion.end_epoch()
        return logits.detach(), loss.detach()

    @property
    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0]["lr"])

    def plain_weights(self) -> dict[str, Tensor]:
        """A copy of the weights on the CPU, with any survival scaling folded in."""
        weights = self.depth.plain_state_dict() if self.depth else self.model.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_taken": self.steps_taken,
            "parts": [part.state_dict() for part in self._parts],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_taken = state["steps_taken"]
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        # Another device lays filters out differently, which fused optimizers would not notice.
        for optimizer in self.optimizers:
            for weight, moments in optimizer.state.items():
                for name, moment in moments.items():
                    if isinstance(moment, Tensor) and moment.ndim == 4:
                        moments[name] = torch.empty_like(weight).copy_(moment)

    @property
    def _parts(self) -> list[Any]:
        return [self.model, self.criterion, *self.optimizers, *([self.depth] if self.depth else [])]

    def _advance_schedules(self) -> None:
        step, config = self.steps_taken, self.config
        factor = rate_factor(config.optimizer, step, self.total_steps)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
        progress = step / max(1, self.total_steps - 1)
        if isinstance(self.criterion, OutputDecay):
            self.criterion.step(progress)
        if self.depth:
            if config.depth.progress == "epoch" and config.train.epochs > 1:
                progress = step // self.steps_per_epoch / (config.train.epochs - 1)
            self.depth.step(progress)
        # Dropout draws from torch's own generators.
        seed = derive_seed(config.train.seed, "dropout", step, self.world.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _targets(self, labels: Tensor, mixed: Mixed | None, classes: int) -> Tensor:
        if mixed is None:
            return labels
        own = F.one_hot(labels[self.world.share(len(labels))], classes).float()
        blended = own[mixed.partners].lerp(own, mixed.weights[:, None])
        return self.world.gather(blended, len(labels))


def _criterion(config: LossConfig) -> nn.Module:
    criterion = nn.CrossEntropyLoss(label_smoothing=config.label_smoothing)
    beta = config.output_decay
    if beta == "off":
        return criterion
    assert beta != "tune"  # settled before a learner is built
    return OutputDecay(
        criterion, beta, config.level, penalty=config.penalty, schedule=config.schedule
    )


def check_depth(model: nn.Module, config: Config) -> None:
    """Refuse, before any training, a schedule that cannot act or leave plain weights."""
    if config.depth.schedule == "off":
        return
    depth = _attach_depth(copy.deepcopy(model), config)
    assert depth is not None
    for progress in (0, 1) if config.train.select == "best" else (1,):
        depth.step(progress)
        try:
            depth.plain_state_dict()
        except ValueError as error:
            raise InapplicableError(
                f"The blocks of {config.model.name} cannot hold the scale that this schedule "
                "leaves. Try --depth fixed, with --set depth.scaling=train."
            ) from error


def _attach_depth(model: nn.Module, config: Config) -> StochasticDepth | None:
    depth = config.depth
    if depth.schedule == "off":
        return None
    seed = derive_seed(config.train.seed, "depth")
    try:
        return StochasticDepth(
            model, depth.schedule, seed=seed, scaling=depth.scaling, mode=depth.mode
        )
    except NoBlocksError as error:
        raise InapplicableError(
            f"{config.model.name} has no residual blocks that --depth knows how to skip."
        ) from error
    except ValueError as error:
        raise UsageError(str(error)) from error
