"""A finished run as one file that works without lowkey."""

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from lowkey.data.view import View
from lowkey.errors import UsageError, require_extra, unknown
from lowkey.files import replacing
from lowkey.models.custom import copy_of
from lowkey.runs.classifier import Classifier, linear_classifier

ONNX_MAX_BYTES = 2**31 - 2**24  # a protocol buffer's limit, less room for the graph


def export_model(classifier: Classifier, format: str, path: Path, *, force: bool = False) -> None:
    """Write `path` as "onnx" or "safetensors". Only `force` replaces a file that is there."""
    writers = {"onnx": _write_onnx, "safetensors": _write_safetensors}
    if format not in writers:
        raise unknown("format", format, writers)
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / f'exported.{format}'}.")
    if path.exists():
        is_export = path.stem == "exported" or path.suffix == ".onnx"
        if path.parent.samefile(classifier.path) and not is_export:
            raise UsageError(f"{path} may be part of the run itself. Choose another name.")
        if not force:
            raise UsageError(f"{path} already exists. Choose another name, or add --force.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.touch()  # fail now, not after a long export
            writers[format](classifier, scratch)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def _metadata(classifier: Classifier) -> dict[str, str]:
    """Both formats hold text only, so each value is JSON."""
    view, spec, licence = classifier.view, classifier.spec, None
    preprocessing = {**asdict(view), "mean": list(classifier.mean), "std": list(classifier.std)}
    # Code that knows only bicubic centre crops must fail, where it would make wrong pixels.
    if view != View(*view.shape, view.crop):
        preprocessing["crop_pct"] = preprocessing.pop("crop")
    if spec.normalized_head:  # so the backbone is a pretrained one
        from lowkey.models.pretrained import weights_licence

        licence = weights_licence(spec.name)
    # So must code that would leave out the shift.
    calibration = classifier.calibration
    if classifier.shift:
        calibration["temperature"] = {"divide": classifier.temperature, "add": classifier.shift}
    facts = {
        "classes": list(classifier.classes),
        "preprocessing": preprocessing,
        **calibration,
        "model": asdict(spec),
        "license": licence,
    }
    return {key: json.dumps(value) for key, value in facts.items()}


def _write_safetensors(classifier: Classifier, path: Path) -> None:
    state = classifier.model.state_dict()
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    path.write_bytes(safetensors.torch.save(weights, _metadata(classifier)))


class _PixelsToProbabilities(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model = copy_of(classifier.model).cpu()
        self.mean = nn.Buffer(255 * torch.tensor(classifier.mean))
        self.std = nn.Buffer(255 * torch.tensor(classifier.std))
        self.calibrated, self.familiar = classifier.calibrated, classifier.familiar
        read: list[Tensor] = []  # by the last layer; the exporter would copy a list attribute
        self.features: Callable[[], Tensor] = lambda: read.pop()
        if self.familiar and (layer := linear_classifier(self.model, len(classifier.classes))):
            layer.register_forward_pre_hook(lambda _, x: read.append(x[0]))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        probabilities = self.calibrated(self.model(images)).softmax(1)
        if self.familiar is None:
            return (probabilities,)
        return probabilities, self.familiar.unfamiliarity(self.features())


def _write_onnx(classifier: Classifier, path: Path) -> None:
    require_extra("onnxscript", "onnx")
    if sum(tensor.nbytes for tensor in classifier.model.state_dict().values()) > ONNX_MAX_BYTES:
        raise UsageError("One ONNX file holds at most 2 GB of weights. Use --format safetensors.")
    view = classifier.view
    # Two images, because the exporter takes a size of one for a constant.
    example = torch.zeros(2, view.height, view.width, view.channels, dtype=torch.uint8)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # they concern torch's own internals
            program = torch.onnx.export(
                _PixelsToProbabilities(classifier).eval(),
                (example,),
                input_names=["pixels"],
                output_names=["probabilities", *(["unfamiliarity"] if classifier.familiar else [])],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"torch cannot convert {classifier.spec.name} to ONNX "
            f"({type(error.__cause__ or error).__name__}). Use --format safetensors."
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props.update(_metadata(classifier))
    path.write_bytes(program.model_proto.SerializeToString())
