"""What all of lowkey's networks share."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class ModelSpec:
    """All that it takes to rebuild a network for its saved weights."""

    name: str
    classes: int
    channels: int = 3
    image_size: tuple[int, int] = (32, 32)
    feature_units: int = 0  # width of an extra linear layer before the classifier; 0 for none
    normalized_head: bool = False  # classify centred, unit-length features (pretrained backbones)
    pooled_blocks: tuple[int, ...] = ()  # of a transformer; the head also reads their patches


class Network(nn.Module):
    """A body that ends on a feature map, global pooling and a linear classifier.

    Its methods are timm's, so the rest of lowkey treats both kinds of model alike.
    """

    def __init__(
        self, body: nn.Module, width: int, spec: ModelSpec, pool: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.body = body
        self.pool = nn.AdaptiveAvgPool2d(1) if pool is None else pool
        self.neck = nn.Linear(width, spec.feature_units) if spec.feature_units else nn.Identity()
        self.classifier = nn.Linear(spec.feature_units or width, spec.classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        feature_map: Tensor = self.body(images)
        return feature_map

    def forward_head(self, feature_map: Tensor, pre_logits: bool = False) -> Tensor:
        features: Tensor = self.neck(self.pool(feature_map).flatten(1))
        return features if pre_logits else self.classifier(features)

    def get_classifier(self) -> nn.Module:
        return self.classifier
