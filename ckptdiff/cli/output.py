"""Results go to stdout; progress and errors to stderr."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NoReturn, TextIO

from ckptdiff import report
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.progress import watched_by
from ckptdiff.core.results import SCHEMA, Result
from ckptdiff.core.secrets import masked
from ckptdiff.report.page import Page, printable

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.5  # work that ends sooner shows no bar


class Delivered(BaseException):
    """Ends a command whose whole result was written: the only way to exit with 0 or 1."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class ClosedPipe(BaseException):
    """The reader has seen enough. As an OSError it could be taken for a file's."""


def page_for(stream: TextIO) -> Page:
    if not stream.isatty():
        return Page(width=100, colour=False)
    colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Page(width=min(shutil.get_terminal_size().columns, 120), colour=colour, fitted=True)


def write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except BrokenPipeError:
        raise ClosedPipe from None
    except OSError as error:
        if stream is not sys.stderr:  # a remark that is lost takes nothing from the result
            raise CkptdiffError(f"cannot write the result: {error.strerror or error}") from error


def replace_file(path: Path, text: str) -> None:
    """An older file gives way only to a complete one."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text, "utf-8")
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(".partial", ".ckptdiff-", path.parent) as scratch:
        with open(finished := Path(scratch, path.name), "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(OSError):  # there is no older page, or the file system has no modes
            shutil.copymode(path, finished)
        os.replace(finished, path)


@dataclass(frozen=True)
class Output:
    """Made before the work begins, so that a bad flag costs no waiting."""

    as_json: bool
    markdown: bool = False
    html: str | None = None

    def __post_init__(self) -> None:
        if self.as_json and self.markdown:
            raise CkptdiffError("--json and --markdown both print the result; choose one")
        if self.html is not None:
            path = Path(self.html).expanduser()
            if os.path.isdir(path) or not os.path.isdir(path.parent):
                raise CkptdiffError(f"--html takes a file in a folder that exists, not {self.html}")
            # A slip such as `--html model.safetensors` must not cost the weights.
            if (
                os.path.isfile(path)
                and path.stat().st_size
                and path.resolve().suffix not in (".html", ".htm")
            ):
                raise CkptdiffError(f"{self.html} exists, and --html replaces only .html files")

    def finish(self, result: Result, **options: object) -> NoReturn:
        if self.html is not None:
            try:
                replace_file(Path(self.html).expanduser(), report.as_html(result, **options))
            except OSError as error:
                raise CkptdiffError(f"cannot write {self.html}: {error.strerror}") from error
        if self.as_json:
            text = json.dumps(result.to_dict(), allow_nan=False)
        elif self.markdown:
            text = report.as_markdown(result, **options)
        else:
            text = report.as_text(result, page_for(sys.stdout), **options)
        write(sys.stdout, text)
        if result.error:
            write(sys.stderr, f"ckptdiff: {printable(result.error)}")
        raise Delivered(result.exit_code)


def fail(command: str | None, cause: str, as_json: bool) -> int:
    cause = masked(cause)  # a usage error quotes the command line
    try:
        if as_json:
            failure = {"schema": SCHEMA, "command": command, "ok": False, "error": cause}
            with suppress(CkptdiffError):  # it may be stdout that failed
                write(sys.stdout, json.dumps({**failure, "findings": [], "skipped": []}))
        write(sys.stderr, f"ckptdiff: {printable(cause)}")
    except ClosedPipe:
        return 141
    return 2


@contextmanager
def progress_bar(show_plan: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(watched_by(_Watcher(stack, show_plan)))
        yield


class _Watcher:
    def __init__(self, stack: ExitStack, show_plan: bool) -> None:
        self._stack = stack
        self._show_plan = show_plan
        self._quiet_until = monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else math.inf
        self._bar: Progress | None = None

    def advanced(self, label: str, done: int, total: int) -> None:
        if self._bar is None:
            if done == total or monotonic() < self._quiet_until:
                return
            self._bar = self._stack.enter_context(_new_bar())
            self._bar.add_task("")
        label = printable(label)
        self._bar.update(self._bar.task_ids[0], description=label, completed=done, total=total)

    def planned(self, steps: list[str]) -> None:
        if self._show_plan:
            page = page_for(sys.stderr)
            page.labelled("Plan", steps or ["copy, checking the values on the way"])
            write(sys.stderr, page.text())


def _new_bar() -> Progress:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
