from __future__ import annotations

import re

from ckptdiff.core.names import brief, count
from ckptdiff.diagnosis import Case, Draft, Effects, Rule, lossy
from ckptdiff.diagnosis.config_fix import config_fix
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.positions import position_field
from ckptdiff.diagnosis.resize import resized_for, stored_sizes

SHORT = Rule(
    "position-table-short",
    "error",
    "A learned position table has fewer rows than the config asks for.",
    "The position limit was raised in the config, but the model has learned nothing about the new "
    "positions. `ignore_mismatched_sizes=True` would reset the learned rows too.",
    "By default repair sets the limit back. `--extend-positions` keeps the learned rows and "
    "appends untrained ones at their mean, up to the config's or MODEL's limit.",
)

FLAG = "--extend-positions"


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    extend = FLAG in case.options.flags
    suspects = case.blueprint.embeddings if extend else case.mismatched
    tables = [
        name for name in suspects if re.search("pos|wpe", name) and name not in case.known.settled
    ]
    for field in dict.fromkeys(position_field(case.view.model, name) for name in tables):
        if field is None:
            continue
        _, sizes = stored_sizes(case, field)
        wanted = case.blueprint.fields[field]
        if extend:
            wanted = max(wanted, case.reference_fields.get(field) or 0)
        if len(set(sizes.values())) != 1 or (learned := max(sizes.values())) >= wanted:
            continue
        if case.view.model.fixed_tables(sorted(sizes)):
            continue
        stored = case.view.stored_or_own(list(sizes))
        message = (
            f"{brief(stored)} is learned, for {field} {learned:,}; the config asks for {wanted:,}."
        )
        fixed: Draft
        if extend:
            rows = count(wanted - learned, "untrained row")
            fix = lossy(f"keep the learned rows and append {rows}; train before use", FLAG)
            fixed = resized_for(case, field, wanted)
        else:
            message += f" To keep the learned rows and add untrained ones, repair with {FLAG}."
            witness = "the table has that many rows, and all are kept"
            fix, fixed = config_fix(case, {field: learned}, witness, casts_doubt=True)
        yield SHORT.found(message, fix, tensors=stored, fixed=fixed, edits={field: learned})
