"""Progress reports for long loops, with an estimate of the remaining time."""

import logging
import math
import sys
import time
from datetime import timedelta

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_LOG_INTERVAL_SECONDS = 15


class ProgressLogger:
    """Logs a line such as `lines 200/800  0:01:30 left` at a fixed interval.

    With `console`, it writes to stderr instead, from the first step to the last: a progress bar on
    a terminal, and lines elsewhere. The caller must then call `close`.
    """

    def __init__(self, label: str, total: int | None = None, *, console: bool = False) -> None:
        self._label, self._total, self._console = label, total, console
        self._skipped_count = self._processed_count = 0
        self._start_time = time.monotonic()
        self._last_log_time = -math.inf if console else self._start_time
        self._bar = None
        if console and sys.stderr.isatty():
            columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
            # A refresh thread would compete with the compute threads.
            self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False)
            self._task = self._bar.add_task("", total=total)
            self._bar.start()

    @property
    def count(self) -> int:
        return self._skipped_count + self._processed_count

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def skip(self, count: int) -> None:
        """Adds items that an earlier run processed. They do not affect the time estimate."""
        self._skipped_count += count
        if self._bar:
            self._bar.update(self._task, completed=self.count, refresh=True)

    def advance(self, count: int, *details: str) -> None:
        self._processed_count += count
        if self._total is not None:
            remaining = max(self._total - self.count, 0) / max(self._processed_count, 1)
            details += (f"{format_duration(self.elapsed_seconds * remaining)} left",)
        if self._bar:
            text = "  ".join(details)
            self._bar.update(self._task, completed=self.count, description=text, refresh=True)
            return
        is_due = time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS
        if is_due or (self._console and self.count == self._total):
            self._last_log_time = time.monotonic()
            total = "" if self._total is None else f"/{self._total}"
            line = "  ".join([f"{self._label} {self.count}{total}", *details])
            if self._console:
                print(line, file=sys.stderr, flush=True)
            else:
                logging.getLogger("srcmtm").info(line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
