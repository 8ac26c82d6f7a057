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

    def name_under(self, root: Path) -> str:
        return str(self.path.relative_to(root)).encode(errors="replace").decode()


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
    """dcm2niix numbers each series. A folder with one full set of sequences, alike but for that, is one case."""
    parts = [group for group in groups if group.is_prefix]
    if not parts or any(group.fault or len(group.sequences) != 1 for group in parts):
        return groups
    sequences = [sequence for group in parts for sequence in group.sequences]
    names = {tuple(word for word in words(group.name) if not word.isdigit()) for group in parts}
    if len(names) > 1 or sorted(sequences) != sorted(task_of(sequences[0]).sequences):
        return groups
    first = parts[0]
    shared = [word for word in words(first.name) if all(word in words(group.name) for group in parts)]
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
