"""The app's latest log lines, for an admin who cannot see the server's console."""

import logging
from collections import deque

MOST_LINES = 2000


class RecentLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=MOST_LINES)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


RECENT_LOG = RecentLog()
logging.getLogger("vessel_tumor").addHandler(RECENT_LOG)
