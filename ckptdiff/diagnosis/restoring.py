"""Taking a tokenizer's files from MODEL."""

from __future__ import annotations

from typing import Any

from ckptdiff.core.findings import Fix
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.rule import advice, lossless
from ckptdiff.diagnosis.token_values import tables_of
from ckptdiff.diagnosis.tokens import as_ids, vocabulary_fields
from ckptdiff.loaders.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, tokenizer_files

_TRAINED_WITH = "save the tokenizer that you trained with beside it"


def restored_tokenizer(case: Case, witness: str) -> tuple[Fix, Draft | None]:
    """Only if nothing shows that training added tokens, or gave one a new role."""
    model, theirs, tables = (
        case.side_files.of_model,
        case.side_files.model_tokenizer,
        tables_of(case),
    )
    if not (model and theirs and tables and case.reference_fields):
        return advice(_TRAINED_WITH), None
    sizes = vocabulary_fields(case.blueprint)
    if any(case.reference_fields.get(field) != size for field, size in sizes.items()):
        return advice(f"{_TRAINED_WITH}; its vocabulary is not that of {model.name}"), None
    known = {theirs.added.get(theirs.roles.get("eos_token", ""))}
    for settings in (model.json(GENERATION_CONFIG) or {}, case.reference_fields):
        known.update(as_ids(settings.get("eos_token_id")))
    own = case.side_files.json(GENERATION_CONFIG) or case.blueprint.fields
    if not known.issuperset(as_ids(own.get("eos_token_id"))):
        return advice(f"{_TRAINED_WITH}; it ends on another token than {model.name}"), None
    caveat = f"if training changed the tokenizer of {model.name} or its template, that is lost"
    own_files, taken = tokenizer_files(case.side_files.folder), tokenizer_files(model.folder)
    # A template goes with its tokenizer; one that was left behind alone is the fine-tune's own.
    goes_too = case.side_files.reading.has_tokenizer and theirs.templates
    stale = [name for name in own_files if goes_too or "template" not in name]
    taken = {
        name: source for name, source in taken.items() if name not in own_files or name in stale
    }
    changes: dict[str, Any] = {**dict.fromkeys(stale), **taken}
    # A decoder that classifies is given a pad token, and the config remembers which.
    pad = case.blueprint.fields.get("pad_token_id")
    if "pad_token" not in theirs.roles and (
        named := [t for t, n in theirs.added.items() if n == pad]
    ):
        changes[TOKENIZER_CONFIG] = (model.json(TOKENIZER_CONFIG) or {}) | {"pad_token": named[0]}
    fix = lossless(f"take the tokenizer of {model.name}", witness, caveat)
    return fix, case.draft.with_files(changes)
