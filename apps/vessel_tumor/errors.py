"""Faults that the user can mend. Each message names the cause and, where there is one, the remedy."""

import errno
import sqlite3

FULL_DISK = "The server's disk is full. Free some space and try again."


class Refusal(Exception):
    """The input is wrong or ambiguous."""


class NotSignedIn(Refusal):
    """The request does not show whose it is."""


class Forbidden(Refusal):
    """The account's role does not allow it."""


class NotFound(Refusal):
    """No case, label, model or version has that name."""


class Conflict(Refusal):
    """Doing it would replace or lose something."""


class Busy(Refusal):
    """The same request will work later."""


class TooLarge(Refusal):
    """The input is past a stated limit."""


class ArchiveFault(Refusal):
    """The DICOMweb archive is down, or its answer cannot be used."""


class SystemFault(Exception):
    """The machine, a model or the workspace is at fault, and not the input.

    It is no `Refusal`, so code that skips a refused case lets it through. Clients are shown its message, and only
    the admin its notes.
    """


class DamagedDatabase(SystemFault):
    """One of the workspace's databases is corrupt, emptied or missing."""

    def __init__(self, name: str, how: str) -> None:
        super().__init__(
            f"The workspace's {name} {how}. Stop the server. Then run `vessel-tumor repair STUDIES`, which keeps "
            "what can still be read, or move the workspace away and run `vessel-tumor restore STUDIES BACKUP`."
        )
        self.name = name


def disk_is_full(error: BaseException | None) -> bool:
    """Return whether an error or one of its causes is a full disk.

    Libraries often raise an error of their own on top of the system's.
    """
    return error is not None and (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or disk_is_full(error.__cause__ or error.__context__)
    )
