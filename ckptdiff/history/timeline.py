"""Walks a run once, holding two checkpoints at a time."""

from __future__ import annotations

import copy
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ckptdiff.checks.files.checksums import MISMATCH, check_weights
from ckptdiff.core.errors import CkptdiffError, DamagedFile, NotACheckpoint
from ckptdiff.core.findings import Finding, Skipped, by_severity, errors_in, passes, serious_in
from ckptdiff.core.results import Resume
from ckptdiff.core.run_results import TimelineResult, TimelineRow
from ckptdiff.diagnosis import Case, Diagnosis, Options
from ckptdiff.diagnosis.damage import UNREADABLE
from ckptdiff.history.logs import Logs, number_in
from ckptdiff.history.movement import JUMPED, Movement
from ckptdiff.history.presence import Stamp, stamp, upheaval
from ckptdiff.history.resumes import Resumes
from ckptdiff.history.series import Member, members
from ckptdiff.model import Model, reference_for
from ckptdiff.storage import Location
from ckptdiff.verifier import Examination, open_case
from ckptdiff.verifier.members import member_cases
from ckptdiff.verifier.verdict import resume_of

_State = TypeVar("_State")


def timeline(
    run: Location, reference: Model | None, options: Options, strict: bool
) -> TimelineResult:
    return walk_run(run, members(run), reference, options, strict)


def walk_run(
    run: Location,
    series: list[Member],
    reference: Model | None,
    options: Options,
    strict: bool = False,
) -> TimelineResult:
    walk = _Walk(reference, options, {member.name: stamp(member.location) for member in series})
    walk.logs.read_events(run.folder)
    visited = {member: row for member in series if (row := walk.visit(member))}
    if not visited:
        raise CkptdiffError(f"every checkpoint of {run.text} changed while it was read; try again")
    good, resume_with = walk.conclude(visited)
    rows = list(visited.values())
    walk.logs.finish(walk.resumes.new_batches)
    walk.resumes.finish(walk.logs.entries)
    of_run = [*walk.resumes.findings, *walk.logs.findings, *walk.movement.findings]
    resume = walk.resumable.get(good.name) if good else None
    ignored = [*walk.ignored.values(), *(f for f in of_run if f.rule in options.ignore)]
    of_run = [finding for finding in of_run if finding.rule not in options.ignore]
    marked = [(f.evidence.get("checkpoint"), f.rule) for f in of_run if f.severity != "note"]
    rows = [replace(r, rules=r.rules + [rule for n, rule in marked if n == r.name]) for r in rows]
    findings = by_severity([*of_run, *walk.first_findings(len(rows))])
    names = [row.name for row in rows]
    up_to_good = names[: names.index(good.name) + 1] if good else []
    jumps = [f for f in of_run if f.rule == JUMPED.name and f.evidence["checkpoint"] in up_to_good]
    return TimelineResult(
        ok=passes(findings, strict),
        findings=findings,
        skipped=[*walk.skipped, *walk.logs.skipped],
        ignored=ignored,
        notices=[
            f"{good.name} comes after a jump; the last before it is {jumps[0].evidence['before']}"
        ]
        if good and jumps
        else [],
        run=run.text,
        layout=walk.layout,
        checkpoints=rows,
        last_good=good.name if good else None,
        resume_with=None if resume == "no" else resume_with,
        resume=resume,
        losses=walk.logs.series("loss"),
        learning_rates=walk.logs.series("learning_rate"),
        restarts=walk.logs.restarts,
        moved=walk.movement.moved,
    )


@dataclass
class _Walk:
    reference: Model | None
    options: Options
    stamps: dict[str, Stamp]  # from the start, and anew once a checkpoint has been read
    layout: str = "unknown"
    last_good: tuple[Member, Case] | None = None
    logs: Logs = field(default_factory=Logs)
    movement: Movement = field(default_factory=Movement)
    resumes: Resumes = field(default_factory=Resumes)
    resumable: dict[str, Resume | None] = field(default_factory=dict)
    skipped: dict[Skipped, None] = field(default_factory=dict)
    ignored: dict[tuple[str, str], Finding] = field(default_factory=dict)  # the first of each kind
    # For each kind of finding, its first instance and the checkpoints that have it.
    _seen: dict[tuple[str, str], tuple[Finding, list[str]]] = field(default_factory=dict)

    _previous: Member | None = None  # whose tensors `movement` reads again

    def visit(self, member: Member) -> TimelineRow | None:
        """None if the run removed or wrote it meanwhile: what was read of it is then forgotten."""
        at_start, before = self.stamps[member.name], stamp(member.location)
        states = _copied(self.logs), _copied(self.movement), _copied(self.resumes)
        saved = dict(self.skipped), self.last_good
        failure, row = None, None
        findings: list[Finding] = []
        try:
            row, findings = self._read(member)
        except CkptdiffError as error:
            failure = error
        troubled = bool(failure or errors_in(findings))
        reason = upheaval(member.location, before)
        reason = reason or (upheaval(member.location, at_start) if troubled else None)
        lost = self._previous and not reason and self._upheaval(self._previous)
        if reason or (lost and (troubled or not row or row.distance is None)):
            self.logs, self.movement, self.resumes = states
            self.skipped, self.last_good = saved
            if reason:
                self.skipped[Skipped(member.name, reason)] = None
                return None
            assert self._previous and lost
            self.skipped[Skipped(f"the distance from {self._previous.name}", lost)] = None
            self._previous = None
            self.movement.forget_last()
            return self.visit(member)
        if row is None:
            assert failure
            raise failure
        self.stamps[member.name] = before
        if self.movement.last_name == member.name:
            self._previous = member
        return self._judged(row, findings)

    def _upheaval(self, member: Member) -> str | None:
        return upheaval(member.location, self.stamps[member.name])

    def _read(self, member: Member) -> tuple[TimelineRow, list[Finding]]:
        row = TimelineRow(member.name, member.number, False, member.location.text)
        try:
            case = self._case_of(member)
        except (NotACheckpoint, DamagedFile) as error:
            return row, [UNREADABLE.found(f"{error}.").finding]
        checkpoint = case.checkpoint
        self.layout = checkpoint.format.name
        step = row.step if checkpoint.step is None else checkpoint.step
        distance, members = None, member_cases(case)
        with suppress(DamagedFile):  # the rules report it
            distance = self.movement.advance(member.name, step, _trained(case, members))
        findings = self._examine(case)
        for name, inner in members.items():
            found = self._examine(inner)
            findings += [replace(finding, part=name) for finding in found]
            self.skipped |= dict.fromkeys(inner.skipped)
        self.skipped |= dict.fromkeys(case.skipped)
        self.resumable[member.name] = resume_of(case, findings)
        logged = self.logs.advance(
            member.name, step, case.training, self.resumes.is_rebatched(case.training)
        )
        number = step if case.training.writer == "trainer" else member.number
        if member.name in self.logs.broken_at:  # nothing was resumed
            self.resumes.start_anew()
        with suppress(DamagedFile):
            restarts = self.resumes.advance(
                member.name, number, _trained(case, members), case.training
            )
            self.ignored |= {
                (f.rule, f.severity): f for f in restarts if f.rule in self.options.ignore
            }
            findings += (each for each in restarts if each.rule not in self.options.ignore)
        rates = [
            number_in(entry, key)
            for entry, key in (
                (logged, "learning_rate"),
                *((g, "lr") for g in case.training.groups[:1]),
            )
        ]
        row = replace(
            row,
            step=step,
            distance=distance,
            loss=number_in(logged, "loss") if logged else _saved_loss(case),
            learning_rate=next((rate for rate in rates if rate is not None), None),
        )
        if not errors_in(findings):
            self.last_good = (member, case)
        return row, findings

    def _examine(self, case: Case) -> list[Finding]:
        examination = Examination(case).check_structure().check_values()
        for finding in examination.ignored:
            self.ignored.setdefault((finding.rule, finding.severity), finding)
        return examination.findings

    def conclude(self, rows: dict[Member, TimelineRow]) -> tuple[Member | None, str | None]:
        """The newest sound checkpoint that is still there, and the call that resumes from it."""
        for member in reversed([member for member, row in rows.items() if row.ok]):
            movement = _copied(self.movement)
            try:
                found, call = self._confirm(member, movement)
            except CkptdiffError:
                if not self._upheaval(member):
                    raise
                found, call = [], None
            if reason := self._upheaval(member):
                self.skipped[Skipped(f"{member.name} as the one to resume from", reason)] = None
            elif found:
                rows[member] = self._judged(rows[member], found)
            else:
                self.movement = movement
                return member, call
        self.movement.finish(None)
        return None, None

    def _confirm(self, member: Member, movement: Movement) -> tuple[list[Finding], str]:
        """Checksums take another pass, so only the checkpoint to be recommended gets one."""
        kept, self.last_good = self.last_good, None
        case = kept[1] if kept and kept[0] is member else self._case_of(member)
        unwanted = self.options.shapes_only or MISMATCH.name in self.options.ignore
        effects = () if unwanted else check_weights(case)
        if found := [each.finding for each in effects if isinstance(each, Diagnosis)]:
            return found, ""
        movement.finish(_trained(case, member_cases(case)))
        return [], _resume_call(case, member.location.text)

    def _case_of(self, member: Member) -> Case:
        checkpoint = member.open()
        model = self.reference if checkpoint.members else reference_for(checkpoint, self.reference)
        return open_case(checkpoint, model, self.options)

    def _judged(self, row: TimelineRow, findings: list[Finding]) -> TimelineRow:
        serious = serious_in(findings)
        for finding in serious:
            names = self._seen.setdefault((finding.rule, finding.severity), (finding, []))[1]
            names += [] if names[-1:] == [row.name] else [row.name]
        rules = list(dict.fromkeys(finding.rule for finding in by_severity(serious)))
        return replace(row, ok=not errors_in(findings), rules=rules)

    def first_findings(self, checkpoints: int) -> list[Finding]:
        def where(names: list[str]) -> str:
            if len(names) == checkpoints > 1:
                return "In every checkpoint"
            return f"{'First in' if names[1:] else 'In'} {names[0]}"

        return [
            replace(
                finding,
                message=f"{where(names)}: {finding.message}",
                evidence={**finding.evidence, "checkpoint": names[0], "checkpoints": names},
            )
            for finding, names in self._seen.values()
        ]


def _trained(case: Case, members: dict[str, Case]) -> Case:
    """The model whose movement is followed."""
    return next(iter(members.values())) if members and case.checkpoint.only_members else case


def _copied(state: _State) -> _State:
    """With lists, dicts and sets of its own, to go back to."""
    twin = copy.copy(state)
    for name, value in vars(state).items():
        if isinstance(value, (list, dict, set)):
            setattr(twin, name, value.copy())
    return twin


def _saved_loss(case: Case) -> float | None:
    """A hand-written loop often saves its loss beside the weights."""
    files = case.checkpoint.part(case.part_name).files
    root = files[0].root if files else None
    return number_in(root, "loss") if isinstance(root, dict) else None


def _resume_call(case: Case, path: str) -> str:
    checkpoint, writer = case.checkpoint, case.training.writer
    if writer == "trainer" and "optimizer" in checkpoint.parts:
        return f"trainer.train(resume_from_checkpoint={path!r})"
    if writer == "accelerate":
        return f"accelerator.load_state({path!r})"
    if checkpoint.format.has_engine:
        above, name = os.path.split(path)
        tagged = name.startswith("global_step")
        return (
            f"engine.load_checkpoint({above!r}, {name!r})"
            if tagged
            else f"engine.load_checkpoint({path!r})"
        )
    if checkpoint.format.in_pieces and not checkpoint.arguments():
        return f"torch.distributed.checkpoint.load(state, checkpoint_id={path!r})"
    if checkpoint.format.partitioned:
        return f"give {path!r} to the trainer that wrote it"
    if checkpoint.owns_folder:
        loader = "AutoPeftModel" if case.is_adapter else "AutoModel"
        loader = case.blueprint.class_name if case.has_model else loader
        return f"{loader}.from_pretrained({path!r})"
    return checkpoint.format.load_call.format(checkpoint.location)
