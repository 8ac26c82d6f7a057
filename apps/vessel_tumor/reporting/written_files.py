"""Knowing a written file again, where its format has no place to say whose it is and whether it was edited."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vessel_tumor.store.files import replacing, sha256

# Beside the files. It holds their digests, under their names.
LEDGER = ".vessel-tumor-written"


def _entry(path: Path) -> Path:
    return path.parent / LEDGER / f"{path.name}.sha256"


def is_as_written(path: Path) -> bool:
    """Return whether `replacing_with_digest` wrote this file, and nobody has changed it since."""
    return path.is_file() and _entry(path).exists() and sha256(path) in _entry(path).read_text().split()


@contextmanager
def replacing_with_digest(path: Path) -> Iterator[Path]:
    """Replace a file as `replacing` does, and record its digest.

    The digest goes first, so a crash leaves a file that is known.
    """
    with replacing(path) as partial:
        yield partial
        _entry(path).parent.mkdir(exist_ok=True)
        with _entry(path).open("a") as entry:
            print(sha256(partial), file=entry)
