"""Progress bars and tables, without a library: a bare training host has none for them."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
BAR_WIDTH = 24


def printable(text: object) -> str:
    """Replace control characters with "?", so that file names cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text))


class ProgressBar:
    """Redrawn in place on a terminal; a line for every tenth in a log."""

    def __init__(self) -> None:
        self._tenth = -1

    def show(self, share: float, text: str) -> None:
        line = f"[{'#' * int(share * BAR_WIDTH):.<{BAR_WIDTH}}] {share:4.0%} {printable(text)}"
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)
        elif int(share * 10) > self._tenth:
            self._tenth = int(share * 10)
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def with_progress(items: Iterable[Item], total: int, activity: str) -> Iterator[Item]:
    """Yield the items, and show a progress bar meanwhile."""
    with ProgressBar() as bar:
        bar.show(0, f"{activity}: 0 of {total}")
        for count, item in enumerate(items, 1):
            yield item
            bar.show(count / total, f"{activity}: {count} of {total}")


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. The first row is the heading."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else printable(value)
