"""Stopping before the last update, on a signal or at a time limit."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class StopCondition:
    def __init__(self, max_minutes: float) -> None:
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._is_signalled = False

    def is_signalled(self) -> bool:
        return self._is_signalled

    def is_met(self) -> bool:
        return self._is_signalled or time.monotonic() >= self._deadline

    def get_remaining_minutes(self) -> float:
        """Returns a value for `training.max_minutes`, where 0 means no limit."""
        minutes = (self._deadline - time.monotonic()) / 60
        return 0.0 if minutes == math.inf else max(minutes, 1e-9)

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """A signal only sets a flag, so it interrupts no update or write. Slurm sends SIGUSR1."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                    stack.callback(signal.signal, signum, signal.signal(signum, self._set_flag))
            yield

    def _set_flag(self, signum: int, _: object) -> None:
        if self._is_signalled and signum == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C exits at once. The checkpoint stays valid.
        self._is_signalled = True
