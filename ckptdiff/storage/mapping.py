"""Looks at a file's bytes where the page cache holds them, which spares the copy of a read.

A mapped file that shrinks, or a page that the disk cannot deliver, kills the process with SIGBUS.
So this is done only where Linux rules both out: a read lease makes any writer wait until the
mapping is gone, and `cachestat` (Linux 6.5) says that no page has to come from the disk.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

_CACHESTAT = 451
_HUGE_PAGE = 2 << 20  # starting on one lets the kernel map whole huge pages
_FAILED = -1


@contextmanager
def in_place(descriptor: int, offset: int, size: int) -> Iterator[int | None]:
    """The address of these bytes until the block ends, or None where that would be unsafe."""
    address = None
    with ExitStack() as stack:
        # OSError: another user's file, one that is open for writing, or a network mount.
        with suppress(OSError):
            if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64"):
                address = _map(stack, descriptor, offset, size)
        yield address


def _map(stack: ExitStack, descriptor: int, offset: int, size: int) -> int | None:
    import fcntl

    # A waiting writer is announced by a signal; this one is ignored by default.
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    stack.callback(_release, descriptor)
    if os.fstat(descriptor).st_size < offset + size or not _is_cached(descriptor, offset, size):
        return None
    lead = offset % _HUGE_PAGE
    start = _libc().mmap(
        None, lead + size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - lead
    )
    if start == _FAILED:
        return None
    stack.callback(_libc().munmap, start, lead + size)
    return int(start + lead)


def _release(descriptor: int) -> None:
    import fcntl

    with suppress(OSError):  # the system took it away while this process was suspended
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _is_cached(descriptor: int, offset: int, size: int) -> bool:
    span, counts = (ctypes.c_uint64 * 2)(offset, size), (ctypes.c_uint64 * 5)()
    pages = (offset + size - 1) // mmap.PAGESIZE - offset // mmap.PAGESIZE + 1
    return not _libc().syscall(_CACHESTAT, descriptor, span, counts, 0) and counts[0] == pages


@cache
def _libc() -> Any:
    """Python's own mmap holds the GIL while it unmaps, and gives no address if it is read-only."""
    libc, word, pointer = ctypes.CDLL(None), ctypes.c_long, ctypes.c_void_p
    libc.mmap.argtypes, libc.mmap.restype = (pointer, word, *[ctypes.c_int] * 3, word), word
    libc.munmap.argtypes = (pointer, word)
    libc.syscall.argtypes = (word, word, pointer, pointer, word)
    return libc
