"""Checks each model, and each step for what that kind of step should preserve."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ckptdiff.checks import all_rules
from ckptdiff.checks.adapters.adapter_base import SETUP
from ckptdiff.checks.adapters.adapter_scale import UNRECORDED as NO_ALPHA
from ckptdiff.checks.exports.source_behaviour import UNDECIDED
from ckptdiff.checks.settings.lost_files import NO_GENERATION, NO_TOKENIZER
from ckptdiff.checks.settings.processor_files import MISSING as NO_PROCESSOR
from ckptdiff.core.errors import CkptdiffError, DamagedFile, NotACheckpoint
from ckptdiff.core.findings import (
    Finding,
    Severity,
    Skipped,
    by_severity,
    evidence_in,
    serious_in,
    settings_to_keep,
)
from ckptdiff.core.names import as_argument, option
from ckptdiff.core.results import VerifyResult
from ckptdiff.diagnosis import Options
from ckptdiff.diagnosis.damage import UNREADABLE
from ckptdiff.diagnosis.shared_rules import FOREIGN_TOKENIZER, PARTIAL, SOURCE_SETTINGS, UNCHECKED
from ckptdiff.history.timeline import walk_run
from ckptdiff.loaders import open_checkpoint
from ckptdiff.model import Model
from ckptdiff.model.runner import Runner
from ckptdiff.several import verifying
from ckptdiff.tracing import twins
from ckptdiff.tracing.graph import Link, Node
from ckptdiff.verifier import open_original

# Training goes on without these files, so only what is made from a checkpoint needs them.
_NOT_FOR_A_CHECKPOINT = {rule.name for rule in (NO_TOKENIZER, NO_GENERATION, NO_PROCESSOR)}
_OPEN = {UNCHECKED.name: "names and shapes", NO_ALPHA.name: "the scale"}
_OF_TOKENS = {"vocab", "added_tokens"}


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    ignored: list[Finding] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    settings_to_keep: list[str] = field(default_factory=list)  # as arguments of repair
    is_undecided: bool = False
    is_repairable: bool = False  # also for a fault that it inherits
    inherits: bool = False  # a fault that is listed for an earlier model
    checked_with: list[str] = field(default_factory=list)  # the arguments of verify or timeline

    @property
    def worst(self) -> Severity | None:
        """Among its findings, notes aside."""
        return next((finding.severity for finding in by_severity(serious_in(self.findings))), None)


def check_run(run: list[Node], options: Options) -> dict[Node, Outcome]:
    """Its checkpoints are read once, each beside the one before."""
    first = run[0]
    assert first.run
    base = _reference(first, run[0].base or next(iter(first.parents), None))
    timeline = ["timeline", as_argument(first.run.location.text)]
    outcomes = {node: Outcome(checked_with=[*timeline]) for node in run}
    by_name = {node.found.member.name: node for node in run if node.found and node.found.member}
    members = [member for member in first.run.members if member.name in by_name]
    try:
        result = walk_run(
            first.run.location, members, base, replace(options, reads_once=True, must_fit=False)
        )
    except CkptdiffError as error:
        outcomes[first].skipped.append(Skipped("the run", str(error), failed=True))
        return outcomes
    for finding in _serious(result.findings, outcomes[first]):
        names = finding.evidence.get("checkpoints") or [finding.evidence.get("checkpoint")]
        if finding.rule not in _NOT_FOR_A_CHECKPOINT and not _is_the_trainers(finding):
            outcomes[by_name.get(names[0], first)].findings.append(finding)
            for name in names[1:]:
                outcomes[by_name[name]].inherits = True
    outcomes[first].findings += _how_to_load(first, result.findings)
    outcomes[first].skipped += result.skipped
    outcomes[first].ignored += result.ignored
    return outcomes


def check_model(node: Node, options: Options, runner: Runner | None) -> Outcome:
    assert node.found
    outcome = Outcome(checked_with=["verify", node.argument])
    try:
        if node.checkpoint is None:
            raise NotACheckpoint(node.found.damage)
        _check_step(node, options, runner, outcome)
    except (NotACheckpoint, DamagedFile) as error:
        outcome.findings.append(UNREADABLE.found(f"{error}.").finding)
    except CkptdiffError as error:
        outcome.skipped.append(Skipped("the model", str(error), failed=True))
    return outcome


def _check_step(node: Node, options: Options, runner: Runner | None, outcome: Outcome) -> None:
    link = node.link
    outcome.is_undecided = bool(link and not link.parents)
    sources = _sources_of(node)
    if sources and not options.shapes_only:
        if _check_as_copy(node, sources, options, runner, outcome):
            return
    elif (
        link and link.kind != "trained" and (other := next(iter(link.parents or link.among), None))
    ):
        found, is_decided = twins.differences(node, other, options)
        outcome.findings += (f for f in found if f.rule not in options.ignore)
        outcome.ignored += (f for f in found if f.rule in options.ignore)
        outcome.is_undecided |= not is_decided
    trained_from = node.parents[0] if link and link.kind == "trained" and link.parents else None
    reference = _reference(node, node.base or trained_from)
    outcome.checked_with += option("--against", reference.name) if reference else []
    result = _verified(node, reference, replace(options, must_fit=False))
    is_trainers = node.was_trained or node.is_adapter
    findings = [f for f in result.findings if not (is_trainers and _is_the_trainers(f))]
    _take(replace(result, findings=findings), outcome)
    outcome.findings += _how_to_load(node, result.findings)


def _how_to_load(node: Node, findings: list[Finding]) -> list[Finding]:
    """A base that has to be set up is no fault, but whoever loads the adapter must know."""
    place = node.run.location.text if node.run else node.path
    return [
        replace(f, severity="note", message=f"{place}: {f.fix.summary}. {f.message}")
        for f in findings
        if node.is_final and f.rule == SETUP.name and f.severity == "warning" and f.fix
    ]


def _is_the_trainers(finding: Finding) -> bool:
    """What training changed on purpose, and stored names that only a resume minds."""
    rule = all_rules().get(finding.rule)
    is_a_choice = rule is not None and rule.may_be_trained_so and finding.severity == "warning"
    if finding.evidence.get("shifts_positions"):  # that one takes effect only after training
        return False
    return is_a_choice or (finding.rule == PARTIAL.name and bool(finding.tensors))


def _sources_of(node: Node) -> list[Node]:
    """What it must be a faithful copy of: a model, or a base and an adapter."""
    link, checkpoint = node.link, node.checkpoint
    if not (link and checkpoint) or link.kind == "trained" or node.is_adapter:
        return []
    if not link.parents:
        # Steps of one run that the values cannot tell apart have the same small files.
        runs = {each.origin.run and each.origin.run.location.text for each in link.among}
        if link.among[1:] and len(runs) == 1 and None not in runs:
            last = max(link.among, key=lambda each: each.origin.step or 0)
            return [last.base, last] if last.base else [last]
        return []
    several = any(n.checkpoint and n.checkpoint.only_members for n in (node, *link.parents))
    return [] if several else link.parents


def _check_as_copy(
    node: Node, sources: list[Node], options: Options, runner: Runner | None, outcome: Outcome
) -> bool:
    """False if it has no source here after all."""
    *base, source = sources
    try:
        opened = source.checkpoint or open_checkpoint(source.path)
        original = open_original(opened, base[0].model if base else None, options, node.checkpoint)
    except CkptdiffError as reason:
        outcome.is_undecided = True
        outcome.skipped.append(Skipped(f"the comparison with {source.path}", str(reason)))
        return False
    result = _verified(node, None, replace(options, source=original))
    if runner and evidence_in(result.findings, "can_run"):
        result = _verified(node, None, replace(options, source=original, runner=runner))
    if trained := [f for f in result.findings if f.evidence.get("like_training")]:
        evidence = (
            f"Of the models here it is nearest to {source.path}, but it differs as training leaves "
            f"a model, so its own source is not here. {trained[0].message}"
        )
        kind = node.link.kind if node.link else "copied"
        node.link = Link(
            kind, [], f"{kind} from a model that is not here", evidence, among=[source]
        )
        outcome.is_undecided = True
        return False
    flags = ["--source", *(each.argument for each in base), *(["--adapter"] if base else [])]
    outcome.checked_with += [*flags, source.argument]
    doubts = [f for f in result.findings if f.rule == UNDECIDED.name]
    findings = [f for f in result.findings if f not in doubts and not _is_expected(f, source)]
    _take(replace(result, findings=_with_one_cause(findings)), outcome)
    outcome.settings_to_keep = settings_to_keep(result.findings)
    outcome.evidence += [each.message for each in doubts]
    outcome.is_undecided |= bool(doubts)
    if doubts and not runner and all(each.evidence.get("can_run") for each in doubts):
        outcome.skipped.append(Skipped("whether it is faithful", "--run decides that"))
    if result.source and not doubts:
        outcome.evidence.append(f"Compared in full, it is {result.source.summary}.")
    return True


def _verified(node: Node, reference: Model | None, options: Options) -> VerifyResult:
    assert node.checkpoint
    return verifying.verify(node.checkpoint, reference, options, False, None)


def _reference(node: Node, base: Node | None) -> Model | None:
    """A state dict may be of the user's own module, which the base's config would call broken."""
    checkpoint = node.checkpoint
    if not (base and base.model and base.model.config and checkpoint) or checkpoint.only_members:
        return None
    if node.is_adapter or checkpoint.config:
        return base.model
    return (
        base.model
        if node.model and node.model.tensors.keys() == base.model.tensors.keys()
        else None
    )


def _take(result: VerifyResult, outcome: Outcome) -> None:
    outcome.findings += _serious(result.findings, outcome)
    outcome.is_repairable = any(each.fix and each.fix.witness for each in outcome.findings)
    outcome.skipped += result.skipped
    outcome.ignored += result.ignored


def _serious(findings: list[Finding], outcome: Outcome) -> list[Finding]:
    """That a file leaves something open does not show that its step went wrong."""
    unchecked = [finding for finding in findings if finding.rule in _OPEN]
    outcome.skipped += [Skipped(_OPEN[each.rule], _reason_in(each)) for each in unchecked]
    return [f for f in findings if f.severity != "note" and f not in unchecked]


def _reason_in(finding: Finding) -> str:
    return str(finding.evidence.get("reason") or finding.message.rstrip("."))


def _is_expected(finding: Finding, source: Node) -> bool:
    """Training may have added to the base's tokenizer, if the adapter saved none to show it."""
    has_none = source.is_adapter and source.model is not None and not source.model.has_tokenizer
    return has_none and finding.severity != "error" and bool(finding.evidence.get("only_additions"))


def _with_one_cause(findings: list[Finding]) -> list[Finding]:
    """A tokenizer that is not the source's also fails to fit the copy's own embedding."""
    of_tokens = [
        f
        for f in findings
        if f.rule == SOURCE_SETTINGS.name and f.severity == "error"
        if _OF_TOKENS.intersection(f.evidence["fields"])
    ]
    if not of_tokens:
        return findings
    others = [f for f in findings if f not in of_tokens and f.rule != FOREIGN_TOKENIZER.name]
    return [*(replace(f, rule=FOREIGN_TOKENIZER.name) for f in of_tokens), *others]
