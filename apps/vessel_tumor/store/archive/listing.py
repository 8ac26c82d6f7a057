"""The series that an archive holds, each with its sequence as its metadata shows it."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.metadata import dataset_of, may_have_usable_siblings
from vessel_tumor.imaging.dicom.sequences import identify
from vessel_tumor.imaging.names import UNKNOWN
from vessel_tumor.store.archive.dicomweb import (
    INSTANCE_UID,
    SERIES_UID,
    DicomWeb,
    Match,
    path_of,
    search_filter,
    value,
    whole,
)
from vessel_tumor.store.cases import identity
from vessel_tumor.store.cases.deleted import Deletions
from vessel_tumor.store.database import Database

STUDY_UID, MODALITY, NUMBER, DESCRIPTION = "0020000D", "00080060", "00200011", "0008103E"
INSTANCE_COUNT, SOP_CLASS = "00201209", "00080016"
FIELDS = {"includefield": [STUDY_UID, NUMBER, DESCRIPTION, INSTANCE_COUNT]}
MR_IMAGES = ("1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1", "1.2.840.10008.5.1.4.1.1.4.4")
SEG = "SEG"
UNREADABLE = "The archive gives no readable metadata for it."
# A scanner may write each echo as one multi-frame file, so a series this short is read whole.
FEW_INSTANCES = 8
# Where an archive gives no instance counts, counting takes a search for each series.
RECOUNT_SECONDS = 600
RECOUNTS_PER_ROUND = 5


class ListedSeries(NamedTuple):
    uid: str
    study: str
    modality: str
    instances: int
    number: int | None
    description: str
    sequence: str
    unused: str | None


def identity_in(match: Match) -> identity.Identity:
    """Return the patient and the date that a search's match states."""
    fields = (value(match, tag) for tag in identity.FIELDS.values())
    # A name comes as an object, with an entry for each script.
    return identity.Identity(
        *("=".join(map(str, one.values())) if isinstance(one, dict) else str(one or "") for one in fields)
    )


class ArchiveListing:
    """Kept in the index, so that other processes need not ask the archive, and no series is looked into twice."""

    def __init__(self, client: DicomWeb, database: Database) -> None:
        self._client, self._database, self._deletions = client, database, Deletions(database)
        # By study: when its series were last counted.
        self._counted: dict[str, float] = {}

    def state(self) -> tuple[int, int]:
        """Changes whenever an entry does."""
        count, latest = self._database.read("SELECT count(*), max(id) FROM archive_series")[0]
        return count, latest or 0

    def studies(self) -> dict[str, list[ListedSeries]]:
        studies = defaultdict(list)
        for entry in self._entries(""):
            studies[entry.study].append(entry)
        return studies

    def of_study(self, study: str) -> list[ListedSeries]:
        return self._entries("WHERE study = ?", study)

    def study_of(self, uid: str) -> str | None:
        """Return the study's UID, for its own or a series' UID."""
        return next((entry.study for entry in self._entries("WHERE ?1 IN (uid, study)", uid)), None)

    def _entries(self, condition: str, *values: str) -> list[ListedSeries]:
        query = f"SELECT {', '.join(ListedSeries._fields)} FROM archive_series {condition} ORDER BY uid"
        return [ListedSeries(*row) for row in self._database.read(query, *values)]

    def search_all(self) -> dict[str, list[Match]]:
        """Return, by study, the MR series and segmentations that the archive holds now."""
        studies = defaultdict(list)
        for match in self._client.search("series", FIELDS | search_filter()):
            studies[value(match, STUDY_UID)].append(match)
        for match in self._client.search("series", FIELDS | {"Modality": SEG}):
            if value(match, STUDY_UID) in studies:
                studies[value(match, STUDY_UID)].append(match)
        deleted = self._deletions.marks()
        return {uid: matches for uid, matches in studies.items() if uid and not deleted.has("uid", uid)}

    def search_study(self, study: str) -> list[Match]:
        fields = [*FIELDS["includefield"], *identity.FIELDS.values()]
        matches = self._client.search("series", {"includefield": fields, "StudyInstanceUID": study})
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

    def due_for_counting(self, studies: Iterable[str]) -> set[str]:
        """Returns the few studies whose series have gone uncounted for longest, if that is long."""
        recently = time.monotonic() - RECOUNT_SECONDS
        counted = sorted((self._counted.get(study, -math.inf), study) for study in studies)
        return {study for at, study in counted[:RECOUNTS_PER_ROUND] if at <= recently}

    def entries_of(
        self, study: str, matches: Iterable[Match], known: Collection[ListedSeries], *, recount: bool
    ) -> dict[str, ListedSeries]:
        """Returns the entries by UID. Only a series that is new, or has changed its size, is looked into.

        A size that the archive does not state is taken to be as before, unless the study has gained a series or
        `recount` is set.
        """
        earlier = {entry.uid: entry for entry in known}
        listed = {str(uid): match for match in matches if (uid := value(match, SERIES_UID))}
        recount = recount or not listed.keys() <= earlier.keys()
        if recount:
            self._counted[study] = time.monotonic()
        entries = {}
        for uid, match in listed.items():
            count = whole(match, INSTANCE_COUNT) or (self._count(study, uid) if recount else earlier[uid].instances)
            unchanged = uid in earlier and earlier[uid].instances == count
            entries[uid] = earlier[uid] if unchanged else self._entry(study, uid, match, count)
        return entries

    def record(self, study: str, entries: Iterable[ListedSeries]) -> None:
        """Replace a study's entries."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM archive_series WHERE study = ?", (study,))
            if not self._deletions.has("uid", study):
                connection.executemany(
                    f"REPLACE INTO archive_series VALUES (NULL{', ?' * len(ListedSeries._fields)})", entries
                )

    def _count(self, study: str, series: str) -> int:
        return len(self._client.search(f"{path_of(study, series)}/instances", {}, INSTANCE_UID))

    def _entry(self, study: str, series: str, match: Match, count: int) -> ListedSeries:
        modality = str(value(match, MODALITY))
        try:
            sequence, unused = (UNKNOWN, None) if modality == SEG else self._identify(study, series, count)
        except Refusal:
            raise
        # pydicom has many errors for odd values, and one series must not hide the others.
        except Exception:
            sequence, unused = UNKNOWN, UNREADABLE
        description = str(value(match, DESCRIPTION) or "")
        return ListedSeries(series, study, modality, count, whole(match, NUMBER), description, sequence, unused)

    def _identify(self, study: str, series: str, count: int) -> tuple[str, str | None]:
        """Returns the sequence of a series' usable images, or why it has none. Mostly, one image tells."""
        # From the middle, since a series may begin with a reference picture.
        middle = {"limit": 3, "offset": max(0, count // 2 - 1)}
        some = self._client.matches("qido", f"{path_of(study, series)}/instances", middle)
        if not (images := [match for match in some if value(match, SOP_CLASS) in (*MR_IMAGES, None)]):
            return UNKNOWN, "It holds no MR images."
        headers = self._client.metadata(study, series, str(value(images[len(images) // 2], INSTANCE_UID)))
        if not (headers and (sample := dataset_of(headers[0]))):
            return UNKNOWN, UNREADABLE
        verdict = identify(sample)
        if verdict[0] == UNKNOWN and count > 1 and (count <= FEW_INSTANCES or may_have_usable_siblings(sample)):
            verdicts = (identify(dataset_of(header)) for header in self._client.metadata(study, series))
            return next((found for found in verdicts if found[0] != UNKNOWN), verdict)
        return verdict
