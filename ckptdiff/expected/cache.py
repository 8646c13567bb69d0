"""Remembers transformers' answers, so that a run's next checkpoint needs no torch import."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ckptdiff.expected.answers import Unavailable

_MAX_BYTES = 256 << 20


class Cache:
    """Every entry can be recomputed, so a failure to read or write one is never an error."""

    def __init__(self, on_disk: bool = True) -> None:
        self._folder = cache_folder() if on_disk else None
        self._memory: dict[str, Any] = {}
        self._refusals: dict[str, Unavailable] = {}

    def answer(self, question: Any, compute: Callable[[], Any]) -> Any:
        key = _digest(json.dumps([_environment(), question], sort_keys=True).encode())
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


@cache
def library_version(name: str) -> str | None:
    """The version of the package that an import would find, without importing it."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        return None
    # importlib.metadata would do, but importing it takes a fifth of a cached run.
    records = list(Path(spec.origin).parents[1].glob(f"{name}-*.dist-info"))
    if len(records) == 1:
        return records[0].name.removeprefix(f"{name}-").removesuffix(".dist-info")
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def is_transformers_4() -> bool:
    return (library_version("transformers") or "").startswith("4.")


@cache
def _environment() -> list[Any]:
    """All that an answer depends on besides its question, down to an edited checkout."""
    stamps = []
    for name in ("transformers", "torch", "peft"):
        spec = find_spec(name)
        stamps += [library_version(name), spec and spec.origin and os.stat(spec.origin).st_mtime]
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return [*stamps, sys.version_info[:2], _digest(code)]
