"""How much the parts do, and where."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Trial:
    """Every field with a `help` is an option of the command."""

    # Empty, and the part's own.
    folder: Path
    seed: int = field(default=0, metadata={"help": "for generated scans and the order of events"})
    kills: int = field(default=100, metadata={"help": "how often `kills` kills the server"})
    annotators: int = field(default=20, metadata={"help": "how many work at once in `crowd`"})
    crowd_seconds: int = field(default=300, metadata={"help": "how long they work"})
    requests: int = field(default=500, metadata={"help": "how many `memory` sends"})
    few_cases: int = field(default=500, metadata={"help": "`growth` compares this many cases with ten times as many"})
    api_examples: int = field(default=30, metadata={"help": "how many random requests `api` sends each operation"})
