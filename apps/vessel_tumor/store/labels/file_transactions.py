"""Changing files together with their records, so that a kill or a full disk leaves both old or both new.

New files are written under hidden names first. The transaction lists the moves that put them in place, and whoever
opens the workspace next makes those that a killed process did not.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from vessel_tumor.errors import Conflict, disk_is_full
from vessel_tumor.store.database import Database
from vessel_tumor.store.files import staged_copy, sync_folder, unless_disk_is_full


class Move(NamedTuple):
    """Within one folder. It is due for as long as the staged file exists."""

    staged: Path
    # Empty if the staged file only stands for the deletions.
    name: str
    obsolete: list[str]

    def make(self) -> None:
        try:
            for name in self.obsolete:
                self.staged.with_name(name).unlink(missing_ok=True)
            if self.name:
                self.staged.replace(self.staged.with_name(self.name))
            else:
                self.staged.unlink()
        except PermissionError:
            # Going on would leave a label under another's name.
            raise Conflict(
                f"The server may not replace {self.staged.with_name(self.name or self.obsolete[0])}. "
                "No label can be saved until the admin allows that. Nothing is lost."
            ) from None
        sync_folder(self.staged.parent)


class FileTransaction:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self.moves: list[Move] = []

    def put(self, source: Path, target: Path, instead_of: Iterable[Path] = ()) -> None:
        obsolete = [path.name for path in instead_of if path != target]
        self.moves.append(Move(staged_copy(source, target), target.name, obsolete))

    def delete(self, path: Path) -> None:
        self.moves.append(Move(staged_copy(None, path), "", [path.name]))

    def abandon(self) -> None:
        for move in self.moves:
            move.staged.unlink(missing_ok=True)


class FileTransactions:
    def __init__(self, database: Database, *folders: Path) -> None:
        """Files lie under the `folders`, which are recorded by name alone, since a workspace may be moved."""
        self._database, self._folders = database, {folder.name: folder for folder in folders}
        if self.staged():
            with unless_disk_is_full(), database.writing() as connection:
                self._catch_up(connection)

    def staged(self) -> set[Path]:
        """Return the files of moves that were committed."""
        return {self._move(*row).staged for row in self._database.read("SELECT * FROM moves")}

    @contextmanager
    def changing(self) -> Iterator[FileTransaction]:
        with self._database.writing() as connection:
            self._catch_up(connection)
            change = FileTransaction(connection)
            try:
                yield change
                connection.executemany("INSERT INTO moves VALUES (?, ?)", map(self._row, change.moves))
            except BaseException:
                change.abandon()
                raise
            # The lock then outlasts the commit, so nobody reads the new records beside the old files.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            try:
                connection.commit()
            except sqlite3.Error as error:
                # After any other error the commit may stand.
                if disk_is_full(error):
                    change.abandon()
                raise
            for move in change.moves:
                move.make()
            if change.moves:
                with unless_disk_is_full():
                    connection.execute("DELETE FROM moves")

    def _row(self, move: Move) -> tuple[str, str]:
        name, folder = next(entry for entry in self._folders.items() if move.staged.is_relative_to(entry[1]))
        return name, json.dumps([str(move.staged.relative_to(folder)), move.name, move.obsolete])

    def _move(self, folder: str, text: str) -> Move:
        staged, name, obsolete = json.loads(text)
        return Move(self._folders[folder] / staged, name, obsolete)

    def _catch_up(self, connection: sqlite3.Connection) -> None:
        for number, *row in connection.execute("SELECT rowid, * FROM moves ORDER BY rowid").fetchall():
            if (move := self._move(*row)).staged.exists():
                move.make()
            # A workspace may be opened for its models alone, without its studies.
            if move.staged.parent.exists():
                connection.execute("DELETE FROM moves WHERE rowid = ?", (number,))
