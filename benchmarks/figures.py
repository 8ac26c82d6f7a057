"""Measured figures beside their targets."""

from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]


def figure(name: str, value: float, *, least: float | None = None, most: float | None = None) -> Result:
    """A measured figure, with its target if it has one."""
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"≥ {least:g}" if least is not None else f"≤ {most:g}" if most is not None else ""
    return {"name": name, "value": float(value), "target": target, "met": bool(met)}


def all_met(results: Iterable[Result]) -> bool:
    return all(one["met"] for result in results for one in result["figures"])


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
