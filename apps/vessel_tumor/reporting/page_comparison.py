"""A comparison of visits for the web page."""

import json
from collections.abc import Sequence
from pathlib import Path

from vessel_tumor.reporting.findings import format_measure
from vessel_tumor.reporting.follow_up import tables
from vessel_tumor.reporting.follow_up.changes import MEASURES, Measure
from vessel_tumor.reporting.follow_up.comparison import Comparison, compare_visits
from vessel_tumor.reporting.follow_up.pictures import LinkedPictures
from vessel_tumor.reporting.follow_up.report import write_follow_up_report
from vessel_tumor.reporting.follow_up.visits import Visit
from vessel_tumor.reporting.page_layers import LAYERS
from vessel_tumor.reporting.page_result import Facts, download, file_stem

MOST_PLOTTED = 4


def write_page_comparison(folder: Path, visits: Sequence[Visit]) -> Facts:
    """Compare visits and write the pictures and the downloads. Return the facts that the page shows.

    They go by their dates or, unless all have one, in the order given.
    """
    if all(visit.date for visit in visits):
        visits = sorted(visits, key=lambda visit: str(visit.date))
    cases = [visit.findings.view.case for visit in visits]
    comparison = compare_visits(visits)
    summary, pictures = comparison.summary(), LinkedPictures(comparison)
    report, numbers = folder / "changes.pdf", folder / "changes.json"
    (folder / LAYERS).mkdir()
    pictures.write(folder / LAYERS / "linked.png")
    write_follow_up_report(report, comparison, pictures)
    numbers.write_text(json.dumps(summary, indent=1))
    stem = f"{file_stem(cases[0])}_to_{cases[-1].identity.date or cases[-1].id}"
    return summary | {
        "title": comparison.title,
        "told": [
            {"title": f"{case.title}: {visit.findings.origin}.", "remarks": visit.findings.remarks}
            for case, visit in zip(cases, visits, strict=True)
        ],
        "table": {
            "title": tables.table_title(comparison),
            "headings": ["", *tables.HEADINGS],
            "rows": [*tables.table_rows(comparison, range(len(summary["lesions"])))],
            "note": tables.ON_NOISE,
        },
        "plots": [_plot(comparison, measure, pictures.lesions(MOST_PLOTTED)) for measure in MEASURES],
        "shows_label": any(visit.version is None for visit in visits),
        "legend": comparison.legend(),
        "downloads": [download("Report (PDF)", report, f"{stem}.pdf"), download("JSON", numbers, f"{stem}.json")],
    }


def _plot(comparison: Comparison, measure: Measure, lesions: Sequence[int]) -> Facts:
    """Return what the page's chart takes. A point is its time, its value and its description."""
    days, lines = tables.plot_days(comparison), tables.plot_lines(comparison, measure, lesions)
    times = days or range(1, len(comparison.visits) + 1)

    def points(values: list[float]) -> list[tuple[int, float, str]]:
        return [(times[at], value, f"Visit {at + 1}: {format_measure(value)}") for at, value in enumerate(values)]

    return {
        "title": tables.plot_title(comparison, measure),
        "counted": "Days from visit 1" if days else "Visit",
        "lines": {name if name == "All" else f"Lesion {name}": points(values) for name, values in lines.items()},
        "range": {"highest": max(lines["All"]), "first": times[0]},
    }
