"""Results go to stdout; progress and errors to stderr."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any, TextIO

import typer

from ckptdiff.progress import watched_by
from ckptdiff.report.page import Page, printable
from ckptdiff.results import SCHEMA, Result

_QUIET_SECONDS = 0.5  # work that ends sooner shows no bar


def page_for(stream: TextIO) -> Page:
    if not stream.isatty():
        return Page(width=100, colour=False)
    colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Page(width=min(shutil.get_terminal_size().columns, 120), colour=colour)


def write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except BrokenPipeError:
        # The reader has seen enough. Left to click, this would exit 1, which is a verdict.
        raise typer.Exit(141) from None


def finish(result: Result, as_json: bool, render: Callable[[Page], None]) -> None:
    if as_json:
        write(sys.stdout, json.dumps(result.to_dict(), allow_nan=False))
    else:
        page = page_for(sys.stdout)
        render(page)
        write(sys.stdout, page.text())
    raise typer.Exit(0 if result.ok else 1)


def fail(command: str | None, cause: str, as_json: bool) -> int:
    if as_json:
        report = {"schema": SCHEMA, "command": command, "ok": False, "error": cause}
        print(json.dumps({**report, "findings": [], "skipped": []}))
    write(sys.stderr, f"ckptdiff: {printable(cause)}")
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
        self._bar: Any = None

    def advanced(self, label: str, done: int, total: int) -> None:
        if self._bar is None:
            if done == total or monotonic() < self._quiet_until:
                return
            self._bar = self._stack.enter_context(_new_bar())
            self._bar.add_task(label)
        self._bar.update(self._bar.task_ids[0], description=label, completed=done, total=total)

    def planned(self, steps: list[str]) -> None:
        if self._show_plan:
            page = page_for(sys.stderr)
            page.labelled("Plan", steps or ["copy, checking the values on the way"])
            write(sys.stderr, page.text())


def _new_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
