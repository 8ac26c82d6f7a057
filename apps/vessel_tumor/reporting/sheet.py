"""An A4 page of text and pictures, which every report is drawn on."""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from vessel_tumor import __version__
from vessel_tumor.reporting.findings import RESEARCH_ONLY
from vessel_tumor.store.database import now

# In points, like every length here.
WIDTH, HEIGHT, MARGIN, GAP = 595, 842, 42, 8
# It ships with matplotlib, so a report looks the same on every machine.
FONT = "DejaVu Sans"
# Of the font's size: a line's height, and the width of a character in wide text.
LEADING, CHARACTER = 1.45, 0.56
MARK_PLACES = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.95), (0.5, 0.04))
# The characters kept of a long title. Its end has the patient's ID and the dates, which a long name must not push out.
TITLE_START, TITLE_END = 96, 120
WARNING = "#a33000"
# A line's text, the value at its right, its weight and its colour.
Line = tuple[str, str, str, str]
BLANK: Line = ("", "", "normal", "black")


def legible(text: str) -> str:
    """Replace each letter that the font lacks by its number, so that no two cases look alike."""
    font = get_font(findfont(f"{FONT}:bold"))
    return "".join(
        one if one.isprintable() and font.get_char_index(ord(one)) else f"[U+{ord(one):04X}]" for one in text
    )


def paragraph(text: str, size: float, colour: str = "black") -> Iterator[Line]:
    """Break a text into lines of the page's width."""
    wrapped = textwrap.wrap(legible(text), int((WIDTH - 2 * MARGIN) / (size * CHARACTER)))
    return ((line, "", "normal", colour) for line in wrapped)


def draw_picture(axes: Axes, picture: np.ndarray, extent: tuple[float, float], caption: str, marks: str) -> None:
    """Draw a slice in its true proportions, with the letters of the directions in `marks`, if any."""
    width, height = extent
    axes.imshow(picture, extent=(-width / 2, width / 2, -height / 2, height / 2))
    reach = max(width, height) / 2
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), xticks=[], yticks=[], facecolor="black")
    style = {"color": "white", "size": 7, "family": FONT, "va": "center", "transform": axes.transAxes}
    axes.text(0.02, 0.04, caption, style)
    for mark, place in zip(marks, MARK_PLACES, strict=False):
        axes.text(*place, mark, style, ha="center")


class Sheet:
    """An A4 page that is filled from the top down."""

    def __init__(self) -> None:
        self.figure = Figure(figsize=(WIDTH / 72, HEIGHT / 72))
        self.top = float(HEIGHT - MARGIN)

    def text(self, left: float, text: str, size: float, **style: str) -> None:
        self.figure.text(
            left / WIDTH, self.top / HEIGHT, text, {"size": size, "family": FONT, **style}, parse_math=False
        )

    def write(self, line: Line, size: float) -> None:
        text, value, weight, colour = line
        self.top -= size * LEADING
        self.text(MARGIN, text, size, weight=weight, color=colour)
        self.text(WIDTH - MARGIN, value, size, horizontalalignment="right")

    def legend(self, colours: dict[str, str]) -> None:
        """Draw the classes' colours and names, in as many rows as they need."""
        width = 30 + 8 * CHARACTER * max(map(len, colours))
        columns = max(1, int((WIDTH - 2 * MARGIN) // width))
        for index, (name, colour) in enumerate(colours.items()):
            if not index % columns:
                self.top -= 14
            left = MARGIN + index % columns * width
            self.text(left, "■", 10, color=colour)
            self.text(left + 13, name, 8)
        self.top -= GAP

    def head(self, title: str, subtitle: str) -> None:
        """Write a title, and under it a subtitle with the time."""
        title = legible(title)
        if len(title) > TITLE_START + TITLE_END:
            title = f"{title[:TITLE_START]} […] {title[-TITLE_END:]}"
        for line in textwrap.wrap(title, 44, break_on_hyphens=False):
            self.write((line, "", "bold", "black"), 12)
        for one in paragraph(f"{subtitle} · {now()[:16].replace('T', ' ')} UTC", 8):
            self.write(one, 8)

    def axes(self, left: float, width: float, height: float) -> Axes:
        """Return a place to draw in, which stands on the present line."""
        return self.figure.add_axes((left / WIDTH, self.top / HEIGHT, width / WIDTH, height / HEIGHT))

    def fill(self, lines: Callable[[float], Iterator[Line]], size: float) -> None:
        """Write the lines for a font's size, which shrinks until they fit the rest of the page."""
        room = max(GAP, self.top - MARGIN - 2 * GAP)
        while len(list(lines(size))) * size * LEADING > room:
            size *= 0.95
        for one in lines(size):
            self.write(one, size)

    def save(self, path: Path, title: str) -> None:
        """Write the page as a PDF, with the footer that every report has."""
        self.top = MARGIN + GAP
        self.write((RESEARCH_ONLY, f"vessel-tumor {__version__}", "normal", "black"), 8)
        self.figure.savefig(path, format="pdf", dpi=200, metadata={"Title": title})
