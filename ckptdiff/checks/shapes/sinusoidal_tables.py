from __future__ import annotations

from dataclasses import dataclass

from ckptdiff.backends import Unavailable
from ckptdiff.comparison.formula import Agreement, agreement
from ckptdiff.core.dtypes import FLOAT32, Array
from ckptdiff.core.findings import Fix, Severity
from ckptdiff.core.tensors import Cast, InMemory
from ckptdiff.diagnosis import Case, Diagnosis, Draft, Effects, Known, Rule, lossless, lossy
from ckptdiff.diagnosis.config_fix import as_flags
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.positions import position_field, positional_tensors
from ckptdiff.diagnosis.resize import Resize, with_resized_moments

GROWN = Rule(
    "sinusoidal-table-grown",
    "error",
    "A fixed position table was regrown during training, and saved at its new length.",
    "Models such as SpeechT5 and FSMT enlarge their table in the forward pass when a sequence is "
    "longer than the config allows. The finding gives the length that did it. It is reported even "
    "where the installed transformers no longer stores the table, as the library that wrote the "
    "checkpoint cannot resume from it.",
    "repair rebuilds the table at the config's size with the model's own initialiser. If it does "
    "not match its formula within rounding it may be trained, and needs `--rebuild-tables`.",
)
LENGTH = Rule(
    "sinusoidal-table-length",
    "error",
    "A fixed position table is shorter or longer than the config says.",
    "The position limit was changed after saving, or the table was cut.",
    "As for sinusoidal-table-grown.",
)
CORRUPT = Rule(
    "sinusoidal-table-corrupt",
    "error",
    "A fixed position table has rows that do not match its formula at all.",
    "Some rows are not finite, are zero, or point elsewhere than the formula's (a cosine below "
    "0.5).",
    "`--rebuild-tables` overwrites it with the formula.",
)
DRIFTED = Rule(
    "sinusoidal-table-drifted",
    "note",
    "A fixed position table differs from its formula by more than rounding.",
    "transformers 5 makes these tables trainable after from_pretrained, so fine-tuning moves them, "
    "and the rest of the model has adapted. It is a warning when a value has moved by more than "
    "0.25.",
    "None by default. `--rebuild-tables` overwrites it with the formula.",
)
ABSENT = Rule(
    "sinusoidal-table-missing",
    "warning",
    "A fixed position table is not stored.",
    "from_pretrained computes it again, but a strict load_state_dict fails.",
    "repair adds it from the model's own initialiser.",
)

FLAG = "--rebuild-tables"
_LARGE_DRIFT = 0.25


@dataclass(frozen=True)
class _Table:
    name: str  # the model's
    stored: str
    formula: Array


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    view = case.view
    candidates = positional_tensors(case.blueprint)
    if not candidates:
        return
    stored_as = {
        name: stored
        for stored, tensor in case.draft.tensors.items()
        if tensor.dtype.is_plain_float and stored not in view.converted
        if (name := view.qualified(view.load.model_name(stored))) in candidates
        and name not in case.known.settled
    }
    absent = [name for name in case.missing if name in candidates] if view.found else []
    if not stored_as and not absent:
        return
    for name, table in view.model.fixed_tables([*stored_as, *absent]).items():
        if name in stored_as:
            yield from _check_table(case, _Table(name, stored_as[name], table.values))
        elif len(case.missing) < len(view.found):
            yield _absent(case, name, table.values)


def _absent(case: Case, name: str, formula: Array) -> Diagnosis:
    tensors, prefix = case.draft.tensors, case.blueprint.body
    stored = name if any(n.startswith(prefix) for n in tensors) else name.removeprefix(prefix)
    floats = [t for t in tensors.values() if t.dtype.is_plain_float]
    dtype = max(floats, key=lambda tensor: tensor.numel).dtype if floats else FLOAT32
    return ABSENT.found(
        f"{name} is not stored. It is a fixed table, which from_pretrained computes again.",
        lossless("add the table from its formula", "from_pretrained computes the same"),
        tensors=[name],
        fixed=case.draft.with_tensors({stored: Cast(InMemory(formula), dtype)}),
    )


def _check_table(case: Case, table: _Table) -> Effects:
    found, expected = case.draft.tensors[table.stored].shape, table.formula.shape
    if len(found) != len(expected) or found[-1] != expected[-1] or found[:-2] != expected[:-2]:
        return  # more than its length is off, which is the business of the shape rules
    if found != expected:
        if found[-2]:
            yield _wrong_length(case, table, found[-2], expected[-2])
    elif case.values.readable(table.stored):
        match = agreement(case.draft.tensors[table.stored], table.formula)
        if not match.exact:
            yield from _wrong_values(case, table, match)


def _wrong_values(case: Case, table: _Table, match: Agreement) -> Effects:
    rule, severity = DRIFTED, _drift_severity(match)
    message = (
        f"{table.stored} differs from its formula by up to {match.max_abs:.2g}. It was probably "
        "trained, so it is left as it is."
    )
    if match.looks_learned and (switch := _formula_switch(case)):
        severity = "note"
        message = (
            f"{table.stored} holds learned values, though {switch} is set. They are what loads."
        )
    elif match.broken_rows and match.finite and case.view.model.initially_constant([table.name]):
        severity = "note"
        message = (
            f"{table.stored} is not its formula, but this transformers builds the model with a "
            "constant there. Rebuilding it would change a trained model."
        )
    elif match.broken_rows:
        rule, severity = CORRUPT, "error"
        yield Known(values_explained=[table.stored])
        message = (
            f"{table.stored} is a fixed table, but {len(match.broken_rows):,} of its "
            f"{match.rows:,} rows do not match its formula at all (the first is row "
            f"{match.broken_rows[0]}). A model that loads them gets wrong positions."
        )
    fix, fixed = _rebuild(case, table, False, None if match.finite else "the table is not finite")
    yield rule.found(
        message,
        fix,
        tensors=[table.stored],
        severity=severity,
        fixed=fixed,
        settles=() if fixed else (table.name, table.stored),
        max_abs=match.max_abs,
    )


def _formula_switch(case: Case) -> str | None:
    """Where the formula is an option, it only chooses the initial values; published DistilBERT
    models set it and store a learned table."""
    fields = case.blueprint.fields.items()
    return next((field for field, value in fields if "sinus" in field and value is True), None)


def _drift_severity(match: Agreement) -> Severity:
    return "warning" if match.max_abs > _LARGE_DRIFT else "note"


def _wrong_length(case: Case, table: _Table, rows: int, wanted: int) -> Diagnosis:
    model = case.view.model
    field = position_field(model, table.name)
    limit = case.blueprint.fields[field] if field else None
    length = model.growing_length(table.name, rows) if rows > wanted else None
    message = f"{table.stored} has {rows:,} rows; the config gives {wanted:,}."
    setting = f" ({field} is {limit:,})" if field else ""
    if length:
        message += (
            " The model regrew this table in its forward pass when it met a sequence of "
            f"{length:,} tokens{setting}."
        )
    else:
        message += f" It is a fixed table, made for another position limit{setting}."
    matches = None
    if case.values.readable(table.stored):
        formula = _formula_at(case, table, field, rows)
        matches = formula is not None and agreement(case.draft.tensors[table.stored], formula).exact
    message += {
        True: f" It holds no learned values: all {rows:,} rows match the formula.",
        False: " Its values do not match the formula, so they may be trained.",
        None: " Its values were not read.",
    }[matches]
    message += (
        " load_state_dict and from_pretrained refuse this checkpoint."
        if table.name in case.blueprint.shapes
        else " The installed transformers no longer stores this table and skips it, but the "
        "release that wrote the checkpoint refuses to load or resume it."
    )
    fix, fixed = _rebuild(case, table, matches is not False)
    if matches is False and field and limit and not fixed:
        fix = lossy(
            f"{fix.summary}; or keep it with {as_flags({field: limit + rows - wanted})}", FLAG
        )
    return (GROWN if length else LENGTH).found(
        message,
        fix,
        tensors=[table.stored],
        fixed=fixed,
        settles=() if fixed else (table.name, table.stored),
        rows=rows,
        expected_rows=wanted,
        sequence_length=length,
        field=field,
        matches_formula=matches,
    )


def _formula_at(case: Case, table: _Table, field: str | None, rows: int) -> Array | None:
    wanted = table.formula.shape[-2]
    if field:
        try:
            model = case.view.model.with_edits(
                {field: case.blueprint.fields[field] + rows - wanted}
            )
            if other := model.fixed_tables([table.name]).get(table.name):
                return other.values
        except Unavailable:
            pass
    return table.formula[..., :rows, :] if rows < wanted else None


def _rebuild(
    case: Case, table: _Table, matches: bool, worthless: str | None = None
) -> tuple[Fix, Draft | None]:
    shape = table.formula.shape
    summary = f"rebuild the table at {shape[-2]:,} rows from its formula"
    fix = lossy(f"{summary}, overwriting its values", FLAG, witness=worthless)
    if matches:
        fix = lossless(summary, "it holds only its formula's values, which repair checks")
    if not matches and FLAG not in case.options.flags:
        return fix, None
    rebuilt = Cast(InMemory(table.formula), case.draft.tensors[table.stored].dtype)
    draft = case.draft.with_tensors({table.stored: rebuilt})
    return fix, with_resized_moments(case, draft, {table.name: Resize(len(shape) - 2, shape[-2])})
