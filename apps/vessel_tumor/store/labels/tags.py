"""The tags that labels are filed under."""

import re

from vessel_tumor.errors import Refusal

FINAL = "final"
DRAFT = "original"
# Apart from `final`, which other tools read as checked throughout.
PARTIAL = "partial"
# With a number, a label that another person's has replaced. Slicer's Reviewer needs a number after the underscore.
SET_ASIDE = "annotator_"
# With a number, an edit in the Reviewer.
CORRECTION = "version_"


def is_tag(name: str) -> bool:
    return bool(re.fullmatch(r"[a-z0-9]([a-z0-9_.-]{0,62}[a-z0-9])?", name))


def tag_order(tag: str) -> tuple[object, ...]:
    """Returns a sort key. The Reviewer gives its verdict to the last tag, and numbers a new version after it."""
    return tag.startswith(CORRECTION), tag == FINAL, tag.rstrip("0123456789"), len(tag), tag


def checked_tag(tag: str) -> str:
    # Lower case, since some file systems would take labels/Final for labels/final.
    if not is_tag(tag.lower()):
        raise Refusal(f"{tag!r} is not a label tag. Use up to 64 letters, digits, dots, dashes and underscores.")
    return tag.lower()
