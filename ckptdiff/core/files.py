"""The interfaces that every kind of storage implements."""

from __future__ import annotations

import io
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Protocol

MACOS_ATTRIBUTES = "._"  # macOS leaves such a companion beside each file that it copies
_MAX_OPEN_FILES = 16
_thread = threading.local()


class Source:
    """A file that can be read at any offset, from any thread."""

    name: str
    size: int
    was_read = False  # so that a report can list the files that were not

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise CkptdiffError."""
        raise NotImplementedError

    def file_position(self, offset: int) -> tuple[int, int] | None:
        """A descriptor and an offset in it, if there is one. Valid inside `keep_open`."""
        return None

    def local_place(self, offset: int) -> tuple[str, int] | None:
        """The same as a path and an offset, for another process."""
        return None

    def fetch(self) -> None:
        """Announce that most of the file is about to be read."""

    @property
    def at_hand(self) -> bool:
        """Whether reading the whole file costs no download."""
        return True

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Up to `length` bytes; fewer where the file ends first."""
        self.was_read = True
        available = max(self.size - offset, 0)
        out = bytearray(available if length is None else min(length, available))
        if out:
            self.read_into(offset, memoryview(out))
        return bytes(out)

    def open(self) -> IO[bytes]:
        self.was_read = True
        return io.BufferedReader(_Stream(self), 1 << 16)


class Slice(Source):
    """A byte range of a file, as a file."""

    def __init__(self, whole: Source, start: int, size: int) -> None:
        self.name = whole.name
        self.size = max(min(size, whole.size - start), 0)
        self._whole = whole
        self._start = start

    @property
    def at_hand(self) -> bool:
        return self._whole.at_hand

    def read_into(self, offset: int, out: memoryview) -> None:
        self._whole.read_into(self._start + offset, out)

    def file_position(self, offset: int) -> tuple[int, int] | None:
        return self._whole.file_position(self._start + offset)

    def local_place(self, offset: int) -> tuple[str, int] | None:
        return self._whole.local_place(self._start + offset)


class Folder:
    """A directory listing, taken once."""

    path: str
    published = False

    @property
    def files(self) -> dict[str, Source]:
        raise NotImplementedError

    @property
    def folders(self) -> dict[str, Folder]:
        raise NotImplementedError

    @property
    def broken_links(self) -> dict[str, str]:
        """Symbolic links that lead nowhere, each with its target."""
        return {}

    @property
    def is_link(self) -> bool:
        return False

    @property
    def parent(self) -> Folder | None:
        return None

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    def path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"

    def find(self, relative: str) -> Source | None:
        """The file at a path below this folder. Only listed names resolve, so none escapes."""
        *steps, name = [step for step in relative.split("/") if step != "."] or ["."]
        folder: Folder | None = self
        for step in steps:
            folder = folder.folders.get(step) if folder else None
        return folder.files.get(name) if folder else None


def free_name(stem: str, ending: str = "") -> str:
    """For a suggested output, as repair never overwrites."""
    numbered = (f"{stem}-{number}{ending}" for number in itertools.count(2))
    names = itertools.chain([stem + ending], numbered)
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def keep_open() -> Iterator[None]:
    """Let this thread reuse file handles until the block ends; none outlives a command."""
    if getattr(_thread, "handles", None) is not None:
        yield
        return
    _thread.handles = {}
    try:
        yield
    finally:
        handles, _thread.handles = _thread.handles, None
        for handle in handles.values():
            handle.close()


class Handle(Protocol):
    def read_at(self, offset: int, out: memoryview) -> int: ...

    def close(self) -> None: ...


class Seeking:
    """A handle on an ordinary binary stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def read_at(self, offset: int, out: memoryview) -> int:
        self._stream.seek(offset)
        return int(self._stream.readinto(out))

    def close(self) -> None:
        self._stream.close()


def kept_handle(owner: Source, opener: Callable[[], Handle]) -> Handle:
    """Only inside `keep_open`. The least recently used handle makes room."""
    handles: dict[Source, Handle] = _thread.handles
    handle = handles.pop(owner, None) or opener()
    if len(handles) >= _MAX_OPEN_FILES:
        handles.pop(next(iter(handles))).close()
    handles[owner] = handle
    return handle


def with_handle(owner: Source, opener: Callable[[], Handle], offset: int, out: memoryview) -> int:
    """Read through a handle that `keep_open` may have kept; returns the bytes read."""
    if getattr(_thread, "handles", None) is None:
        with keep_open():
            return with_handle(owner, opener, offset, out)
    handle = kept_handle(owner, opener)
    done = handle.read_at(offset, out)
    while done < len(out) and (count := handle.read_at(offset + done, out[done:])):
        done += count
    return done


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(self._source.size - self._position, 0)]
        if len(out):
            self._source.read_into(self._position, out)
        self._position += len(out)
        return len(out)
