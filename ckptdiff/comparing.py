"""compare: chooses what stands for each side, and puts the rows and the run into one result."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ckptdiff.backends import Environment, Unavailable
from ckptdiff.comparison import Comparison, RowOptions, is_same, rows_of
from ckptdiff.comparison.implied import against_config
from ckptdiff.comparison.integrity import check_few_changes
from ckptdiff.comparison.settings import differences_in, of_configs, skipped_in
from ckptdiff.comparison.unneeded import excuse_unneeded
from ckptdiff.convert import AS_STORED
from ckptdiff.convert.quantized import packed_alike
from ckptdiff.convert.trainers import translate
from ckptdiff.core.checkpoint import Checkpoint, is_optimizer
from ckptdiff.core.errors import CkptdiffError, NothingToCompare
from ckptdiff.core.findings import BEHAVIOUR_CHECK, VALUES_CHECK, Finding, Skipped
from ckptdiff.core.names import listing
from ckptdiff.core.results import Behaviour, CompareResult, SettingDiff, TensorDiff
from ckptdiff.loaders.training_arguments import ARGUMENTS, EFFECTS, arguments_of, changed_between
from ckptdiff.model import Model, model_of
from ckptdiff.stats import Workers

if TYPE_CHECKING:
    from ckptdiff.adapters.adapter import Adapter
    from ckptdiff.comparison.live_modules import LiveModules
    from ckptdiff.model.runner import Runner


@dataclass(frozen=True)
class Request:
    """What was asked of compare, apart from the two sides."""

    rows: RowOptions
    environment: Environment
    workers: Workers
    ignore_dtype: bool = False
    strict: bool = False
    runner: Runner | None = None
    modules: LiveModules | None = None


@dataclass
class _Remarks:
    notices: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class _Input:
    checkpoint: Checkpoint
    part: str | None
    model: Model

    @property
    def adapter(self) -> Adapter | None:
        if self.model.adapter_settings is None:
            return None
        from ckptdiff.adapters.adapter import Adapter

        return Adapter(self.model, self.checkpoint.folder)


def _left_in_training_mode(inputs: list[_Input]) -> list[Finding]:
    from ckptdiff.diagnosis.shared_rules import in_training_mode

    return [found.finding for each in inputs for found in in_training_mode(each.checkpoint)]


def _of_training(a: Checkpoint, b: Checkpoint) -> list[SettingDiff]:
    changed = changed_between(arguments_of(a), arguments_of(b))
    return [
        SettingDiff(ARGUMENTS, name, *changed[name], f"at a resume, {EFFECTS[name]}")
        for name in changed
    ]


def compare(
    first: Checkpoint,
    second: Checkpoint | Model,
    request: Request,
    part: str | None = None,
    part_b: str | None = None,
) -> CompareResult:
    """A Model as `second` is a config."""
    remarks, options, workers = _Remarks(), request.rows, request.workers
    if part in (None, "model") and part_b in (None, "model"):
        # Each lends what the other does not record, so the first has two turns.
        for one, other in ((first, second), (second, first), (first, second)):
            if isinstance(one, Checkpoint):
                translate(one, other.config, is_trusted=False)
    if isinstance(second, Model):
        if part_b:
            raise CkptdiffError("--part-b: B is a config, which has no parts")
        inputs = [_opened(first, part, request, remarks)]
        comparison = Comparison(*against_config(inputs[0].model, second), workers)
        settings = list(of_configs(inputs[0].model, second)) if first.config else []
    else:
        # A side with a single part, such as an exported file, stands for whichever is asked for.
        parts = [
            None if len(one.parts) == 1 and part in other.parts else part
            for one, other in ((first, second), (second, first))
        ]
        if part_b:
            parts = [part, part_b]
            remarks.notices.append(f"A is the part {part or first.parts[0]}, and B {part_b}")
        inputs = [
            _opened(*each, request, remarks) for each in zip((first, second), parts, strict=True)
        ]
        comparison = _comparison(inputs, request, remarks)
        of_optimizers = any(is_optimizer(each.part or each.checkpoint.parts[0]) for each in inputs)
        settings = [] if of_optimizers else [*comparison.settings, *_of_training(first, second)]
    a, b = comparison.comparable
    name_b = second.name if isinstance(second, Model) else second.location
    if not (rows := rows_of(comparison, options)):
        filtered = a.tensors or b.tensors
        raise NothingToCompare(
            "--include and --exclude leave no tensor" if filtered else "neither side has a tensor"
        )
    changed = [row for row in rows if row.status == "changed"]
    check_few_changes(first.location, a.tensors, (row.name for row in changed), workers)
    check_few_changes(name_b, b.tensors, (row.name_b for row in changed), workers)
    remarks.skipped += (
        [Skipped(VALUES_CHECK, "only shapes were compared")] if options.shapes_only else []
    )
    rows, unasked = excuse_unneeded(rows, a, b, not options.shapes_only)
    remarks.skipped += unasked
    if why := comparison.pairing.untranslated:
        remarks.skipped.append(Skipped("pairing through transformers' renames", why))
    # What was not compared is not known to be the same.
    unknown = any(options.selects(name) for name in (*a.left_out, *b.left_out))
    same = not unknown and all(is_same(row, request.ignore_dtype) for row in rows)
    behaviour = _run(inputs, request.runner, workers, same, remarks) if request.runner else None
    shown = [_as_stored(row, a, b) for row in rows]
    behaviour = request.modules.behaviour(shown) if request.modules else behaviour
    apart = differences_in(settings)
    return CompareResult(
        ok=same and (behaviour is None or behaviour.same) and not (request.strict and apart),
        findings=_left_in_training_mode(inputs) if request.runner else [],
        settings=apart,
        same_weights=same,
        behaviour=behaviour,
        skipped=[*remarks.skipped, *skipped_in(settings)],
        notices=[*remarks.notices, *comparison.pairing.notices],
        live=any(each.model.live for each in inputs),
        a=first.location,
        b=name_b,
        shapes_only=options.shapes_only,
        counts=dict(Counter(row.status for row in rows)),
        tensors=shown,
    )


def _opened(
    checkpoint: Checkpoint, name: str | None, request: Request, remarks: _Remarks
) -> _Input:
    part = checkpoint.part(name)
    if damage := part.damage:
        raise CkptdiffError(f"{checkpoint.location} is damaged: {damage[0].message}")
    if part.unknown:
        raise CkptdiffError(part.unknown)
    if not request.rows.shapes_only:
        part.fetch()
    remarks.notices += checkpoint.notices
    if (found := checkpoint.translation) and found.refusal:
        what = f"translating {checkpoint.location} from the layout of {found.writer}"
        remarks.skipped.append(Skipped(what, found.refusal))
    model = model_of(checkpoint, request.environment, name)
    return _Input(checkpoint, name, replace(model, renders=request.runner is not None))


def _comparison(inputs: list[_Input], request: Request, remarks: _Remarks) -> Comparison:
    for checkpoint in (each.checkpoint for each in inputs if all(i.part is None for i in inputs)):
        if others := [other for other in checkpoint.parts[1:] if not is_optimizer(other)]:
            remarks.notices.append(
                f"{checkpoint.location} also holds {listing(others)}; see --part"
            )
    models, adapters = [each.model for each in inputs], [each.adapter for each in inputs]
    for place, adapter in enumerate(adapters):
        if adapter and not (all(adapters) or request.rows.shapes_only):
            try:
                models[place] = replace(_merged(adapter), renders=adapter.model.renders)
                said = f"{'AB'[place]} is taken as {adapter.base.name} with the adapter merged"
                remarks.notices.append(said)
            except Unavailable as reason:
                remarks.skipped.append(Skipped("the adapter on its base", str(reason)))
    a, b = models
    if a.converter is b.converter and packed_alike(a, b):
        a, b = (replace(each, converter=AS_STORED) for each in models)
    if request.modules:
        b, renaming = request.modules.aligned(a, b)
        remarks.notices += renaming
    comparison = Comparison(a, b, request.workers)
    remarks.skipped += comparison.left_out
    if why := comparison.not_undone:
        remarks.skipped.append(
            Skipped("undoing the conversion", f"{why}; the values are as stored")
        )
    return comparison


def _merged(adapter: Adapter) -> Model:
    from ckptdiff.adapters.whole import merged

    if adapter.base.weights(values=True) is None:  # no base is downloaded for that
        raise Unavailable(f"the weights of its base, {adapter.base.name}, are not on this machine")
    return merged(adapter)


def _as_stored(row: TensorDiff, a: Model, b: Model) -> TensorDiff:
    """A converted model's tensors were paired under the other side's names."""
    name = (b if row.shape_a is None else a).stored_name(row.name)
    name_b = row.name_b and b.stored_name(row.name_b)
    return (
        row if (name, name_b) == (row.name, row.name_b) else replace(row, name=name, name_b=name_b)
    )


def _run(
    inputs: list[_Input], runner: Runner, workers: Workers, same: bool, remarks: _Remarks
) -> Behaviour | None:
    from ckptdiff.adapters.whole import applied
    from ckptdiff.comparison.behaviour import run_both
    from ckptdiff.model.runner import not_run

    try:
        a, b = (applied(each.adapter) if each.adapter else each.model for each in inputs)
        ran = run_both(Comparison(a, b, workers), runner)
    except Unavailable as reason:
        if same:  # exit 0 would say that they behave alike
            message = f"the weights are the same, but the models were not run: {reason}"
            raise CkptdiffError(message) from reason
        remarks.skipped.append(not_run(BEHAVIOUR_CHECK, reason, "the models were not run: "))
        return None
    for model in (a, b):
        if model.converter.needs_example:
            remarks.notices.append(
                f"{model.name} was run by transformers, with the other's tokenizer"
            )
        elif not model.config:
            remarks.notices.append(f"{model.name} has no config, and was run with the other's")
    remarks.notices += ran.notices
    remarks.skipped += ran.skipped
    return ran.behaviour
