"""Turns every way that a command can end into output and an exit code."""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import typer

from ckptdiff.cli.commands import app
from ckptdiff.cli.output import fail
from ckptdiff.errors import CkptdiffError, one_line


def main() -> None:
    # numpy starts a BLAS thread for each core as it is imported, and we never call BLAS.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000, 50, 50)  # imports and headers make many objects, and no cycles
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # A scheduler's request to stop should clean up a half-written output, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        code = 141
    sys.stderr.flush()
    os._exit(code)  # tearing down torch and transformers would take most of a second


def run(arguments: Sequence[str]) -> int:
    command = typer.main.get_command(app)
    _skip_pydantic(command)
    name = next((word for word in arguments if not word.startswith("-")), None)
    as_json = "--json" in arguments
    try:
        code = command.main(list(arguments) or ["--help"], "ckptdiff", standalone_mode=False)
    except CkptdiffError as error:
        return fail(name, str(error), as_json)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        raise
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error, from whichever click typer uses
            usage = (
                f"see ckptdiff {name} --help"
                if name in getattr(command, "commands", ())
                else "see ckptdiff --help"
            )
            return fail(name, f"{error.format_message()} ({usage})", as_json)
        if os.environ.get("CKPTDIFF_DEBUG"):
            raise
        # Never exit 1, which scripts would take for a verdict.
        cause = f"{type(error).__name__}: {one_line(error)}"
        return fail(name, f"internal error ({cause}); CKPTDIFF_DEBUG=1 shows where", as_json)
    return (code or 0) if arguments else 2


class _AsTyped:
    def coerce(self, value: Any, **_: Any) -> Any:
        return value


def _skip_pydantic(group: Any) -> None:
    """Recent typer imports pydantic to convert arguments, which is a quarter of our start-up.

    Ours are all strings and flags, and `options.number` converts the rest. Where typer has no such
    attribute, nothing changes.
    """
    for command in (group, *group.commands.values()):
        for parameter in command.get_params(typer.Context(command, **group.context_settings)):
            if getattr(parameter, "_runtime_param", False) is None:
                parameter._runtime_param = _AsTyped()
