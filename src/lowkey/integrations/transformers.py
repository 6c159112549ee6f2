"""Stochastic depth and Output Decay for Hugging Face's `Trainer`."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowkey.decay import OutputDecay
from lowkey.decay.penalties import DEFAULT_LEVEL, Beta, Penalty
from lowkey.depth import Schedule, StochasticDepth
from lowkey.depth.folding import fold_scales
from lowkey.depth.gate import SURVIVAL
from lowkey.errors import missing_extra

try:
    from transformers import (
        PreTrainedModel,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
    from transformers.core_model_loading import revert_weight_conversion
except ModuleNotFoundError as error:
    raise missing_extra("transformers", error) from error

_UNFOLDED = "lowkey_unfolded"


class StochasticDepthCallback(TrainerCallback):
    """Attach `StochasticDepth(model, schedule, **options)`, and step it before every update.

    Draws follow from the seed (by default the Trainer's) and the global step, so a resumed run
    repeats them. When training ends the model is plain again, ready for `save_model`.

    A checkpoint's model is plain too, with any scale folded into its weights. Resuming needs those
    weights as they were, so they are saved with the optimizer's state.
    """

    depth: StochasticDepth

    def __init__(self, schedule: str | Schedule = "fixed", **options: Any) -> None:
        self.schedule = schedule
        self.options = options
        self._hooks: list[RemovableHandle] = []

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model = kwargs["model"]
        self._attach(model, args)  # before a checkpoint's scales are loaded
        if isinstance(model, PreTrainedModel):
            model.register_load_state_dict_pre_hook(_undo_renaming)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._attach(kwargs["model"], args)  # a second train(), or model_init's new model
        self._remove_hooks()
        if self.depth.scaling == "eval":
            self._save_plain_checkpoints(kwargs["model"], kwargs["optimizer"])
        position = {"steps": state.global_step, "progress": _progress(state, behind=1)}
        self.depth.load_state_dict({**self.depth.state_dict(), **position})

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.depth.step(_progress(state))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._remove_hooks()
        self.depth.remove()

    def _attach(self, model: nn.Module, args: TrainingArguments) -> None:
        if not (hasattr(self, "depth") and self.depth.model is model and self.depth.attached):
            options: dict[str, Any] = {"seed": args.seed, **self.options}
            self.depth = StochasticDepth(model, self.schedule, **options)

    def _save_plain_checkpoints(self, model: nn.Module, optimizer: Any) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside Accelerate's wrapper
        if unfolded := optimizer.param_groups[0].pop(_UNFOLDED, None):  # from a checkpoint
            model.load_state_dict(unfolded, strict=False)
        self._hooks = [
            model.register_state_dict_post_hook(_fold),
            optimizer.register_state_dict_post_hook(self._add_unfolded),
        ]

    def _add_unfolded(self, optimizer: Any, state: dict[str, Any]) -> None:
        model = self.depth.model
        tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers()
        unfolded = fold_scales(model, {name: tensor.detach() for name, tensor in tensors})
        state["param_groups"][0][_UNFOLDED] = unfolded

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def output_decay_loss(
    beta: Beta = "auto",
    level: float = DEFAULT_LEVEL,
    *,
    penalty: Penalty = "l2",
    dim: int = -1,
    label_smoothing: float = 0.0,
    weight: Tensor | None = None,
) -> Callable[..., Tensor]:
    """Cross-entropy with Output Decay, for `Trainer(compute_loss_func=...)`.

    Labels are class numbers, with -100 where ignored, or soft targets. They are not shifted, so
    this is no loss for causal language models. `dim` is the class dimension of the logits.
    The loss is a mean over all the labels of an update, however many batches accumulate in it.
    """
    cross_entropy = nn.CrossEntropyLoss(weight, reduction="sum", label_smoothing=label_smoothing)
    criterion = OutputDecay(cross_entropy, beta, level, penalty=penalty, dim=dim)

    def loss(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        labels = labels.to(logits.device)
        count = labels.ne(-100).sum() if num_items_in_batch is None else num_items_in_batch
        if isinstance(count, Tensor):
            # Under DataParallel there is an entry for each GPU. It is either that GPU's share, or
            # the whole count, and then the Trainer multiplies the loss by the number of GPUs.
            count = count.sum().clamp(min=1)
        if labels.shape == logits.shape:  # the Trainer counts every entry of a soft target
            count = count / logits.shape[dim]
        total: Tensor = criterion.to(logits.device)(logits.float(), labels)
        return total / count

    return loss


def _fold(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    fold_scales(model, state, prefix)
    if unfolded := [key for key in state if key.endswith(SURVIVAL)]:
        warnings.warn(
            f"No weights can take the scale {unfolded[0]}, so from_pretrained would leave it out. "
            "Use scaling='train', with rates below 1.",
            stacklevel=1,
        )


def _undo_renaming(model: PreTrainedModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Rename a checkpoint's weights from their names on the Hub to their names in the model.

    The Trainer saves a ViT under the former and loads it under the latter. Without this, it would
    resume with every block's weights missing.
    """
    own = model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in own.items()}
    for saved, tensor in revert_weight_conversion(model, own).items():
        if saved not in own and prefix + saved in state and id(tensor) in names:
            state[prefix + names[id(tensor)]] = state.pop(prefix + saved)


def _progress(state: TrainerState, behind: int = 0) -> float:
    return min(1.0, max(0, state.global_step - behind) / max(1, state.max_steps - 1))
