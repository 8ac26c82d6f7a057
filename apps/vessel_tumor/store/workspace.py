"""Everything stored for one set of studies."""

import errno
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.store.accounts.audit import AuditTrail
from vessel_tumor.store.archive.copies import stored_copies
from vessel_tumor.store.cases.assessments import AssessmentStore
from vessel_tumor.store.cases.deleted import Deletions
from vessel_tumor.store.cases.dicom_index import DicomIndex
from vessel_tumor.store.cases.directory import Directory
from vessel_tumor.store.cases.studies import Studies
from vessel_tumor.store.cases.upload_titles import UploadTitles
from vessel_tumor.store.cases.uploads import TRASH, Uploads
from vessel_tumor.store.cleanup import OpenLock, remove, unfinished_files
from vessel_tumor.store.database import ACCOUNTS, AUDIT, INDEX, Database
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.labels.mask_cache import MaskCache, folder_name
from vessel_tumor.store.labels.reservations import ReservationStore
from vessel_tumor.store.labels.reviews import Reviews
from vessel_tumor.store.labels.stock_import import adopt_stock_metadata
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.labels.submissions import Submissions
from vessel_tumor.store.locations import Location, default_workspace, require_existing, require_usable, writable_root
from vessel_tumor.store.models.holdouts import HoldoutStore
from vessel_tumor.store.models.runs import RunStore
from vessel_tumor.store.models.versions import SHIPPED_STARTERS, VersionStore
from vessel_tumor.store.page_files import OwnedFolders
from vessel_tumor.store.stored_files import StoredFiles, named_by
from vessel_tumor.store.task_files import TaskFiles

if TYPE_CHECKING:
    from vessel_tumor.store.accounts.store import Accounts
    from vessel_tumor.store.archive.mirror import Archive


# What lies in the workspace besides the files that its stores declare.
FILES = (
    *(StoredFiles(name, backup="database") for name in (INDEX, ACCOUNTS, AUDIT)),
    *map(StoredFiles, ("*.lock", "*.sqlite-journal", "*.sqlite.damaged-*")),
    # Labels and uploads of studies that cannot be written. Backup and deletion treat them as part of those.
    StoredFiles("studies"),
    StoredFiles("models/*/*/*", backup=True),
    StoredFiles("scratch/*", temporary=True),
    StoredFiles("page/results/*", of_patients=named_by("cache", "-")),
    *(StoredFiles(pattern, purge="again") for pattern in ("views/*", "alignments/*/*")),
    *(StoredFiles(pattern, purge="once") for pattern in ("sessions/*", "page/uploads/*", "checkpoints/*")),
    StoredFiles(f"page/results/{folder_name('')}-*", purge="once"),
    StoredFiles("scratch/training", purge="once"),
)


class Workspace:
    def __init__(self, studies: Location, folder: Path | None = None, starters: Path | None = SHIPPED_STARTERS) -> None:
        require_usable(studies)
        self.location = studies.resolve() if isinstance(studies, Path) else studies
        self.folder = (folder or default_workspace(self.location)).resolve()
        if isinstance(self.location, Path) and self.location.is_dir():
            self.root = self.location
        else:
            # It holds labels and copies of patients' scans, away from whatever guards the originals.
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.root = self.folder / "studies"
            self.root.mkdir(exist_ok=True)
        self.writable_root = writable_root(self.root, self.folder)
        self.alignments = self.folder / "alignments"
        self.starters = starters.resolve() if starters else None
        self.scratch = self.folder / "scratch"
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES):
                raise
            raise Refusal(
                f"The workspace {self.folder} cannot be written. For read-only studies, put it elsewhere with "
                "`--workspace DIR` or `--conf workspace DIR`."
            ) from None
        self._open_lock = OpenLock(self.folder / "open.lock")
        self.database = Database(self.folder / INDEX)
        self.tasks = TaskFiles(self.folder / "tasks")
        # A cycle would keep the workspace open after its last user has gone.
        own = weakref.proxy(self)
        self.labels = LabelStore(
            self.root, self.writable_root, self.folder, self.database, lambda: own.studies.at_hand.cases
        )
        self.reviews = Reviews(self.database, self.labels, self.folder / "refused")
        self.reservations = ReservationStore(self.database)
        self.assessments = AssessmentStore(self.database)
        self.deletions = Deletions(self.database)
        self.mask_cache = MaskCache(self.folder / "drafts", self.deletions)
        self.submissions = Submissions(self.labels, self.reservations, self.mask_cache)
        self.upload_titles = UploadTitles(self.folder / "upload-titles")
        self.results = OwnedFolders(self.folder / "page" / "results", "result", most_each=12)
        self.dropped = OwnedFolders(self.folder / "page" / "uploads", "upload", most_each=3)
        self.versions = VersionStore(self.folder / "models", self.database, self.starters)
        self.holdouts = HoldoutStore(self.database)
        self.runs = RunStore(self.database, self.folder / "training.lock")
        self.dicom_index = DicomIndex(self.folder / "dicom-headers.sqlite")
        self.audit = AuditTrail(self.folder / AUDIT)

    @cached_property
    def accounts(self) -> "Accounts":
        from vessel_tumor.store.accounts.store import Accounts

        return Accounts(self.folder / ACCOUNTS)

    @cached_property
    def archive(self) -> "Archive | None":
        if isinstance(self.location, Path):
            return None
        from vessel_tumor.store.archive.corrections import Corrections
        from vessel_tumor.store.archive.mirror import Archive

        corrections = Corrections(self.database, self.labels, self.submissions)
        return Archive(
            self.location,
            self.folder / "archive",
            self.database,
            self.labels,
            corrections,
            self.dicom_index,
            self.tasks,
        )

    @cached_property
    def studies(self) -> Studies:
        zipped = self.location if isinstance(self.location, Path) and self.location != self.root else None
        studies = Studies(
            self.root,
            self.writable_root,
            self.database,
            self.folder,
            self.dicom_index,
            self.tasks,
            zipped or self.archive,
        )
        with unless_disk_is_full():
            adopt_stock_metadata(self.database, self.labels, studies.at_hand.cases.values())
        return studies

    @cached_property
    def directory(self) -> Directory:
        return Directory(self.root, self.archive)

    @property
    def uploads(self) -> Uploads:
        return Uploads(self.studies, self.labels, self.database)

    def stored_files(self) -> list[StoredFiles]:
        """Returns the declarations of all that the workspace may hold."""
        declared = [*self.labels.stored_files(), *self.reviews.stored_files(), *stored_copies(self.labels)]
        return [*FILES, *TaskFiles.FILES, *MaskCache.FILES, *UploadTitles.FILES, *DicomIndex.FILES, TRASH, *declared]

    def catch_up(self, patience: float | None = None) -> None:
        """Take in the studies and corrections that an archive has gained."""
        if self.archive:
            self.archive.sync(patience)

    def remove_leftovers(self) -> None:
        """Delete what killed processes left half-written, unless it may be a live one's."""
        with self._open_lock.alone() as alone:
            if alone:
                leftovers = unfinished_files(self.folder, self.writable_root)
                leftovers.update(*(files.under(self.folder) for files in self.stored_files() if files.temporary))
                for path in leftovers - self.labels.transactions.staged():
                    remove(path)

    def no_deletion(self) -> FileLock:
        """Returns the lock of a deletion. A backup takes it too, so as not to hold half a patient."""
        return FileLock(self.folder / "deletion.lock")

    def require_outside(self, output: Path) -> None:
        if any(output.resolve().is_relative_to(place) for place in (self.root, self.folder)):
            raise Refusal(f"{output} lies in the studies, where it would be read as more scans. Put it elsewhere.")

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """Yields a temporary folder in the workspace: patients' scans stay out of the system's."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Path(folder)

    @contextmanager
    def trial(self, *, starters: bool) -> Iterator["Workspace"]:
        """Yields a workspace with the same cases and labels, whose model versions are then thrown away."""
        with self.temporary_folder() as folder:
            trial = Workspace(self.root, folder, self.starters if starters else None)
            trial.studies, trial.labels, trial.alignments = self.studies, self.labels, self.alignments
            trial.reviews, trial.tasks = self.reviews, self.tasks
            yield trial


@contextmanager
def visiting(
    studies: Location, folder: Path | None = None, starters: Path | None = SHIPPED_STARTERS
) -> Iterator[Workspace]:
    """Yields the studies' workspace or, if they have none, a temporary one: looking leaves nothing behind."""
    if (folder or default_workspace(studies)).exists():
        yield Workspace(studies, folder, starters)
    else:
        with tempfile.TemporaryDirectory() as passing:
            yield Workspace(studies, Path(passing), starters)


@contextmanager
def workspace_near(place: Location, folder: Path | None, starters: Path | None) -> Iterator[Workspace]:
    """Yields a workspace for models, choices and caches: `folder`, else that around `place`, else an empty one."""
    if isinstance(place, Path):
        require_existing(place)
    if folder and not (folder / INDEX).exists():
        raise NotFound(f"{folder} is not a workspace.")
    places = [place] if isinstance(place, str) else [place.absolute(), *place.absolute().parents]
    usual = (path for path in map(default_workspace, places) if (path / INDEX).exists())
    with tempfile.TemporaryDirectory() as passing:
        found = folder or next(usual, Path(passing))
        yield Workspace(found, found, starters)
