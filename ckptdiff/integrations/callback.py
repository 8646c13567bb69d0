"""Verifies each checkpoint as it is saved.

The check is a process of its own. So it cannot touch the run's random state, its logging or its
GPU, and whatever becomes of it, the run goes on.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback

from ckptdiff.catalogue import rule_names
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError, one_line
from ckptdiff.inputs import Where
from ckptdiff.loaders.live import config_of
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG
from ckptdiff.report.page import printable
from ckptdiff.watching.saves import NO_NEWS

OnError = Literal["warn", "stop"]

_log = logging.getLogger("ckptdiff")
_TIMEOUT_SECONDS = 540.0  # the other ranks wait meanwhile, and NCCL gives up after 600


@dataclass
class _Guard:
    on_error: OnError
    shapes_only: bool
    ignore: list[str]
    timeout: float
    _warned_of: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.on_error not in ("warn", "stop"):
            raise CkptdiffError(f'on_error must be "warn" or "stop", not {self.on_error!r}')

    def is_sound(self, folder: Path, model: object) -> bool:
        """Every rank calls this, and gets the main one's answer."""
        ranks = PartialState()
        ranks.wait_for_everyone()
        sound = True
        if ranks.is_main_process:
            try:
                sound = self._report(folder, self._verify(folder, model))
            except Exception as error:
                # That says nothing about the checkpoint, so it stops no run; but it is no pass.
                _log.error(
                    "ckptdiff could not check %s: %s. It is NOT VERIFIED, and the run goes on.",
                    printable(str(folder)),
                    printable(one_line(error)),
                )
        return bool(broadcast_object_list([sound])[0])

    def _verify(self, folder: Path, model: object) -> list[Config]:
        command = [sys.executable, "-m", "ckptdiff", "verify", str(folder.absolute()), "--json"]
        command += ["--shapes-only"] if self.shapes_only else []
        command += [f"--ignore={rule}" for rule in (*NO_NEWS, *self.ignore)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with tempfile.TemporaryDirectory() as scratch:
            described = any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG))
            if not described and (config := config_of(model)):
                Path(scratch, CONFIG).write_text(json.dumps(config))
                command += ["--against", os.path.join(scratch, CONFIG)]
            done = subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self.timeout,
            )
        result: Config = {}
        with suppress(ValueError):  # it was killed, or its output was cut short
            result = json.loads(done.stdout)
        if done.returncode not in (0, 1) or "findings" not in result:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"verify ended with code {done.returncode} {last_words}".strip()
            raise CkptdiffError(result.get("error", ending))
        return list(result["findings"])

    def _report(self, folder: Path, findings: list[Config]) -> bool:
        for finding in findings:
            severity, rule = finding["severity"], finding["rule"]
            if severity == "error" or (severity == "warning" and rule not in self._warned_of):
                self._warned_of.add(rule)
                level = logging.ERROR if severity == "error" else logging.WARNING
                _log.log(
                    level,
                    "ckptdiff: %s %s in %s: %s",
                    severity,
                    rule,
                    printable(str(folder)),
                    printable(finding["message"]),
                )
        return not any(finding["severity"] == "error" for finding in findings)


class VerifyCallback(TrainerCallback):  # type: ignore[misc]
    """`Trainer(..., callbacks=[ckptdiff.VerifyCallback(on_error="stop")])`"""

    def __init__(
        self,
        *,
        on_error: OnError = "warn",
        shapes_only: bool = False,
        ignore: Iterable[str] = (),
        timeout: float = _TIMEOUT_SECONDS,
    ) -> None:
        self._guard = _Guard(on_error, shapes_only, rule_names(ignore), timeout)

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if not self._guard.is_sound(folder, model) and self._guard.on_error == "stop":
            _log.error("ckptdiff is stopping the run, as %s is broken", printable(str(folder)))
            control.should_training_stop = True


def verify_saved(
    folder: Where,
    model: object = None,
    *,
    on_error: OnError = "warn",
    shapes_only: bool = False,
    ignore: Iterable[str] = (),
    timeout: float = _TIMEOUT_SECONDS,
) -> bool:
    """Call it on every rank after `save_state`. False if the checkpoint has an error.

    `model` supplies the config, which `save_state` does not write. With `on_error="stop"`, an error
    raises CkptdiffError on every rank. A check that could not run is logged, and gives True.
    """
    sound = _Guard(on_error, shapes_only, rule_names(ignore), timeout).is_sound(Path(folder), model)
    if not sound and on_error == "stop":
        raise CkptdiffError(f"{printable(str(folder))} is broken; ckptdiff verify on it says why")
    return sound
