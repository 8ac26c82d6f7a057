"""Finding the cases in a folder of scans, however people arranged it."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.names import (
    UNKNOWN,
    ParsedName,
    Spellings,
    fold_name,
    parse_name,
    parse_names,
    sequence_named,
    words,
)
from vessel_tumor.store.cases import datasets
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Source
from vessel_tumor.store.cases.datasets import DatasetDescription
from vessel_tumor.store.cases.deleted import DELETED, NOBODY, DeletionMarks
from vessel_tumor.store.cases.dicom_cases import Choices
from vessel_tumor.store.cases.dicom_folder import DicomFolder
from vessel_tumor.store.cases.dicom_index import DicomIndex
from vessel_tumor.store.cases.groups import FileGroup, Skipped, strays
from vessel_tumor.store.cases.joining import join_sequences
from vessel_tumor.store.cases.label_matching import LABEL_FOLDERS, attach_labels
from vessel_tumor.store.cases.listing import HeaderCache, Listing, home_of
from vessel_tumor.store.cases.sidecars import sidecar_of
from vessel_tumor.tasks import stands_alone

# Files that travel with scans and need no remark.
COMPANIONS = (".json", ".txt", ".md", ".csv", ".tsv", ".pdf", ".stl", ".vtp", "thumbs.db", "desktop.ini")
OTHER_BIDS_FOLDERS = {"func", "fmap", "perf", "dwi", "pet"}
NUMBERED = re.compile(r"(.+)_(000\d)")


class Discovery:
    """Sorts a listing into `groups`, `dicom` and `skipped`.

    `order` takes the place of a dataset.json's channels. `labelled` are the keys of the groups that labels were saved
    for, and `uploads` the files that clients sent.
    """

    def __init__(
        self,
        root: Path,
        listing: Listing,
        headers: HeaderCache,
        order: tuple[str, ...] = (),
        index: DicomIndex | None = None,
        choices: Choices | None = None,
        deleted: DeletionMarks = NOBODY,
        labelled: Collection[str] = (),
        uploads: Collection[Path] = (),
        assignment: TaskAssignment | None = None,
    ) -> None:
        self.deleted, gone = deleted, deleted.files_among(listing, root)
        listing = {path: stamp for path, stamp in listing.items() if path not in gone} if gone else listing
        self._root, self._listing, self._headers, self._order = root, listing, headers, order
        self.labelled, self._uploads = labelled, uploads
        self.assignment = assignment or TaskAssignment()
        self._datasets: dict[Path, DatasetDescription] = {}
        self._folders: dict[Path, dict[tuple[str, bool], FileGroup]] = defaultdict(dict)
        self._labels: list[Path] = []
        self._numbers: dict[tuple[Path, str], set[int]] = defaultdict(set)
        self.groups: list[FileGroup] = []
        self.skipped = [Skipped(path, DELETED) for path in sorted(gone)]
        for path in listing:
            if numbered := NUMBERED.fullmatch(split_name(path.name)[0]):
                self._numbers[path.parent, numbered[1]].add(int(numbered[2]))
        others = {path: stamp for path, stamp in listing.items() if not split_name(path.name)[1]}
        maybe_dicom = {path: others[path] for path in sorted(others) if not path.name.lower().endswith(COMPANIONS)}
        self.dicom = DicomFolder(maybe_dicom, index or DicomIndex(), choices or {}, deleted, self.assignment)
        self.skipped += self.dicom.skipped
        self._names = _names_of(sorted(listing.keys() - others.keys()), self.assignment.spellings)
        self._with_contrast = {
            (path.parent, words(name.patient))
            for path, name in self._names.items()
            if isinstance(name, ParsedName) and name.sequence == "t1c"
        }
        for path, name in self._names.items():
            try:
                self._sort(path, name)
            except Refusal as refusal:
                self.skipped.append(Skipped(path, str(refusal)))
        for found in self._folders.values():
            groups = join_sequences(list(found.values()), labelled)
            dropped = {path for group in strays(groups) for path in group.files}
            reason = "It lies among a patient's sequences, but its name does not say which sequence it is."
            self.skipped += [Skipped(path, reason) for path in sorted(dropped)]
            self.groups += [group for group in groups if dropped.isdisjoint(group.files)]
        ownerless = attach_labels(root, self.groups, self._labels)
        taken = self.dicom.attach([entry.path for entry in ownerless], lambda path: headers(path, listing[path]))
        self.skipped += [entry for entry in ownerless if entry.path not in taken]

    def _sort(self, path: Path, name: ParsedName | Refusal) -> None:
        stem = split_name(path.name)[0]
        relative = path.relative_to(self._root)
        if re.search("[\ud800-\udfff]", str(relative)):
            raise Refusal("Its name, or its folder's, is not in UTF-8. Rename it.")
        if isinstance(name, Refusal):
            raise Refusal(str(name))
        inside = [part.lower() for part in relative.parent.parts]
        if "derivatives" in inside and not name.is_label:
            raise Refusal("It is a BIDS derivative, not a scan. A label's name ends with _seg.")
        if stem.startswith("sub-") and OTHER_BIDS_FOLDERS.intersection(inside[-1:]):
            raise Refusal(f"No model here uses BIDS {inside[-1]} data.")
        if "labels" in inside[-2:-1] and inside[-1] != "final" and "derivatives" not in inside:
            raise Refusal("Only labels/final holds finished labels.")
        if "masks" in inside and not name.is_label:
            raise Refusal("It is a mask of unknown meaning. If these are labels, name the folder labels.")
        if name.is_label or LABEL_FOLDERS.intersection(inside) or self._holds_segments(path):
            if self._headers(path, self._listing[path]).notes.get("model_version"):
                raise Refusal("It is a model's prediction, not a person's label.")
            self._labels.append(path)
        else:
            self._add_scan(path, stem, self._with_sidecar(path, name))

    def _with_sidecar(self, path: Path, name: ParsedName) -> ParsedName:
        if any(sequence == name.sequence for _, sequence in self.assignment.spellings):
            return name
        sequence = sidecar_of(path, self._listing).sequence_beside(name.sequence)
        # Some scanners name the agent in every series of a study, also those from before the injection.
        if name.sequence == "t1" and (path.parent, words(name.patient)) in self._with_contrast:
            return name
        if name.sequence == UNKNOWN and sequence != UNKNOWN:
            return replace(name, sequence=sequence, after=name.patient, has_protocol=True)
        return replace(name, sequence=sequence)

    def _holds_segments(self, path: Path) -> bool:
        with suppress(Refusal):
            header = self._headers(path, self._listing[path])
            return bool(header.segments or header.notes)
        return split_name(path.name)[1] == ".seg.nrrd"

    def _add_scan(self, path: Path, stem: str, name: ParsedName) -> None:
        header = fault = None
        dataset = DatasetDescription()
        try:
            header = self._headers(path, self._listing[path])
            dataset = self._dataset_of(path)
        except Refusal as refusal:
            fault = str(refusal)
        order = self._order or dataset.channels
        numbered = NUMBERED.fullmatch(stem)
        sequences: dict[str, int] = {}
        described = True
        if header and header.channels > 1:
            group = self._group(path.parent, stem, name)
            if len(order) == header.channels:
                sequences = {sequence: index for index, sequence in enumerate(order) if sequence != UNKNOWN}
            elif order:
                fault = f"{path.name} has {header.channels} channels, but {len(order)} are named."
            else:
                fault = fault or f"{path.name} has {header.channels} channels. {datasets.STATE_THE_ORDER}"
        elif numbered and self._is_channel(path, name, numbered[1], int(numbered[2]), order):
            group = self._group(path.parent, numbered[1], name)
            if not order:
                fault = fault or f"{path.name} is a numbered channel. {datasets.STATE_THE_ORDER}"
            elif (sequence := order[int(numbered[2])]) != UNKNOWN or len(order) == 1:
                sequences = {name.sequence if sequence == UNKNOWN else sequence: 0}
        else:
            group, sequence = self._group_by_name(path, stem, name)
            described = len(order) == 1
            sequences = {order[0] if described and sequence == UNKNOWN else sequence: 0}
        group.files[path] = next(iter(sequences)) if len(sequences) == 1 else None
        group.fault = group.fault or fault
        group.study = group.study or sidecar_of(path, self._listing).study
        group.uploaded |= path in self._uploads
        if header:
            for sequence, channel in sequences.items():
                group.add(sequence, Source(path, channel, header, self._listing[path]))
        # In a mixed folder, a dataset.json speaks only for the cases that it could describe.
        if not dataset.channels or any(
            stands_alone(named) in map(stands_alone, sequences) for named in dataset.channels
        ):
            group.legend, group.legend_is_certain = dataset.legend, described or not dataset.channels

    def _is_channel(self, path: Path, name: ParsedName, prefix: str, number: int, order: tuple[str, ...]) -> bool:
        """case_0000 to case_0003 are channels; scan_0001 to scan_0009, or mra_0000 and mra_0001, are patients."""
        numbers = self._numbers[path.parent, prefix]
        if name.sequence != UNKNOWN and len(order) != 1:
            return False
        if order:
            return number < len(order) and (0 in numbers or len(order) > 1) and max(numbers) < max(len(order), 4)
        return 0 in numbers and len(numbers) > 1 and max(numbers) < 5

    def _group_by_name(self, path: Path, stem: str, name: ParsedName) -> tuple[FileGroup, str]:
        # As in FLAIR/p1.nii or p1/FLAIR/image.nii.
        by_folder = UNKNOWN if path.parent == self._root else sequence_named(path.parent.name)
        sequence = by_folder if name.sequence == UNKNOWN else name.sequence
        if stands_alone(sequence):
            return self._group(path.parent, stem, name), sequence
        if name.sequence == UNKNOWN:
            name = replace(name, before=name.patient)
        folder = path.parent.parent if sequence == by_folder else home_of(path, self._root)
        group = self._group(folder, name.patient, name, is_prefix=True)
        group.keys.append(group.key_for(name.patient, is_prefix=True, folder=path.parent))
        group.keys.append(group.key_for(stem, is_prefix=False, folder=path.parent))
        return group, sequence

    def _group(self, folder: Path, name: str, parsed: ParsedName, *, is_prefix: bool = False) -> FileGroup:
        group = FileGroup(
            self._root,
            folder,
            name,
            name if is_prefix else parse_name(name, self.assignment.spellings).patient,
            is_prefix,
            parsed,
        )
        group.keys.append(group.key_for(name, is_prefix=is_prefix))
        return self._folders[folder].setdefault((fold_name(name), is_prefix), group)

    def _dataset_of(self, path: Path) -> DatasetDescription:
        for folder in path.parents:
            if (file := folder / datasets.FILE_NAME) in self._listing:
                if file not in self._datasets:
                    self._datasets[file] = datasets.read_dataset(file, self.assignment.spellings)
                return self._datasets[file]
            if not folder.is_relative_to(self._root):
                break
        return DatasetDescription()


def _names_of(paths: list[Path], spellings: Spellings) -> dict[Path, ParsedName | Refusal]:
    """Return what each file's name says, read together with the names beside it."""
    stems: dict[Path, list[str]] = defaultdict(list)
    for path in paths:
        stems[path.parent].append(split_name(path.name)[0])
    names = {folder: parse_names(inside, spellings) for folder, inside in stems.items()}
    return {path: names[path.parent][split_name(path.name)[0]] for path in paths}
