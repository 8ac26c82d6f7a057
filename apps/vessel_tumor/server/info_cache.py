"""The answer to /info, which every client polls."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# While other requests are at work, an answer this old will do, and a new one is begun this often at most.
OLDEST_SECONDS = 10
REST_SECONDS = 1
GLANCE_SECONDS = 0.02


class InfoCache:
    """Gives a fresh answer or, while the server is busy, a recent one. For use on the event loop only.

    Making an answer takes hundreds of system calls, after each of which a thread queues for the interpreter behind
    every segmentation and save. So a busy server gives its last answer, and makes the next one meanwhile.
    """

    def __init__(self, make: Callable[[], dict[str, Any]], is_busy: Callable[[], bool]) -> None:
        self._make, self._is_busy = make, is_busy
        # Not the requests' threads, which may all be waiting for their turn to segment.
        self._thread = ThreadPoolExecutor(1)
        self._making: Future[None] | None = None
        # With the time at which it was begun.
        self._last: tuple[float, dict[str, Any]] = -math.inf, {}

    async def get(self) -> dict[str, Any]:
        asked = time.monotonic()
        while True:
            begun, answer = self._last
            if begun >= asked:
                return answer
            if self._is_busy() and asked - begun < OLDEST_SECONDS:
                if asked - begun > REST_SECONDS:
                    self._renewal()
                return answer
            done, _ = await asyncio.wait([asyncio.wrap_future(self._renewal())], timeout=GLANCE_SECONDS)
            for renewal in done:
                renewal.result()

    def _renewal(self) -> Future[None]:
        if not self._making or self._making.done():
            self._making = self._thread.submit(self._renew)
        return self._making

    def _renew(self) -> None:
        self._last = time.monotonic(), self._make()
