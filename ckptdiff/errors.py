"""Exceptions. One is raised only when ckptdiff cannot do its job; damage is reported as data."""


class CkptdiffError(Exception):
    """The command could not run. The message names the cause."""


class NotACheckpoint(CkptdiffError):
    """The location exists but holds no weights in a known layout."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's exception, short enough to quote in a message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
