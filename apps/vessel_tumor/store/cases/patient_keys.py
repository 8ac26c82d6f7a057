"""Which patient a case belongs to, going by its files' names."""

import re

from vessel_tumor.imaging.names import words
from vessel_tumor.store.cases.listing import IMAGE_FOLDERS

GENERIC_FOLDERS = IMAGE_FOLDERS | {"anat", "nifti", "nii", "mri", "scans", "data"}
BIDS_SUBJECT = re.compile(r"^(sub-[a-z0-9]+)_.*", re.IGNORECASE)
# These match a name's words, in lower case and joined by spaces.
COLLECTION_VISIT = re.compile(r"^(brats [a-z]+ \d{5}) \d{3}\b|^(upenn gbm \d{5}) \d\d\b")
VISIT = re.compile(
    r"\b(?:ses \w+$|(?:visit|ses|session|tp|time ?point|month|day) ?\d+|week ?\d{3} \d|week ?\d+"
    r"|(?:follow ?up|fu)(?: ?\d\d?)?|baseline|(?:pre|post)(?: ?op)?)\b"
)
DATE = re.compile(r"\b(?:(?:19|20)\d\d( ?)(?:0[1-9]|1[0-2])\1[0-3]\d|[0-3]\d [0-3]\d (?:19|20)\d\d)\b")
NOBODYS_NAME = re.compile(
    r"(?:case|scan|patient|subject|mri?|mrn|id|image|img|study|exam|brain|head|glioma|gbm|tumou?r)s?"
    r"|(?:site|center|centre|hospital|batch|cohort|train|test)\w*(?: \w+)?"
)


def key_of_files(folders: tuple[str, ...], name: str, *, certain: bool = False) -> str:
    """Returns a key that one patient's visits share. Folders above the patient's own keep two sites' p1 apart.

    A `certain` key keeps what may as well tell two people apart: dates, and a visit named before the patient.
    """
    parts = [" ".join(words(BIDS_SUBJECT.sub(r"\1", part))) for part in (*folders, name)]
    kept = [part for part in parts if part and (certain or part not in GENERIC_FOLDERS)]
    names = [_drop_visit(part, certain) for part in kept]
    own = next((one for one in reversed(names) if one and one not in GENERIC_FOLDERS), "")
    if not own or NOBODYS_NAME.fullmatch(own):
        # In scan_20240105, the date is all that names the patient.
        return "/".join(kept)
    above = (kept if certain else names)[: names.index(own)]
    return "/".join(filter(None, (*above, own)))


def _drop_visit(name: str, certain: bool) -> str:
    name = COLLECTION_VISIT.sub(r"\1\2", name)
    rest = " ".join(VISIT.sub("", name if certain else DATE.sub("", name)).split())
    # day2_001 may be the first patient of the second day.
    return name if certain and rest and VISIT.match(name) else rest
