"""Holds ckptdiff's released interface to its four promises."""

import contextlib
import io
import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import transformers

import ckptdiff
from ckptdiff.cli.main import run
from trials.harm import Harm, harm_to_model, how_worse
from trials.library import Loaded, brief
from trials.saves import Save, same_logits
from trials.training import STEPS

PROMISES = {
    "healthy": "a healthy save has no error",
    "callback": "the callback lets a healthy run finish",
    "no-bare-ok": "what the library refuses or drops is never a bare OK",
    "repaired": "a repair gives the trained model",
    "next": "each Next command runs, and leaves the model no worse",
}
_NEXT = re.compile(r"^Next +(.*(?:\n +ckptdiff .*)*)", re.MULTILINE)


@dataclass
class Verdicts:
    """What one trial found."""

    rules: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    tested: list[str] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)
    apart: dict[str, str] = field(default_factory=dict)
    """Outcomes that neither keep a promise nor break one."""
    repaired: bool = False

    def hold(self, promise: str, failure: str | None) -> None:
        if promise not in self.tested:
            self.tested.append(promise)
        if failure:
            self.broken.setdefault(promise, failure)


def _serious(result: Any, *severities: str) -> list[Any]:
    return [f for f in result.findings if f.severity in (severities or ("error", "warning"))]


def _errors(result: Any) -> str:
    return "; ".join(f"{f.rule}: {f.message}" for f in _serious(result, "error"))


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in (folder / "config.json", folder / "adapter_config.json"):
        with contextlib.suppress(OSError, ValueError):  # lost, or cut short
            settings |= json.loads(file.read_text())
    return settings


@dataclass
class Judge:
    """One trial, in the current folder."""

    save: Save
    path: Path
    against: str | None
    loaded: Loaded
    harm: Harm | None
    """None if no accident happened."""
    verdicts: Verdicts = field(default_factory=Verdicts)

    def judge(self) -> Verdicts:
        if result := self._ask("verify", ckptdiff.verify, self.path, self.against):
            self.verdicts.rules = [f"{f.severity} {f.rule}" for f in _serious(result)]
            self.check_verdict(result)
            self.check_next(str(result))
        if result := self._repair():
            self.verdicts.fixes = [finding.rule for finding in result.applied]
            self.check_repair(result)
            self.check_next(str(result))
        return self.verdicts

    def _ask(self, name: str, command: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return command(*arguments)
        except ckptdiff.CkptdiffError as error:
            self.verdicts.apart[f"{name} exits 2"] = str(error)
        except Exception as error:
            self.verdicts.apart[f"{name} exits 2 with an internal error"] = brief(error)
        return None

    def _repair(self) -> Any:
        # Without a config, the ranks' shards can only become a bare file.
        bare = self.save.partitioned and not (self.against or _settings(self.path))
        output = "out.safetensors" if bare else f"out{self.path.suffix}"
        return self._ask("repair", ckptdiff.repair, self.path, output, self.against)

    def check_verdict(self, result: Any) -> None:
        if self.harm is None:
            self.verdicts.hold("healthy", _errors(result))
        elif self.harm.shows:
            self.verdicts.hold("no-bare-ok", None if _serious(result) else self.harm.detail)
        elif self.harm.kind != "none" and not _serious(result):
            self.verdicts.apart[f"bare OK on a clean load ({self.harm.kind})"] = self.harm.detail

    def check_repair(self, result: Any) -> None:
        # A copy with no fix makes no claim to mend, but must not spoil a sound model.
        sound = harm_to_model(self.save, self.loaded).kind == "none"
        if not (result.ok and (result.applied or sound)):
            return
        output = Path(result.output)
        harm = harm_to_model(self.save, self.save.load_output(output))
        excuse = None
        if harm.kind == "shapeless":
            trained, written = _settings(self.save.job.new), _settings(output)
            fields = [name for name in trained if trained[name] != written.get(name)]
            harm = replace(harm, detail=f"{harm.detail}, through {', '.join(fields)}")
            if _warns_of(result, fields):
                excuse = "repaired, with a warning of unchecked fields"
            elif written == _settings(self.path) and self.harm and self.harm.shows:
                excuse = "repaired beside a wrong field that nothing shows, the config untouched"
        elif harm.kind != "none" and "WITH A CAVEAT" in str(result) and not result.model_class:
            worse = how_worse(self.save, self.loaded, self.save.load_output(output))
            excuse = None if worse else "repaired and no worse, with no model in reach to check"
        if excuse:
            self.verdicts.apart[excuse] = harm.detail
            self.verdicts.hold("repaired", self._disagreement(output))
            return
        failure = (
            self._disagreement(output) if harm.kind == "none" else f"{harm.kind}: {harm.detail}"
        )
        self.verdicts.hold("repaired", failure)
        self.verdicts.repaired = bool(result.applied) and not failure

    def _disagreement(self, output: Path) -> str | None:
        again = self._ask("verify of the output", ckptdiff.verify, output, self.against)
        if again is None or not again.ok:
            return f"verify on the output: {_errors(again) if again else 'exit 2'}"
        if again.resume not in ("yes", "partly") or not self.save.workflow.resumes:
            return None
        resumed, wanted = self.save.resume(output), self.save.resumed
        if "state_dict" in (resumed.error or "") and "if it fits your model" in str(again):
            self.verdicts.apart["said to resume if it fits, with no model in reach"] = resumed.error
            return None
        if resumed.error:
            return f"said to resume: {resumed.error}"
        if again.resume == "yes" and not same_logits(resumed.logits, wanted.logits):
            return "said to resume, but the next step gives another model"
        return None

    def check_next(self, report: str) -> None:
        for line in (line for block in _NEXT.findall(report) for line in block.splitlines()):
            failure = self._run_next(shlex.split(line, comments=True))
            self.verdicts.hold("next", failure and f"{failure} ({line.strip()})")

    def _run_next(self, words: list[str]) -> str | None:
        if words[:1] != ["ckptdiff"]:
            return "not a ckptdiff command"
        before, printed = set(os.listdir()), io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            try:
                code = run(words[1:])
            except Exception as error:  # under CKPTDIFF_DEBUG
                return f"exit 2: {brief(error)}"
        if code not in (0, 1):
            return f"exit {code}: {printed.getvalue().strip()[-200:]}"
        failure = None
        for name in set(os.listdir()) - before:
            failure = failure or how_worse(
                self.save, self.loaded, self.save.load_output(Path(name))
            )
            os.rename(name, Path(tempfile.mkdtemp(dir="."), name))  # another line may use the name
        return failure


def _warns_of(result: Any, fields: list[str]) -> bool:
    """Whether a warning names one of the fields, or says that such fields are unchecked."""
    for finding in _serious(result, "warning"):
        text = f"{finding.rule} {finding.message} {finding.evidence}"
        if any(re.search(rf"\b{re.escape(name)}\b", text) for name in fields):
            return True
        if re.search(r"unchecked|not (be |been )?checked", text) and re.search(
            "field|setting", text
        ):
            return True
    return False


class _LastStep(transformers.TrainerCallback):
    step = 0

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.step = state.global_step


def check_callback(save: Save, verdicts: Verdicts) -> None:
    last, said, log = _LastStep(), BufferingHandler(1000), logging.getLogger("ckptdiff")
    callbacks = [ckptdiff.VerifyCallback(on_error="stop"), last]
    log.addHandler(said)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            save.workflow.train(replace(save.job, folder=Path(scratch), callbacks=callbacks))
    finally:
        log.removeHandler(said)
    messages = [record.getMessage() for record in said.buffer]
    stopped = f"stopped at step {last.step} of {STEPS}: {' '.join(messages)}"
    verdicts.hold("callback", stopped if last.step < STEPS else None)
    if unchecked := [message for message in messages if "ckptdiff could not check" in message]:
        verdicts.apart["the callback could not check"] = unchecked[0]
