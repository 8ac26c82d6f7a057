"""Messages for a reader who knows neither the options' names nor the classes'."""

import re
from collections.abc import Iterable

from vessel_tumor.imaging.names import title_of
from vessel_tumor.tasks import Task

# In order: each pattern, with what the web page has in its place.
REPHRASINGS = {
    r"(the option )?`series`": "the field “DICOM series to use”",
    r"(for one request in the option )`sequences`": "in the field “Sequences”",
    r"`sequences`": "the field “Sequences”",
    r"(?<=[Uu])se the version `starter`": "se the starter model, which an admin can serve",
    r", leave it out, or ask for the mask on the sequence \w+": ", or leave it out",
    r"^the field": "The field",
    r"`([^`]*)`": r"“\1”",
}


def plain_words(text: str, tasks: Iterable[Task]) -> str:
    """Return a message with the page's fields in place of options, and these tasks' classes as people read them."""
    for pattern, words in REPHRASINGS.items():
        text = re.sub(pattern, words, text)
    for name in {name for task in tasks for name in (*task.labels, *task.regions) if "_" in name}:
        # Within a file's name it stays as it is.
        text = re.sub(rf"(?<![\w/-]){re.escape(name)}(?![\w/-]|\.\w)", title_of(name).lower(), text)
    return text
