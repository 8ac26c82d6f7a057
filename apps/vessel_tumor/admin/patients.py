"""Who is meant by a case id: their cases and files, and the digests that they will be known by once deleted."""

import filecmp
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from vessel_tumor.errors import ArchiveFault, NotFound, Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.geometry import same_voxels
from vessel_tumor.imaging.names import fold_name, parse_name, words
from vessel_tumor.store.cases import datasets
from vessel_tumor.store.cases.case import Case, Study
from vessel_tumor.store.cases.catalog import Catalog
from vessel_tumor.store.cases.deleted import DeletionMarks, Kind, mark
from vessel_tumor.store.cases.dicom_cases import case_ids, uid_as_name
from vessel_tumor.store.cases.groups import FileGroup
from vessel_tumor.store.cases.uploads import TRASH
from vessel_tumor.store.labels.mask_cache import folder_name
from vessel_tumor.store.labels.stock_index import STOCK_INDEX
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import stands_alone

PATIENT_ID, STUDY_UID = "00100020", "0020000D"


@dataclass
class Patient:
    ids: list[str] = field(default_factory=list)
    # By id, other cases that may be theirs, and why.
    lookalikes: dict[str, str] = field(default_factory=dict)
    marks: DeletionMarks = field(default_factory=DeletionMarks)


def patient_of(workspace: Workspace, names: Sequence[str], *, lookalikes: bool = False) -> Patient:
    """Returns the patient of the named cases. With `lookalikes`, cases that only may be theirs count too."""
    catalog = workspace.studies.refresh()
    ids = {found for name in names for found in _certainly_with(catalog, _id_of(workspace, catalog, name))}
    former = _former_cases(workspace, catalog, ids)
    ids |= former & {split_name(file.name)[0] for file in TRASH.under(workspace.folder)}
    alike = dict.fromkeys(sorted(former), "it is named alike, and its scans are gone")
    alike |= {name: why for one in sorted(ids) for name, why in _lookalikes(workspace, catalog, one)}
    alike = {name: why for name, why in alike.items() if name not in ids}
    if lookalikes:
        ids, alike = ids.union(*(_certainly_with(catalog, name) for name in alike)), {}
    patient = Patient(sorted(ids), alike)
    digests = {mark(*trait) for one in ids for trait in _traits(workspace, catalog, one, patient)}
    patient.marks = DeletionMarks(frozenset(digests.union(*(workspace.deletions.of_case(one).digests for one in ids))))
    return patient


def _id_of(workspace: Workspace, catalog: Catalog, name: str) -> str:
    """Returns the id of a case, even if its scans are unusable or gone, or its deletion was cut off."""
    with suppress(Refusal):
        return catalog.view(name).case.id
    with suppress(Refusal):
        return uid_as_name(catalog.study(name).uid)
    if found := next((stored for stored in _known_ids(workspace) if fold_name(stored) == fold_name(name)), None):
        return found
    filed = any(fold_name(name) in workspace.labels.files(tag) for tag in workspace.labels.tags())
    if filed or workspace.deletions.has("case", name):
        return name
    raise NotFound(f"There is no case {name!r} in the studies, and no label or history of one.")


def _known_ids(workspace: Workspace) -> list[str]:
    records = workspace.labels.records
    recorded = records.ids_with_history() | {case_id for case_id, _ in records.all()}
    return sorted(recorded.union(workspace.studies.remembered_ids().values()))


def _former_cases(workspace: Workspace, catalog: Catalog, ids: set[str]) -> set[str]:
    people = {_named_in(name) for name in ids} - {()}
    gone = {*_known_ids(workspace)} - catalog.groups.keys() - catalog.cases.keys()
    return {name for name in gone if _named_in(name) in people}


def _named_in(name: str) -> tuple[str, ...]:
    with suppress(Refusal):
        return words(parse_name(name).patient)
    return ()


def _study_of(catalog: Catalog, name: str) -> Study | None:
    return next((study for study in catalog.dicom_studies if name in case_ids(study.uid)), None)


def _person(group: FileGroup) -> tuple[str, ...]:
    return words(group.patient or group.folder.name)


def _certainly_with(catalog: Catalog, name: str) -> set[str]:
    """Returns the cases of one DICOM study, or those whose names leave no doubt that they are one patient's."""
    if study := _study_of(catalog, name):
        return {name, *(catalog.cases.keys() & case_ids(study.uid))}
    if not (own := catalog.groups.get(name)):
        return {name}
    key = own.patient_key(certain=True)
    same = {other: group for other, group in catalog.groups.items() if group.patient_key(certain=True) == key}
    # Two cases of one task that name no different visit, as Ab3 and aB3, are two people's until someone says.
    visits = Counter(map(_visit, same.values()))
    return {name} | {other for other, group in same.items() if visits[_visit(group)] == 1}


def _visit(group: FileGroup) -> tuple[object, ...]:
    return words(f"{group.folder} {group.name}"), any(map(stands_alone, group.sequences))


def _lookalikes(workspace: Workspace, catalog: Catalog, name: str) -> Iterator[tuple[str, str]]:
    """Yields other cases that may be theirs, and why.

    Anonymisers give many patients one ID, and two sites may each have a p1, so only a person can tell.
    """
    if own := catalog.groups.get(name):
        key = own.patient_key()
        for other, group in catalog.groups.items():
            if group.patient_key() == key or (_person(own) and _person(group) == _person(own)):
                yield other, "its files name the same patient"
            elif not own.patient and own.folder != own.root and group.folder.is_relative_to(own.folder):
                yield other, "it lies in the same folder"
    if not (case := catalog.cases.get(name)):
        return
    yield from (
        (other.id, "it seems a copy of their scan") for other in catalog.cases.values() if _is_copy(case, other)
    )
    if not case.study:
        return
    if workspace.archive:
        yield from _same_in_archive(workspace, catalog, case.study)
    elif digest := _patient_digest(case):
        for other, candidate in catalog.cases.items():
            if candidate.study and _patient_digest(candidate) == digest:
                yield other, "it has the same patient's ID, name and birth date"


def _is_copy(case: Case, other: Case) -> bool:
    """Returns whether two cases share a file's bytes, or one lies on the scanner's grid of the other's DICOM."""
    pairs = list(product(case.sequences.values(), other.sequences.values()))
    if case.study or other.study:
        converted = not (case.study and other.study) and case.fetched and other.fetched
        return converted and any(same_voxels(own.header.grid, theirs.header.grid) for own, theirs in pairs)
    return any(filecmp.cmp(own.path, theirs.path, shallow=False) for own, theirs in pairs)


def _patient_digest(case: Case) -> str | None:
    with suppress(Refusal):
        return case.patient_digest()
    return None


def _same_in_archive(workspace: Workspace, catalog: Catalog, study: Study) -> Iterator[tuple[str, str]]:
    from vessel_tumor.store.archive.dicomweb import value

    assert workspace.archive
    client = workspace.archive.client
    try:
        own = client.matches("qido", "studies", {"StudyInstanceUID": study.uid})
        person = next((value(match, PATIENT_ID) for match in own if value(match, STUDY_UID) == study.uid), None)
        matches = client.search("studies", {"PatientID": person}, STUDY_UID) if person else []
    except ArchiveFault as fault:
        raise ArchiveFault(f"The archive must say which other studies the patient has. {fault}") from None
    for match in matches:
        if value(match, PATIENT_ID) == person:
            for other in catalog.cases.keys() & case_ids(str(value(match, STUDY_UID))):
                yield other, "it has the same patient's ID"


def _traits(workspace: Workspace, catalog: Catalog, name: str, patient: Patient) -> Iterator[tuple[Kind, str]]:
    study, case, group = _study_of(catalog, name), catalog.cases.get(name), catalog.groups.get(name)
    uid = study.uid if study else name.partition("_")[0]
    is_dicom = bool(study) or (not group and bool(re.fullmatch(r"\d+(\.\d+){3,}", uid)))
    for one in case_ids(uid) if is_dicom else [name]:
        yield from (("case", one), ("stem", one), ("stem", f"{one}_seg"), ("cache", folder_name(one)))
    if is_dicom:
        yield from (("uid", uid), ("uid", uid_as_name(uid)))
    files = [*filter(None, (group.label, *group.files) if group else [case.label_file] if case else ())]
    if study:
        uids = [*(series.uid for series in study.series), *(seg.uid for seg in study.segs)]
        yield from ((kind, one) for one in uids for kind in ("uid", "stem"))
    yield from (("file", _under(workspace, file)) for file in files)
    if group:
        yield from (("stray", _under(workspace, file)) for file in _strays(workspace, catalog, group))
    if case:
        yield from (("stem", alias) for alias in case.aliases)
        for sequence in case.sequences:
            with suppress(Refusal):
                yield "voxels", case.read([sequence])[sequence].digest()
        if case.fetched and not patient.lookalikes and (digest := _patient_digest(case)):
            yield "voxels", digest


def _under(workspace: Workspace, file: Path) -> str:
    root = workspace.writable_root if file.is_relative_to(workspace.writable_root) else workspace.root
    return file.relative_to(root).as_posix()


def _strays(workspace: Workspace, catalog: Catalog, own: FileGroup) -> Iterator[Path]:
    """Files that were skipped beside the patient's scans. Without those, one could pass for a case."""
    neighbours = [group for group in catalog.groups.values() if group.folder == own.folder]
    alone = own.folder != own.root and all(_person(group) == _person(own) for group in neighbours)
    longer = [_person(group) for group in neighbours if len(_person(group)) > len(_person(own))]
    others = {file for group in catalog.groups.values() for file in group.files}
    skipped = (entry.path for entry in catalog.skipped)
    beside = [file for file in skipped if own.folder == file.parent or own.folder / "labels" == file.parent.parent]
    sidecars = [file for file in own.folder.glob("[!.]*.json") if file.name not in (datasets.FILE_NAME, STOCK_INDEX)]
    for file in (*beside, *sidecars):
        name = words(split_name(file.name)[0])
        named = name[: len(_person(own))] == _person(own) and all(name[: len(other)] != other for other in longer)
        if file not in others and ((alone and not own.patient) or named):
            yield file
