"""Writing files so that a crash leaves the old one or the new one, never a part."""

import hashlib
import os
import re
import secrets
import shutil
import sqlite3
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vessel_tumor.errors import Refusal, disk_is_full

LONGEST_NAME_BYTES = 200
# Starts the name of a file or folder that is still being written.
UNFINISHED = ".unfinished-"


@contextmanager
def unless_disk_is_full() -> Iterator[None]:
    """Ignore a full disk, for what can be written later."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if not disk_is_full(error):
            raise


def unfinished(path: Path) -> Path:
    """Returns a hidden name beside the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{UNFINISHED}{secrets.token_hex(4)}-{path.name}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a hidden path to write, then put it in place durably."""
    partial = unfinished(path)
    try:
        yield partial
        _sync_file(partial)
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def copy_durably(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        shutil.copyfile(source, partial)


def staged_copy(source: Path | None, target: Path) -> Path:
    """Make a durable copy, or an empty file, under a hidden name beside the target."""
    staged = unfinished(target)
    try:
        staged.touch()
        if source:
            shutil.copyfile(source, staged)
        _sync_file(staged)
        sync_folder(staged.parent)
    except BaseException:
        staged.unlink(missing_ok=True)
        raise
    return staged


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_idle(folder: Path, seconds: float) -> None:
    """Delete the sub-folders that have not been touched for this long."""
    for entry in folder.glob("*"):
        with suppress(FileNotFoundError):
            if time.time() - entry.stat().st_mtime > seconds:
                shutil.rmtree(entry, ignore_errors=True)


def safe_name(name: str) -> str:
    """Return a user's text, checked for use as one file name."""
    name = unicodedata.normalize("NFC", name)
    if not name.strip() or name.startswith(".") or re.search(r"[/\\\x00-\x1f\x7f\ud800-\udfff]", name):
        raise Refusal(f"{name!r} cannot name a file: it is empty, starts with a dot, or has a slash or control code.")
    if len(name.encode()) > LONGEST_NAME_BYTES:
        raise Refusal(f"A name may be at most {LONGEST_NAME_BYTES} bytes long.")
    return name
