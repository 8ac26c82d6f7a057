"""Taking a stock MONAI Label server's metadata into the index. What was entered here stays."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import read_header, split_name
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.database import Database
from vessel_tumor.store.labels import stock_index
from vessel_tumor.store.labels.record import Info, LabelRecord, from_client, status_of
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.labels.tags import DRAFT

STOCK_MODEL = "stock"
LATEST_TIME = 2**33


def adopt_stock_metadata(database: Database, labels: LabelStore, cases: Collection[Case]) -> None:
    homes = {source.path.parent for case in cases if not case.study for source in case.sequences.values()}
    indexes = {home: entries for home in homes if (entries := stock_index.entries_in(home))}
    if not indexes:
        return
    with database.writing() as connection:
        described = dict(connection.execute("SELECT case_id, info FROM case_info"))
        for case in cases:
            info = own = json.loads(described.get(case.id, "{}"))
            for path in (source.path for source in case.sequences.values()):
                if entry := indexes.get(path.parent, {}).get(split_name(path.name)[0]):
                    info = entry.image.info | info
            if info != own:
                connection.execute("REPLACE INTO case_info VALUES (?, ?)", (case.id, json.dumps(info)))
        for row in list(_changed_records(labels, cases)):
            labels.records.put(connection, *row)


def _changed_records(labels: LabelStore, cases: Collection[Case]) -> Iterator[tuple[str, str, LabelRecord]]:
    known = labels.all_info()
    for tag in labels.tags():
        for case_id, (path, *_) in labels.find(cases, tag).items():
            with suppress(Refusal):
                own = known.get((case_id, tag), {})
                # A file with notes was written here, whatever the stock server has made of it since.
                if (info := _merged(own, path, tag)) != own and not read_header(path).notes:
                    yield case_id, tag, LabelRecord.from_json(info)


def _merged(own: Info, label: Path, tag: str) -> Info:
    if not (record := stock_index.record_of(label)):
        return own
    # Its names describe the stock file's values, and clients get the task's.
    theirs = {key: value for key, value in from_client(record.info).items() if key != "label_info"}
    seconds = ts if isinstance(ts := theirs.get("ts"), int | float) and 0 < ts < LATEST_TIME else 0
    theirs["saved_at"] = saved_at = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    if record.is_prediction or tag == DRAFT:
        theirs["model_version"] = STOCK_MODEL
    if status_of(theirs):
        theirs["reviewed_at"] = seconds
    if own.get("saved_at", saved_at) == saved_at:
        return theirs | own
    return theirs if saved_at > own["saved_at"] else own
