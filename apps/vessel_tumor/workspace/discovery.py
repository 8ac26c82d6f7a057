"""Finding the cases in a folder of scans, however people arranged it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import SUPPORTED, read_header, split_name
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.labels import Legend
from vessel_tumor.imaging.names import UNKNOWN, Name, folded, labelled_name, parse_name, titles, words
from vessel_tumor.workspace import datasets
from vessel_tumor.workspace.cases import Source, task_of
from vessel_tumor.workspace.datasets import Dataset

LABEL_FOLDERS = {"labels", "labelstr", "labelsts", "segmentations", "derivatives"}
IMAGE_FOLDERS = {"images", "imagestr", "imagests"}
# Files that travel with scans and need no remark.
COMPANIONS = (".json", ".txt", ".md", ".csv", ".tsv", "thumbs.db", "desktop.ini")
TOPIC_WORDS = {"tumor", "tumour", "vessel", "vessels", "manual"}
NUMBERED = re.compile(r"(.+)_(000\d)")

Stamp = tuple[int, ...]
Listing = Mapping[Path, Stamp]


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str


@dataclass
class Group:
    """The files of one case, before it has an id."""

    folder: Path
    name: str
    # Whether `name` is a prefix shared by a file per sequence, rather than one file's own name.
    is_prefix: bool
    files: dict[Path, str | None] = field(default_factory=dict)
    sequences: dict[str, Source] = field(default_factory=dict)
    labels: list[Path] = field(default_factory=list)
    legend: Legend | None = None
    fault: str | None = None

    def add(self, sequence: str, source: Source) -> None:
        if other := self.sequences.get(sequence):
            self.fault = f"{other.path.name} and {source.path.name} are both its {titles([sequence])}. Keep one."
        self.sequences[sequence] = source


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def list_files(root: Path, ignored: Path | None = None) -> dict[Path, Stamp]:
    """Every visible file, but for the tagged labels in root/labels, which the label store reads."""
    listing = {}
    for location, folders, names in os.walk(root, followlinks=True):
        folder = Path(location)
        real = folder.resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX", "@eaDir"))
            and folder != root / "labels"
            and (inner := (folder / name).resolve()) != ignored
            and not _leads_back(inner, real, folder, root)
        ]
        for name in names:
            if not name.startswith("."):
                try:
                    listing[folder / name] = stamp_of(folder / name)
                except OSError:
                    listing[folder / name] = ()
    # Stock MONAI Label is usually pointed at a dataset's imagesTr.
    if root.name.lower() in IMAGE_FOLDERS and (outer := root.parent / datasets.FILE_NAME).is_file():
        listing[outer] = stamp_of(outer)
    return listing


def _leads_back(target: Path, real: Path, folder: Path, root: Path) -> bool:
    """Whether a linked folder contains a folder that the walk is already in."""
    if target.parent == real:
        return False
    above = (place for place in (folder, *folder.parents) if place.is_relative_to(root))
    return any(place.resolve().is_relative_to(target) for place in above)


class HeaderCache:
    """Reads a file's header once for each state of the file."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Stamp, Header | str]] = {}

    def __call__(self, path: Path, stamp: Stamp) -> Header:
        if path not in self._known or self._known[path][0] != stamp:
            try:
                self._known[path] = stamp, read_header(path)
            except Refusal as refusal:
                self._known[path] = stamp, str(refusal)
        if isinstance(found := self._known[path][1], str):
            raise Refusal(found)
        return found

    def with_stand_in(self, path: Path, file: Path) -> "HeaderCache":
        """A copy that answers for a path not yet written, listed with an empty stamp."""
        copy = HeaderCache()
        copy._known = {**self._known, path: ((), read_header(file))}
        return copy


class Discovery:
    """Sorts a listing into `groups` and `skipped`. `order` states the channel order in place of a dataset.json."""

    def __init__(self, root: Path, listing: Listing, headers: HeaderCache, order: tuple[str, ...] = ()) -> None:
        self._root, self._listing, self._headers, self._order = root, listing, headers, order
        self._datasets: dict[Path, Dataset] = {}
        self._groups: dict[tuple[Path, str, bool], Group] = {}
        self._labels: list[tuple[Path, Name]] = []
        self.skipped: list[Skipped] = []
        self._numbers: dict[tuple[Path, str], set[int]] = defaultdict(set)
        for path in listing:
            if numbered := NUMBERED.fullmatch(split_name(path.name)[0]):
                self._numbers[path.parent, numbered[1]].add(int(numbered[2]))
        for path in sorted(listing):
            try:
                self._sort(path)
            except Refusal as refusal:
                self.skipped.append(Skipped(path, str(refusal)))
        self._by_folder: dict[Path, list[Group]] = defaultdict(list)
        for group in self._groups.values():
            self._by_folder[group.folder].append(group)
        self._drop_strays()
        self.groups = [group for groups in self._by_folder.values() for group in groups]
        self._attach_labels()

    def _sort(self, path: Path) -> None:
        stem, extension = split_name(path.name)
        if not extension:
            if path.name.lower().endswith(COMPANIONS):
                return
            raise Refusal(f"It is not {SUPPORTED}.")
        name = parse_name(stem)
        inside = [part.lower() for part in path.parent.relative_to(self._root).parts]
        if "derivatives" in inside and not name.is_label:
            raise Refusal("It is a BIDS derivative, not a scan. A label's name ends with _seg.")
        if "labels" in inside[-2:-1] and inside[-1] != "final" and "derivatives" not in inside:
            raise Refusal("Only labels/final holds finished labels.")
        if name.is_label or extension == ".seg.nrrd" or LABEL_FOLDERS.intersection(inside):
            self._labels.append((path, name))
            return
        if "masks" in inside:
            raise Refusal("It is a mask of unknown meaning. If these are labels, name the folder labels.")
        self._add_scan(path, stem, name)

    def _add_scan(self, path: Path, stem: str, name: Name) -> None:
        stamp = self._listing[path]
        header = fault = None
        dataset = Dataset()
        try:
            header = self._headers(path, stamp)
            dataset = self._dataset_of(path)
        except Refusal as refusal:
            fault = str(refusal)
        if header and (header.segments or header.notes):
            self._labels.append((path, name))
            return
        order = self._order or dataset.channels
        numbered = NUMBERED.fullmatch(stem)
        sequences: dict[str, int] = {}
        if header and header.channels > 1:
            group = self._group(path, stem, is_prefix=False)
            if len(order) == header.channels:
                sequences = {sequence: index for index, sequence in enumerate(order) if sequence != UNKNOWN}
            elif order:
                fault = f"{path.name} has {header.channels} channels, but {len(order)} are named."
            else:
                fault = fault or f"{path.name} has {header.channels} channels. {datasets.STATE_THE_ORDER}"
        elif numbered and self._is_channel(path, numbered[1], int(numbered[2]), order):
            group = self._group(path, numbered[1], is_prefix=False)
            if not order:
                fault = fault or f"{path.name} is a numbered channel. {datasets.STATE_THE_ORDER}"
            elif (sequence := order[int(numbered[2])]) != UNKNOWN or len(order) == 1:
                sequences = {sequence: 0}
        else:
            sequence = order[0] if name.sequence == UNKNOWN and len(order) == 1 else name.sequence
            is_prefix = len(task_of(name.sequence).sequences) > 1
            group = self._group(path, name.patient if is_prefix else stem, is_prefix=is_prefix)
            sequences = {sequence: 0}
        group.files[path] = next(iter(sequences)) if len(sequences) == 1 else None
        group.fault = group.fault or fault
        if header:
            for sequence, channel in sequences.items():
                group.add(sequence, Source(path, channel, header, stamp))
        # In a mixed folder, a dataset.json speaks only for the cases that it could describe.
        if not dataset.channels or any(task_of(named) in map(task_of, sequences) for named in dataset.channels):
            group.legend = group.legend or dataset.legend

    def _is_channel(self, path: Path, prefix: str, number: int, order: tuple[str, ...]) -> bool:
        """case_0000 to case_0003 are channels; scan_0001 to scan_0009 are patients."""
        numbers = self._numbers[path.parent, prefix]
        if order:
            return number < len(order) and (0 in numbers or len(order) > 1) and max(numbers) < max(len(order), 4)
        return 0 in numbers and len(numbers) > 1 and max(numbers) < 5

    def _group(self, path: Path, name: str, *, is_prefix: bool) -> Group:
        return self._groups.setdefault((path.parent, folded(name), is_prefix), Group(path.parent, name, is_prefix))

    def _dataset_of(self, path: Path) -> Dataset:
        for folder in path.parents:
            if (file := folder / datasets.FILE_NAME) in self._listing:
                if file not in self._datasets:
                    self._datasets[file] = datasets.read_dataset(file)
                return self._datasets[file]
            if not folder.is_relative_to(self._root):
                break
        return Dataset()

    def _drop_strays(self) -> None:
        """An unnamed volume among a patient's sequences is not an angiogram of its own."""
        for folder, groups in self._by_folder.items():
            patients = {words(group.name) for group in groups if group.is_prefix}
            is_patient_folder = patients in ({()}, {words(folder.name)})
            for group in [group for group in groups if list(group.sequences) == [UNKNOWN]]:
                name = words(group.name)
                if is_patient_folder or any(name[:length] in patients for length in range(1, len(name))):
                    groups.remove(group)
                    reason = "It lies among a patient's sequences, but its name does not say which sequence it is."
                    self.skipped += [Skipped(path, reason) for path in group.files]

    def _attach_labels(self) -> None:
        by_name: dict[tuple[Path, tuple[str, ...]], list[Group]] = defaultdict(list)
        for group in self.groups:
            names = {words(group.name), words(parse_name(group.name).patient) if not group.is_prefix else ()}
            names |= {words(group.folder.name)} if not group.name else set()
            for folder in self._places(group.folder):
                for spelling in names - {()}:
                    by_name[folder, spelling].append(group)
        for path, name in self._labels:
            try:
                if self._headers(path, self._listing[path]).notes.get("model_version"):
                    raise Refusal("It is a model's prediction, not a person's label.")
                self._owner(path, name, by_name).labels.append(path)
            except Refusal as refusal:
                self.skipped.append(Skipped(path, str(refusal)))
        for group in self.groups:
            if len(group.labels) > 1:
                reason = f"{' and '.join(path.name for path in group.labels)} label the same case. Keep one."
                self.skipped += [Skipped(path, reason) for path in group.labels]
                group.labels = []

    def _places(self, folder: Path) -> Iterator[Path]:
        return (place for place in (folder, *folder.parents) if place.is_relative_to(self._root))

    def _owner(self, path: Path, name: Name, by_name: Mapping[tuple[Path, tuple[str, ...]], list[Group]]) -> Group:
        # A folder of labels serves the scans under its parent; any other label lies beside its scan.
        homes = [place for place in self._places(path.parent) if place.name.lower() in LABEL_FOLDERS]
        scope = homes[-1].parent if homes and homes[-1] != self._root else path.parent
        patient = words(name.patient)
        plain = tuple(word for word in patient if word not in TOPIC_WORDS)
        stem = split_name(path.name)[0]
        spellings = (words(stem), words(labelled_name(stem)), patient, plain)
        found = next(filter(None, (by_name.get((scope, spelling)) for spelling in spellings)), [])
        if not found and plain in ((), words(path.parent.name)):
            found = self._by_folder.get(path.parent, [])
        if name.sequence != UNKNOWN:
            found = [group for group in found if task_of(name.sequence) in map(task_of, group.sequences)]
        # The nearest scans, then the one so named, then BraTS's habit of one _seg for a set of sequences.
        found = [group for group in found if group.folder == path.parent] or found
        found = [group for group in found if words(group.name) == patient] or found
        if len({group.folder for group in found}) == 1:
            found = [group for group in found if group.is_prefix] or found
        if len(found) != 1:
            raise Refusal(f"It is a label, but its name fits {len(found) or 'no'} cases. Name it <case>_seg.")
        return found[0]
