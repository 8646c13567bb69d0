"""The output appears complete or not at all, and never replaces anything."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.storage import LocalFolder


def checked_output(where: str, checkpoint: Checkpoint) -> Path:
    if "://" in where:
        raise CkptdiffError(f"{where}: the output must be a local path")
    output = Path(os.path.abspath(os.path.expanduser(where)))
    if os.path.lexists(output):
        raise _exists(where)
    for folder in (checkpoint.given, checkpoint.folder if checkpoint.owns_folder else None):
        local = isinstance(folder, LocalFolder) and Path(folder.path).resolve()
        if local and output.resolve().is_relative_to(local):
            raise CkptdiffError(f"{where} is inside the input, which repair never changes")
    return output


def _exists(where: object) -> CkptdiffError:
    return CkptdiffError(f"{where} already exists; repair never overwrites, so choose another name")


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A path of the output's name in a hidden folder beside it, removed when the block ends."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix=".ckptdiff-", suffix=".partial", dir=output.parent)
        try:
            yield Path(scratch, output.name)
        finally:
            try:
                shutil.rmtree(scratch, ignore_errors=True)
            finally:  # a second signal may have cut that short
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise CkptdiffError(f"cannot write {output}: {error.strerror or error}") from error


def publish(finished: Path, output: Path) -> None:
    """Files were synced as they were closed; their names are synced before and after the move."""
    for folder, _, _ in os.walk(finished.parent):
        _sync_folder(folder)
    try:
        if finished.is_file():
            _link_or_rename(finished, output)
        elif os.path.lexists(output):
            raise _exists(output)
        else:
            os.rename(finished, output)  # fails if a rival has put a non-empty folder there
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise _exists(output) from error
        raise
    with contextlib.suppress(OSError):  # it is in place, and complete; failing would deny that
        _sync_folder(str(output.parent))


def _link_or_rename(finished: Path, output: Path) -> None:
    try:
        os.link(finished, output)  # unlike a rename, it refuses to replace a file
    except OSError:
        if os.path.lexists(output):
            raise _exists(output) from None
        os.rename(finished, output)  # a file system without hard links


def _sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Any other error means that folders cannot be synced here, as on Windows.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
