"""Finding cases by patient, date or id, with each patient's visits together."""

import threading
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.names import fold_name, titles, words
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.catalog import Catalog
from vessel_tumor.store.cases.identity import FIELDS, Identity

if TYPE_CHECKING:
    from vessel_tumor.store.archive.mirror import Archive

# Up to this many studies are asked of an archive one by one, and more by one search for all.
FEW_STUDIES = 5
# A shorter word is not looked for in a UID, whose digits would match most patient IDs and years.
SHORTEST_UID_PART = 12


@dataclass(frozen=True, eq=False)
class ListedCase:
    case: Case
    identity: Identity
    # For DICOM, the folder under the studies that it lies in.
    folder: str

    @property
    def patient(self) -> str:
        """What one patient's cases share. An archive's case has it before it is fetched."""
        if self.case.study:
            return self.identity.key or self.case.study.uid
        return self.case.patient_digest()

    def matches(self, wanted: Iterable[str]) -> bool:
        known = " ".join((self.identity.title, self.identity.study_date, titles(self.case.inputs), self.folder))
        known, case_id = _searchable(known), _searchable(self.case.id)
        shortest = SHORTEST_UID_PART if self.identity.title else 0
        return all(word in known or (len(word) >= shortest and word in case_id) for word in wanted)


class Directory:
    """Lists cases with their identities. Those are remembered only for as long as their cases are listed."""

    def __init__(self, root: Path, archive: "Archive | None" = None) -> None:
        self._root, self._archive = root, archive
        self._known: dict[tuple[str, str], Identity] = {}
        self._lock = threading.Lock()

    def find(self, cases: Collection[Case], search: str = "") -> list[list[ListedCase]]:
        """Return the cases that hold every word, by patient and then by date. An id that is typed whole leads."""
        identities, wanted = self._identities(cases), _searchable(search).split()
        patients = defaultdict(list)
        for case in cases:
            listed = ListedCase(case, identities.get(_key(case), Identity()), self._folder_of(case))
            if not wanted or listed.matches(wanted):
                patients[listed.patient].append(listed)
        typed = fold_name(search.strip())

        def place(visits: list[ListedCase]) -> tuple[bool, str]:
            is_typed = any(fold_name(one.case.id) == typed for one in visits)
            return not is_typed, _searchable(visits[0].identity.person or visits[0].case.id)

        dated = (sorted(own, key=lambda one: (one.identity.study_date, one.case.id)) for own in patients.values())
        return sorted(dated, key=place)

    def _identities(self, cases: Collection[Case]) -> dict[tuple[str, str], Identity]:
        dicom = {_key(case): case for case in cases if case.study}
        with self._lock:
            known = {key: self._known[key] for key in dicom.keys() & self._known.keys()}
            new = {key: case for key, case in dicom.items() if key not in known}
            # A case that cannot be named now is listed by its id, and tried again next time.
            for key in (key for key, case in new.items() if case.fetched):
                with suppress(Refusal):
                    known[key] = new[key].identity
            unfetched = {key: case.study.uid for key, case in new.items() if case.study and not case.fetched}
            if unfetched and self._archive and not self._archive.fault:
                with suppress(Refusal):
                    found = _ask_archive(self._archive, {*unfetched.values()})
                    known |= {key: found.get(study, Identity()) for key, study in unfetched.items()}
            self._known = known
            return known

    def _folder_of(self, case: Case) -> str:
        folder = case.sequences[case.reference].path.parent
        if not (case.study and folder.is_relative_to(self._root)):
            return ""
        name = folder.relative_to(self._root).as_posix()
        return "" if name.startswith(".") else name.encode(errors="replace").decode()


def angiogram_of(catalog: Catalog, case: Case) -> Case | None:
    """Return the vessel case of a lesion's own study: its DICOM study, or files named alike in its folder."""

    def study_of(one: Case) -> object:
        if one.study:
            return one.study.uid
        return (group := catalog.groups.get(one.id)) and (group.folder, words(group.patient))

    if case.task.measures != "lesions":
        return None
    study, others = study_of(case), catalog.cases.values()
    return next((one for one in others if one.task.measures == "centrelines" and study_of(one) == study), None)


def _key(case: Case) -> tuple[str, str]:
    return case.id, case.stamp if case.study else ""


def _searchable(text: str) -> str:
    """Fold case and accents, and part a name at its comma or caret."""
    letters = (one for one in unicodedata.normalize("NFKD", fold_name(text)) if not unicodedata.combining(one))
    return "".join(letters).replace(",", " ").replace("^", " ")


def _ask_archive(archive: "Archive", studies: Collection[str]) -> dict[str, Identity]:
    """Return identities by study, from an archive's search. No scan is fetched."""
    from vessel_tumor.store.archive.dicomweb import search_filter, value
    from vessel_tumor.store.archive.listing import STUDY_UID, identity_in

    searches = [{"StudyInstanceUID": uid} for uid in studies] if len(studies) <= FEW_STUDIES else [search_filter()]
    asked = {"includefield": [STUDY_UID, *FIELDS.values()]}
    return {
        str(value(match, STUDY_UID)): identity_in(match)
        for keys in searches
        for match in archive.client.search("series", asked | keys)
    }
