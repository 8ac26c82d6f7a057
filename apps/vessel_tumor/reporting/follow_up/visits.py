"""One visit: its mask, by a person or a model, and its date."""

import datetime
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from vessel_tumor.errors import Refusal
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.store.models.versions import Version


@dataclass(frozen=True, eq=False)
class Visit:
    findings: Findings
    # The version that made the mask. None for a person's label.
    version: Version | None = None
    date: datetime.date | None = None


def parse_dates(stated: Sequence[str | datetime.date], count: int) -> Sequence[datetime.date | None]:
    """Return a date for each of `count` visits, or None for each if none is stated."""
    if not stated:
        return [None] * count
    with suppress(ValueError):
        if len(stated) == count:
            return [datetime.date.fromisoformat(str(one)) for one in stated]
    raise Refusal(f"Give one date for each of the {count} visits, such as 2026-03-31.")
