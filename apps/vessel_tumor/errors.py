"""Faults that the user can mend. Each message names the cause and, where there is one, the remedy."""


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
