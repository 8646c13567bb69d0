"""Starts writing a consolidation while the rules still wait for transformers to be imported.

They seldom change a consolidated tensor. If they do, what was written is thrown away.
"""

from __future__ import annotations

import contextvars
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ckptdiff.core.tensors import Tensor
from ckptdiff.repairer.contents import Content
from ckptdiff.repairer.writer import write_files
from ckptdiff.stats import Scan

# At the default of 5 ms, the copy would spend most of its time waiting for the importing thread.
_SWITCH_SECONDS = 1e-4


class HeadStart:
    def __init__(self, folder: Path, files: dict[str, Content], tensors: dict[str, Tensor]) -> None:
        self._folder = folder
        self._tensors = tensors
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        run = contextvars.copy_context().run  # carries the progress listener
        self._scans = self._thread.submit(run, write_files, folder, files, tensors, self._stop)

    def finish(self, tensors: dict[str, Tensor]) -> dict[str, Scan] | None:
        """The written tensors' scans if they are still the ones wanted; else the folder is gone."""
        if list(tensors.items()) == list(self._tensors.items()):
            return self._scans.result()
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)
        return None

    def stop(self) -> None:
        self._stop.set()
        self._thread.shutdown()


@contextmanager
def head_start(
    folder: Path, files: dict[str, Content], tensors: dict[str, Tensor]
) -> Iterator[HeadStart]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    started = HeadStart(folder, files, tensors)
    try:
        yield started
    finally:
        started.stop()
        sys.setswitchinterval(usual)
