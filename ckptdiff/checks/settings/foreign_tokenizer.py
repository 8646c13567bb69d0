"""Whether the tokenizer is the one that the embedding's rows were learned for."""

from __future__ import annotations

from ckptdiff.backends.readings import SAMPLE_TEXTS
from ckptdiff.comparison.tokenizers import Ids, ids_of, split_otherwise, tokenizer_differences
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case, Diagnosis, Draft, Effects, Known, Rule, advice, undecided
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.restoring import restored_tokenizer
from ckptdiff.diagnosis.rule import unless_trained_so
from ckptdiff.diagnosis.running import healthy_loss, mean_loss
from ckptdiff.diagnosis.shared_rules import FOREIGN_TOKENIZER
from ckptdiff.diagnosis.token_values import Tables, kinship, tables_of
from ckptdiff.diagnosis.tokens import (
    MARKUP,
    fills,
    is_padded,
    quoted,
    renumbered,
    stop_ids,
    token_tables,
)
from ckptdiff.loaders.side_files import CHAT_TEMPLATE, TOKENIZER_CONFIG
from ckptdiff.model import Model

DIFFERS = Rule(
    "tokenizer-differs",
    "warning",
    "The tokenizer has MODEL's tokens, but tokenizes text differently.",
    "Such as another casing, prefix space or list of merges. The model runs, on other input than "
    "MODEL learned from.",
    "None, as it may have been trained so. Otherwise copy MODEL's tokenizer.",
    may_be_trained_so=True,
)

_TRAINED_WITH = "save the tokenizer that it was trained with beside it"


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    tables = tables_of(case) if case.side_files.tokenizer else None
    if tables is None:  # a CTC model's vocabulary is its labels, and the fine-tune's own
        yield from _of_labels(case) if case.has_model else ()
        return
    model = case.reference
    if model and case.side_files.model_tokenizer:
        yield from _beside_model(case, model, tables)
    if case.side_files.tokenizer and not case.is_adapter:
        yield from _alone(case, tables)


def _of_labels(case: Case) -> Effects:
    vocabulary, fields = case.side_files.vocabulary, case.blueprint.fields
    if not (vocabulary and case.blueprint.class_name.endswith("ForCTC")):
        return
    pad = vocabulary.id_of("pad_token")
    blank = fields.get("pad_token_id")
    outputs = fields.get("vocab_size")
    if type(outputs) is int and (beyond := vocabulary.tokens_from(outputs)):
        # The tokenizer adds these two by itself, and published models have no output for them.
        unused = {vocabulary.special.get(role) for role in ("bos_token", "eos_token")}
        if "|" not in (case.side_files.json("vocab.json") or "|"):  # a script without spaces
            unused.add("|")
        grave = not unused.issuperset(beyond.values())
        yield FOREIGN_TOKENIZER.found(
            f"The head has {outputs:,} outputs, and the tokenizer {vocabulary.size:,} tokens: "
            f"there is none for {quoted(beyond.values())}. "
            + (
                "They are never transcribed, and fail as labels."
                if grave
                else "No transcript has them, but a language-model decoder needs equal sizes."
            ),
            advice(_TRAINED_WITH) if grave else None,
            severity="error" if grave else "note",
            tokens=beyond,
        )
    if pad not in (None, blank):
        yield FOREIGN_TOKENIZER.found(
            f"The CTC loss takes pad_token_id {blank} for the blank, and the tokenizer drops its "
            f"pad token, id {pad}. Transcripts then lose one letter, and are full of another.",
            undecided(
                {
                    "it is yet to be trained": f"repair with --set pad_token_id={pad}",
                    "not": _TRAINED_WITH,
                }
            ),
            blank=blank,
        )


def _beside_model(case: Case, model: Model, tables: Tables) -> Effects:
    own = case.model
    ids = ids_of(own, model)
    renamed = {
        n: ours
        for n, (ours, theirs) in ids.changed.items()
        if (theirs in model.tokenizer.added or MARKUP.fullmatch(theirs))
        and ours not in model.token_ids
    }
    if changed := [n for n in ids.changed if n not in renamed and n < tables.rows]:
        yield from _other_meanings(case, model, tables, ids, changed)
    elif lost := {n: token for n, token in ids.only_b.items() if n < tables.rows}:
        yield _lost_tokens(case, model, ids, lost)
    elif (sample := split_otherwise(own, model, ids)) is not None and not _for_words(case):
        yield DIFFERS.found(
            f"It tokenizes text differently than the tokenizer of {model.name} does, such as "
            f"{SAMPLE_TEXTS[sample]!r}.",
            unless_trained_so("copy that tokenizer's files"),
        )
    elif renamed:
        said = f"{quoted(renamed.values())} took the place of reserved tokens of {model.name}"
        yield Known(notices=[said])


def _for_words(case: Case) -> bool:
    """A tagger takes its text as words, and byte-level tokenizers then need this setting."""
    spaced = (case.side_files.json(TOKENIZER_CONFIG) or {}).get("add_prefix_space")
    return bool(spaced) and case.has_model and "TokenClassif" in case.blueprint.class_name


def _other_meanings(
    case: Case, model: Model, tables: Tables, ids: Ids, changed: list[int]
) -> Effects:
    ours, theirs = ids.changed[changed[0]]
    moved = {n: model.token_ids[t] for n in changed if (t := ids.changed[n][0]) in model.token_ids}
    works = _works(case, case.draft)
    if works or kinship(case, tables, moved) != "unrelated":
        yield Known(notices=[f"it has another vocabulary than {model.name}, and rows to match"])
        return
    possibilities = {
        f"it was trained with the tokenizer of {model.name}": "copy that one's files",
        "it was trained on this one": f"give --ignore {FOREIGN_TOKENIZER.name}",
    }
    fix = undecided(
        possibilities | {"in doubt": "--run tries both"} if works is None else possibilities
    )
    fixed = None
    # Training on a new vocabulary also leaves the rows near MODEL's, so only equal ones prove it.
    # A few new tokens in place of old ones are an edit, which a frozen embedding does not show.
    edited = len(moved) < len(changed) < model.tokenizer.size / 2
    if not edited and kinship(case, tables, {n: n for n in changed}) == "equal":
        restored = restored_tokenizer(
            case, f"its embedding equals that of {model.name}, so it was learned for that tokenizer"
        )
    else:
        restored = restored_tokenizer(case, "with that one it predicts text, and with its own not")
        restored = restored if restored[1] and _works(case, restored[1]) else (fix, None)
    if restored[1] and not case.is_adapter:
        fix, fixed = restored
    how = renumbered(case.model.vocabulary, model.vocabulary) or (
        f"{count(len(changed), 'id')} stand for other tokens. The first, {changed[0]:,}, is "
        f"{ours!r} in place of {theirs!r}"
    )
    yield FOREIGN_TOKENIZER.found(
        f"The tokenizer is not that of {model.name}: {how}. The model gets "
        "the wrong tokens as input, so its output is nonsense.",
        fix,
        fixed=fixed,
        about_files=case.model.tokenizer_copies,
        ids=len(changed),
    )


def _works(case: Case, draft: Draft) -> bool | None:
    """Whether it predicts the sample text with that draft's tokenizer; None unless it is run."""
    if case.options.runner is None or case.is_adapter:
        return None
    loss = mean_loss(case, draft)
    return loss is not None and loss <= healthy_loss(case)


def _lost_tokens(case: Case, model: Model, ids: Ids, lost: dict[int, str]) -> Diagnosis:
    theirs = model.tokenizer
    written = theirs.template_tokens
    stops = [] if case.is_adapter else stop_ids(case)
    needed = [t for n, t in lost.items() if n in stops or t in written or t not in theirs.added]
    names = quoted(dict.fromkeys([*needed, *lost.values()]))
    fix, fixed = advice(_TRAINED_WITH), None
    if not (ids.only_a or ids.changed or case.is_adapter):
        fix, fixed = restored_tokenizer(case, "it has the same tokens, and one for each such row")
    if fixed and (own := _own_settings(case.model, model, lost)):
        possibilities = {
            f"it was trained with its own {listing(own)}": "add the absent tokens to it",
            f"with those of {model.name}": "copy that tokenizer's files",
        }
        fix, fixed = undecided(possibilities), None
    return FOREIGN_TOKENIZER.found(
        f"The tokenizer lacks {count(len(lost), 'token')} that {model.name} has and the embedding "
        f"has rows for: {names}. It may be an older one, from before "
        "they were added. They are split into pieces in a prompt, and dropped from the output.",
        fix,
        severity="error" if needed else "warning",
        fixed=fixed,
        about_files=case.model.tokenizer_copies,
        tokens=dict(list(lost.items())[:100]),
    )


def _own_settings(own: Model, model: Model, lost: dict[int, str]) -> list[str]:
    """What MODEL's tokenizer would overwrite, apart from what its further tokens explain."""
    return [
        each.field
        for each in tokenizer_differences(own, model)
        if each.field not in ("added_tokens", "special_tokens") and each.a is not None
        if each.b not in lost.values()
        if each.file != CHAT_TEMPLATE or each.b is not None  # a template of its own alone is kept
    ]


def _alone(case: Case, tables: Tables) -> Effects:
    own, rows = case.side_files.tokenizer, tables.rows
    theirs = case.side_files.model_tokenizer
    assert own
    fields = case.blueprint.fields
    others = [n for _, n in token_tables(case.blueprint, case.view.found) if n != rows]
    if any(own.size <= n and fills(own.size, n) for n in others):
        return  # the encoder's, where the decoder has a vocabulary of its own
    sizes = f"The tokenizer has {own.size:,} tokens, and the embedding {rows:,} rows"
    if unknown := [n for n in stop_ids(case) if own.size <= n < rows]:
        yield FOREIGN_TOKENIZER.found(
            f"{sizes}. Generation ends on id {unknown[0]:,}, for which it has no token. It is "
            "probably the base model's, from before tokens were added.",
            advice(_TRAINED_WITH),
            about_files=case.model.tokenizer_copies,
            ids=unknown,
        )
        return
    # Published encoders and translators have a few rows to spare.
    strict = case.blueprint.generates and not fields.get("is_encoder_decoder")
    odd = not is_padded(rows) and (strict or own.size < 0.99 * rows)
    odd = odd and own.size not in [v for f, v in fields.items() if f.endswith("bos_token_id")]
    as_published = theirs and theirs.digest == own.digest and _has_rows_of_model(case, tables)
    if own.size < rows and (odd or not fills(own.size, rows)) and not as_published:
        yield FOREIGN_TOKENIZER.found(
            f"{sizes}, which is too large a gap to be padding. It may be another model's, or the "
            "base model's from before tokens were added.",
            advice(f"unless it is the right one, {_TRAINED_WITH}"),
            severity="warning",
        )


def _has_rows_of_model(case: Case, tables: Tables) -> bool:
    return any("vocab" in f and size == tables.rows for f, size in case.reference_fields.items())
