"""Every setting of a run. Recipes, flags and `--set` all end here."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NewType


@dataclass(frozen=True)
class Range:
    low: float
    high: float = float("inf")


MOST = 10**9  # of anything counted
Count = Annotated[int, Range(0, MOST)]
Amount = Annotated[float, Range(0)]
Mode = Literal["scratch", "head", "finetune"]
Side = Annotated[int, Range(0, 2048)]
Sides = NewType("Sides", str)  # "HxW"
Share = Annotated[float, Range(0, 1)]


@dataclass(frozen=True)
class DataConfig:
    source: str = ""  # a name or an absolute path; empty for data handed over in memory
    image_size: Side | Sides = 0  # 0: small images as they are
    # The recipes change the next four. The defaults are what runs without these keys had.
    crop_mode: Literal["whole", "center", "squash", "border"] = "center"  # all but one are timm's
    levels: Literal["fitted", "by-type"] = "by-type"  # of images with more than 8 bits
    groups: Literal["related", "identical"] = "identical"  # which images no split separates
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    validation: Amount = 0.1  # held out where the data has no `val`: a share, or from 1 a count
    per_class: Count = 0  # images trained on; 0 for all
    label_noise: str = "off"
    corrections: str = ""  # a CSV of a reviewer's decisions
    path_column: str = ""
    label_column: str = ""
    group_column: str = ""

    @property
    def columns(self) -> dict[str, str]:
        """As `open_source` takes them."""
        return {key: value for key, value in vars(self).items() if key.endswith("_column")}

    @property
    def sides(self) -> tuple[int, int]:
        """The height and the width."""
        height, _, width = str(self.image_size).partition("x")
        return int(height), int(width or height)


@dataclass(frozen=True)
class ModelConfig:
    name: str = "resnet20"
    # "head" fits a classifier on frozen pretrained features; "finetune" then trains every weight.
    mode: Mode = "scratch"
    weights: str = ""  # a local safetensors file, in place of the download
    init: str = ""  # a finished run, whose weights this one starts from
    feature_units: Annotated[int, Range(0, 65_536)] = 0
    # With "tune", a pretrained transformer's head also reads its patches, if that scores better.
    features: Literal["final", "tune"] = "final"


@dataclass(frozen=True)
class TrainConfig:
    epochs: Annotated[int, Range(1, MOST)] = 20
    batch_size: Annotated[int, Range(2, MOST)] = 128
    seed: Annotated[int, Range(0)] = 0
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "float32"
    # On CUDA, "captured" replays graphs, and "compiled" runs lowkey's own kernels in them.
    step: Literal["auto", "eager", "captured", "compiled"] = "auto"
    select: Literal["last", "best"] = "last"  # "best" is by validation accuracy
    track_test: bool = False  # score the test split every epoch, for the record only
    tensorboard: bool = False
    checkpoint_seconds: Amount = 60


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["sgd", "muon", "adamw"] = "sgd"
    learning_rate: Annotated[float, Range(0, 1e30)] = 0.1  # more would overflow float32
    momentum: Share = 0.9
    weight_decay: Amount | Literal["tune"] = 5e-4
    schedule: Literal["one-cycle", "step"] = "one-cycle"
    warmup: Share = 0.25  # of training, for "one-cycle"
    milestones: tuple[Share, ...] = (0.5, 0.75)  # shares of training, for "step"
    gamma: Share = 0.1


@dataclass(frozen=True)
class AugmentConfig:
    crop: Literal["off", "padded", "resized"] = "padded"
    padding: Count = 4
    min_area: Share = 0.08  # for "resized"
    flip: Literal["off", "random", "alternate", "auto"] = "random"  # "auto" alternates, if safe
    vertical_flip: bool = False
    quarter_turns: bool = False
    policy: Literal["off", "autoaugment", "fast-autoaugment"] = "off"
    color_jitter: Share = 0.0
    lighting: Amount = 0.0
    cutout: Count = 0  # the hole's side
    mixup: Amount = 0.0  # alpha of Beta(alpha, alpha)


@dataclass(frozen=True)
class LossConfig:
    output_decay: Amount | Literal["auto", "off", "tune"] = "auto"
    penalty: Literal["l2", "l1", "kl"] = "l2"
    level: float | Literal["batch-mean", "epoch-mean"] = 1e-3
    schedule: Literal["constant", "linear-up", "linear-down", "warm-up"] = "constant"
    label_smoothing: Share = 0.0
    confidence_penalty: Amount = 0.0
    resist_noise: bool = False  # acts only where the labels show noise


@dataclass(frozen=True)
class DepthConfig:
    schedule: str = "off"
    scaling: Literal["auto", "train", "eval"] = "auto"
    mode: Literal["batch", "sample"] = "batch"
    progress: Literal["step", "epoch"] = "step"  # how often the schedule advances


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    depth: DepthConfig = field(default_factory=DepthConfig)
