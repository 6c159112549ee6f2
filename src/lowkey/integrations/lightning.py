"""Stochastic depth for Lightning."""

from typing import Any

from lowkey.depth import Schedule, StochasticDepth
from lowkey.depth.attachment import gated_blocks
from lowkey.depth.discovery import survey
from lowkey.depth.folding import fold_scales
from lowkey.errors import missing_extra

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.plugins import CheckpointIO
except ModuleNotFoundError as error:
    raise missing_extra("lightning", error) from error

_UNFOLDED = "lowkey_unfolded"
# Callbacks that copy the module in `setup`. By name, since Lightning 2.5 has only the second.
_AVERAGING = {"WeightAveraging", "StochasticWeightAveraging"}


class StochasticDepthCallback(Callback):
    """Attach `StochasticDepth(module, schedule, **options)`, and step it before every batch.

    Checkpoints hold its state, so `fit(ckpt_path=...)` resumes the draws exactly. Their weights
    are plain, with any scale folded in, so `load_from_checkpoint` needs no callback. The module
    stays attached after `fit`; `callback.depth.remove()` makes it plain.

    `submodule` names the network to act on, and "" the whole module. It is needed where several
    of the module's children have blocks, since one of them may be a teacher or an average.
    """

    depth: StochasticDepth

    def __init__(
        self, schedule: str | Schedule = "fixed", *, submodule: str | None = None, **options: Any
    ) -> None:
        self.schedule = schedule
        self.submodule = submodule
        self.options = options

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_attached = hasattr(self, "depth") and self.depth.attached
        if not (is_attached and self.depth.model in pl_module.modules()):
            self._attach(trainer, pl_module, stage)
        is_wrapped = isinstance(trainer.strategy.checkpoint_io, _PlainCheckpoints)
        if self.depth.scaling == "eval" and not is_wrapped:
            trainer.strategy.checkpoint_io = _PlainCheckpoints(trainer)

    def _attach(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning calls this hook later still, but wants it to be safe to call again.
        pl_module.configure_model()
        if self.submodule is None:
            _check_one_network(pl_module)
        model = pl_module.get_submodule(self.submodule or "")
        self.depth = StochasticDepth(model, self.schedule, **self.options)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        for earlier in callbacks[: callbacks.index(self)]:  # its copy of the module needs gates too
            if _AVERAGING & {cls.__name__ for cls in type(earlier).__mro__}:
                earlier.setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not gated_blocks(pl_module):
            raise RuntimeError(
                "configure_model() has replaced the model that stochastic depth was attached to. "
                "Make it do nothing once the model exists."
            )
        # The same callback may serve a new trainer, or one whose limit has been raised.
        state = self.depth.state_dict()
        self.depth.load_state_dict(
            {**state, "progress": min(state["progress"], _progress(trainer, batch=0))}
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.depth.step(_progress(trainer, batch_idx))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A spawned process hands its weights back to a module that was never attached.
        if hasattr(trainer.strategy.launcher, "_start_method"):
            self.depth.remove()

    def state_dict(self) -> dict[str, Any]:
        return self.depth.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.depth.load_state_dict(state_dict)


class _PlainCheckpoints(CheckpointIO):
    """Saves plain weights, and beside them those that folding changed, for resuming exactly.

    A callback's hooks could not do this: they are not called for `save_weights_only`, and an
    averaging callback may replace the weights after them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.inner = trainer, trainer.strategy.checkpoint_io

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "state_dict" in checkpoint:
            unfolded = fold_scales(self.trainer.lightning_module, checkpoint["state_dict"])
            if unfolded and "optimizer_states" in checkpoint:
                checkpoint[_UNFOLDED] = unfolded
        self.inner.save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self.inner.load_checkpoint(*args, **kwargs)
        if _UNFOLDED in checkpoint and gated_blocks(self.trainer.lightning_module):
            checkpoint["state_dict"].update(checkpoint[_UNFOLDED])
        return checkpoint

    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.inner.remove_checkpoint(*args, **kwargs)

    def teardown(self) -> None:
        self.inner.teardown()


def _check_one_network(module: LightningModule) -> None:
    owners = list(dict.fromkeys(name.partition(".")[0] for name in survey(module).blocks))
    if len(owners) > 1:
        raise ValueError(
            f"There are residual blocks in {', '.join(owners)}. Name the network that is trained, "
            f"as in StochasticDepthCallback(submodule={owners[0]!r}), or pass submodule='' if "
            "they are parts of one."
        )


def _progress(trainer: Trainer, batch: int) -> float:
    """How near the trainer is to whichever of its limits comes first."""
    shares = []
    if trainer.max_steps > 0:
        shares.append(trainer.global_step / max(1, trainer.max_steps - 1))
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        batches = trainer.num_training_batches  # infinite for a loader without a length
        if batches == float("inf"):
            shares.append(trainer.current_epoch / max(1, trainer.max_epochs - 1))
        else:
            done = trainer.current_epoch * batches + batch
            shares.append(done / max(1, trainer.max_epochs * batches - 1))
    if not shares:
        raise ValueError(
            "A schedule needs to know when training ends: set max_epochs or max_steps."
        )
    return min(1.0, max(shares))
