from __future__ import annotations

import re
from collections.abc import Sequence

from ckptdiff.containers.walk import flatten
from ckptdiff.core.findings import Severity
from ckptdiff.core.names import count, ranges
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.damage import FILE_MISSING, RANKS_DISAGREE
from ckptdiff.diagnosis.optimizers import Entries
from ckptdiff.loaders.members import is_sentence_model
from ckptdiff.stats import Scan, scans

NON_FINITE = Rule(
    "moments-non-finite",
    "error",
    "The optimizer's moments hold NaN or infinity.",
    "The weights may still be sound, but the first step of a resume spreads a NaN to them, and an "
    "infinite second moment stops a weight for good.",
    "None. Resume from an earlier checkpoint, or load the weights with a fresh optimizer.",
    loses_values=True,
)
NEVER = Rule(
    "gradient-never",
    "warning",
    "The optimizer was given parameters that never got a gradient, or only zeros.",
    "They do not reach the loss, so they do not train, and DDP fails on them. It is a note for "
    "poolers and fixed tables, and outside Trainer, where frozen parameters look the same. The "
    "file numbers its parameters; a name that the model's order and the shapes do not settle is "
    "given as uncertain.",
    "Freeze them with `requires_grad_(False)`, or find out why the loss does not use them.",
)
SOMETIMES = Rule(
    "gradient-sometimes",
    "warning",
    "Some parameters got a gradient on only some steps.",
    "Whether they are used depends on the batch, and DDP fails on a batch that leaves them out. "
    "It is a note for experts, masking embeddings and LayerDrop, which are meant to do that.",
    "`verify --data` lists the rows that are too short to use a parameter.",
)

_SECOND_MOMENTS = ("exp_avg_sq", "exp_avg_sq_row", "row_var", "variance")
_ADAFACTOR_FLOOR = 1.01e-30  # it adds 1e-30 to every squared gradient
_SPARE = re.compile(r"pooler|masked_spec_embed|mask_token|\.experts\.")
# Softmax cancels a key's bias. LoRA's A waits until B has left zero, which warm-up delays.
_ZERO_BY_DESIGN = re.compile(r"(k_proj|key|k_lin)\.bias$")
_STEPS_BEFORE_LORA_A = 3


def check(case: Case) -> Effects:
    part = case.training.optimizer
    if part.state is None or not case.checks_optimizer:
        return
    if any(tensor in case.known.unreadable for tensor in part.tensors.values()):
        return
    barren: set[int] = set()
    slots = {
        (key, slot): tensor
        for key, entry in part.state["state"].items()
        for slot, tensor in flatten(entry, barren).items()
        if tensor.dtype.kind == "float" and slot != "step"
    }
    scanned = dict(zip(slots, scans(list(slots.values()), case.options.workers), strict=True))
    entries = Entries(case, part.state)
    files = [file.source.name for file in part.files]
    if bad := list(dict.fromkeys(key for (key, _), scan in scanned.items() if scan.non_finite)):
        # Where the weights have them too, that finding is the cause.
        if not any(scan.non_finite.nan for scan in case.values.scans().values()):
            yield NON_FINITE.found(
                f"The optimizer holds NaN or infinity for {entries.described(bad)}. A resume "
                "would not train them properly.",
                advice("resume from an earlier checkpoint, or with a fresh optimizer"),
                tensors=entries.names(bad),
                about_files=files,
                entries=bad,
            )
        return
    yield from _gradients(case, entries, scanned, files)


def _gradients(
    case: Case, entries: Entries, scanned: dict[tuple[object, str], Scan], files: list[str]
) -> Effects:
    training = case.training
    steps, total = training.parameter_steps, training.optimizer_steps
    if not total:
        return
    # Trainer's own optimizer has two groups, and leaves frozen parameters out of both.
    only_trainable = training.writer == "trainer" and len(training.groups) == 2
    listed = (key for group in training.groups for key in group["params"])
    if absent := [key for key in listed if key not in entries.state["state"]]:
        frozen = "" if only_trainable else " They are frozen, or do not reach the loss."
        yield NEVER.found(
            f"No gradient in {count(total, 'step')} for {entries.described(absent)}.{frozen}",
            advice("freeze them, or find out why the loss does not use them; DDP fails on them"),
            tensors=entries.names(absent),
            severity=_severity(case, entries, absent) if only_trainable else "note",
            about_files=files,
            entries=absent,
        )
    zero = [
        key
        for (key, slot), scan in scanned.items()
        if slot in _SECOND_MOMENTS and scan.count and scan.max_abs <= _ADAFACTOR_FLOOR
        if not any(_ZERO_BY_DESIGN.search(name) for name in entries.candidates.get(key, ()))
    ]
    if zero and total > (_STEPS_BEFORE_LORA_A if case.is_adapter else 1):
        yield NEVER.found(
            f"The gradient was exactly zero in all {total:,} steps for {entries.described(zero)}.",
            advice("look for what multiplies their output by zero, or masks it out of the loss"),
            tensors=entries.names(zero),
            severity=_severity(case, entries, zero),
            about_files=files,
            entries=zero,
        )
    rare = [key for key, step in steps.items() if step < total]
    if rare and not case.has_found(RANKS_DISAGREE):
        fields = case.blueprint.fields if case.has_model else {}
        drops = any("layerdrop" in field and value for field, value in fields.items())
        yield SOMETIMES.found(
            f"A gradient in only {ranges(steps[key] for key in rare)} of {total:,} steps for "
            f"{entries.described(rare)}. Some batches do not use them, or they were unfrozen late.",
            advice("verify --data lists rows that are too short for them; DDP fails on those"),
            tensors=entries.names(rare),
            severity="note" if drops else _severity(case, entries, rare),
            about_files=files,
            entries=rare,
        )


def _severity(case: Case, entries: Entries, keys: Sequence[object]) -> Severity:
    # sentence-transformers pools by itself, and its trainer allows for the unused pooler.
    pooler = all(any("pooler" in name for name in entries.candidates.get(k, ())) for k in keys)
    unnamed = case.has_found(FILE_MISSING)  # without a module, no entry has a name
    if (pooler or unnamed) and is_sentence_model(case.checkpoint.folder):
        return "note"

    def tables(names: list[str]) -> bool:
        positional = [name for name in names if "pos" in name]
        return bool(
            positional
            and case.has_model
            and case.view.has_config
            and case.view.model.fixed_tables(positional)
        )

    choices = (entries.candidates.get(key, []) for key in keys)
    expected = all(any(map(_SPARE.search, names)) or tables(names) for names in choices)
    return "note" if expected else "warning"
