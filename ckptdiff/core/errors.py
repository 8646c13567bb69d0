"""Exceptions. One is raised only when ckptdiff cannot do its job; damage is reported as data."""

import os
from typing import Literal

from ckptdiff.core.secrets import masked

DamageKind = Literal[
    "truncated", "lfs-pointer", "missing", "unreadable", "invalid-json", "encoding", "limit",
    "mixed-saves",
]  # fmt: skip
# Finer than the kind.
DamageForm = Literal[
    "empty", "web-page", "never-written", "foreign", "header-cut", "data-cut", "trailing-bytes",
    "malformed-header", "overlapping-offsets", "gap", "duplicate-keys", "no-zip-directory",
    "encoding", "broken-link", "no-permission", "io-error", "duplicate-rank", "suspect-weights",
]  # fmt: skip


class CkptdiffError(Exception):
    """The command could not run. The message names the cause."""


class NotACheckpoint(CkptdiffError):
    """The location exists, but is not one set of weights in a known layout."""


class NothingToCompare(CkptdiffError):
    """No tensor is left on either side."""


class Unsupported(CkptdiffError):
    """The files may be sound, but are of a kind that ckptdiff does not read."""


class NeedsBase(Unsupported):
    """A trainer's layout cannot be read without a setting that only the base model records."""


class Unreachable(CkptdiffError):
    """A server or a disk did not deliver. That says nothing about the files, so it is no damage."""


class BackendBroke(CkptdiffError):
    """A backend cannot be asked. That says nothing about the model."""


class BeyondLimit(CkptdiffError):
    """A file asks for more than any real checkpoint does. The message lacks the file's name."""


class DamagedFile(CkptdiffError):
    """Damage that shows only as bytes are read."""

    def __init__(self, file: str, problem: str, form: DamageForm | None = None) -> None:
        super().__init__(file, problem, form)  # as they were given, so that it survives pickling
        self.file = file
        self.form = form

    def __str__(self) -> str:
        return " ".join(self.args[:2])


def unexpected(error: Exception) -> str:
    """Describes an exception that ckptdiff did not foresee. CKPTDIFF_DEBUG=1 raises it instead."""
    if os.environ.get("CKPTDIFF_DEBUG"):
        raise error
    if isinstance(error, OSError) and error.errno:  # such as a full disk
        return one_line(error)
    cause = f"{type(error).__name__}: {one_line(error)}"
    return f"internal error ({cause}); CKPTDIFF_DEBUG=1 shows where"


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's exception, short enough to quote in a message."""
    # Masked first, as a secret that is cut in two is no longer recognised.
    text = masked(" ".join(str(error).split())) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
