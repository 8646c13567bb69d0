"""How long-running work tells whoever is watching how far it has come."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Listener(Protocol):
    def advanced(self, label: str, done: int, total: int) -> None: ...

    def planned(self, steps: list[str]) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


@contextmanager
def watched_by(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(steps: list[str]) -> None:
    if listener := _listener.get():
        listener.planned(steps)


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._listener = _listener.get()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._listener:
            self._listener.advanced(self._label, min(self._done, self._total), self._total)
