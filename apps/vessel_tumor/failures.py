"""What may be said and logged about an exception. An unexpected one's text may quote DICOM, so it is never used."""

import logging
import os
import traceback

from vessel_tumor.errors import FULL_DISK, Refusal, SystemFault, disk_is_full

logger = logging.getLogger(__name__)
# torch reports a full memory as a RuntimeError with one of these.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


def failure_reason(error: BaseException) -> str:
    """Return the cause, in words that any client may see."""
    if isinstance(error, Refusal | SystemFault):
        return str(error)
    if disk_is_full(error):
        return FULL_DISK
    kind = type(error).__name__
    is_memory_error = isinstance(error, MemoryError) or kind == "OutOfMemoryError"
    if is_memory_error or any(phrase in str(error) for phrase in OUT_OF_MEMORY):
        return "It ran out of memory."
    if isinstance(error, OSError) and error.errno:
        return f"The system reports: {os.strerror(error.errno)}."
    # SQLite's codes tell a locked database from a read-only one.
    code = getattr(error, "sqlite_errorname", None)
    return f"{code or kind} was not expected. The log says where it arose."


def admin_message(error: BaseException) -> str:
    """Return an expected fault's message with its notes, which name places on this machine."""
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def log_failure(activity: str, error: BaseException) -> None:
    """Log why an activity failed and, if that was not expected, where. A refusal may name a file, and is left out."""
    if isinstance(error, SystemFault):
        logger.error("%s failed. %s", activity, admin_message(error))
    elif not isinstance(error, Refusal):
        logger.error("%s failed. %s\n%s", activity, failure_reason(error), _origin(error))


def _origin(error: BaseException) -> str:
    """Return the traceback with the exceptions' types, and without their texts."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    cause = error.__cause__ or error.__context__
    earlier = f"{_origin(cause)}\nwhich led to\n" if cause else ""
    return f"{earlier}{frames}{type(error).__name__}"
