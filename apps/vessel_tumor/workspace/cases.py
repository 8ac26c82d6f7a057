"""A case: one patient's files, and how to read them."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.formats import read_channels
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.labels import Legend
from vessel_tumor.imaging.names import UNKNOWN, titles
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.tasks import TASKS, Task

SEQUENCE_MARK = "@"
LARGEST_LABEL_VALUE = 4


def task_of(sequence: str) -> Task:
    """A volume that does not name its sequence goes to the task that needs only one."""
    if sequence == UNKNOWN:
        return next(task for task in TASKS.values() if len(task.sequences) == 1)
    return next(task for task in TASKS.values() if sequence in task.sequences)


@dataclass(frozen=True)
class Source:
    path: Path
    channel: int
    header: Header
    # Changes when the file does.
    stamp: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    id: str
    # In the task's order, so the first gives the case its grid.
    sequences: Mapping[str, Source]
    # Other names that mean this case alone, folded, each with the sequence it points to.
    aliases: Mapping[str, str | None]
    # A label that came with the scans, and what dataset.json says its values mean.
    label_file: Path | None = None
    legend: Legend | None = None
    # False where dataset.json lies above the case but does not describe its files.
    legend_is_certain: bool = False

    @property
    def reference(self) -> str:
        return next(iter(self.sequences))

    @property
    def task(self) -> Task:
        return task_of(self.reference)

    @property
    def grids(self) -> dict[str, Grid]:
        return {name: source.header.grid for name, source in self.sequences.items()}

    @cached_property
    def stamp(self) -> str:
        parts = [(name, source.path.name, source.channel, source.stamp) for name, source in self.sequences.items()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def missing(self, task: Task) -> list[str]:
        if self.reference == UNKNOWN and task is self.task:
            return []
        return [sequence for sequence in task.sequences if sequence not in self.sequences]

    def require_fit(self, task: Task) -> None:
        if not (missing := self.missing(task)):
            return
        needs = f"The {task.name} model needs {titles(task.sequences)}"
        if task is self.task:
            raise Refusal(f"{needs}, and {self.id} is missing {titles(missing)}.")
        advice = "" if self.reference == UNKNOWN else f" Use the {self.task.name} model."
        raise Refusal(f"{needs}, but {self.id} has {titles(list(self.sequences))}.{advice}")

    def read(self, names: Iterable[str] | None = None) -> dict[str, Volume]:
        sources = {name: self.sequences[name] for name in names or self.sequences}
        paths = list(dict.fromkeys(source.path for source in sources.values()))
        with ThreadPoolExecutor() as readers:
            files = dict(zip(paths, readers.map(read_channels, paths), strict=True))
        volumes = {}
        for name, source in sources.items():
            header, channels = files[source.path]
            voxels = channels[..., source.channel]
            darkest, brightest = voxels.min(), voxels.max()
            if darkest == brightest:
                raise Refusal(f"Cannot use {source.path.name}: its {titles([name])} is blank.")
            if voxels.dtype.kind in "iu" and darkest == 0 and brightest <= LARGEST_LABEL_VALUE:
                raise Refusal(f"Cannot use {source.path.name}: it holds a label. End its name with _seg.")
            volumes[name] = Volume(voxels, header.grid)
        return volumes

    def scan(self, task: Task) -> Scan:
        self.require_fit(task)
        return Scan.of(self.read())


@dataclass(frozen=True)
class View:
    """A case as a client sees it: one 3D sequence."""

    case: Case
    # None when the client did not choose.
    chosen: str | None = None

    def __post_init__(self) -> None:
        if self.chosen and self.chosen not in self.case.sequences:
            raise NotFound(f"{self.case.id} has no sequence {self.chosen!r}. It has: {', '.join(self.case.sequences)}.")

    @property
    def id(self) -> str:
        return f"{self.case.id}{SEQUENCE_MARK}{self.chosen}" if self.chosen else self.case.id

    @property
    def sequence(self) -> str:
        return self.chosen or self.case.reference

    @property
    def source(self) -> Source:
        return self.case.sequences[self.sequence]

    def read(self) -> Volume:
        return self.case.read([self.sequence])[self.sequence]
