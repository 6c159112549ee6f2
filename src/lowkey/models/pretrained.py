"""timm's networks as backbones, and their pretrained weights."""

import errno
import functools
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from timm.models import PretrainedCfg
from torch import Tensor, nn

from lowkey.console import note, warn
from lowkey.errors import InapplicableError, UsageError, unknown
from lowkey.models.network import ModelSpec

PHOTO_SIZE = 224
# Their position embeddings are resampled to any size. Other fixed sizes are those of windows.
_RESIZABLE = ("vision_transformer", "eva")
_FILE = "model.safetensors"
_PERMISSIVE = ("apache-2.0", "mit", "bsd-3-clause", "cc-by-4.0")


class PretrainedInput(NamedTuple):
    """What a model's published weights expect."""

    size: int  # their own, or PHOTO_SIZE if that is less and they can take it
    crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


class NormalizedHead(nn.Linear):
    """A linear classifier on features that are centred and then brought to one length.

    That length is the root of their number, as after a LayerNorm, so the weights have the size
    of the backbone's and one learning rate fine-tunes both.
    """

    centre: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes)
        self.register_buffer("centre", torch.zeros(features))
        self.length = features**0.5

    def directions(self, features: Tensor) -> Tensor:
        return F.normalize(features.float() - self.centre, dim=-1)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.length * self.directions(features))


class TimmNetwork(nn.Module):
    """A timm model without its classifier, and a head."""

    def __init__(self, backbone: Any, width: int, spec: ModelSpec) -> None:
        super().__init__()
        self.backbone = backbone
        self.final_width, self.spec = width, spec
        self.neck = nn.Linear(width, spec.feature_units) if spec.feature_units else nn.Identity()
        self.pool_blocks(spec.pooled_blocks)

    def pool_blocks(self, blocks: tuple[int, ...]) -> None:
        """Start a new head, which also reads the mean and the maximum of these blocks' patches.

        They keep the small marks and the textures that the final token has learned to ignore.
        """
        self.pooled_blocks, spec = blocks, self.spec
        head = NormalizedHead if spec.normalized_head else nn.Linear
        self.head = head(spec.feature_units or self.width_with(blocks), spec.classes)
        self.head.to(next(self.backbone.parameters()).device)

    def width_with(self, blocks: tuple[int, ...]) -> int:
        return self.final_width + sum(2 * int(self.backbone.embed_dim) for _ in blocks)

    def features_with(self, images: Tensor, blocks: tuple[int, ...]) -> Tensor:
        """The backbone's final features, followed by those pooled from `blocks`."""
        if blocks:
            final, patches = self.backbone.forward_intermediates(
                images, list(blocks), norm=True, output_fmt="NLC"
            )
        else:
            final, patches = self.backbone.forward_features(images), []
        pooled = [part for each in patches for part in (each.float().mean(1), each.amax(1))]
        return torch.cat([self.backbone.forward_head(final, pre_logits=True), *pooled], 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        if self.pooled_blocks:
            return self.features_with(images, self.pooled_blocks)
        feature_map: Tensor = self.backbone.forward_features(images)
        return feature_map

    def forward_head(self, feature_map: Tensor, pre_logits: bool = False) -> Tensor:
        features = feature_map
        if not self.pooled_blocks:
            features = self.neck(self.backbone.forward_head(feature_map, pre_logits=True))
        return features if pre_logits else self.head(features)

    def get_classifier(self) -> nn.Module:
        return self.head


def build_timm(spec: ModelSpec) -> TimmNetwork:
    """The network with random weights. Nothing is downloaded."""
    if spec.normalized_head and spec.feature_units:
        raise InapplicableError(
            "model.feature_units adds a layer that pretrained weights lack. "
            "Leave it out, or train from scratch with --set model.mode=scratch."
        )
    config = _config(spec.name)
    try:
        backbone = _create(spec, config).eval()
        with torch.no_grad():
            blank = torch.zeros(1, spec.channels, *spec.image_size)
            features = backbone.forward_head(backbone.forward_features(blank), pre_logits=True)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"{spec.name} cannot take images of {spec.image_size[0]}×{spec.image_size[1]} px "
            f"({error}). Try --image-size {config.input_size[-1]}."
        ) from error
    return TimmNetwork(backbone.train(), features.shape[1], spec)


def load_pretrained(model: nn.Module, spec: ModelSpec, weights: str = "") -> None:
    """Fill the backbone from the safetensors file `weights`, or else with the published weights."""
    config = _config(spec.name)
    note_licence(spec.name)
    path = Path(weights).expanduser() if weights else _published_weights(spec.name, config)
    try:
        state = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path} as a safetensors file: {error}") from error
    backbone = model.get_submodule("backbone")
    overlay: dict[str, Any] = {"custom_load": False}
    if weights:
        # When timm drops a classifier it also forgives missing weights, and leaves them random.
        # With the classifier already gone, it is strict.
        layers = config.classifier or ()
        heads = {name.split(".")[0] for name in ([layers] if isinstance(layers, str) else layers)}
        own = backbone.state_dict()
        state = {key: state[key] for key in state if key in own or key.split(".")[0] not in heads}
        overlay |= {"num_classes": 0, "label_offset": 0}
    if not state:  # timm would take that as the sign to download
        raise UsageError(f"{path} does not hold weights for {spec.name}.")
    overlay["state_dict"] = state
    try:
        # Only a model that timm builds gets its weights fitted to the image size and channels.
        with torch.random.fork_rng(devices=[]):
            donor = _create(spec, config, pretrained=True, pretrained_cfg_overlay=overlay)
    except (RuntimeError, KeyError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{path} does not hold weights for {spec.name} at {spec.image_size[0]} px: {cause}"
        ) from error
    backbone.load_state_dict(donor.state_dict())


def has_weights(name: str) -> bool:
    """Whether the published weights are cached, or Hugging Face offers them."""
    repository = _config(name).hf_hub_id or ""
    if not isinstance(huggingface_hub.try_to_load_from_cache(repository, _FILE), str):
        try:
            _ask_for(repository)
        except Exception:  # the client's network errors share no base class
            return False
    return True


def pretrained_input(name: str) -> PretrainedInput:
    config = _config(name)
    size = config.input_size[-1]
    if not config.fixed_input_size or _is_of(name, _RESIZABLE):
        size = min(size, max(PHOTO_SIZE, *(config.min_input_size or (0,))))
    return PretrainedInput(size, min(config.crop_pct, 1.0), config.mean, config.std)


def pretrained_interpolation(name: str) -> str:
    return _config(name).interpolation


def blocks_to_pool(model: nn.Module) -> tuple[int, ...]:
    """Those that end a transformer's second, third and last quarter. None for other networks."""
    backbone = model.get_submodule("backbone")
    if type(backbone) is not timm.models.VisionTransformer:
        return ()
    depth = len(backbone.blocks)
    return tuple(sorted({max(0, depth * quarter // 4 - 1) for quarter in (2, 3, 4)}))


def weights_licence(name: str) -> str | None:
    """As timm has it on record."""
    return _config(name).license


def note_licence(name: str) -> None:
    licence = weights_licence(name)
    if licence and licence not in _PERMISSIVE:
        forbids = "-nc" in licence or "noncommercial" in licence
        terms = "forbids commercial use" if forbids else "may limit how they are used"
        warn(
            "licence",
            f"The published weights of {name} are under the licence {licence!r}, which {terms}. "
            "A model that is trained from them contains them.",
        )


def download_advice(error: BaseException) -> str:
    """Why Hugging Face gave no file, and what to do about it."""
    if isinstance(error, GatedRepoError):
        return (
            "Their repository is gated: accept its terms on huggingface.co, then log in with "
            "`hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        advice = "try again later" if status == 429 or status >= 500 else "choose another model"
        return f"Hugging Face answered with status {status}: {advice}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"They cannot be saved ({error.strerror}): set HF_HOME to a folder that takes them"
    return f"There was no answer ({type(error).__name__}): connect to the network"


def _is_of(name: str, families: tuple[str, ...]) -> bool:
    return timm.models.is_model_in_modules(name.removeprefix("timm/"), families)


@functools.cache
def _config(name: str) -> PretrainedCfg:
    """Look a name up in timm's own registry, the only source: `hf-hub:` and paths are refused."""
    bare = name.removeprefix("timm/")
    known = [*timm.list_models(), *timm.list_models(include_tags=True)]
    if bare not in known:
        raise unknown("model", name, (f"timm/{each}" for each in known))
    return timm.models.get_pretrained_cfg(bare) or PretrainedCfg()


def _create(spec: ModelSpec, config: PretrainedCfg, **options: Any) -> Any:
    if config.fixed_input_size:
        height, width = spec.image_size
        options["img_size"] = height if height == width else (height, width)
    if _is_of(spec.name, ("resnet",)):  # in He et al. and Output Decay, every scale starts at one
        options["zero_init_last"] = False
    name = spec.name.removeprefix("timm/")
    return timm.create_model(name, num_classes=0, in_chans=spec.channels, **options)


def _ask_for(repository: str) -> None:
    """One request, where a download would retry a dead network for a long time."""
    huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, _FILE), timeout=10)


def _published_weights(name: str, config: PretrainedCfg) -> Path:
    """The file in Hugging Face's cache. The network is asked only if it is not there."""
    ways_on = (
        "name a safetensors file with --set model.weights=FILE; or train from random weights, "
        "which needs far more images, with --recipe small --image-size 64."
    )
    if not config.hf_hub_id:
        raise UsageError(f"timm publishes no weights for {name}. Choose another model; {ways_on}")
    repository, file = config.hf_hub_id, _FILE
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    note(f"Downloading the weights of {name}.")
    try:
        _ask_for(repository)
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # the client's network errors share no base class
        raise UsageError(
            f"The pretrained weights of {name} are not cached and could not be downloaded. "
            f"{download_advice(error)}; fetch "
            f"https://huggingface.co/{repository}/resolve/main/{file} elsewhere and {ways_on}"
        ) from error
