"""A comparison's numbers as the PDF and the web page show them."""

from collections.abc import Iterator, Sequence

from vessel_tumor.imaging.names import title_of
from vessel_tumor.reporting.findings import format_measure
from vessel_tumor.reporting.follow_up.changes import MEASURES, Change, Course, Measure
from vessel_tumor.reporting.follow_up.comparison import Comparison

HEADINGS = ("Status", "Volume, ml", "Change (noise)", "Product, mm²", "Change (noise)")
AXES: dict[Measure, str] = {"ml": "volume, ml", "product_mm2": "product of diameters, mm²"}
ON_NOISE = (
    "The noise is what moving the head and resampling alone can change; a volume within it is called stable. "
    "Another reader or scanner adds more. The product is of the longest axial diameter and its perpendicular, "
    "which may cross necrosis or a cavity."
)


def table_title(comparison: Comparison) -> str:
    return f"Visit 1 to {len(comparison.visits)}"


def table_rows(comparison: Comparison, lesions: Sequence[int]) -> Iterator[list[str]]:
    """Yield a row for each region and, under the chosen region's, for the lesions of these indices."""
    for name, change in comparison.regions.items():
        new = sum(course.status() == "new" for course in change.lesions)
        yield _row(f"{title_of(name)}, all", change.total, [f"{new} new"] if new else [])
        if name != comparison.region:
            continue
        if len(comparison.visits) > 2:
            yield _row_from_smallest(change.total)
        for index in lesions if change.lesions else ():
            told = change.lesions[index].summary()
            remarks = [how for how in ("merged", "split") if told[how]]
            yield _row(f"· lesion {index + 1}", change.lesions[index], remarks)
        if (more := len(change.lesions) - len(lesions)) > 0:
            yield [f"· and {more} more, which the JSON file lists"]


def _row(name: str, course: Course, remarks: list[str]) -> list[str]:
    status = course.status() if any(size.ml for size in course.sizes) else "none marked"
    return [name, ", ".join([status, *remarks]), *_cells([course.change(measure) for measure in MEASURES])]


def _row_from_smallest(course: Course) -> list[str]:
    smallest = {measure: course.smallest_visit(measure) for measure in MEASURES}
    visits = " and ".join(f"visit {visit + 1}" for visit in dict.fromkeys(smallest.values()))
    changes = [course.change(measure, visit) for measure, visit in smallest.items()]
    return ["· from its smallest", f"at {visits}", *_cells(changes)]


def _cells(changes: Sequence[Change]) -> Iterator[str]:
    for change in changes:
        yield f"{format_measure(change.before)} → {format_measure(change.after)}"
        yield _relative(change)


def _relative(change: Change) -> str:
    if change.percent is None:
        return ""
    noise = 100 * change.noise / change.before
    digits = 0 if noise >= 10 else 1
    return f"{change.percent:+z.{digits}f}% (±{noise:.{digits}f}%)"


def plot_title(comparison: Comparison, measure: Measure) -> str:
    return f"{title_of(comparison.region)}: {AXES[measure]}"


def plot_days(comparison: Comparison) -> list[int] | None:
    """Return each visit's days from the first. None unless each has a date of its own."""
    dates = [visit.date for visit in comparison.visits if visit.date]
    return [(date - dates[0]).days for date in dates] if len({*dates}) == len(comparison.visits) else None


def plot_lines(comparison: Comparison, measure: Measure, lesions: Sequence[int]) -> dict[str, list[float]]:
    """Return the measure at each visit: of `All` and, by their numbers, of these lesions if they are several."""
    change = comparison.regions[comparison.region]
    courses = {"All": change.total} | {str(index + 1): change.lesions[index] for index in lesions if len(lesions) > 1}
    return {name: [getattr(size, measure) for size in course.sizes] for name, course in courses.items()}
