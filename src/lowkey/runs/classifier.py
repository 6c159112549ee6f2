"""A trained model with its classes, its preprocessing and its calibration."""

import copy
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from lowkey.accelerate.inference import fast_linear_layers, fold_norms, map_batches
from lowkey.accelerate.memory import halving, images_that_fit
from lowkey.audit.curve import Curve, calibrated, stored_calibration
from lowkey.audit.metrics import outcomes, score
from lowkey.augment.pipeline import normalize
from lowkey.data.decoding import Picture, UnreadableImageError, decode_batches
from lowkey.data.images import ImageSet
from lowkey.data.listing import SPLIT_WORDS, some
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.devices import inference_batch_size, keeping_freed_memory, pick_device
from lowkey.diagnostics.layers import convolutions
from lowkey.errors import UsageError
from lowkey.files import write_bytes, write_json
from lowkey.models.custom import Factory, factory_for
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model
from lowkey.runs import records
from lowkey.runs.folder import MODEL, WEIGHTS, Run

T = TypeVar("T")
R = TypeVar("R")

SMALL_PIXELS = 64 * 64


@dataclass(eq=False, repr=False)
class Classifier:
    model: nn.Module  # takes normalised pixels, and gives logits before the temperature
    spec: ModelSpec
    classes: list[str]  # in output order
    view: View
    mean: tuple[float, ...]
    std: tuple[float, ...]
    path: Path
    device: torch.device
    temperature: float = 1.0
    curve: Curve | None = None

    def __repr__(self) -> str:
        return f"<Classifier {self.spec.name}, {len(self.classes)} classes, in {self.path}>"

    @property
    def summary(self) -> records.Summary:
        return Run(self.path).summary

    def predict(self, inputs: Iterable[Picture] | str | os.PathLike[str] | Image.Image) -> Tensor:
        """Calibrated probabilities on the CPU: a row for each path, PIL image, array or tensor.

        An unreadable input raises `UnreadableImageError`.
        """
        items: list[Any] = [inputs] if self._is_one_picture(inputs) else list(inputs)  # type: ignore[arg-type]
        rows = []
        with keeping_freed_memory() if len(items) > self.batch_size else nullcontext():
            for index, result in enumerate(self.predict_each(items)):
                if isinstance(result, str):
                    item = items[index]
                    name = item if isinstance(item, str | os.PathLike) else f"input {index}"
                    raise UnreadableImageError(f"Cannot read {name}: {result}.")
                rows.append(result)
        return torch.stack(rows) if rows else torch.empty(0, len(self.classes))

    def predict_each(self, inputs: Iterable[Picture]) -> Iterator[Tensor | str]:
        """For each input in turn, its probabilities, or the reason why it cannot be read."""
        model = self._folded

        def answers(decoded: tuple[Tensor, list[str | None]]) -> list[Tensor | str]:
            batch, errors = decoded
            rows = iter(self.calibrated(self._forward(model, batch).cpu()).softmax(1))
            return [next(rows) if error is None else error for error in errors]

        batches = decode_batches(inputs, self.view, self.batch_size)
        for results in self._map(answers, batches, operator.length_hint(inputs)):
            yield from results

    def evaluate(
        self, data: object, split: str | None = None, path_column: str = "", label_column: str = ""
    ) -> dict[str, Any]:
        """Scores on labelled images: on `split`, or else `test`, else `val`, else all there are."""
        source = open_source(data, path_column=path_column, label_column=label_column)
        if split and not source.is_split and split != "all":
            raise UsageError(f"The data has no splits. Leave out --split {split} to score it all.")
        if split and source.is_split:
            split = SPLIT_WORDS.get(split.lower(), split)
        else:
            split = next(name for name in ("test", "val", "train") if name in source.splits)
        dataset = load_images(source, self.view, splits=[split]).with_classes(self.classes)
        dataset.print_warnings()
        images = dataset.splits[split]
        with keeping_freed_memory():
            scores = self.score(self.logits(images), images.labels)
        return {"split": split if source.is_split else "all", **scores, "skipped": dataset.skipped}

    def score(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        before = {"uncalibrated_ece": score(logits, labels)["ece"]}
        return outcomes(logits, labels, calibrate=self.calibrated).score() | before

    def calibrated(self, logits: Tensor) -> Tensor:
        """From the model's logits to those whose softmax `predict` returns."""
        return calibrated(logits, self.temperature, self.curve)

    @property
    def calibration(self) -> dict[str, Any]:
        """As every file holds it."""
        return {"temperature": self.temperature, "curve": self.curve and asdict(self.curve)}

    def logits(self, images: ImageSet) -> Tensor:
        """Logits on the CPU, before the temperature."""
        batches = images.batches(self.batch_size)
        # Filled in place, since joining the parts would hold every logit twice.
        logits, end = torch.empty(len(images), len(self.classes)), 0
        for part in self._map(partial(self._forward, self._folded), batches, len(images)):
            logits[end : end + len(part)] = part
            end += len(part)
        return logits

    def logits_and_features(self, images: ImageSet) -> tuple[Tensor, Tensor | None]:
        """Also what the last layer reads, if that is a linear classifier."""
        read = threading.local()  # batches run in several threads

        def both(pixels: Tensor) -> tuple[Tensor, Tensor | None]:
            read.parts = []
            logits = self._forward(self._folded, pixels).cpu()
            is_one_each = sum(map(len, read.parts)) == len(pixels)
            return logits, torch.cat(read.parts).cpu() if is_one_each else None

        layers = [m for m in self._folded.modules() if isinstance(m, nn.Linear)]
        with ExitStack() as hooks:
            if layers and layers[-1].out_features == len(self.classes):
                hook = layers[-1].register_forward_pre_hook(lambda _, x: read.parts.append(x[0]))
                hooks.enter_context(hook)
            parts = list(self._map(both, images.batches(self.batch_size), len(images)))
        logits, features = zip(*parts, strict=True)
        return torch.cat(logits), None if any(f is None for f in features) else torch.cat(features)

    def logits_in_training(self, images: ImageSet) -> Tensor:
        """Those of the model as it is now, left on the device so that nothing waits for them."""
        batches = images.batches(self.batch_size)
        return self._joined(self._forward(self.model, batch) for batch in batches)

    def normalize(self, pixels: Tensor) -> Tensor:
        """The model's input for uint8 `pixels`, (B, C, H, W)."""
        return normalize(pixels.to(self.device), self.mean, self.std)

    def save(self) -> None:
        state = self.model.state_dict()
        # Copies, because safetensors refuses a tensor that has two names, as some of CoaT's have.
        weights = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
        write_bytes(self.path / WEIGHTS, safetensors.torch.save(weights))
        description = {
            "spec": asdict(self.spec),
            "classes": self.classes,
            "view": asdict(self.view),
            "mean": self.mean,
            "std": self.std,
            **self.calibration,
        }
        write_json(self.path / MODEL, description)

    def _is_one_picture(self, inputs: object) -> bool:
        if not isinstance(inputs, np.ndarray | Tensor):
            return isinstance(inputs, str | bytes | os.PathLike | Image.Image)
        if inputs.ndim != 3:
            return inputs.ndim == 2
        # Anything else of three dimensions is a batch of grey pictures.
        return inputs.shape[2] in (1, 3, 4) or len(inputs) == self.view.channels

    @cached_property
    def _folded(self) -> nn.Module:
        return fold_norms(copy.deepcopy(self.model).eval())

    @cached_property
    def batch_size(self) -> int:
        """Images scored at a time."""
        pixels = self.view.height * self.view.width
        size = inference_batch_size(4 * pixels if self._suits_one_core else pixels, self.device)
        if self.device.type == "cpu":
            return size
        image = torch.zeros(1, self.view.channels, *self.spec.image_size, device=self.device)
        return min(size, images_that_fit(self.model, image))

    def _joined(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([torch.empty(0, len(self.classes), device=self.device), *parts])

    @cached_property
    def _suits_one_core(self) -> bool:
        """Convolutions over large images are faster in large batches, split among the cores."""
        is_small = self.view.height * self.view.width <= SMALL_PIXELS
        return self.device.type == "cpu" and (is_small or not convolutions(self.model))

    def _map(self, work: Callable[[T], R], batches: Iterable[T], images: int) -> Iterator[R]:
        if not self._suits_one_core:
            return map(work, batches)
        return map_batches(work, batches, images // self.batch_size)

    @torch.no_grad()
    def _forward(self, model: nn.Module, pixels: Tensor) -> Tensor:
        if not len(pixels):
            return self._joined([])
        with torch.autocast(self.device.type, enabled=False), fast_linear_layers(self.device):
            return halving(lambda part: model(self.normalize(part)), pixels)


def load(
    path: Path | str, device: str | torch.device = "auto", model: str | Factory | None = None
) -> Classifier:
    """The classifier of a finished run. It needs no network, and runs no code from the folder.

    A run with a network of your own needs its factory again as `model`.
    """
    run, target = Run(path), pick_device(device)
    run.require_finished()
    saved, weights = run.description, run.read(WEIGHTS, safetensors.torch.load_file)
    spec = saved["spec"]
    factory = factory_for(spec.name, model).get(spec.name)
    with torch.random.fork_rng(devices=[]):
        network = build_model(spec, factory).eval()
    shapes = [{key: t.shape for key, t in each.items()} for each in (network.state_dict(), weights)]
    if different := sorted(dict(shapes[0].items() ^ shapes[1].items())):
        cause = f"{run.path / WEIGHTS} is damaged"
        if factory:
            cause = "What the factory builds is not the network of this run"
        raise UsageError(f"{cause}: the weights differ in {some(different, 3)}.")
    network.load_state_dict(weights)
    pixels = saved["view"], saved["mean"], saved["std"]
    calibration = stored_calibration(saved)
    return Classifier(
        network.to(target), spec, saved["classes"], *pixels, run.path, target, *calibration
    )
