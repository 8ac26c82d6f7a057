"""A case: one patient's files, and how to read them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.dicom.records import Seg, Series
from vessel_tumor.imaging.formats import read_scan
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.legends import Legend
from vessel_tumor.imaging.names import UNKNOWN, find_spelling, titles
from vessel_tumor.imaging.scan import subsample
from vessel_tumor.learning.threads import in_parallel
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.identity import Identity
from vessel_tumor.tasks import Task

SEQUENCE_MARK = "@"
RIGHT_HANDED = "@right-handed"
LARGEST_LABEL_VALUE = 4


@dataclass(frozen=True)
class Source:
    path: Path
    channel: int
    header: Header
    # Changes when the file does.
    stamp: tuple[int, ...]
    # For DICOM. `path` is then one of its files.
    series: Series | None = None

    def __str__(self) -> str:
        return str(self.series or self.path.name)


@dataclass(frozen=True)
class Study:
    """A DICOM study."""

    uid: str
    series: tuple[Series, ...]
    # Oldest first.
    segs: tuple[Seg, ...]
    # By sequence: the UID of the series that a person chose, or "none".
    chosen: Mapping[str, str]
    # An archive's segmentations are imported as labels; a folder's are read where they lie.
    in_archive: bool = False
    # In an archive, its cases' stamp, so that a score stays valid while the study is not here.
    stamp: str = ""
    assignment: TaskAssignment = field(default_factory=TaskAssignment, compare=False)

    def sequence_of(self, series: Series) -> str:
        """Return what a person chose it as, else what a task's file spells it as, else what its header says."""
        spelled = find_spelling(series.description, self.assignment.spellings)
        chosen = (sequence for sequence, uid in self.chosen.items() if uid == series.uid)
        return next(chosen, spelled[1] if spelled else series.sequence)


@dataclass(frozen=True)
class Case:
    id: str
    task: Task
    # In the task's order, so the first gives the case its grid.
    sequences: Mapping[str, Source]
    # Other names that mean this case alone, folded, each with the sequence it points to.
    aliases: Mapping[str, str | None]
    # A label that came with the scans, and what dataset.json says its values mean.
    label_file: Path | None = None
    legend: Legend | None = None
    # False where dataset.json lies above the case but does not describe its files.
    legend_is_certain: bool = False
    study: Study | None = None
    # The DICOM segmentations that came with the scans and may be its label, newest first.
    segs: Sequence[Seg] = ()
    # What the user must settle before it is segmented or trained on, and what is only worth knowing.
    doubts: Sequence[str] = ()
    notes: Sequence[str] = ()
    # False while its scans are only listed in an archive. Its sources then hold nothing.
    fetched: bool = True
    fixed_stamp: str = ""
    # Whose its files' names say it is. None for DICOM.
    patient_name: str | None = None

    @property
    def reference(self) -> str:
        return next(iter(self.sequences))

    @property
    def grids(self) -> dict[str, Grid]:
        return {name: source.header.grid for name, source in self.sequences.items()}

    @property
    def inputs(self) -> list[str]:
        """Its sequences as its task names them."""
        return list(self.task.sequences if self.reference == UNKNOWN else self.sequences)

    @cached_property
    def stamp(self) -> str:
        """Changes when its scans are written, and outlasts a move or a restore. Two cases may have the same."""
        parts = [(name, one.path.name, one.channel, one.stamp[:2]) for name, one in self.sequences.items()]
        return self.fixed_stamp or hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    @cached_property
    def cache_key(self) -> str:
        """Stands for these very scans of this case, for whatever is made from their voxels and can be made again."""
        # A study's stamp holds its series' UIDs, and stays while its copy comes and goes.
        files = [] if self.study else [source.stamp for source in self.sequences.values()]
        return hashlib.sha256(repr([self.id, self.stamp, files]).encode()).hexdigest()[:32]

    @cached_property
    def identity(self) -> Identity:
        """Whose it is, by its DICOM header. It is empty for other files, and until an archive's case is fetched."""
        series = self.sequences[self.reference].series
        return Identity.of(series) if series else Identity()

    @property
    def title(self) -> str:
        """What people know it by. This may name the patient, so it belongs in no log."""
        return self.identity.title or self.id

    def patient_digest(self) -> str:
        """Returns the key that one patient's cases share, of every visit and task."""
        return self._patient_digest

    @cached_property
    def _patient_digest(self) -> str:
        if self.study:
            key = self.identity.key or f"study {self.study.uid}"
        else:
            key = f"files {self.id if self.patient_name is None else self.patient_name}"
        return hashlib.sha256(key.encode(errors="replace")).hexdigest()

    def missing(self, task: Task) -> list[str]:
        return [sequence for sequence in task.sequences if sequence not in self.inputs]

    def require_fit(self, task: Task) -> None:
        if not task.can_use(self.inputs):
            needed = titles(task.needs_one_of, " or ") or titles(task.sequences)
            advice = "" if task.name == self.task.name else f" Use the {self.task.name} model."
            if self.reference == UNKNOWN:
                advice = f" End its name with its sequence, as in {self.id}_{(task.needs_one_of or task.sequences)[0]}."
            reason = f"The {task.name} model needs {needed}, but {self.id} has {titles(list(self.sequences))}.{advice}"
            raise Refusal(" ".join([reason, *(self.notes if task is self.task else ())]))
        if task.name != self.task.name:
            raise Refusal(f"{self.id} is a case of the task {self.task.name}. Use the {self.task.name} model.")
        if self.doubts:
            raise Refusal(" ".join(self.doubts))

    def read(self, names: Iterable[str] | None = None) -> dict[str, Volume]:
        if not self.fetched:
            raise Refusal(f"{self.id} has not been fetched from the archive.")
        sources = {name: self.sequences[name] for name in names or self.sequences}
        # The channels of a 4D file are read once.
        wholes = {source.series or source.path: source for source in sources.values()}
        channels = dict(zip(wholes, in_parallel(_channels, wholes.values()), strict=True))
        volumes = {}
        for name, source in sources.items():
            voxels, grid = channels[source.series or source.path]
            voxels = voxels[..., source.channel]
            darkest, brightest = voxels.min(), voxels.max()
            if darkest == brightest:
                raise Refusal(f"Cannot use {source}: its {titles([name])} is blank.")
            if voxels.dtype.kind in "iu" and darkest == 0 and brightest <= LARGEST_LABEL_VALUE:
                raise Refusal(f"Cannot use {source}: it holds a label. End its name with _seg.")
            if source.series and all(np.isin(some, (0, brightest)).all() for some in (subsample(voxels), voxels)):
                raise Refusal(f"Cannot use {source}: it holds only two values, as a mask does.")
            volumes[name] = Volume(voxels, grid)
        return volumes


def _channels(source: Source) -> tuple[np.ndarray, Grid]:
    if source.series:
        from vessel_tumor.imaging.dicom.series import read_series

        volume = read_series(source.series)
        return volume.voxels[..., None], volume.grid
    header, voxels = read_scan(source.path)
    return voxels, header.grid


@dataclass(frozen=True)
class View:
    """A case as a client sees it: one 3D sequence."""

    case: Case
    # None when the client did not choose.
    chosen: str | None = None
    # Set when the client named a DICOM series, which need not be the one that the case's id leads to.
    series_uid: str = ""
    # A left-handed scan with its slices reversed. Newer Slicers do that unasked and older ones do not, and a click
    # does not say which: given this view, they all count slices alike.
    right_handed: bool = False

    def __post_init__(self) -> None:
        if self.chosen and self.chosen not in self.case.sequences:
            raise NotFound(f"{self.case.id} has no sequence {self.chosen!r}. It has: {', '.join(self.case.sequences)}.")

    @property
    def id(self) -> str:
        name = self.series_uid or (f"{self.case.id}{SEQUENCE_MARK}{self.chosen}" if self.chosen else self.case.id)
        return name + RIGHT_HANDED if self.right_handed else name

    @property
    def grid(self) -> Grid:
        own = self.source.header.grid
        if not self.right_handed:
            return own
        reversal = from_matvec(np.diag([1, 1, -1]), [0, 0, own.shape[2] - 1])
        return Grid(own.shape, own.affine @ reversal, own.measured, own.located)

    def made_right_handed(self) -> "View":
        return replace(self, right_handed=bool(np.linalg.det(self.source.header.grid.affine) < 0))

    @property
    def sequence(self) -> str:
        return self.chosen or self.case.reference

    @property
    def source(self) -> Source:
        return self.case.sequences[self.sequence]

    def read(self) -> Volume:
        return resampled(self.case.read([self.sequence])[self.sequence], self.grid, labels=False)
