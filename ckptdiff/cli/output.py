"""Results go to stdout; progress and errors to stderr."""

from __future__ import annotations

import json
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
def progress_bar() -> Iterator[None]:
    started = monotonic()
    bar: Any = None
    with ExitStack() as stack:

        def show(label: str, done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                if done == total or monotonic() - started < _QUIET_SECONDS:
                    return
                bar = stack.enter_context(_new_bar())
                bar.add_task(label)
            bar.update(bar.task_ids[0], description=label, completed=done, total=total)

        stack.enter_context(watched_by(show if sys.stderr.isatty() else None))
        yield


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
