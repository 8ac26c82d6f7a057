"""The findings on one A4 page."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vessel_tumor.imaging.names import titles
from vessel_tumor.imaging.pictures import (
    PLANES,
    colour_table,
    first_slices,
    projection_picture,
    slice_picture,
    states_directions,
)
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.reporting.sheet import BLANK, GAP, MARGIN, WARNING, Line, Sheet, draw_picture, paragraph

# In points.
PICTURE = 165


def write_report(path: Path, findings: Findings) -> None:
    """Write one mask's pictures, notices and measures as a PDF."""
    sheet, case = Sheet(), findings.view.case
    # The task's description names a disease, and under a patient's id that would read as a diagnosis.
    sheet.head(case.title, f"Measures of the {findings.origin}")
    for sequence in _sequences(findings):
        _draw_planes(sheet, findings, sequence)
    sheet.legend(findings.legend())
    sheet.fill(partial(_lines, findings), 9.5)
    sheet.save(path, case.title)


def _sequences(findings: Findings) -> list[str]:
    """Return the mask's own sequence, and the one that shows the outermost region best."""
    outlining = [name for name in findings.task.needs_one_of if name in findings.aligned.volumes]
    return list(dict.fromkeys([findings.view.sequence, *outlining[:1]]))


def _lines(findings: Findings, size: float) -> Iterator[Line]:
    for notice in findings.result.notices:
        yield from (*paragraph(notice["text"], size, WARNING), BLANK)
    for heading, rows in findings.tables().items():
        yield heading, "", "bold", "black"
        yield from (*((name, value, "normal", "black") for name, value in rows), BLANK)
    for remark in findings.remarks:
        yield from paragraph(remark, size)
    if (case := findings.view.case).title != case.id:
        yield from paragraph(f"Case {case.id}", size)


def _draw_planes(sheet: Sheet, findings: Findings, sequence: str) -> None:
    """Draw a row of the three planes of one sequence."""
    mask, grid, levels = findings.mask.voxels, findings.mask.grid, findings.levels(sequence)
    slices = first_slices(mask)
    sheet.top -= PICTURE + GAP
    for index, plane in enumerate(PLANES.values()):
        if findings.task.measures == "centrelines":
            picture, caption = projection_picture(levels, mask, colour_table(findings.task), plane), "projection"
        else:
            picture = slice_picture(levels, mask, colour_table(findings.task), plane, slices[plane.axis])
            caption = f"{titles([sequence])}, {slices[plane.axis] + 1}"
        axes = sheet.axes(MARGIN + index * (PICTURE + GAP), PICTURE, PICTURE)
        marks = plane.marks if states_directions(findings.view.grid) else ""
        draw_picture(axes, picture, plane.extent(grid), caption, marks)
