"""How a store declares its files, so that backup, deletion and clean-up need no lists of their own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vessel_tumor.store.cases.deleted import DeletionMarks, Kind

Finder = Callable[[list[Path], DeletionMarks], Iterable[Path]]


@dataclass(frozen=True)
class StoredFiles:
    """The files or folders of a workspace that match a pattern. By default, a cache with no patient's data."""

    pattern: str
    # Whether backups hold them, or else which of them. A database is copied at one moment.
    backup: bool | Literal["database"] | Callable[[list[Path]], Iterable[Path]] = False
    # Finds those of deleted patients.
    of_patients: Finder | None = None
    # Where nothing says whose they are, every deletion takes all. It does so again for what requests cached meanwhile.
    purge: Literal["never", "once", "again"] = "never"
    # Whether they are of no use once their process has ended.
    temporary: bool = False

    def under(self, folder: Path) -> list[Path]:
        return sorted(folder.glob(self.pattern))


def named_by(kind: Kind, separator: str = "/") -> Finder:
    """Returns a finder of the entries whose name, up to the separator, is marked as deleted."""
    return lambda paths, marks: (path for path in paths if marks.has(kind, path.name.partition(separator)[0]))
