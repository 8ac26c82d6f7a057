"""A user's table of cases, with the group and the fold of each."""

import csv
from dataclasses import dataclass
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.store.cases.catalog import Catalog

LARGEST_BYTES = 10_000_000


@dataclass(frozen=True)
class CaseTable:
    # Both by case id.
    groups: dict[str, str]
    folds: dict[str, str]


def read_case_table(path: Path, catalog: Catalog) -> CaseTable:
    if path.stat().st_size > LARGEST_BYTES:
        raise Refusal(f"{path.name} is larger than {LARGEST_BYTES:,} bytes.")
    try:
        lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        separator = max(",;\t", key="".join(lines[:1]).count)
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    except (UnicodeDecodeError, csv.Error):
        raise Refusal(f"{path.name} is not a table in UTF-8. Save it as CSV UTF-8.") from None
    heading = [name.casefold() for name in rows[0]] if rows else []
    if "case" not in heading or not {"group", "fold"} & set(heading):
        raise Refusal(f"The first row of {path.name} must name the column case, and group or fold.")
    table = CaseTable({}, {})
    for cells in (dict(zip(heading, row, strict=False)) for row in rows[1:] if any(row)):
        try:
            case_id = catalog.view(cells.get("case", "")).case.id
        except Refusal as refusal:
            raise Refusal(f"{path.name}: {refusal}") from None
        for column, values in (("group", table.groups), ("fold", table.folds)):
            if (value := cells.get(column)) and values.setdefault(case_id, value) != value:
                raise Refusal(f"{path.name} gives {case_id} more than one {column}.")
    return table
