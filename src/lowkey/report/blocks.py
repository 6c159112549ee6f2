"""What a page is made of. Every string here is plain text, which the template escapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    name: str  # of its file, when saved
    title: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Thumbnail:
    jpeg: str  # base64
    name: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Gallery:
    title: str
    note: str
    thumbnails: Sequence[Thumbnail]
    folded: bool = False


@dataclass(frozen=True)
class LeftOut:
    title: str
    reason: str


Block = Chart | Table | Gallery | LeftOut


@dataclass(frozen=True)
class Finding:
    """One of the answers that a page opens with."""

    question: str
    sentences: Sequence[str]
    figure: str = ""
    unit: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    findings: Sequence[Finding]
    sections: dict[str, list[Block]]
    caveat: str = ""  # heads the page, and goes with every saved figure
