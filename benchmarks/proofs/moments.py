"""Signalling a process at the very system call with which it touches a file.

Linux sends the signal itself, as the one that announces an inotify event, so the server needs no hook for it.
"""

import ctypes
import fcntl
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

# From <sys/inotify.h>. In a folder, they tell of its entries.
WRITTEN, MOVED_IN, CREATED, ONCE = 0x2, 0x80, 0x100, 0x80000000
PATIENCE_SECONDS = 120
Found = TypeVar("Found")
_libc = ctypes.CDLL(None, use_errno=True)


class Event(NamedTuple):
    # Within the studies.
    path: str
    kind: int


class Moment(NamedTuple):
    phase: str
    name: str
    # It comes with the last of these. With none, it comes when the request has been answered.
    events: tuple[Event, ...]


_SCRATCH, _HISTORY, _MODELS, _CHECKPOINTS, _INDEX, _AUDIT = (
    f".vessel_tumor/{name}"
    for name in ("scratch", "history", "models/vessel", "checkpoints", "index.sqlite", "audit.sqlite")
)
_COMMITTING, _STORED = Event(_INDEX, WRITTEN), Event(_MODELS, MOVED_IN)
MOMENTS = (
    Moment("save", "the upload arrives", (Event(_SCRATCH, CREATED),)),
    Moment("save", "the history is written", (Event(_HISTORY, WRITTEN),)),
    Moment("save", "the label is written", (Event("labels/final", WRITTEN),)),
    Moment("save", "the index commits", (_COMMITTING,)),
    Moment("save", "the history's file is in place", (Event(_HISTORY, MOVED_IN),)),
    Moment("save", "the label is in place", (Event("labels/final", MOVED_IN),)),
    Moment("save", "the save is acknowledged", ()),
    Moment("verdict", "the verdict commits", (_COMMITTING,)),
    Moment("training", "the trainer starts", ()),
    Moment("training", "a case is prepared", (_COMMITTING, Event(f"{_SCRATCH}/training", WRITTEN))),
    Moment("training", "a checkpoint is written", (Event(_CHECKPOINTS, WRITTEN),)),
    Moment("training", "progress commits", (Event(_CHECKPOINTS, MOVED_IN), _COMMITTING)),
    Moment("promotion", "the version is written", (Event(_MODELS, CREATED),)),
    Moment("promotion", "the version is in place", (_STORED,)),
    Moment("promotion", "the promotion commits", (_STORED, _COMMITTING)),
    Moment("promotion", "the promotion has committed", (_STORED, _COMMITTING, Event(_AUDIT, WRITTEN))),
)
WATCHED_FOLDERS = (_HISTORY, _MODELS, _CHECKPOINTS, "labels/final")


def awaited(condition: Callable[[], Found], seconds: float = PATIENCE_SECONDS) -> Found:
    """Its first true value, or its last."""
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


@contextmanager
def _watch(studies: Path, event: Event, pid: int, number: int) -> Iterator[int]:
    descriptor = _libc.inotify_init1(os.O_CLOEXEC)
    try:
        if pid:
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, pid)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
        if _libc.inotify_add_watch(descriptor, bytes(studies / event.path), ctypes.c_uint32(event.kind | ONCE)) < 0:
            raise OSError(ctypes.get_errno(), f"Cannot watch {event.path}")
        yield descriptor
    finally:
        os.close(descriptor)


def signal_at(
    studies: Path, events: Sequence[Event], writer: psutil.Process, signals: dict[int, int], begin: Callable[[], None]
) -> bool:
    """Sends each process its signal at the last of the writer's events. False if one of them never came.

    It calls `begin` once the first is watched for. The writer is stopped at the others, so that it cannot run ahead.
    """
    for count, event in enumerate(events, 1):
        sent = signals if count == len(events) else {writer.pid: signal.SIGSTOP}
        with ExitStack() as stack:
            descriptors = [stack.enter_context(_watch(studies, event, *entry)) for entry in sent.items()]
            begin() if count == 1 else writer.resume()
            if not select.select(descriptors, [], [], PATIENCE_SECONDS)[0]:
                return False
        if sent.get(writer.pid) == signal.SIGSTOP:
            awaited(lambda: writer.status() == psutil.STATUS_STOPPED)
    return True
