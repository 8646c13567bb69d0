"""Turns the observers' events into findings, records and checks of what was saved."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptdiff import explainer
from ckptdiff.checks.files.unsaved_layers import unsaved_layers
from ckptdiff.core.errors import CkptdiffError, unexpected
from ckptdiff.core.findings import Finding, Skipped, by_severity, passes, serious_in
from ckptdiff.core.names import as_argument
from ckptdiff.core.run_results import Access, ScriptFinding, WatchResult
from ckptdiff.diagnosis import Options, advice
from ckptdiff.history.presence import Stamp, stamp
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.records import Record, Records
from ckptdiff.loaders.training_files import writer_of
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS
from ckptdiff.storage import locate
from ckptdiff.watching import of_loads, of_resumes
from ckptdiff.watching.events import Event, EventFiles, shown
from ckptdiff.watching.of_loads import Load
from ckptdiff.watching.rules import NOT_WATCHED
from ckptdiff.watching.saves import quick_check

_SETTLING_SECONDS = 3.0  # Trainer writes a checkpoint's files one after the other


@dataclass
class _Process:
    loads: dict[int, Load] = field(default_factory=dict)
    raised: Event | None = None  # unless the script went on
    afresh: Load | None = None  # training began anew from a checkpoint that has an optimizer
    resumed: tuple[Load, Event] | None = None  # with the first step after it


class Judge:
    def __init__(
        self, events: Path, records: Records, options: Options, say: Callable[[ScriptFinding], None]
    ) -> None:
        self._files = EventFiles(events)
        self._records = records
        self._options = options
        self._say = say
        self._processes: dict[str, _Process] = {}
        self._findings: dict[object, ScriptFinding] = {}
        self._skipped: dict[Skipped, None] = {}
        self._saves: dict[Access, None] = {}
        self._loads: dict[Access, None] = {}
        self._unchecked: dict[str, tuple[str, Stamp, float]] = {}  # where, and how it last looked
        self._has_torch = False

    def catch_up(self) -> None:
        for name, event in self._files.new():
            process = self._processes.setdefault(name, _Process())
            if event["kind"] in ("load", "save", "step", "use"):
                process.raised = None
            self._surviving(lambda: getattr(self, f"_on_{event['kind']}")(process, event))  # noqa: B023
        self._surviving(lambda: self._check_saves(_SETTLING_SECONDS))

    def finish(self, has_failed: bool, strict: bool) -> WatchResult:
        self.catch_up()
        for process in self._processes.values():
            self._surviving(lambda: self._conclude(process, has_failed))  # noqa: B023
        self._surviving(lambda: self._check_saves(0))
        if not self._processes:
            found = NOT_WATCHED.found(
                "No Python process of this command could be watched, so nothing was checked.",
                advice("leave out -I, -E and -S; in a container, run watch inside it"),
            )
            self._report([found.finding], "")
            self._skipped[Skipped("the command", "no process of it was seen", failed=True)] = None
        findings = by_severity([*self._findings.values()])
        idle = ["no process imported torch"] if self._processes and not self._has_torch else []
        return WatchResult(
            ok=passes(findings, strict),
            findings=findings,
            skipped=list(self._skipped),
            notices=[*idle, *self._records.remarks],
            saves=list(self._saves),
            loads=list(self._loads),
            next=[] if serious_in(findings) else self._next(),
        )

    def _next(self) -> list[str]:
        """The script did what it should, so the cause may be in what it loaded."""
        last = next(
            (each.path for each in reversed(self._loads) if os.path.exists(each.path)), None
        )
        if last is None:
            return []
        place = locate(last)
        is_one_save = place.file and (writer_of(place.folder) or place.file.name in ADAPTER_WEIGHTS)
        return ["verify", as_argument(place.folder.path if is_one_save else last)]

    def _surviving(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            why = str(error) if isinstance(error, CkptdiffError) else unexpected(error)
            self._skipped[Skipped("a save or a load", why, failed=True)] = None

    def _report(self, findings: Iterable[Finding], where: str) -> None:
        """Once for all ranks, and for all the times that a line runs."""
        for finding in findings:
            evidence = dict(finding.evidence)
            place = shown(evidence.pop("where", where)) if where else ""
            about = finding.message if "file" in evidence else place
            key = finding.rule, finding.severity, about, finding.tensors, finding.fix
            if key not in self._findings and finding.rule not in self._options.ignore:
                found = ScriptFinding(**vars(replace(finding, evidence=evidence)), where=place)
                self._findings[key] = found
                if finding.severity != "note":
                    self._say(found)

    def _on_start(self, process: _Process, event: Event) -> None:
        """That the process is listed is all that it says."""

    def _on_torch(self, process: _Process, event: Event) -> None:
        self._has_torch = True

    def _on_failure(self, process: _Process, event: Event) -> None:
        why = f"the watcher met an error of its own ({event['error']})"
        self._skipped[Skipped(f"the call at {event['where']}", why, failed=True)] = None

    def _on_raised(self, process: _Process, event: Event) -> None:
        process.raised = event

    def _on_read(self, process: _Process, event: Event) -> None:
        if event["path"]:
            self._loads[Access(shown(event["path"]), event["where"])] = None
        if event.get("took_nothing"):
            self._report([of_resumes.took_nothing(event)], event["where"])

    def _on_load(self, process: _Process, event: Event) -> None:
        self._on_read(process, event)
        for earlier in process.loads.values():  # a second load may bring what the first lacked
            if earlier.event["model"] == event["model"] and not earlier.use:
                left = set(event["missing"])
                earlier.event["missing"] = [n for n in earlier.event["missing"] if n in left]
        process.loads[event["number"]] = Load(event)

    def _on_settled(self, process: _Process, event: Event) -> None:
        if load := process.loads.get(event["number"]):
            load.event |= {name: event[name] for name in ("missing", "unexpected")}

    def _on_gradients(self, process: _Process, event: Event) -> None:
        """It may have been trained by an update rule of the user's own."""
        if load := process.loads.get(event["number"]):
            load.was_trained = True

    def _on_use(self, process: _Process, event: Event) -> None:
        if load := process.loads.get(event["number"]):  # else its parent process loaded it
            load.use, where = event, load.event["where"]
            self._report(of_loads.at_first_use(load, self._options), where)
            self._report(of_resumes.rebuilt_otherwise(load, self._record_of(load)), where)

    def _on_reset(self, process: _Process, event: Event) -> None:
        # A forward pass that takes a step of its own has trained them.
        if (load := process.loads.get(event["number"])) and not load.was_trained:
            self._report([of_loads.reset_while_running(load, event)], load.event["where"])

    def _on_evaluated(self, process: _Process, event: Event) -> None:
        if (load := process.loads.get(event["number"])) and load.use:
            load.use["random_layers"] = []

    def _on_replaced(self, process: _Process, event: Event) -> None:
        # from_pretrained is also called just for the config, to train from scratch.
        if (load := process.loads.get(event["number"])) and load.event["call"] != "from_pretrained":
            self._report([of_loads.replaced(load, event)], load.event["where"])

    def _on_step(self, process: _Process, event: Event) -> None:
        for each in process.loads.values():
            each.was_trained = True
        has_a_finding = any(each.event.get("inner") for each in process.loads.values())
        if (file := event.get("never_loaded")) and not has_a_finding:
            self._report([of_resumes.never_loaded(file)], file["where"])
        if load := process.loads.get(event.get("number", -1)):
            found = of_resumes.at_first_step(load, event, self._record_of(load))
            self._report(found, load.event["where"])
            if event.get("is_restored"):
                process.resumed = load, event
            if event.get("is_whole") and event["optimizer_beside"] and not event["is_restored"]:
                process.afresh = load

    def _on_second_step(self, process: _Process, event: Event) -> None:
        load, first = process.resumed or (None, {})
        if load and not self._record_of(load):  # a record has told more already
            self._report(of_resumes.counting_anew(load, first, event), load.event["where"])
        process.resumed = None

    def _record_of(self, load: Load) -> Record | None:
        return self._records.read(load.event["key"]) if load.event["key"] else None

    def _on_save(self, process: _Process, event: Event) -> None:
        path, where = event["path"], event["where"]
        for file in event["files"]:
            record = Record(**{name: (event | file)[name] for name in Record.__dataclass_fields__})
            self._report(unsaved_layers(record.unregistered, shown(path)), where)
            if file["key"]:
                self._records.write(file["key"], record)
        if path is None:
            return
        self._saves[Access(shown(path), where)] = None
        self._unchecked[path] = where, None, time.monotonic()
        # Only that it saves into the same run shows that a resume was meant.
        if (load := process.afresh) and _run_of(path) == _run_of(load.event["path"]):
            self._report([of_resumes.optimizer_afresh(load)], load.event["where"])

    def _check_saves(self, settling: float) -> None:
        """Those that have not changed for so many seconds."""
        for path, (where, before, since) in list(self._unchecked.items()):
            if "://" in path or not os.path.exists(path):  # it was renamed, or rotated away
                del self._unchecked[path]
                self._skipped[
                    Skipped(f"the files saved at {where}", "they are no longer there, or remote")
                ] = None
                continue
            place = locate(path)
            if place.file and writer_of(place.folder):
                self._unchecked.setdefault(place.folder.path, self._unchecked.pop(path))
                if not settling:
                    return self._check_saves(settling)
            elif (now := stamp(place)) != before and settling:
                self._unchecked[path] = where, now, time.monotonic()
            elif time.monotonic() - since >= settling:
                found = quick_check(place, self._options)
                if stamp(place) == now:
                    del self._unchecked[path]
                    self._report(found, where)
        return None

    def _conclude(self, process: _Process, has_failed: bool) -> None:
        for load in process.loads.values():
            # A script that died may have been about to train.
            load.was_trained |= has_failed
            found = [] if load.use else list(of_loads.at_first_use(load, self._options))
            self._report([*found, *of_loads.at_the_end(load, self._options)], load.event["where"])
        if has_failed and process.raised:
            self._report(self._explained(process.raised), process.raised["where"])

    def _explained(self, event: Event) -> list[Finding]:
        """The error of a load that ended the command."""
        if found := of_loads.overridden(event, self._options):
            return [found]
        stored = event.get("stored")
        if stored and (
            cause := of_loads.cause_of(stored, event["shapes"], self._options, strict=True)
        ):
            step = of_loads.fix_for_names(list(stored), list(event["shapes"]))
            return [replace(cause, fix=advice(step))]
        checkpoint, files = None, []
        with suppress(CkptdiffError):
            if event["path"] and not stored and os.path.exists(event["path"]):
                checkpoint = open_checkpoint(event["path"])
                files = quick_check(locate(event["path"]), self._options)
        with suppress(CkptdiffError):  # it knows no more than the traceback says
            return (
                files
                or explainer.explain(event["error"], None, self._options, None, checkpoint).findings
            )
        return []


def _run_of(path: str) -> str:
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return os.path.dirname(folder) if any(map(str.isdigit, os.path.basename(folder))) else folder
