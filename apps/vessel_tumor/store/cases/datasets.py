"""The dataset.json of the Medical Segmentation Decathlon and of nnU-Net."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.legends import Legend
from vessel_tumor.imaging.names import UNKNOWN, Spellings, find_spelling, sequence_named

FILE_NAME = "dataset.json"
MOST_BYTES = 1 << 23
MOST_NAMES = 1000
STATE_THE_ORDER = (
    "Collections order their sequences differently, so state the order: in a dataset.json beside the scans, as "
    '{"channel_names": {"0": "FLAIR", "1": "T1", "2": "T1c", "3": "T2"}} with your own order, '
    "or for one request in the option `sequences`."
)
_WHOLE_NUMBERS = TypeAdapter(Annotated[list[int], Field(max_length=MOST_NAMES)])


@dataclass(frozen=True)
class DatasetDescription:
    channels: tuple[str, ...] = ()
    legend: Legend | None = None


def channel_order(names: Sequence[str], spellings: Spellings = ()) -> tuple[str, ...]:
    order = tuple(found[1] if (found := find_spelling(name, spellings)) else sequence_named(name) for name in names)
    known = [sequence for sequence in order if sequence != UNKNOWN]
    if len(set(known)) < len(known) or (len(order) > 1 and not known):
        listed = reprlib.repr(list(names))
        raise Refusal(f"The channel names {listed} do not tell the sequences apart. Use T1, T1c, T2, FLAIR, TOF.")
    return order


def read_dataset(path: Path, spellings: Spellings = ()) -> DatasetDescription:
    try:
        if not path.is_file() or path.stat().st_size > MOST_BYTES:
            raise Refusal(f"it is not a file of up to {MOST_BYTES:,} bytes.")
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(content, dict):
            raise Refusal("it is not a JSON object.")
        return DatasetDescription(channel_order(_channels(content), spellings), _legend(content.get("labels") or {}))
    except (OSError, Refusal) as error:
        raise Refusal(f"Cannot use {FILE_NAME}: {getattr(error, 'strerror', error)}") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"Cannot use {FILE_NAME}: it is not valid JSON ({error}).") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    for key, value in pairs:
        if entries[key] is not value and entries[key] != value:
            raise Refusal(f"it gives {reprlib.repr(key)} twice, with different values.")
    return entries


def _channels(content: dict[str, Any]) -> list[str]:
    names = content.get("channel_names") or content.get("modality") or []
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or len(names) > MOST_NAMES or not all(isinstance(name, str) for name in names):
        raise Refusal('its channels must be numbered from 0 and named, as in {"0": "FLAIR", "1": "T1"}.')
    return names


def _legend(labels: Any) -> Legend | None:
    malformed = Refusal('its labels must pair names with whole numbers, as in {"background": 0, "edema": 1}.')
    if not isinstance(labels, dict) or len(labels) > MOST_NAMES:
        raise malformed
    legend = []
    for key, entry in labels.items():
        # The Decathlon maps value to name; nnU-Net 2 maps name to a value or to a region's values.
        name, values = (entry, key) if key.isdigit() else (key, entry)
        try:
            numbers = _WHOLE_NUMBERS.validate_python(values if isinstance(values, list) else [values])
        except ValidationError:
            raise malformed from None
        if numbers != [0]:
            legend.append((str(name), numbers))
    return legend or None
