"""Cooperative cancellation of the work that a thread is running."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

cancellation_check = ContextVar[Callable[[], bool]]("cancellation_check", default=bool)
"""A function that returns True once the result of the current work is no longer needed."""


def raise_if_cancelled() -> None:
    if cancellation_check.get()():
        raise CancelledError
