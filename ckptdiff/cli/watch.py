"""The command watch. Its own output goes to stderr, as stdout belongs to the user's command."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ckptdiff import report
from ckptdiff.catalogue import rule_names
from ckptdiff.cli.environment import as_it_was_given
from ckptdiff.cli.output import Delivered, page_for, replace_file, write
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import passes
from ckptdiff.core.secrets import without_secrets
from ckptdiff.diagnosis import Options
from ckptdiff.integrations.watch import records_in, say
from ckptdiff.report.page import printable
from ckptdiff.watching.session import watch_command


def run_watched(
    command: list[str],
    report_file: str | None,
    records: str | None,
    strict: bool,
    ignore: list[str],
    settings_file: str | None,
) -> NoReturn:
    path = Path(report_file).expanduser().absolute() if report_file else None
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise CkptdiffError(f"--report takes a file in a folder that exists, not {report_file}")
    # A slip such as `--report train.py` must not cost the script.
    if path and path.is_file() and path.suffix != ".json" and os.path.getsize(path):
        raise CkptdiffError(f"{report_file} exists, and --report replaces only .json files")
    options = Options(ignore=frozenset(rule_names(ignore)))
    result = watch_command(command, as_it_was_given(), records_in(records), options, say, strict)
    result = without_secrets(replace(result, settings_file=settings_file))
    write(sys.stderr, report.as_text(result, page_for(sys.stderr), in_short=True))
    try:
        if path:
            replace_file(path, json.dumps(result.to_dict(), allow_nan=False))
    except OSError as error:  # the run itself has still succeeded
        write(sys.stderr, printable(f"ckptdiff: cannot write {report_file}: {error.strerror}"))
    raise Delivered(result.command_exit_code or int(strict and not passes(result.findings, True)))
