"""Streams planned files to disk, scanning the weights' values as they pass."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO

import numpy as np

from ckptdiff.containers.torch_writer import write_torch
from ckptdiff.containers.walk import flatten
from ckptdiff.core.files import keep_open
from ckptdiff.core.progress import Progress
from ckptdiff.core.tensors import Tensor
from ckptdiff.repairer.contents import Content, Pickled
from ckptdiff.stats import Scan
from ckptdiff.stats.jobs import Range
from ckptdiff.stats.scan import Scanner, worth_compiling

_FLUSH_BYTES = 64 << 20


def write_files(
    folder: Path,
    files: dict[str, Content],
    watched: dict[str, Tensor],
) -> dict[str, Scan]:
    """Returns the scan of each watched tensor that was copied whole."""
    copier = _Copier(files, set(watched.values()))
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with keep_open(), open(path, "xb") as stream:
            copier.begin(stream)
            if isinstance(content, Pickled):
                write_torch(content.root, stream, copier.copy)
            else:
                for piece in content:
                    copier.copy(piece, stream)
            stream.flush()
            os.fsync(stream.fileno())
    return {name: copier.scans[t] for name, t in watched.items() if t in copier.scans}


class _Copier:
    def __init__(self, files: dict[str, Content], watched: set[Tensor]) -> None:
        self.scans: dict[Tensor, Scan] = {}
        self._watched = watched
        self._compiled = worth_compiling(watched)
        pieces = (flatten(c.root).values() if isinstance(c, Pickled) else c for c in files.values())
        self._progress = Progress("writing", sum(t.nbytes for file in pieces for t in file))

    def begin(self, file: IO[bytes]) -> None:
        self._file, self._written, self._flushed = file, 0, 0

    def copy(self, tensor: Tensor, out: IO[bytes]) -> None:
        scanned = tensor in self._watched and tensor.dtype.kind in ("float", "complex")
        scanner = Scanner(tensor.dtype, scanned and self._compiled)
        for start, (raw,) in Range((tensor,), 0, tensor.units).chunks():
            if scanned:
                scanner.add(raw, start)
            out.write(raw.view(np.uint8).data)
            self._progress.advance(raw.nbytes)
            self._written += raw.nbytes
            if self._written - self._flushed >= _FLUSH_BYTES:
                self._start_flushing()
        if scanned:
            self.scans[tensor] = scanner.result()

    def _start_flushing(self) -> None:
        """Let the disk work while we copy, instead of leaving it all to the final sync."""
        if hasattr(os, "posix_fadvise"):
            length = self._written - self._flushed
            os.posix_fadvise(self._file.fileno(), self._flushed, length, os.POSIX_FADV_DONTNEED)
        self._flushed = self._written
