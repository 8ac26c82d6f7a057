"""Everything stored for one studies folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from vessel_tumor.errors import NotFound
from vessel_tumor.workspace.database import Database
from vessel_tumor.workspace.holdouts import HoldoutStore
from vessel_tumor.workspace.labels import LabelStore
from vessel_tumor.workspace.runs import RunStore
from vessel_tumor.workspace.studies import Studies
from vessel_tumor.workspace.versions import SHIPPED_STARTERS, VersionStore

FOLDER_NAME = ".vessel_tumor"
INDEX = "index.sqlite"


class Workspace:
    def __init__(self, studies: Path, folder: Path | None = None, starters: Path | None = SHIPPED_STARTERS) -> None:
        if not studies.is_dir():
            raise NotFound(f"The studies folder {studies} does not exist.")
        self.root = studies.resolve()
        self.folder = (folder or self.root / FOLDER_NAME).resolve()
        self.starters = starters.resolve() if starters else None
        self.scratch = self.folder / "scratch"
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.database = Database(self.folder / INDEX)
        self.labels = LabelStore(self.root, self.database, self.folder / "history")
        self.versions = VersionStore(self.folder / "models", self.database, self.starters)
        self.holdouts = HoldoutStore(self.database)
        self.runs = RunStore(self.database, self.folder / "training.lock")

    @cached_property
    def studies(self) -> Studies:
        return Studies(self.root, self.database, self.folder)

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """Patients' scans stay with the studies, not in the system's temporary folder."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Path(folder)

    @contextmanager
    def trial(self, *, starters: bool) -> Iterator["Workspace"]:
        """The same cases and labels, with model versions of its own that are then thrown away."""
        with self.temporary_folder() as folder:
            trial = Workspace(self.root, folder, self.starters if starters else None)
            trial.studies, trial.labels = self.studies, self.labels
            yield trial


@contextmanager
def visiting(
    studies: Path, folder: Path | None = None, starters: Path | None = SHIPPED_STARTERS
) -> Iterator[Workspace]:
    """The studies' workspace or, if they have none, a passing one: looking leaves nothing behind."""
    if (folder or studies / FOLDER_NAME).exists():
        yield Workspace(studies, folder, starters)
    else:
        with tempfile.TemporaryDirectory() as passing:
            yield Workspace(studies, Path(passing), starters)


@contextmanager
def models_near(path: Path, folder: Path | None, starters: Path | None) -> Iterator[VersionStore]:
    """The versions in `folder`, else those of the studies that `path` lies in, else the starters alone."""
    if not path.exists():
        raise NotFound(f"{path} does not exist.")
    if folder and not (folder / INDEX).exists():
        raise NotFound(f"{folder} is not a workspace.")
    places = (place / FOLDER_NAME for place in (path.absolute(), *path.absolute().parents))
    with tempfile.TemporaryDirectory() as passing:
        found = folder or next((place for place in places if (place / INDEX).exists()), Path(passing))
        yield Workspace(found, found, starters).versions
