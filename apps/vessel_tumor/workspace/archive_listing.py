"""The series that an archive holds, each with its sequence as one instance's metadata shows it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pydicom import Dataset

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.sequences import identify
from vessel_tumor.imaging.names import UNKNOWN
from vessel_tumor.workspace.database import Database
from vessel_tumor.workspace.deleted import Deletions
from vessel_tumor.workspace.dicomweb import INSTANCE_UID, SERIES_UID, DicomWeb, Match, path_of, search_filter, value

STUDY_UID, MODALITY, NUMBER, DESCRIPTION = "0020000D", "00080060", "00200011", "0008103E"
INSTANCE_COUNT, SOP_CLASS = "00201209", "00080016"
FIELDS = {"includefield": [STUDY_UID, NUMBER, DESCRIPTION, INSTANCE_COUNT]}
MR_IMAGES = ("1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1", "1.2.840.10008.5.1.4.1.1.4.4")
SEG = "SEG"


class Entry(NamedTuple):
    uid: str
    study: str
    modality: str
    instances: int
    number: int | None
    description: str
    sequence: str
    unused: str | None


class ArchiveListing:
    """Kept in the index, so that other processes need not ask the archive, and no series is looked into twice."""

    def __init__(self, client: DicomWeb, database: Database) -> None:
        self._client, self._database, self._deletions = client, database, Deletions(database)

    def state(self) -> tuple[int, int]:
        """Changes whenever an entry does."""
        count, latest = self._database.read("SELECT count(*), max(id) FROM archive_series")[0]
        return count, latest or 0

    def studies(self) -> dict[str, list[Entry]]:
        studies = defaultdict(list)
        for entry in self._entries(""):
            studies[entry.study].append(entry)
        return studies

    def of_study(self, study: str) -> list[Entry]:
        return self._entries("WHERE study = ?", study)

    def study_of(self, uid: str) -> str | None:
        """For a study's or a series' UID."""
        return next((entry.study for entry in self._entries("WHERE ?1 IN (uid, study)", uid)), None)

    def _entries(self, condition: str, *values: str) -> list[Entry]:
        query = f"SELECT {', '.join(Entry._fields)} FROM archive_series {condition} ORDER BY uid"
        return [Entry(*row) for row in self._database.read(query, *values)]

    def search_all(self) -> dict[str, list[Match]]:
        """By study: the MR series and segmentations that the archive holds now."""
        studies = defaultdict(list)
        for match in self._client.search("series", FIELDS | search_filter()):
            studies[value(match, STUDY_UID)].append(match)
        for match in self._client.search("series", FIELDS | {"Modality": SEG}):
            if value(match, STUDY_UID) in studies:
                studies[value(match, STUDY_UID)].append(match)
        deleted = self._deletions.marks()
        return {uid: matches for uid, matches in studies.items() if uid and not deleted.has("uid", uid)}

    def search_study(self, study: str) -> list[Match]:
        matches = self._client.search("series", FIELDS | {"StudyInstanceUID": study})
        return [
            match for match in matches if value(match, STUDY_UID) == study and value(match, MODALITY) in ("MR", SEG)
        ]

    def find_study(self, uid: str) -> str | None:
        """Ask the archive for a series or a study that is too new to be listed."""
        for key, tag in (("SeriesInstanceUID", SERIES_UID), ("StudyInstanceUID", STUDY_UID)):
            for match in self._client.matches("qido", "series", FIELDS | {key: uid, "limit": 1}):
                if value(match, tag) == uid:
                    return str(value(match, STUDY_UID))
        return None

    def entries_of(self, study: str, matches: Iterable[Match], known: Collection[Entry]) -> dict[str, Entry]:
        """By UID. Only a series that is new, or has changed its size, is looked into."""
        by_uid = {entry.uid: entry for entry in known}
        entries = (self._entry(study, match, by_uid) for match in matches if value(match, SERIES_UID))
        return {entry.uid: entry for entry in entries}

    def record(self, study: str, entries: Iterable[Entry]) -> None:
        """Replace a study's entries."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM archive_series WHERE study = ?", (study,))
            if not self._deletions.has("uid", study):
                connection.executemany(
                    f"REPLACE INTO archive_series VALUES (NULL{', ?' * len(Entry._fields)})", entries
                )

    def _entry(self, study: str, match: Match, known: dict[str, Entry]) -> Entry:
        uid, modality = str(value(match, SERIES_UID)), str(value(match, MODALITY))
        instances = f"{path_of(study, uid)}/instances"
        count = int(value(match, INSTANCE_COUNT) or len(self._client.search(instances, {}, INSTANCE_UID)))
        if uid in known and known[uid].instances == count:
            return known[uid]
        number = str(value(match, NUMBER))
        sequence, unused = (UNKNOWN, None) if modality == SEG else self._identify(instances, count)
        description = str(value(match, DESCRIPTION) or "")
        return Entry(
            uid, study, modality, count, int(number) if number.isdecimal() else None, description, sequence, unused
        )

    def _identify(self, instances: str, count: int) -> tuple[str, str | None]:
        # From the middle, since a series may begin with a reference picture.
        some = self._client.matches("qido", instances, {"limit": 3, "offset": max(0, count // 2 - 1)})
        if not (images := [match for match in some if value(match, SOP_CLASS) in (*MR_IMAGES, None)]):
            return UNKNOWN, "It holds no MR images."
        sample = value(images[len(images) // 2], INSTANCE_UID)
        metadata = self._client.metadata(instances, str(sample))
        try:
            return identify(Dataset.from_json(metadata[0], lambda _: b""))
        # pydicom has many errors for odd values, and one series must not hide the others.
        except Exception as error:
            return UNKNOWN, str(error) if isinstance(
                error, Refusal
            ) else "The archive gives no readable metadata for it."
