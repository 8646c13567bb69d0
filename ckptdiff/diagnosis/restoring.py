"""Taking small files from MODEL, unless the checkpoint or its run shows that they had changed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ckptdiff.backends import Unavailable
from ckptdiff.backends.readings import Refused
from ckptdiff.comparison.settings import Found, differences_in, of_tokenizers
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import as_ids
from ckptdiff.core.files import Folder
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import listing
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.rule import advice, lossless, undecided
from ckptdiff.diagnosis.token_values import is_learned_anew, tables_of
from ckptdiff.lineage.finder import other_saves
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.loaders.runs import is_numbered
from ckptdiff.loaders.side_files import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    Changes,
    tokenizer_files,
)
from ckptdiff.model import Model

_MOST_SIBLINGS = 3
_TRAINED_WITH = "save the tokenizer that you trained with beside it"


def from_its_run(
    case: Case,
    what: str,
    differences: Callable[[Model, Model], Found],
    files_of: Callable[[Folder], Changes],
) -> tuple[Fix, Draft] | None:
    """Takes `what` from elsewhere in the run, if it was saved there and is not like MODEL's."""
    folder, model = case.checkpoint.folder, case.reference
    if not (model and is_numbered(folder) and (run := folder.parent)):
        return None
    for other in (run, *other_saves(folder)[:_MOST_SIBLINGS]):
        saved = replace(case.model, folder=other, renders=False)
        # A difference whose first side is None is a file or a setting that only MODEL has.
        found = differences_in(differences(saved, model))
        if fields := [each.field for each in found if each.a is not None]:
            fix = lossless(
                f"take the {what} from {other.name}",
                f"the run saved it there, with another {listing(fields)} than {model.name} has",
                f"if another run wrote to {other.name}, the {what} may be that one's",
            )
            return fix, case.draft.with_files(files_of(other))
    return None


def restored_tokenizer(case: Case, witness: str) -> tuple[Fix, Draft | None]:
    """Only if nothing shows that training added tokens, or gave one a new role."""
    model = case.reference
    theirs = case.side_files.model_tokenizer
    tables = tables_of(case)
    if not (model and theirs and tables and case.reference_fields):
        return advice(_TRAINED_WITH), None
    sizes = case.blueprint.vocabulary_fields
    if any(case.reference_fields.get(field) != size for field, size in sizes.items()):
        return advice(f"{_TRAINED_WITH}; its vocabulary is not that of {model.name}"), None
    known = {theirs.added.get(theirs.roles.get("eos_token", ""))}
    for settings in (model.json(GENERATION_CONFIG) or {}, case.reference_fields):
        known.update(as_ids(settings.get("eos_token_id")))
    own = case.side_files.json(GENERATION_CONFIG) or case.blueprint.fields
    if not known.issuperset(as_ids(own.get("eos_token_id"))):
        return advice(f"{_TRAINED_WITH}; it ends on another token than {model.name}"), None
    if is_learned_anew(case, tables):
        possibilities = {
            "it was trained with a vocabulary of its own": _TRAINED_WITH,
            f"with that of {model.name}, though the embedding is not related to that one's": (
                "copy that tokenizer's files"
            ),
        }
        return undecided(possibilities), None
    reading = case.model
    own_files, taken = tokenizer_files(reading.folder), tokenizer_files(model.folder)

    def absent(other: Folder) -> Changes:
        return {name: s for name, s in tokenizer_files(other).items() if name not in own_files}

    if not reading.has_tokenizer and (
        ran := from_its_run(case, "tokenizer", of_tokenizers, absent)
    ):
        return ran
    # Settings or a template that were left behind without a vocabulary are the fine-tune's own.
    stale = [
        n for n in own_files if reading.has_tokenizer and (theirs.templates or "template" not in n)
    ]
    if not reading.has_tokenizer and chat_template(reading.folder):
        taken.pop(CHAT_TEMPLATE, None)
    changes: Config = dict.fromkeys(stale)
    changes |= {name: s for name, s in taken.items() if name not in own_files or name in stale}
    # A decoder that classifies finds the last token by the pad id, so the config's must be kept.
    pad = case.blueprint.fields.get("pad_token_id")
    changed = pad is not None and pad != case.reference_fields.get("pad_token_id")
    if changed or "pad_token" not in theirs.roles:
        named = next((token for token, n in theirs.added.items() if n == pad), None)
        if changed and named is None:
            return advice(f"{_TRAINED_WITH}; it pads with another token than {model.name}"), None
        for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS) if named else ():
            if (changes.get(name) or name not in {*own_files, SPECIAL_TOKENS}) and theirs.roles.get(
                "pad_token"
            ) != named:
                changes[name] = (model.json(name) or {}) | {"pad_token": named}
    try:
        if reading.with_files(changes).tokenizer.digest != theirs.digest:
            return advice(f"{_TRAINED_WITH}; its settings list other tokens"), None
    except (Refused, Unavailable):
        return advice(_TRAINED_WITH), None
    caveat = (
        f"the copy gets the tokenizer of {model.name} unchanged. If you trained with other "
        "tokenizer settings or another chat template than it has, set those again"
    )
    fix = lossless(f"take the tokenizer of {model.name}", witness, caveat)
    return fix, case.draft.with_files(changes)
