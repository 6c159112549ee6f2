"""How any picture becomes a model's pixels."""

from dataclasses import dataclass

from PIL import ImageColor


@dataclass(frozen=True)
class View:
    """A centred box of the picture, its sides shrunk by `crop`, resized to this size.

    The crop modes are timm's. The box is, for "center", the largest of this shape in the picture;
    for "squash", the picture itself; and for "border", the smallest of this shape around it.
    """

    height: int
    width: int
    channels: int
    crop: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    border: str = "#000000"  # the colour of what the box holds beyond the picture
    levels: tuple[float, float] | None = None  # black and white, for more than 8 bits; else by type
    background: str = "#ffffff"  # behind what is transparent

    def __post_init__(self) -> None:
        if self.crop_mode not in ("center", "squash", "border"):
            raise ValueError(f"there is no crop mode {self.crop_mode!r}")
        if self.interpolation not in ("bicubic", "bilinear"):
            raise ValueError(f"there is no interpolation {self.interpolation!r}")
        if self.levels and not self.levels[0] < self.levels[1]:
            raise ValueError("the levels must rise")
        ImageColor.getrgb(self.border)
        ImageColor.getrgb(self.background)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def whole_pixels(self) -> int:
        """The most that is kept of an uncropped picture: 341×257 of a 4:3 photo, for 224×224."""
        return self.height * self.width * 7 // 4
