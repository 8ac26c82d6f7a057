"""What an account may do. Each role may also do what those before it may."""

from enum import IntEnum


class Role(IntEnum):
    CLINICIAN = 1
    ANNOTATOR = 2
    REVIEWER = 3
    ADMIN = 4

    def __str__(self) -> str:
        return self.name.lower()
