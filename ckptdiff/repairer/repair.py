"""Plan, write, verify, publish."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import safetensors

from ckptdiff.checks import BEHAVIOUR, rules_of, source_rules
from ckptdiff.core.checkpoint import Checkpoint, Config, is_optimizer
from ckptdiff.core.errors import CkptdiffError, DamagedFile
from ckptdiff.core.findings import Finding, by_severity, errors_in, failures_in
from ckptdiff.core.progress import announce
from ckptdiff.core.results import RepairResult
from ckptdiff.diagnosis import Case, Options
from ckptdiff.diagnosis.running import mean_loss
from ckptdiff.diagnosis.shared_rules import CONFIG_DIFFERS, UNCONFIRMED
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.side_files import CONFIG
from ckptdiff.model import Model
from ckptdiff.repairer import contents
from ckptdiff.repairer.casting import cast_weights
from ckptdiff.repairer.contents import BARE_ENDINGS, TORCH_ENDINGS, Storing
from ckptdiff.repairer.fixes import is_gone, sort_by_files
from ckptdiff.repairer.merging import merged, split_edits
from ckptdiff.repairer.staging import checked_output, publish, staged
from ckptdiff.repairer.writer import write_files
from ckptdiff.stats import Scan
from ckptdiff.storage import LocalFile
from ckptdiff.verifier import Examination, misfits_with_reference, open_case, with_sound_copy

# Repairs the further models of a folder into this one.
RepairMembers = Callable[[Path], list[RepairResult]]


def repair(
    checkpoint: Checkpoint,
    where: str | None,
    reference: Model | None,
    options: Options,
    storing: Storing,
    dry_run: bool,
    merge_adapter: bool,
    repair_members: RepairMembers = lambda _: [],
) -> RepairResult:
    output = checked_output(where, checkpoint) if where is not None else None
    if is_optimizer(options.part or checkpoint.parts[0]):
        raise CkptdiffError(
            "repair fixes a model, and its optimizer with it; not an optimizer alone"
        )
    if checkpoint.format.exporter:
        raise CkptdiffError(
            f"{checkpoint.location} is a {checkpoint.format.label}, which ckptdiff does not "
            "write; repair the model that it came from, and convert that again with "
            f"{checkpoint.format.exporter}"
        )
    to_torch_file = output is not None and output.name.endswith(TORCH_ENDINGS)
    options, for_model = replace(options, to_torch_file=to_torch_file), Config()
    if merge_adapter:
        options, for_model = split_edits(checkpoint, options)
    case = open_case(checkpoint, reference, options)
    case.draft.source.fetch()
    if merge_adapter and not case.is_adapter:
        raise CkptdiffError(f"--merge-adapter: {checkpoint.location} is no adapter")
    with ExitStack() as stack:
        job = _Repair(Examination(case), output, storing, stack)
        job.examination.check_structure()
        if not (job.bare or job.blocked):
            job.examination.check_borrowed_config()
        # Merging would bake an adapter's fault in.
        faulty = merge_adapter and any(
            d.finding.severity == "error" and not d.about_files
            for d in job.examination.check_values().unfixed
        )
        if merge_adapter and not (faulty or job.blocked):
            job.go_on_with(merged(job.examination, storing.dtype, for_model))
            case = job.examination.check_structure().case
        written = False
        try:
            if faulty or job.blocked:
                job.give_up()
            elif dry_run or output is None:
                job.rehearse()
            else:
                job.prepare()
                announce([found.fix.summary for found in job.examination.fixed if found.fix])
                written = job.write(output, repair_members)
        except DamagedFile:
            job.give_up()
            if not job.blocked:
                raise
    model_class, _, judged_by = case.known.base or (None, None, None)
    if case.has_model:
        model_class, judged_by = case.blueprint.class_name, case.view.backend.library
    return RepairResult(
        ok=not (faulty or job.blocked) and not errors_in(job.remaining),
        findings=with_sound_copy(by_severity([*job.remaining, *job.caveats]), case),
        skipped=case.skipped,
        ignored=job.ignored,
        notices=[*checkpoint.notices, *job.notices, *sorted(case.known.notices)],
        checkpoint=checkpoint.location,
        output=where if written else None,
        dry_run=dry_run,
        applied=job.applied,
        not_carried=job.not_carried,
        model_class=model_class,
        judged_by=judged_by,
        loss_before=job.loss_before,
        loss_after=job.loss_after,
        fits_model=None if case.reference is None else not job.misfits,
        transformers_version=case.options.environment.version("transformers"),
    )


class _Repair:
    def __init__(
        self, examination: Examination, output: Path | None, storing: Storing, stack: ExitStack
    ) -> None:
        self.examination = examination
        self.case = examination.case
        self.output = output
        self.storing = storing
        self.name = output.name if output else "model.safetensors"
        self._stack = stack
        self._first_draft = self.case.draft
        self._against = self.case.reference
        # Warnings about an adapter that hold for its merge too, where no check can see them.
        self._from_adapter: list[Finding] | None = None
        self._left_to_user: list[Finding] = []
        self._ignored_in_output: list[Finding] = []
        self.applied: list[Finding] = []
        self.remaining: list[Finding] = []
        self.misfits: list[Finding] = []
        self.notices: list[str] = []
        self.not_carried: list[str] = []
        self.loss_before = mean_loss(self.case)
        self.loss_after: float | None = None

    def go_on_with(self, merge: Examination) -> None:
        """From here on the merged model is repaired, in place of the adapter."""
        self.examination, self.case = merge, merge.case
        self._from_adapter = [diagnosis.finding for diagnosis in merge.unfixed]
        self.loss_before = mean_loss(self.case)

    @property
    def ignored(self) -> list[Finding]:
        hidden = list(self.examination.ignored)
        rules = {finding.rule for finding in hidden}
        hidden += [finding for finding in self._ignored_in_output if finding.rule not in rules]
        return hidden + [f for f in self._caveats if f.rule in self.case.options.ignore]

    @property
    def caveats(self) -> list[Finding]:
        return [f for f in self._caveats if f.rule not in self.case.options.ignore]

    @property
    def _caveats(self) -> list[Finding]:
        texts = dict.fromkeys(f.fix.caveat for f in self.applied if f.fix and f.fix.caveat)
        return [UNCONFIRMED.found(f"{text[0].upper()}{text[1:]}.").finding for text in texts]

    @property
    def has_config(self) -> bool:
        # timm's training file names its model, and not how images are prepared for it.
        checkpoint = self.case.checkpoint
        if checkpoint.config and not (
            CONFIG in checkpoint.folder.files or checkpoint.is_translated
        ):
            return False
        return (
            self.case.draft.config is not None
            or self.case.checkpoint.only_members
            or (self.case.is_adapter and "peft_type" in self.case.adapter.settings)
        )

    @property
    def bare(self) -> bool:
        return self.name.endswith(BARE_ENDINGS) if self.output else not self.has_config

    @property
    def kept(self) -> bool:
        return self.case.checkpoint.keeps_layout and not self.bare

    @property
    def consolidates(self) -> bool:
        checkpoint = self.case.checkpoint
        return checkpoint.format.partitioned and "partitions" not in checkpoint.parts

    @property
    def blocked(self) -> bool:
        unfixed = self.examination.unfixed
        return bool(self.case.draft.source.damage) or any(d.blocks_repair for d in unfixed)

    def give_up(self) -> None:
        self.applied, self.not_carried = [], []
        self.remaining = self.examination.check_values().findings

    def prepare(self) -> None:
        case = self.case
        if case.is_diffusion_lora and not self.bare:
            raise CkptdiffError(
                "a diffusion LoRA is one file; name an output that ends in .safetensors"
            )
        if not (self.bare or self.has_config or case.checkpoint.keeps_layout):
            remedy = (
                "give the adapter's alpha with --set lora_alpha=VALUE"
                if case.is_adapter
                else "give one with --against"
            )
            raise CkptdiffError(
                f"no config was found, so the output cannot be a folder; {remedy}, or name an "
                "output that ends in .safetensors, .pt or .bin"
            )
        if self.consolidates and not case.draft.source.notices:
            self.notices.append("the ranks' shards are consolidated")
        if self.storing.dtype:
            cast_weights(case, self.storing.dtype)
            self.notices.append(f"the weights are stored as {self.storing.dtype}")
        if case.checkpoint.only_members:
            self.weights = contents.Weights()
        elif self.bare:
            self.weights = contents.weights_in_file(case, self.name)
        else:
            self.weights = contents.weights_in_folder(case, self.storing)

    def _finish_plan(self) -> dict[str, contents.Content]:
        case = self.case
        self.examination.check_values().check_behaviour()
        others = {} if self.bare else contents.other_files(case, self.weights)
        self.written = {*others, *self.weights.files, *case.checkpoint.members}
        self.applied, self._left_to_user = sort_by_files(
            self._first_draft,
            self.examination.found,
            self.written,
            merging=self._from_adapter is not None,
        )
        self.not_carried = contents.not_carried(
            case.checkpoint,
            case.part_name,
            self.weights,
            self.written,
            self.kept or case.keeps_file_form,
        )
        original = case.checkpoint.config or (case.reference and case.reference.config)
        if case.draft.config not in (None, original) and CONFIG not in others:
            self.notices.append("this output has no config of its own: make those changes yourself")
        if case.options.flags and not any(f.fix and f.fix.flags for f in self.applied):
            flags = " and ".join(sorted(case.options.flags))
            self.notices.append(f"{flags} found nothing to change; sizes come from --against")
        return others

    def _inherited(self) -> list[Finding]:
        """What was found and not fixed, unless it is about files that stay behind."""
        return [
            diagnosis.finding
            for diagnosis in self.examination.unfixed
            if self.kept
            or not diagnosis.about_files
            or self.written.intersection(diagnosis.about_files)
        ]

    def rehearse(self) -> None:
        self.prepare()
        self.examination.check_source()
        self._finish_plan()
        self.remaining = [*self._inherited(), *self._left_to_user]
        self._check_against_reference()

    def write(self, output: Path, repair_members: RepairMembers) -> bool:
        case = self.case
        target = self._stack.enter_context(staged(output))
        folder = target.parent if self.bare else target
        scans = write_files(folder, self.weights.files, case.draft.tensors)
        _take_over(case, scans)
        write_files(folder, self._finish_plan(), {})
        _open_with_safetensors(folder, self.weights.files)
        members = repair_members(target)
        if not all(member.output for member in members):
            self.give_up()
            return False
        self._verify(target, scans)
        errors = {finding.rule for finding in errors_in(self.remaining)}
        unfaithful = errors & source_rules()
        if (
            self.blocked
            or unfaithful
            or failures_in(case.skipped)
            or (errors and not (self.applied or any(m.applied for m in members)))
        ):
            self.applied, self.not_carried = [], []
            return False
        read = [file.source for file in case.draft.source.files]
        read += [] if self.bare else [source for _, source in contents.carried(case)]
        for source in (*case.checkpoint.folder.files.values(), *read):
            if isinstance(source, LocalFile):
                source.check_unchanged()
        publish(target, output)
        return True

    def _verify(self, target: Path, scans: dict[str, Scan]) -> None:
        """Read the copy back as any other checkpoint. Only its scan is not repeated."""
        case = self.case
        copy = open_checkpoint(target)
        part = case.part_name if case.part_name in copy.parts else None
        config = case.draft.config
        if config is not None and (self.bare or part not in (None, "model")):
            copy.config = config
        check = open_case(copy, self._against, self._plain_options(part))
        _take_over(check, scans)
        output = Examination(check).check_structure().check_source().check_values()
        changed = bool(self.applied or self.storing.dtype)
        if changed and not self.bare:  # else the run before writing was of this very model
            output.check_behaviour()
        self.loss_after = mean_loss(check) if changed else self.loss_before
        self._ignored_in_output = output.ignored
        for failure in failures_in(check.skipped):
            case.skip(failure.check, failure.reason, failed=True)
        self.applied = [fixed for fixed in self.applied if is_gone(fixed, output.findings)]
        # What the user has just settled with --set is no news.
        said = {diagnosis.finding.rule for diagnosis in self.examination.found}
        settled = case.options.config_edits and CONFIG_DIFFERS.name not in said
        found = [f for f in output.findings if not (settled and f.rule == CONFIG_DIFFERS.name)]
        self.remaining = [*found, *self._hidden_by_copying(found), *self._left_to_user]
        self._check_against_reference()

    def _hidden_by_copying(self, found: list[Finding]) -> list[Finding]:
        """Copying can remove the evidence of a fault, but not the fault."""
        of_running = {rule.name for check in BEHAVIOUR for rule in rules_of(check)}
        seen = {(finding.rule, finding.severity) for finding in found}
        return [
            f
            for f in self._inherited()
            if f.severity == "error" or f.rule in of_running or f in (self._from_adapter or ())
            if (f.rule, f.severity) not in seen
        ]

    def _plain_options(self, part: str | None) -> Options:
        case = self.case
        return replace(
            case.options, part=part, weights=None, config_edits={}, renames={}, flags=frozenset()
        )

    def _check_against_reference(self) -> None:
        """The output may be sound and still not be what MODEL describes."""
        if reference := self.case.reference:
            with self.case.surviving("whether it loads into the --against model"):
                self.misfits = errors_in(misfits_with_reference(self.examination, {}))
            prefix = f"The output does not fit {reference.name}: "
            self.remaining += [
                replace(finding, severity="warning", message=prefix + finding.message)
                for finding in self.misfits
            ]


def _open_with_safetensors(folder: Path, names: Iterable[str]) -> None:
    """Our own reader could share a mistake with our writer."""
    for name in (name for name in names if name.endswith(".safetensors")):
        try:
            with safetensors.safe_open(folder / name, framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            refusal = f"safetensors {safetensors.__version__} refuses the new {name}"
            raise CkptdiffError(f"{refusal}, so nothing was written: {error}") from error


def _take_over(case: Case, scans: dict[str, Scan]) -> None:
    tensors = case.draft.tensors
    case.values.take_over({tensors[name]: scan for name, scan in scans.items() if name in tensors})
