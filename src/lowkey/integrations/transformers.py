"""Stochastic depth and Output Decay for Hugging Face's `Trainer`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lowkey.decay import OutputDecay
from lowkey.decay.penalties import DEFAULT_LEVEL, Beta, Penalty
from lowkey.depth import Schedule, StochasticDepth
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


class StochasticDepthCallback(TrainerCallback):
    """Attach `StochasticDepth(model, schedule, **options)`, and step it before every update.

    Draws follow from the seed (by default the Trainer's) and the global step, so a resumed run
    repeats them. When training ends the model is plain again, ready for `save_model`.
    """

    depth: StochasticDepth

    def __init__(self, schedule: str | Schedule = "fixed", **options: Any) -> None:
        self.schedule = schedule
        self.options = options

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
        position = {"steps": state.global_step, "progress": _progress(state, behind=1)}
        self.depth.load_state_dict({**self.depth.state_dict(), **position})

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.depth.step(_progress(state))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.depth.remove()

    def _attach(self, model: nn.Module, args: TrainingArguments) -> None:
        if not (hasattr(self, "depth") and self.depth.model is model and self.depth.attached):
            options: dict[str, Any] = {"seed": args.seed, **self.options}
            self.depth = StochasticDepth(model, self.schedule, **options)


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
        if isinstance(count, Tensor):  # under DataParallel, a copy for each device
            count = count.flatten()[0].clamp(min=1)
        if labels.shape == logits.shape:  # the Trainer counts every entry of a soft target
            count = count / logits.shape[dim]
        total: Tensor = criterion.to(logits.device)(logits.float(), labels)
        return total / count

    return loss


def _undo_renaming(model: PreTrainedModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The Trainer saves a ViT's weights under their names on the Hub, and loads them under their
    names in the model: left to itself, it resumes with every block's weights missing."""
    own = model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in own.items()}
    for saved, tensor in revert_weight_conversion(model, own).items():
        if saved not in own and prefix + saved in state and id(tensor) in names:
            state[prefix + names[id(tensor)]] = state.pop(prefix + saved)


def _progress(state: TrainerState, behind: int = 0) -> float:
    return min(1.0, max(0, state.global_step - behind) / max(1, state.max_steps - 1))
