"""Cases as the studies and series that OHIF shows: stacks of slices, made from any scan that the app reads."""

import hashlib
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import ClassVar, Literal
from weakref import WeakValueDictionary

import numpy as np
from nibabel import orientations

from vessel_tumor.errors import NotFound
from vessel_tumor.imaging.dicom.records import Series
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.intensities import standardise_intensities
from vessel_tumor.imaging.names import UNKNOWN
from vessel_tumor.imaging.scan import subsample
from vessel_tumor.inference.turns import segmentation_slot
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.server.monailabel.datastore import VIEW_IDLE_SECONDS
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.catalog import Catalog
from vessel_tumor.store.cases.listing import stamp_of
from vessel_tumor.store.files import remove_idle, replacing
from vessel_tumor.store.workspace import Workspace

# Of the files of one case; of a DICOM study's series; or of a case's sequences, registered onto one of them.
Kind = Literal["case", "dicom", "onto"]
# Where columns, rows and slices run on a radiologist's screen, for sagittal, coronal and axial slices.
UPRIGHT = ("PIR", "LIP", "LPS")
# A stack's bright tissue has this value, so that its window is known before its voxels are read.
WHITE = 1000
# OHIF shows a label on another series only if their positions agree to a hundred-thousandth of a millimetre.
SAME_PLACE_MM = 1e-8


@dataclass(frozen=True)
class Stack:
    """One series as OHIF is sent it."""

    study_uid: str
    # The name that the other routes know its scan by.
    image: str
    sequence: str
    number: int | None
    description: str
    grid: Grid
    # Gives what changes when its voxels do.
    stamp: Callable[[], object]
    read: Callable[[], Volume]

    @property
    def uid(self) -> str:
        return uid_of(self.study_uid, self.image)

    @cached_property
    def voxels_uid(self) -> str:
        return uid_of(self.uid, self.stamp())


def uid_of(*parts: object) -> str:
    return f"2.25.{_digits_of(parts, 16)}"


def _digits_of(value: object, size: int = 8) -> str:
    """Return a digest of so many bytes in decimal. Two of the usual size leave a UID room in its 64 characters."""
    return str(int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:size]))


@lru_cache(maxsize=1)
def _studies_of(catalog: Catalog) -> dict[str, tuple[Kind, str]]:
    """Return the kind and the name of each study that OHIF may ask for, by their digits in its UID."""
    studies: list[tuple[Kind, str]] = []
    for case in catalog.cases.values():
        studies.append(("case", case.id))
        studies += [("onto", View(case, sequence).id) for sequence in case.sequences]
    for study in catalog.dicom_studies:
        studies.append(("dicom", study.uid))
        studies += [("onto", series.uid) for series in study.series]
    return {_digits_of(study): study for study in studies}


def image_of(case: Case, sequence: str) -> str:
    """Return the name of one of a case's scans. In DICOM it is the series' UID, as in an archive."""
    series = case.sequences[sequence].series
    return series.uid if series else View(case, sequence).id


def _copy_stamp(case: Case) -> str:
    """Return what changes when a case's registered copies do."""
    return f"{case.cache_key} {case.task.register}"


def shown_grid(view: View) -> Grid:
    """Return the view's voxels with its slices kept, each turned upright. DICOM is shown as it was written."""
    grid = view.source.header.grid
    if view.source.series:
        return grid
    own = orientations.io_orientation(grid.affine)
    turn = orientations.ornt_transform(own, orientations.axcodes2ornt(UPRIGHT[int(own[2, 0])]))
    shape = tuple(grid.shape[axis] for axis in np.argsort(turn[:, 0]))
    return Grid(shape, grid.affine @ orientations.inv_ornt_aff(turn, grid.shape))


class Stacks:
    """Finds a workspace's stacks by their study's UID, which is a digest of what it holds and so outlasts a restart."""

    _locks: ClassVar[WeakValueDictionary[Path, threading.Lock]] = WeakValueDictionary()
    _taking_a_lock = threading.Lock()

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # A browser keeps unsaved work by study, and another folder on this port may have the same case ids.
        self._root = f"2.25.{_digits_of(str(workspace.folder))}."

    def study_uid(self, kind: Kind, name: str) -> str:
        return self._root + _digits_of((kind, name))

    def study_uid_of(self, case: Case) -> str:
        return self.study_uid("dicom", case.study.uid) if case.study else self.study_uid("case", case.id)

    def study_uid_onto(self, view: View) -> str:
        """Return the UID for the copies on a view's voxels. OHIF loads a study once, so it changes with the case."""
        name = view.series_uid or View(view.case, view.sequence).id
        return f"{self.study_uid('onto', name)}.{zlib.crc32(_copy_stamp(view.case).encode())}"

    def is_own(self, study_uid: str) -> bool:
        return study_uid.startswith(self._root)

    def meaning(self, study_uid: str) -> tuple[Kind, str]:
        """Return the kind and the name that a study's UID was made from."""
        digits = study_uid.removeprefix(self._root).partition(".")[0]
        if found := _studies_of(self._workspace.studies.at_hand).get(digits):
            return found
        raise NotFound("This server has no such study. Open the case from the study list.")

    def of_study(self, study_uid: str) -> list[Stack]:
        kind, name = self.meaning(study_uid)
        catalog = self._workspace.studies.at_hand
        if kind == "dicom":
            study = catalog.study(name)
            return [_of_series(study_uid, one, study.sequence_of(one)) for one in study.series if one.grid]
        view = catalog.view(name)
        if kind == "onto":
            return [self._registered(study_uid, view, one) for one in view.case.sequences if one != view.sequence]
        return [_of_view(study_uid, View(view.case, sequence)) for sequence in view.case.sequences]

    def _registered(self, study_uid: str, onto: View, sequence: str) -> Stack:
        case = onto.case

        def read() -> Volume:
            with segmentation_slot():
                return align(case.task, case.read(), self._workspace.alignments).shown(sequence, onto.sequence)

        image, description = image_of(case, sequence), f"{sequence}, registered"
        return Stack(study_uid, image, sequence, None, description, shown_grid(onto), partial(_copy_stamp, case), read)

    def register(self, onto: View) -> tuple[list[str], list[Stack]]:
        """Return the scans that match the view's, and stacks on its voxels for those that lie otherwise."""
        if len(onto.case.sequences) == 1:
            return [image_of(onto.case, onto.sequence)], []
        with segmentation_slot():
            return self._register(onto)

    def _register(self, onto: View) -> tuple[list[str], list[Stack]]:
        case, grid = onto.case, shown_grid(onto)
        aligned, copies = align(case.task, case.read(), self._workspace.alignments), []
        for sequence in (name for name in aligned.volumes if name != onto.sequence):
            moved, own = aligned.shown(sequence, onto.sequence), shown_grid(View(case, sequence))
            same_grid = own.shape == grid.shape and np.allclose(own.affine, grid.affine, rtol=0, atol=SAME_PLACE_MM)
            if not (same_grid and np.array_equal(moved.voxels, aligned.volumes[sequence].canonical().voxels)):
                copies.append(self._registered(self.study_uid_onto(onto), onto, sequence))
                # Without the stack's lock, whose holder may be waiting for this turn to end.
                self._keep(copies[-1], moved)
        return [image_of(case, sequence) for sequence in aligned.volumes], copies

    def slices(self, stack: Stack) -> np.ndarray:
        """Return a stack's pixels as (slice, row, column). They are kept on disk, since each is asked for alone."""
        path = self._path(stack)
        with self._taking_a_lock:
            lock = self._locks.setdefault(path, threading.Lock())
        with lock:
            if not path.exists():
                self._keep(stack, standardise_intensities(stack.read()))
            path.parent.touch()
            return np.load(path, mmap_mode="r")

    def _path(self, stack: Stack) -> Path:
        return self._workspace.folder / "views" / stack.voxels_uid / "slices.npy"

    def _keep(self, stack: Stack, volume: Volume) -> None:
        path = self._path(stack)
        remove_idle(path.parents[1], VIEW_IDLE_SECONDS)
        if not path.exists():
            with replacing(path) as hidden:
                np.save(hidden, _pixels(volume, stack.grid))


def _of_view(study_uid: str, view: View) -> Stack:
    number = list(view.case.sequences).index(view.sequence) + 1
    description = view.case.inputs[0] if view.sequence == UNKNOWN else view.sequence
    stamp = view.source.stamp, view.source.channel
    return Stack(study_uid, view.id, view.sequence, number, description, shown_grid(view), lambda: stamp, view.read)


def _of_series(study_uid: str, series: Series, sequence: str) -> Stack:
    from vessel_tumor.imaging.dicom.series import read_series

    def stamp() -> object:
        return [stamp_of(path) for path in sorted({file.path for file in series.files})]

    assert series.grid
    description = f"{series.description}, slabs joined" if series.slabs else series.description
    return Stack(
        study_uid, series.uid, sequence, series.number, description, series.grid, stamp, partial(read_series, series)
    )


def _pixels(volume: Volume, grid: Grid) -> np.ndarray:
    """Return a volume's slices on the grid as 16-bit pictures, with bright tissue at WHITE."""
    voxels = resampled(volume, grid, labels=False).voxels
    sample = np.abs(subsample(voxels).astype(np.float32))
    bright = np.percentile(sample[sample > 0], 99.9) if sample.any() else 1
    pixels, limits = np.empty(voxels.T.shape, "<i2"), np.iinfo(np.int16)
    for picture, plane in zip(pixels, voxels.T, strict=True):
        picture[:] = np.rint(plane * np.float32(WHITE / bright)).clip(limits.min, limits.max)
    return pixels
