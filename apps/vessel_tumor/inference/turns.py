"""The queue for the cores: one segmentation at a time, in order of arrival, and none for a caller who has gone."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vessel_tumor.errors import Busy

MOST_WAITING = 24
SECONDS_BETWEEN_CHECKS = 0.2
_caller_check: ContextVar[Callable[[], None]] = ContextVar("caller_check", default=lambda: None)
_queue: deque[object] = deque()
_under_way: set[Hashable] = set()
_moved = threading.Condition()


@contextmanager
def checking_caller(check: Callable[[], None]) -> Iterator[None]:
    """Have each wait within this block call `check` now and then. It raises if the caller has gone."""
    before = _caller_check.set(check)
    try:
        yield
    finally:
        _caller_check.reset(before)


def require_caller() -> None:
    """Raise if whoever asked for this work has gone."""
    _caller_check.get()()


def wait_while_wanted(changed: threading.Condition, is_ready: Callable[[], bool]) -> None:
    """Wait on a condition whose lock is held, unless the caller goes."""
    while not is_ready():
        changed.wait(SECONDS_BETWEEN_CHECKS)
        # The check may be slow, and others need the lock meanwhile.
        changed.release()
        try:
            require_caller()
        finally:
            changed.acquire()


@contextmanager
def one_at_a_time(work: Hashable) -> Iterator[None]:
    """Wait until no other request is doing this very work, so that its result can be used again."""
    with _moved:
        wait_while_wanted(_moved, lambda: work not in _under_way)
        _under_way.add(work)
    try:
        yield
    finally:
        with _moved:
            _under_way.remove(work)
            _moved.notify_all()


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
