"""A comparison of visits for the web page."""

import json
from collections.abc import Sequence
from pathlib import Path

from vessel_tumor.imaging.names import title_of
from vessel_tumor.reporting.follow_up.comparison import compare_visits
from vessel_tumor.reporting.follow_up.pictures import LinkedPictures
from vessel_tumor.reporting.follow_up.report import write_follow_up_report
from vessel_tumor.reporting.follow_up.visits import Visit
from vessel_tumor.reporting.page_layers import LAYERS
from vessel_tumor.reporting.page_result import Facts, download, file_stem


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
        "region_titles": {name: title_of(name) for name in comparison.regions},
        "shows_label": any(visit.version is None for visit in visits),
        "legend": comparison.legend(),
        "downloads": [download("Report (PDF)", report, f"{stem}.pdf"), download("JSON", numbers, f"{stem}.json")],
    }
