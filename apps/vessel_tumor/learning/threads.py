"""Sharing work between the cores. NumPy, ITK and the networks' runtimes release the interpreter while they compute."""

import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each holds its own copies of a scan's voxels, or a network's maps.
MOST_WORKERS = 4


def cores() -> int:
    """Return how many cores this process may use. As for torch, OMP_NUM_THREADS sets that."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    if stated.isdecimal() and int(stated):
        return int(stated)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    return min(cores(), MOST_WORKERS)


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], count: int | None = None) -> list[Result]:
    """Return the work's result for each item, in order. `count` items are worked on at once."""
    count = count or workers()
    if count == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, items))


def both(first: Callable[[], Item], second: Callable[[], Result]) -> tuple[Item, Result]:
    """Return the results of two pieces of work that run at once. The first runs in the caller's thread."""
    with ThreadPoolExecutor(1) as aside:
        later = aside.submit(second)
        return first(), later.result()


def work_ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Future[Result], None, None]:
    """Yield the work on each item, in order. Only a few are begun ahead, so their results never pile up."""
    with ThreadPoolExecutor(workers()) as pool:
        begun: deque[Future[Result]] = deque()
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) == workers():
                yield begun.popleft()
        yield from begun


def by_key(work: Callable[[Item], Result], keys: Collection[Item]) -> dict[Item, Result]:
    """Return the work's result for each of a few keys. All run at once, so that three share two cores evenly."""
    return dict(zip(keys, in_parallel(work, keys, len(keys)), strict=True))
