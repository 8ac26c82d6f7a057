"""A folder's results as one table, a row for each case's mask and for its label."""

import csv
import itertools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from vessel_tumor.reporting.written_files import LEDGER, is_as_written, replacing_with_digest
from vessel_tumor.tasks import Task

# Excel takes a file without a byte order mark for the system's code page.
ENCODING = "utf-8-sig"
DIAMETERS = ("longest_mm", "axial_mm", "perpendicular_mm")
FAILED = "failed"


def write_table(
    folder: Path, task: Task, status: str, reports: Collection[dict[str, Any]], failures: Mapping[str, str]
) -> Path:
    """Write the measures as a CSV file, and return its path. `status` is "segmented" or "measured".

    Earlier runs' rows stay, but for those of these cases with this status. A table that someone has edited stays as
    it is.
    """
    rows = [_row(report) | {"status": status} for report in reports]
    rows += [{"case": name, "status": FAILED, "reason": why} for name, why in failures.items()]
    rows = [{column: _escape_formula(value) for column, value in row.items()} for row in rows]
    (folder / LEDGER).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LEDGER / "table.lock"):
        suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
        paths = (folder / f"{task.name}-measures{suffix}.csv" for suffix in suffixes)
        path = next(path for path in paths if not path.exists() or is_as_written(path))
        if path.exists():
            with path.open(encoding=ENCODING, newline="") as file:
                outdated = {(row["case"], status) for row in rows}
                earlier = [row for row in csv.DictReader(file) if row["status"] != FAILED]
            rows = [*(row for row in earlier if (row["case"], row["status"]) not in outdated), *rows]
        with (
            replacing_with_digest(path) as partial,
            partial.open("w", encoding=ENCODING, errors="replace", newline="") as file,
        ):
            # Quoted, a semicolon starts no cell where that is the separator.
            table = csv.DictWriter(file, _columns(task), extrasaction="ignore", quoting=csv.QUOTE_ALL)
            table.writeheader()
            table.writerows(rows)
    return path


def _columns(task: Task) -> list[str]:
    volumes = [f"{name}_ml" for name in dict.fromkeys((*task.regions, *task.labels))]
    sizes = [f"{region}_{name}" for region in task.regions for name in ("lesions", *DIAMETERS)]
    about = ["model_version", "uncertainty", "sequences", "notices", "notes", "file"]
    measures = ["length_mm"] if task.measures == "centrelines" else sizes
    return ["case", "status", "reason", *volumes, *measures, *about]


def _row(report: dict[str, Any]) -> dict[str, Any]:
    row = report | {f"{name}_ml": volume for name, volume in report["volumes_ml"].items()}
    for region, lesions in report.get("lesions", {}).items():
        if lesions:
            row[f"{region}_lesions"] = lesions["count"]
            row |= {f"{region}_{name}": one[name] for one in lesions["largest"][:1] for name in DIAMETERS}
    return row | {
        "sequences": " ".join(report["sequences"]),
        "notices": " ".join(notice["text"] for notice in report["notices"]),
        "notes": " ".join(report["notes"]),
        "file": Path(report["output"]).name,
    }


def _escape_formula(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
