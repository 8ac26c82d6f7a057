"""The findings on one A4 page."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from vessel_tumor import __version__
from vessel_tumor.imaging.names import titles
from vessel_tumor.imaging.pictures import (
    PLANES,
    colour_table,
    first_slices,
    projection_picture,
    slice_picture,
    states_directions,
)
from vessel_tumor.reporting.findings import RESEARCH_ONLY, Findings
from vessel_tumor.store.database import now

# In points, like every length here.
WIDTH, HEIGHT, MARGIN = 595, 842, 42
PICTURE, GAP = 165, 8
# It ships with matplotlib, so a report looks the same on every machine.
FONT = "DejaVu Sans"
# Of the font's size: a line's height, and the width of a character in wide text.
LEADING, CHARACTER = 1.45, 0.56
MARK_PLACES = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.95), (0.5, 0.04))
WARNING = "#a33000"
# A line's text, the value at its right, its weight and its colour.
Line = tuple[str, str, str, str]


def write_report(path: Path, findings: Findings) -> None:
    page = _Page()
    case_id = findings.view.case.id
    for line in textwrap.wrap(_legible(case_id), 44, max_lines=6):
        page.write((line, "", "bold", "black"), 12)
    made = f"{findings.task.description} · version {findings.result.model_version} · {now()[:16].replace('T', ' ')} UTC"
    page.write((made, "", "normal", "black"), 8)
    for sequence in _sequences(findings):
        page.pictures(findings, sequence)
    page.legend(findings.legend())
    size = 9.5
    room = page.top - MARGIN - 2 * GAP
    while len(list(_lines(findings, size))) * size * LEADING > room:
        size *= 0.95
    for one in _lines(findings, size):
        page.write(one, size)
    page.top = MARGIN + GAP
    page.write((RESEARCH_ONLY, f"vessel-tumor {__version__}", "normal", "black"), 8)
    page.figure.savefig(path, format="pdf", dpi=200, metadata={"Title": case_id})


def _sequences(findings: Findings) -> list[str]:
    """Return the mask's own sequence, and the one that shows the outermost region best."""
    outlining = [name for name in findings.task.needs_one_of if name in findings.aligned.volumes]
    return list(dict.fromkeys([findings.view.sequence, *outlining[:1]]))


def _legible(text: str) -> str:
    """Replace each letter that the font lacks by its number, so that no two cases look alike."""
    font = get_font(findfont(f"{FONT}:bold"))
    return "".join(
        one if one.isprintable() and font.get_char_index(ord(one)) else f"[U+{ord(one):04X}]" for one in text
    )


def _lines(findings: Findings, size: float) -> Iterator[Line]:
    def paragraph(text: str, colour: str = "black") -> Iterator[Line]:
        wrapped = textwrap.wrap(_legible(text), int((WIDTH - 2 * MARGIN) / (size * CHARACTER)))
        return ((line, "", "normal", colour) for line in wrapped)

    blank = ("", "", "normal", "black")
    for notice in findings.result.notices:
        yield from (*paragraph(notice["text"], WARNING), blank)
    for heading, rows in findings.tables().items():
        yield heading, "", "bold", "black"
        yield from (*((name, value, "normal", "black") for name, value in rows), blank)
    yield from paragraph(f"Made by a model from {titles(list(findings.result.inputs))}, and checked by nobody.")
    for note in findings.result.notes:
        yield from paragraph(note)


class _Page:
    """An A4 page that is filled from the top down."""

    def __init__(self) -> None:
        self.figure = Figure(figsize=(WIDTH / 72, HEIGHT / 72))
        self.top = float(HEIGHT - MARGIN)

    def _text(self, left: float, text: str, size: float, **style: str) -> None:
        self.figure.text(
            left / WIDTH, self.top / HEIGHT, text, {"size": size, "family": FONT, **style}, parse_math=False
        )

    def write(self, line: Line, size: float) -> None:
        text, value, weight, colour = line
        self.top -= size * LEADING
        self._text(MARGIN, text, size, weight=weight, color=colour)
        self._text(WIDTH - MARGIN, value, size, horizontalalignment="right")

    def legend(self, colours: dict[str, str]) -> None:
        """Draw the classes' colours and names, in as many rows as they need."""
        width = 30 + 8 * CHARACTER * max(map(len, colours))
        columns = max(1, int((WIDTH - 2 * MARGIN) // width))
        for index, (name, colour) in enumerate(colours.items()):
            if not index % columns:
                self.top -= 14
            left = MARGIN + index % columns * width
            self._text(left, "■", 10, color=colour)
            self._text(left + 13, name, 8)
        self.top -= GAP

    def pictures(self, findings: Findings, sequence: str) -> None:
        """Draw a row of the three planes of one sequence."""
        mask, grid, levels = findings.mask.voxels, findings.mask.grid, findings.levels(sequence)
        slices = first_slices(mask)
        self.top -= PICTURE + GAP
        for index, plane in enumerate(PLANES.values()):
            left = MARGIN + index * (PICTURE + GAP)
            axes = self.figure.add_axes((left / WIDTH, self.top / HEIGHT, PICTURE / WIDTH, PICTURE / HEIGHT))
            if findings.task.measures == "centrelines":
                picture, caption = projection_picture(levels, mask, colour_table(findings.task), plane), "projection"
            else:
                picture = slice_picture(levels, mask, colour_table(findings.task), plane, slices[plane.axis])
                caption = f"{titles([sequence])}, {slices[plane.axis] + 1}"
            width, height = plane.extent(grid)
            axes.imshow(picture, extent=(-width / 2, width / 2, -height / 2, height / 2))
            reach = max(width, height) / 2
            axes.set(xlim=(-reach, reach), ylim=(-reach, reach), xticks=[], yticks=[], facecolor="black")
            style = {"color": "white", "size": 7, "family": FONT, "va": "center", "transform": axes.transAxes}
            axes.text(0.02, 0.04, caption, style)
            if states_directions(findings.view.grid):
                for mark, place in zip(plane.marks, MARK_PLACES, strict=True):
                    axes.text(*place, mark, style, ha="center")
