"""The files of one case before it has an id, and the rules that join or drop such groups."""

from dataclasses import dataclass, field
from pathlib import Path

from vessel_tumor.imaging.labels import Legend
from vessel_tumor.imaging.names import UNKNOWN, titles, words
from vessel_tumor.workspace.cases import Source, task_of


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
class Group:
    folder: Path
    name: str
    # The name without its sequence words.
    patient: str
    # Whether `name` is a prefix shared by a file per sequence, rather than one file's own name.
    is_prefix: bool
    # Each file with its sequence, if it holds just one.
    files: dict[Path, str | None] = field(default_factory=dict)
    sequences: dict[str, Source] = field(default_factory=dict)
    label: Path | None = None
    legend: Legend | None = None
    legend_is_certain: bool = False
    fault: str | None = None

    def add(self, sequence: str, source: Source) -> None:
        if other := self.sequences.get(sequence):
            self.fault = f"{other.path.name} and {source.path.name} are both its {titles([sequence])}. Keep one."
        self.sequences[sequence] = source


def joined_across_series_numbers(groups: list[Group]) -> list[Group]:
    """dcm2niix numbers each series. Sequences alike but for that are one case if they are all, or in its folder."""
    parts = [group for group in groups if group.is_prefix]
    if not parts or any(group.fault or len(group.sequences) != 1 for group in parts):
        return groups
    sequences = [sequence for group in parts for sequence in group.sequences]
    names = {tuple(word for word in words(group.name) if not word.isdigit()) for group in parts}
    first = parts[0]
    shared = [word for word in words(first.name) if all(word in words(group.name) for group in parts)]
    is_full = len(sequences) == len(task_of(sequences[0]).sequences)
    is_own_folder = len(parts) > 1 and tuple(shared) == words(first.folder.name)
    if len(names) > 1 or len(set(sequences)) < len(sequences) or not (is_full or is_own_folder):
        return groups
    whole = Group(first.folder, "_".join(shared), "_".join(shared), True, legend=first.legend)
    for group in parts:
        whole.files |= group.files
        whole.sequences |= group.sequences
    return [whole, *(group for group in groups if not group.is_prefix)]


def strays(groups: list[Group]) -> list[Group]:
    """The unnamed volumes among a patient's sequences in one folder. They are not angiograms of their own."""
    patients = {words(group.name) for group in groups if group.is_prefix and len(group.sequences) > 1}
    is_patient_folder = patients in ({()}, {words(groups[0].folder.name)})
    return [
        group
        for group in groups
        if list(group.sequences) == [UNKNOWN]
        and (is_patient_folder or any(words(group.name)[:end] in patients for end in range(1, len(words(group.name)))))
    ]
