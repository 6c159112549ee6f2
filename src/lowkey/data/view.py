"""How any picture becomes a model's pixels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class View:
    """The largest centred box of this shape, its sides shrunk by `crop`, resized to this size."""

    height: int
    width: int
    channels: int
    crop: float = 1.0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def whole_pixels(self) -> int:
        """The most that is kept of an uncropped picture: 341×257 of a 4:3 photo, for 224×224."""
        return self.height * self.width * 7 // 4
