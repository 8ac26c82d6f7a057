"""A comparison on one A4 page."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from vessel_tumor.imaging.names import title_of
from vessel_tumor.imaging.pictures import PLANES
from vessel_tumor.reporting.findings import format_measure
from vessel_tumor.reporting.follow_up import tables
from vessel_tumor.reporting.follow_up.changes import MEASURES, Measure
from vessel_tumor.reporting.follow_up.comparison import Comparison
from vessel_tumor.reporting.follow_up.pictures import LinkedPictures
from vessel_tumor.reporting.sheet import BLANK, GAP, MARGIN, WARNING, WIDTH, Line, Sheet, paragraph

# In points.
PICTURE, PLOT = 146, 76
# The left edges of the table's columns.
COLUMNS = (0, 100, 192, 266, 356, 428)
MOST_PICTURES, MOST_ROWS = 4, 6


def write_follow_up_report(path: Path, comparison: Comparison, pictures: LinkedPictures) -> None:
    """Write the linked pictures, the plots, the changes and the warnings as a PDF."""
    sheet, count = Sheet(), len(comparison.visits)
    sheet.head(comparison.title, f"Changes over {count} visits. These are measures, not a judgement of response")
    _draw_pictures(sheet, count, pictures)
    sheet.legend(comparison.legend())
    sheet.top -= PLOT + GAP
    width = (WIDTH - 2 * MARGIN) / 2
    for index, measure in enumerate(MEASURES):
        _plot(
            sheet.axes(MARGIN + 28 + index * width, width - 40, PLOT), comparison, measure, pictures.lesions(MOST_ROWS)
        )
    sheet.top -= 2.5 * GAP
    headings = [tables.table_title(comparison), *tables.HEADINGS]
    for cells in (headings, *tables.table_rows(comparison, pictures.lesions(MOST_ROWS))):
        sheet.top -= 11
        for left, cell in zip(COLUMNS, cells, strict=False):
            sheet.text(MARGIN + left, cell, 7, weight="bold" if cells is headings else "normal")
    sheet.fill(partial(_lines, comparison), 7.5)
    sheet.save(path, comparison.title)


def _draw_pictures(sheet: Sheet, count: int, pictures: LinkedPictures) -> None:
    """Draw the first visit and the latest ones, in two rows: of two lesions, or of two planes of the only one."""
    visits = [0, *range(max(1, count - MOST_PICTURES + 1), count)]
    cuts = [(lesion, plane) for plane in PLANES.values() for lesion in pictures.lesions(2)][:2]
    step = min(PICTURE, (WIDTH - 2 * MARGIN) / len(visits))
    sheet.top -= GAP / 2
    for lesion, plane in cuts:
        sheet.top -= step + GAP
        for column, visit in enumerate(visits):
            pictures.draw(sheet.axes(MARGIN + column * step, step - 4, step - 4), lesion, visit, plane)


def _plot(axes: Axes, comparison: Comparison, measure: Measure, lesions: Sequence[int]) -> None:
    """Plot a measure against the dates or, without those, the visits' numbers."""
    days, lines = tables.plot_days(comparison), tables.plot_lines(comparison, measure, lesions)
    times = days or range(1, len(comparison.visits) + 1)
    for name, values in lines.items():
        axes.plot(times, values, "o-", color="black" if name == "All" else None, label=name, ms=3, lw=1)
    axes.set_title(tables.plot_title(comparison, measure), size=7.5, pad=3)
    axes.set_xticks(times, [f"{'Day' if days else 'Visit'} {time}" for time in times])
    axes.set_ylim(0, 1.3 * max(lines["All"]) or 1)
    axes.tick_params(labelsize=6.5)
    if len(lines) > 1:
        axes.legend(fontsize=5.5, ncols=len(lines), loc="upper left", frameon=False, columnspacing=0.6, handlelength=1)


def _lines(comparison: Comparison, size: float) -> Iterator[Line]:
    yield BLANK
    for warning in comparison.warnings:
        yield from paragraph(warning["text"], size, WARNING)
    for number, visit in enumerate(comparison.visits, 1):
        for notice in visit.findings.result.notices:
            yield from paragraph(f"Visit {number}: {notice['text']}", size, WARNING)
    for name, change in comparison.regions.items():
        new = [course.sizes[-1].ml for course in change.lesions if course.status() == "new"]
        if new and name != comparison.region:
            yield from paragraph(f"{title_of(name)}: {len(new)} new, the largest {format_measure(max(new))} ml.", size)
    for number, visit in enumerate(comparison.visits, 1):
        # A DICOM case's title has its own date.
        date = f", {visit.date}" if visit.date and str(visit.date) not in visit.findings.view.case.title else ""
        unchecked = ", checked by nobody" if visit.version else ""
        yield from paragraph(
            f"Visit {number}{date}: {visit.findings.view.case.title}, {visit.findings.origin}{unchecked}.", size
        )
    yield from paragraph(tables.ON_NOISE, size)
