"""Ends the building of a model that is absurd in a way that no limit on a field foresaw."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ckptdiff.expected.answers import InvalidConfig, Unavailable

MAX_MODULES = 500_000
MAX_SECONDS = 60.0  # of the processor, so that a busy machine changes no verdict
MAX_BYTES = 4 << 30
_USUAL_SECONDS = 2.0
_TICK_SECONDS = 0.25


class _TooMuch(BaseException):
    """Not an Exception, which model code might catch."""


@contextmanager
def module_limit() -> Iterator[None]:
    seen = 0

    def count(*_: Any) -> None:
        nonlocal seen
        seen += 1
        if seen > MAX_MODULES:
            raise InvalidConfig(f"it has more modules than ckptdiff's limit of {MAX_MODULES:,}")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield


@contextmanager
def effort_limit() -> Iterator[None]:
    """Only a signal can interrupt the library, so it holds in the main thread of a Unix process."""
    can_signal = threading.current_thread() is threading.main_thread() and os.name == "posix"
    if not can_signal or any(signal.getitimer(signal.ITIMER_VIRTUAL)):
        yield
        return
    start, held = time.thread_time(), _peak_bytes()

    def tick(*_: Any) -> None:
        spent = time.thread_time() - start
        # In a short build, what has grown is the caller's other threads.
        if spent > MAX_SECONDS or (spent > _USUAL_SECONDS and _peak_bytes() - held > MAX_BYTES):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise _TooMuch

    previous = signal.signal(signal.SIGVTALRM, tick)
    signal.siginterrupt(signal.SIGVTALRM, False)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        yield
    except _TooMuch:
        limits = f"{MAX_SECONDS:g} s or {MAX_BYTES >> 30} GiB"
        raise Unavailable(f"building the model takes more than the limit of {limits}") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # By default a tick that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)


def _peak_bytes() -> int:
    import resource  # not on Windows

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
