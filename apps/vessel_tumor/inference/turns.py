"""The queue for the cores: one segmentation at a time, in order of arrival, and none for a caller who has gone."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vessel_tumor.errors import Busy

MOST_WAITING = 24
SECONDS_BETWEEN_CHECKS = 0.2
_require_caller: ContextVar[Callable[[], None]] = ContextVar("require_caller", default=lambda: None)
_queue: deque[object] = deque()
_moved = threading.Condition()


@contextmanager
def checking_caller(require_caller: Callable[[], None]) -> Iterator[None]:
    """Have each wait within this block call `require_caller` now and then. It raises if the caller has gone."""
    before = _require_caller.set(require_caller)
    try:
        yield
    finally:
        _require_caller.reset(before)


def wait_while_wanted(changed: threading.Condition, is_ready: Callable[[], bool]) -> None:
    """Wait on a condition whose lock is held, unless the caller goes."""
    while not is_ready():
        changed.wait(SECONDS_BETWEEN_CHECKS)
        # The check may be slow, and others need the lock meanwhile.
        changed.release()
        try:
            _require_caller.get()()
        finally:
            changed.acquire()


@contextmanager
def segmentation_slot() -> Iterator[None]:
    """Wait until no other scan is being segmented: each uses every core, and a gigabyte of memory."""
    ticket = object()
    with _moved:
        # Those whose callers have just gone get the time to notice.
        if not _moved.wait_for(lambda: len(_queue) < MOST_WAITING, 2 * SECONDS_BETWEEN_CHECKS):
            raise Busy(f"{MOST_WAITING} segmentations are already waiting. Try again in a minute.")
        _queue.append(ticket)
    try:
        with _moved:
            wait_while_wanted(_moved, lambda: _queue[0] is ticket)
        yield
    finally:
        with _moved:
            _queue.remove(ticket)
            _moved.notify_all()
