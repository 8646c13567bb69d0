"""Whether the tokenizer is the one that the embedding's rows were learned for."""

from __future__ import annotations

import numpy as np

from ckptdiff.comparator.side_files.reading import Reading
from ckptdiff.comparator.side_files.tokenizers import Ids, ids_of, split_otherwise
from ckptdiff.core.names import count
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Rule, advice, undecided
from ckptdiff.diagnosis.restoring import restored_tokenizer
from ckptdiff.diagnosis.shared_rules import FOREIGN_TOKENIZER
from ckptdiff.diagnosis.token_values import Tables, model_embedding, rows_at, tables_of
from ckptdiff.diagnosis.tokens import MARKUP, fills, quoted, stop_ids
from ckptdiff.judges.readings import SAMPLE_TEXTS

DIFFERS = Rule(
    "tokenizer-differs",
    "warning",
    "The tokenizer has MODEL's tokens, and cuts text otherwise.",
    "Such as another casing, prefix space or list of merges. The model runs, on other input than "
    "MODEL learned from.",
    "None, as it may have been trained so. Otherwise copy MODEL's tokenizer.",
)

_SAMPLED_ROWS = 48
_TRAINED_WITH = "save the tokenizer that it was trained with beside it"


def check(case: Case) -> Effects:
    tables = tables_of(case) if case.side_files.tokenizer else None
    if tables is None:  # a CTC model's vocabulary is its labels, and the fine-tune's own
        return
    model = case.side_files.of_model
    if model and case.side_files.model_tokenizer and "other-model" not in case.known.rules:
        yield from _beside_model(case, model, tables)
    if case.side_files.tokenizer and not case.is_adapter:
        yield from _alone(case, tables)


def _beside_model(case: Case, model: Reading, tables: Tables) -> Effects:
    own = case.side_files.reading
    ids = ids_of(own, model)
    renamed = {
        n: ours
        for n, (ours, theirs) in ids.changed.items()
        if (theirs in model.tokenizer.added or MARKUP.fullmatch(theirs))
        and ours not in model.vocabulary
    }
    if changed := [n for n in ids.changed if n not in renamed and n < tables.rows]:
        yield from _other_meanings(case, model, tables, ids, changed)
    elif lost := {n: token for n, token in ids.only_b.items() if n < tables.rows}:
        yield _lost_tokens(case, model, ids, lost)
    elif (sample := split_otherwise(own, model, ids)) is not None:
        yield DIFFERS.found(
            f"It cuts text into other tokens than the tokenizer of {model.name} does, such as "
            f"{SAMPLE_TEXTS[sample]!r}.",
            undecided({"it was trained so": "all is well", "not": "copy that tokenizer's files"}),
        )
    elif renamed:
        said = f"{quoted(renamed.values())} took the place of reserved tokens of {model.name}"
        yield Known(notices=[said])


def _other_meanings(
    case: Case, model: Reading, tables: Tables, ids: Ids, changed: list[int]
) -> Effects:
    (ours, theirs), stayed = (
        ids.changed[changed[0]],
        _rows_stayed(case, model, tables, ids, changed),
    )
    if stayed is False:
        yield Known(
            notices=[f"it has a vocabulary of its own, with the rows of {model.name} moved"]
        )
        return
    fix, mended = (
        undecided(
            {
                f"it was trained with the tokenizer of {model.name}": "copy that one's files",
                "it was trained anew on this one": f"give --ignore {FOREIGN_TOKENIZER.name}",
            }
        ),
        None,
    )
    if stayed and not case.is_adapter:
        fix, mended = restored_tokenizer(
            case,
            f"the embedding's rows are still those of the tokens of {model.name}",
            "if it was fine-tuned with the wrong tokenizer too, that training does not carry over",
        )
    yield FOREIGN_TOKENIZER.found(
        f"The tokenizer is not that of {model.name}: {count(len(changed), 'id')} stand for other "
        f"tokens. The first, {changed[0]:,}, is {ours!r} in place of {theirs!r}. The model reads "
        "other words than it is given, and its output decodes to nonsense.",
        fix,
        mended=mended,
        about_files=case.side_files.reading.tokenizer_files,
        ids=len(changed),
    )


def _rows_stayed(
    case: Case, model: Reading, tables: Tables, ids: Ids, changed: list[int]
) -> bool | None:
    """Whether the rows kept MODEL's places (True) or moved with their tokens; None if neither."""
    theirs = model_embedding(case, tables)
    if theirs is None or tables.embedding is None:
        return None
    height = theirs.shape[0]
    shared = {n: model.vocabulary.get(ids.changed[n][0], height) for n in changed}
    for stayed, places in ((True, {n: n for n in changed}), (False, shared)):
        pairs = [pair for pair in places.items() if pair[1] < height]
        if pairs := pairs[:: max(len(pairs) // _SAMPLED_ROWS, 1)]:
            own = rows_at(tables.embedding, (n for n, _ in pairs))
            near, far = (
                np.median(np.linalg.norm(own - rows_at(theirs, places), axis=1))
                for places in (
                    [n for _, n in pairs],
                    [(n + height // 3) % height for _, n in pairs],
                )
            )
            if near < far / 2:
                return stayed
    return None


def _lost_tokens(case: Case, model: Reading, ids: Ids, lost: dict[int, str]) -> Diagnosis:
    theirs = model.tokenizer
    written = {token for template in theirs.templates.values() for token in template.tokens}
    stops = [] if case.is_adapter else stop_ids(case)
    needed = [t for n, t in lost.items() if n in stops or t in written or t not in theirs.added]
    fix, mended = advice(_TRAINED_WITH), None
    if not (ids.only_a or ids.changed or case.is_adapter):
        fix, mended = restored_tokenizer(case, "it has the same tokens, and one for each such row")
    return FOREIGN_TOKENIZER.found(
        f"The tokenizer lacks {count(len(lost), 'token')} that {model.name} has and the embedding "
        f"has rows for: {quoted(needed or lost.values())}. It may be an older one, from before "
        "they were added. They are cut into pieces in a prompt, and dropped from the output.",
        fix,
        severity="error" if needed else "warning",
        mended=mended,
        about_files=case.side_files.reading.tokenizer_files,
        tokens=dict(list(lost.items())[:100]),
    )


def _alone(case: Case, tables: Tables) -> Effects:
    own, rows = case.side_files.tokenizer, tables.rows
    theirs = case.side_files.model_tokenizer
    assert own
    fields = case.blueprint.fields
    sizes = f"The tokenizer has {own.size:,} tokens, and the embedding {rows:,} rows"
    if unknown := [n for n in stop_ids(case) if own.size <= n < rows]:
        yield FOREIGN_TOKENIZER.found(
            f"{sizes}. Generation ends on id {unknown[0]:,}, for which it has no token. It is "
            "probably the base model's, from before tokens were added.",
            advice(_TRAINED_WITH),
            about_files=case.side_files.reading.tokenizer_files,
            ids=unknown,
        )
        return
    # Padding makes a round number. Published encoders and translators have a few rows to spare.
    strict = case.blueprint.generates and not fields.get("is_encoder_decoder")
    odd = rows % 8 and rows % 100 and (strict or own.size < 0.99 * rows)
    as_published = theirs and theirs.digest == own.digest and _has_rows_of_model(case, tables)
    if own.size < rows and (odd or not fills(own.size, rows)) and not as_published:
        yield FOREIGN_TOKENIZER.found(
            f"{sizes}, which does not look like padding. It may be another model's, or the base "
            "model's from before tokens were added.",
            advice(f"unless it is the right one, {_TRAINED_WITH}"),
            severity="warning",
        )


def _has_rows_of_model(case: Case, tables: Tables) -> bool:
    return any("vocab" in f and size == tables.rows for f, size in case.reference_fields.items())
