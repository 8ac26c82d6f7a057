"""The files of one case before it has an id, and the volumes among them that are no cases."""

from dataclasses import dataclass, field
from pathlib import Path

from vessel_tumor.imaging.legends import Legend
from vessel_tumor.imaging.names import UNKNOWN, ParsedName, fold_name, titles, words
from vessel_tumor.store.cases.case import Source
from vessel_tumor.store.cases.patient_keys import key_of_files

SHORTEST_DATE = len("20240102")


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str
    # Its name within `path`, if that is a zip.
    member: str = ""

    def name_under(self, root: Path) -> str:
        name = self.path.relative_to(root) if self.path.is_relative_to(root) else self.path.name
        return f"{name}/{self.member}".rstrip("/").encode(errors="replace").decode()


@dataclass
class FileGroup:
    # The folder that was searched, and the one under it that the files belong to.
    root: Path
    folder: Path
    name: str
    # The name without its sequence words.
    patient: str
    # Whether `name` is a prefix shared by a file per sequence, rather than one file's own name.
    is_prefix: bool
    # What its first file's name says.
    parsed: ParsedName
    # What its id is remembered by: its own key, then those that its files had while they were grouped otherwise.
    keys: list[str] = field(default_factory=list)
    # The study that its sidecars name, if any.
    study: str = ""
    uploaded: bool = False
    # Each file with its sequence, if it holds just one.
    files: dict[Path, str | None] = field(default_factory=dict)
    sequences: dict[str, Source] = field(default_factory=dict)
    label: Path | None = None
    legend: Legend | None = None
    legend_is_certain: bool = False
    fault: str | None = None
    notes: tuple[str, ...] = ()

    def key_for(self, name: str, *, is_prefix: bool, folder: Path | None = None) -> str:
        place = (folder or self.folder).relative_to(self.root).as_posix()
        return f"{place}/{fold_name(name)}{'/*' if is_prefix else ''}"

    def patient_key(self, *, certain: bool = False) -> str:
        return key_of_files(self.folder.relative_to(self.root).parts, self.patient, certain=certain)

    def add(self, sequence: str, source: Source) -> None:
        if other := self.sequences.get(sequence):
            self.fault = f"{other.path.name} and {source.path.name} are both its {titles([sequence])}. Keep one."
        self.sequences[sequence] = source


def strays(groups: list[FileGroup]) -> list[FileGroup]:
    """Return the unnamed volumes among a patient's sequences in one folder. They are not angiograms of their own."""
    patients = {words(group.name) for group in groups if group.is_prefix and len(group.sequences) > 1}
    is_patient_folder = patients in ({()}, {words(groups[0].folder.name)})
    return [
        group
        for group in groups
        if list(group.sequences) == [UNKNOWN]
        and not group.uploaded
        and (is_patient_folder or not patients.isdisjoint(_owners(words(group.name))))
    ]


def _owners(name: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the patients' names that a name may extend. A converter puts the protocol before the study's date."""
    prefixes = [name[:end] for end in range(1, len(name))]
    dates = [word for word in name if word.isdigit() and len(word) >= SHORTEST_DATE]
    return prefixes + [(*prefix, date) for prefix in prefixes for date in dates]
