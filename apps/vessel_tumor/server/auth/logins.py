"""Checking passwords, with a limit on wrong guesses."""

import math
import threading
import time
from collections.abc import Callable

from cachetools import TTLCache

from vessel_tumor.errors import Busy, NotSignedIn
from vessel_tumor.server.auth.account_pages import Outcomes
from vessel_tumor.store.accounts.audit import REFUSED
from vessel_tumor.store.accounts.store import LONGEST_NAME, Account, key_of
from vessel_tumor.store.workspace import Workspace

WINDOW_SECONDS = 15 * 60
# Wrong guesses in a window. One machine alone cannot lock a person out of the others.
MOST_AT_A_NAME_FROM_AN_ADDRESS, MOST_AT_A_NAME, MOST_FROM_AN_ADDRESS = 5, 25, 50
MOST_REMEMBERED = 100_000
WRONG = "The name or the password is wrong."
WRONG_OR_LOCKED = f"{WRONG} Or the account is locked, as after a restore, until an admin opens it."


class Logins:
    def __init__(self, workspace: Workspace, clock: Callable[[], float] = time.monotonic) -> None:
        self._workspace, self._clock, self._lock = workspace, clock, threading.Lock()
        self.outcomes = Outcomes()
        self._guesses = TTLCache[tuple[str | None, str | None], list[float]](MOST_REMEMBERED, WINDOW_SECONDS, clock)

    def verify(self, name: str, password: str, address: str) -> Account:
        accounts = self._workspace.accounts
        # Guesses count against one password, so a new one lifts the lockout of its name.
        key = accounts.password_stamp(name) + key_of(name)[: 4 * LONGEST_NAME]
        limits = {
            (key, address): MOST_AT_A_NAME_FROM_AN_ADDRESS,
            (key, None): MOST_AT_A_NAME,
            (None, address): MOST_FROM_AN_ADDRESS,
        }
        # Counted before it is checked, or guesses sent at once would all get through.
        with self._lock:
            now = self._clock()
            recent = {who: [at for at in self._guesses.get(who, ()) if at > now - WINDOW_SECONDS] for who in limits}
            if reached := [times[0] for who, times in recent.items() if len(times) >= limits[who]]:
                minutes = math.ceil((max(reached) + WINDOW_SECONDS - now) / 60)
                raise Busy(f"Too many wrong passwords. Try again in {minutes} min.")
            self._guesses.update({who: [*times, now] for who, times in recent.items()})
        if account := accounts.verified(name, password):
            with self._lock:
                for who in limits:
                    if now in (times := self._guesses.get(who, [])):
                        times.remove(now)
            return account
        # An unknown name may be a password typed in the wrong field.
        known = accounts.find(name)
        self._workspace.audit.record(known.name if known else "unknown:", "signed in", outcome=REFUSED, address=address)
        raise NotSignedIn(WRONG_OR_LOCKED if accounts.locked() else WRONG)
