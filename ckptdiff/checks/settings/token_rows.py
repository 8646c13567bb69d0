from __future__ import annotations

from ckptdiff.adapters.fit import fit_of
from ckptdiff.core.config_edits import as_ids, flat_fields
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice, lossy
from ckptdiff.diagnosis.config_fix import shown
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.tokens import (
    has_a_foreign_tokenizer,
    ids_beyond,
    quoted,
    token_table,
    token_tables,
)
from ckptdiff.loaders.side_files import GENERATION_CONFIG
from ckptdiff.loaders.tokenizer import Vocabulary

NO_ROW = Rule(
    "token-without-row",
    "error",
    "The tokenizer can produce an id that the embedding has no row for.",
    "A token, often the pad token, was added and the model was not resized. Using it ends in an "
    "index error, or a device-side assertion on a GPU. Placeholders for images and audio, which "
    "are replaced before the lookup, are only a note, and the mask token alone is a warning.",
    "`--grow-embeddings` appends untrained rows, set to the average embedding. Or point the token "
    "at an existing one. If the tokens are not added ones, the tokenizer is probably another "
    "model's: replace it.",
)
OUT_OF_RANGE = Rule(
    "special-id-out-of-range",
    "error",
    "A special token id in the config or the generation config has no row.",
    "It is an error when the model cannot be built or cannot start decoding with it. Otherwise it "
    "is a warning: an end id that cannot be generated never stops generation.",
    "Set the id with `--set`, or grow the embedding if the tokenizer has the token.",
)

_MEDIA = ("image", "video", "audio", "boi", "eoi")


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    if case.is_adapter:
        yield from _on_its_base(case)
        return
    table = token_table(case)
    vocabulary = case.side_files.vocabulary
    if table is None or table[0] in case.known.settled:
        return
    name, rows = table
    stored = case.view.stored_or_own([name])
    tokens = vocabulary.tokens_from(rows) if vocabulary else {}
    if vocabulary is None:
        why = "a model in memory has none" if case.stored.live else "no tokenizer in the folder"
        yield Skipped("tokenizer checks", why)
    elif tokens and not has_a_foreign_tokenizer(case):
        harmless = _are_media(vocabulary, tokens)
        effect = (
            "They stand for images or sound, and are replaced before the lookup."
            if harmless
            else "Any input with one of them ends in an index error, or a device-side assertion."
        )
        # Ordinary text never holds the mask token, and published summarisers have dropped its row.
        mask_only = set(tokens.values()) <= {
            vocabulary.special.get("mask_token"),
            "<mask>",
            "[MASK]",
        }
        added = count(vocabulary.size - rows, "untrained row")
        fix = lossy(
            f"append {added}, set to the average embedding",
            "--grow-embeddings",
            witness="no token loses its row",
        )
        # Rows for another model's tokens would silence this finding, and leave the model as wrong.
        if vocabulary.size_before_additions > rows and not (harmless or mask_only):
            effect += " They are not added tokens, so this is probably another model's tokenizer."
            fix = advice(
                "save the tokenizer that the model was trained with beside it. Only if you "
                "extended its vocabulary yourself, repair with --grow-embeddings"
            )
        yield NO_ROW.found(
            f"{stored[0]} has {rows:,} rows, but the tokenizer has {count(len(tokens), 'token')} "
            f"beyond them: {quoted(tokens.values())}. {effect}",
            None if harmless else fix,
            tensors=stored,
            severity="note" if harmless else "warning" if mask_only else "error",
            rows=rows,
            tokens=tokens,
        )
    yield from _special_ids(case, rows, set(tokens))


def _are_media(vocabulary: Vocabulary, tokens: dict[int, str]) -> bool:
    media = {token for role, token in vocabulary.special.items() if role.startswith(_MEDIA)}
    return media.issuperset(tokens.values())


def _on_its_base(case: Case) -> Effects:
    vocabulary = case.side_files.vocabulary if case.has_adapter_to_check else None
    fit = fit_of(case.adapter, case.adapter.settings) if vocabulary else None
    if not (vocabulary and fit and fit.base and fit.blueprint) or fit.sizes.keys() - {"num_labels"}:
        return
    rows = max((n for _, n in token_tables(fit.blueprint, fit.blueprint.shapes)), default=0)
    if rows and not _are_media(vocabulary, tokens := vocabulary.tokens_from(rows)):
        yield NO_ROW.found(
            f"The embedding of {fit.base.name} has {rows:,} rows and the adapter stores none, but "
            f"the tokenizer has {count(len(tokens), 'token')} beyond them: "
            f"{quoted(tokens.values())}. Any input with one of them ends in an index error.",
            advice("resize the base before loading; what training put in those rows is not saved"),
            severity="warning",
            rows=rows,
            tokens=tokens,
        )


def _special_ids(case: Case, rows: int, reported: set[int]) -> Effects:
    fields = flat_fields(case.draft.config or {})
    generation = case.side_files.json(GENERATION_CONFIG) or {}
    stated = ids_beyond(fields, rows) | {
        f"{field} in {GENERATION_CONFIG}": value
        for field, value in ids_beyond(generation, rows).items()
    }
    beyond = {
        f: v
        for f, v in stated.items()
        if not reported.issuperset(i for i in as_ids(v) if i >= rows)
    }
    refusal = case.blueprint.refusal
    if not beyond or not (refusal or case.blueprint.generates):
        return
    starts = "decoder_start_token_id" in beyond and case.blueprint.fields.get("is_encoder_decoder")
    effect = f" transformers refuses to build the model: {refusal}." if refusal else ""
    yield OUT_OF_RANGE.found(
        f"{listing([f'{f} is {shown(v)}' for f, v in beyond.items()], 4)}, but the embedding has "
        f"only {rows:,} rows.{effect}",
        advice(f"give each an id below {rows:,}; for the config, --set FIELD=ID does it"),
        severity="error" if refusal or starts else "warning",
        fields=beyond,
    )
