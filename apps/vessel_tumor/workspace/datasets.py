"""The dataset.json of the Medical Segmentation Decathlon and of nnU-Net."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.labels import Legend
from vessel_tumor.imaging.names import UNKNOWN, sequence_named

FILE_NAME = "dataset.json"
STATE_THE_ORDER = (
    "Collections order their sequences differently, so state the order: in a dataset.json beside the scans, as "
    '{"channel_names": {"0": "FLAIR", "1": "T1", "2": "T1c", "3": "T2"}} with your own order, '
    "or for one request in the option `sequences`."
)


@dataclass(frozen=True)
class Dataset:
    channels: tuple[str, ...] = ()
    legend: Legend | None = None


def channel_order(names: Sequence[str]) -> tuple[str, ...]:
    order = tuple(sequence_named(name) for name in names)
    known = [sequence for sequence in order if sequence != UNKNOWN]
    if len(set(known)) < len(known) or (len(order) > 1 and not known):
        raise Refusal(f"The channel names {list(names)} do not tell the sequences apart. Use T1, T1c, T2, FLAIR, TOF.")
    return order


def read_dataset(path: Path) -> Dataset:
    try:
        content = json.loads(path.read_bytes())
        channels = content.get("channel_names") or content.get("modality") or {}
        names = channels if isinstance(channels, list) else [channels[str(index)] for index in range(len(channels))]
        return Dataset(channel_order(names), _legend(content.get("labels") or {}))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, Refusal) as error:
        raise Refusal(f"Cannot use {FILE_NAME}: {type(error).__name__}: {error}") from None


def _legend(labels: dict) -> Legend | None:
    legend = []
    for key, entry in labels.items():
        # The Decathlon maps value to name; nnU-Net 2 maps name to a value or to a region's values.
        name, values = (entry, key) if key.isdigit() else (key, entry)
        numbers = [int(value) for value in (values if isinstance(values, list) else [values])]
        if numbers != [0]:
            legend.append((str(name), numbers))
    return legend or None
