"""A comparison on one A4 page."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from vessel_tumor.imaging.names import title_of
from vessel_tumor.imaging.pictures import PLANES
from vessel_tumor.reporting.findings import format_measure
from vessel_tumor.reporting.follow_up.changes import Change, Course, Measure
from vessel_tumor.reporting.follow_up.comparison import Comparison
from vessel_tumor.reporting.follow_up.pictures import LinkedPictures
from vessel_tumor.reporting.sheet import BLANK, GAP, MARGIN, WARNING, WIDTH, Line, Sheet, paragraph

# In points.
PICTURE, PLOT = 146, 76
# The left edges of the table's columns.
COLUMNS = (0, 100, 192, 266, 356, 428)
MOST_PICTURES, MOST_ROWS = 4, 6
AXES: dict[Measure, str] = {"ml": "Volume, ml", "product_mm2": "Product of diameters, mm²"}


def write_follow_up_report(path: Path, comparison: Comparison, pictures: LinkedPictures) -> None:
    """Write the linked pictures, the plots, the changes and the warnings as a PDF."""
    sheet, count = Sheet(), len(comparison.visits)
    sheet.head(comparison.title, f"Changes over {count} visits. These are measures, not a judgement of response")
    _draw_pictures(sheet, count, pictures)
    sheet.legend(comparison.legend())
    sheet.top -= PLOT + GAP
    width = (WIDTH - 2 * MARGIN) / 2
    for index, measure in enumerate(AXES):
        _plot(
            sheet.axes(MARGIN + 28 + index * width, width - 40, PLOT), comparison, measure, pictures.lesions(MOST_ROWS)
        )
    sheet.top -= 2.5 * GAP
    for weight, cells in _table(comparison, pictures.lesions(MOST_ROWS)):
        sheet.top -= 11
        for left, cell in zip(COLUMNS, cells, strict=False):
            sheet.text(MARGIN + left, cell, 7, weight=weight)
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
    change, dates = comparison.regions[comparison.region], [visit.date for visit in comparison.visits if visit.date]
    times, names = [*range(len(comparison.visits))], [f"Visit {index + 1}" for index in range(len(comparison.visits))]
    if len({*dates}) == len(times):
        times = [(date - dates[0]).days for date in dates]
        names = [f"Day {day}" for day in times]
    courses = {"All": change.total} | {str(index + 1): change.lesions[index] for index in lesions if len(lesions) > 1}
    for name, course in courses.items():
        colour = "black" if course is change.total else None
        axes.plot(times, [getattr(size, measure) for size in course.sizes], "o-", color=colour, label=name, ms=3, lw=1)
    axes.set_title(f"{title_of(comparison.region)}: {AXES[measure].lower()}", size=7.5, pad=3)
    axes.set_xticks(times, names)
    axes.set_ylim(0, 1.3 * max(getattr(size, measure) for size in change.total.sizes) or 1)
    axes.tick_params(labelsize=6.5)
    if len(courses) > 1:
        axes.legend(
            fontsize=5.5, ncols=len(courses), loc="upper left", frameon=False, columnspacing=0.6, handlelength=1
        )


def _table(comparison: Comparison, lesions: Sequence[int]) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the rows, each with its weight."""
    yield (
        "bold",
        (
            f"Visit 1 to {len(comparison.visits)}",
            "Status",
            "Volume, ml",
            "Change (noise)",
            "Product, mm²",
            "Change (noise)",
        ),
    )
    for name, change in comparison.regions.items():
        yield "normal", _row(f"{title_of(name)}, all", change.total, "")
        if name == comparison.region:
            for index in lesions if change.lesions else ():
                told = change.lesions[index].summary()
                how = "".join(f", {word}" for word in ("merged", "split") if told[word])
                yield "normal", _row(f"    Lesion {index + 1}", change.lesions[index], how)
            if (more := len(change.lesions) - len(lesions)) > 0:
                yield "normal", (f"    and {more} more, which the JSON file lists",)


def _row(name: str, course: Course, how: str) -> list[str]:
    cells = [name, course.status() + how if any(size.ml for size in course.sizes) else "none marked"]
    for measure in AXES:
        change = course.change(measure)
        cells += [f"{_number(change.before)} → {_number(change.after)}", _relative(change)]
    return cells


def _number(value: float) -> str:
    return format_measure(value) if value else "0"


def _relative(change: Change) -> str:
    if change.percent is None:
        return ""
    noise = 100 * change.noise / change.before
    digits = 0 if noise >= 10 else 1
    return f"{change.percent:+z.{digits}f}% (±{noise:.{digits}f}%)"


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
    if len(comparison.visits) > 2:
        smallest = comparison.regions[comparison.region].total.summary()["from_smallest"]
        for words, one in zip(AXES.values(), smallest.values(), strict=True):
            span = f"{_number(one['before'])} → {_number(one['after'])}"
            relative = _relative(Change(one["before"], one["after"], one["noise"]))
            yield from paragraph(f"{words}, from its smallest at visit {one['visit']}: {span} {relative}", size)
    for number, visit in enumerate(comparison.visits, 1):
        # A DICOM case's title has its own date.
        date = f", {visit.date}" if visit.date and str(visit.date) not in visit.findings.view.case.title else ""
        unchecked = ", checked by nobody" if visit.version else ""
        yield from paragraph(
            f"Visit {number}{date}: {visit.findings.view.case.title}, {visit.findings.origin}{unchecked}.", size
        )
    yield from paragraph(
        "The noise is what moving the head and resampling alone can change; a volume within it is called stable. "
        "Another reader or scanner adds more. The product is of the longest axial diameter and its perpendicular, "
        "which may cross necrosis or a cavity.",
        size,
    )
