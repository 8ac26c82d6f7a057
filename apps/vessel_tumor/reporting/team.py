"""The time format of the team's lists."""

from vessel_tumor.store.database import timestamp

__all__ = ["timestamp"]
