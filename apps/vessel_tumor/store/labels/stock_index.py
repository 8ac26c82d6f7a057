"""What a stock MONAI Label server recorded of a folder's scans and labels. Its index is only read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import read_channels, split_name
from vessel_tumor.imaging.legends import NOT_LABELS, Legend, slicer_legend
from vessel_tumor.store.cases.listing import Stamp, stamp_of
from vessel_tumor.store.labels.record import Info

STOCK_INDEX = "datastore_v2.json"


class StockRecord(BaseModel):
    ext: str = ""
    info: Info = {}

    @property
    def is_prediction(self) -> bool:
        """Newer Slicer modules also name a model, but send no result of one."""
        return "model" in self.info and "params" in self.info

    @property
    def legend(self) -> Legend | None:
        result = self.info["params"] if self.is_prediction else None
        if isinstance(result, dict) and isinstance(names := result.get("label_names"), dict):
            return [(name, [value]) for name, value in names.items() if name not in NOT_LABELS and type(value) is int]
        # It stores Slicer's voxel values as they come, and their names only here.
        return slicer_legend(self.info.get("label_info"))


class StockCase(BaseModel):
    image: StockRecord = StockRecord()
    labels: dict[str, StockRecord] = {}


class _Index(BaseModel):
    objects: dict[str, StockCase]


@lru_cache(maxsize=8)
def _parsed(index: Path, _stamp: Stamp) -> Mapping[str, StockCase] | None:
    try:
        # A score may be NaN, which no answer to a client could hold.
        return _Index.model_validate(json.loads(index.read_bytes(), parse_constant=lambda _: None)).objects
    except (OSError, ValueError, RecursionError):
        return None


def entries_in(folder: Path) -> Mapping[str, StockCase] | None:
    """Return the stock server's entries by its ids, which are files' stems. None if the index is damaged."""
    index = folder / STOCK_INDEX
    return _parsed(index, stamp) if (stamp := stamp_of(index)) else {}


def record_of(label: Path) -> StockRecord | None:
    if label.parent.parent.name != "labels":
        return None
    if (entries := entries_in(label.parents[2])) is None:
        raise Refusal(
            f"{STOCK_INDEX} is damaged, and may hold the names of {label.name}'s values. Restore it, or remove it "
            "if the labels have the usual numbering."
        )
    entry = entries.get(split_name(label.name)[0])
    return entry.labels.get(label.parent.name) if entry else None


def is_prediction(label: Path) -> bool:
    with suppress(Refusal):
        return bool((record := record_of(label)) and record.is_prediction)
    return False


def current_among(labels: list[Path]) -> list[Path]:
    """Return the files that the stock index names. A label saved again in another format leaves the old file behind."""
    with suppress(Refusal):
        if len(labels) > 1 and len({split_name(path.name)[0] for path in labels}) == 1:
            record = record_of(labels[0])
            return [path for path in labels if record and path.name == record.info.get("name")] or labels
    return labels


def values_corrected(edit: Path) -> dict[int, str]:
    """Return the values of the label that the Reviewer opened, since its edit's segments have lost their names."""
    entry = (entries_in(edit.parents[2]) or {}).get(stem := split_name(edit.name)[0])
    if entry and (final := entry.labels.get("final")) and split_name(final.ext)[1] == final.ext:
        with suppress(Refusal):
            header, voxels = read_channels(edit.parents[1] / "final" / f"{stem}{final.ext}")
            if not header.notes and not header.segments:
                return {values[0]: name for name, values in final.legend or () if np.any(voxels == values[0])}
    return {}
