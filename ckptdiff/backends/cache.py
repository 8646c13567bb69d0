"""Remembers the backends' answers, so that a run's next checkpoint needs no torch import."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from ckptdiff.backends.answers import Unavailable

_MAX_BYTES = 256 << 20


class Cache:
    """Every entry can be recomputed, so a failure to read or write one is never an error."""

    def __init__(self, on_disk: bool = True) -> None:
        self._folder = cache_folder() if on_disk else None
        self._memory: dict[str, object] = {}
        self._refusals: dict[str, Unavailable] = {}

    def answer(self, question: object, compute: Callable[[], object]) -> object:
        key = _digest(json.dumps(question, sort_keys=True).encode())
        if key in self._refusals:  # every rule asks, and a refusal can take long
            raise copy.copy(self._refusals[key])
        if key not in self._memory:
            stored = self._read(key)
            if stored is None:
                try:
                    stored = json.dumps(compute()).encode()
                except Unavailable as refusal:
                    self._refusals[key] = copy.copy(refusal)  # without its frames
                    raise
                self._write(key, stored)
            self._memory[key] = json.loads(stored)
        return self._memory[key]

    def _read(self, key: str) -> bytes | None:
        if self._folder is None:
            return None
        try:
            checksum, _, content = (self._folder / key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return content if checksum == _digest(key.encode() + content).encode() else None

    def _write(self, key: str, content: bytes) -> None:
        if self._folder is None:
            return
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            # A reader that meets a half-written entry rejects it by its checksum.
            checksum = _digest(key.encode() + content).encode()
            (self._folder / key).write_bytes(checksum + b"\n" + content)
            _trim(self._folder)


def cache_folder() -> Path:
    root = os.environ.get("CKPTDIFF_CACHE") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptdiff"
    )
    return Path(os.path.expanduser(root), "answers")


def _trim(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.iterdir() if len(path.name) == 64]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > _MAX_BYTES:
            path.unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
