from __future__ import annotations

import re

from ckptdiff.diagnosis import Case, Effects, Rule, lossless, undecided
from ckptdiff.diagnosis.tokens import as_ids, fills, token_table
from ckptdiff.loaders.side_files import GENERATION_CONFIG, read_json
from ckptdiff.loaders.tokenizer import Vocabulary

NOT_STOPPED = Rule(
    "eos-not-stopped",
    "warning",
    "Generation does not stop on the tokenizer's end token.",
    "A fine-tune learned a new end token, such as a chat template's, and the generation config "
    "still lists only the old one. The model then writes on to the length limit in a pipeline, "
    "though it stops in servers that ask the tokenizer.",
    "repair adds the id and keeps those already listed, unless the tokenizer looks like another "
    "model's.",
)

FIELD = "eos_token_id"
_MARKUP = re.compile(r"<.+>|\[.+\]")


def check(case: Case) -> Effects:
    vocabulary = case.side_files.vocabulary
    if vocabulary is None or not case.blueprint.generates:
        return
    end, table = vocabulary.id_of("eos_token"), token_table(case)
    if end is None or table is None or end >= table[1]:
        return
    generation = case.side_files.json(GENERATION_CONFIG)
    if generation is None and read_json(case.checkpoint.folder.files.get(GENERATION_CONFIG))[1]:
        return  # nothing may replace settings that cannot be read
    fields = case.blueprint.fields
    sections = ("", "text_config.", "decoder.")
    from_config = next((ids for s in sections if (ids := as_ids(fields.get(s + FIELD)))), [])
    # A generation config that is present replaces the model's config, even where it is silent.
    stops = from_config if generation is None else as_ids(generation.get(FIELD))
    if end in stops or (generation is None and not stops):
        return
    where = GENERATION_CONFIG if generation is not None else "the config"
    edit = {FIELD: [*stops, end] if stops else end}
    message = (
        f"The tokenizer ends text with {vocabulary.special['eos_token']!r} (id {end}), but {where} "
        f"stops {f'only on {stops}' if stops else 'on no token'}."
    )
    mended = None
    if doubt := _doubt(vocabulary, table[1], stops):
        message += f" The tokenizer may not be this model's: {doubt}."
        fix = undecided(
            {
                "it is another model's": "replace it with the one that you trained with",
                "it is this model's": f"add {end} to {FIELD} in {GENERATION_CONFIG}",
            }
        )
    else:
        message += " generate() will run on past the end."
        fix = lossless(
            f"add {end} to {FIELD} in {GENERATION_CONFIG}",
            "the tokenizer fits the embedding, and the old end tokens are special in it",
        )
        mended = case.draft.with_files({GENERATION_CONFIG: (generation or _implied(case)) | edit})
    yield NOT_STOPPED.found(message, fix, mended=mended, eos_token_id=end, stops_on=stops)


def _doubt(vocabulary: Vocabulary, rows: int, stops: list[int]) -> str | None:
    if not vocabulary.complete:
        return None
    if not fills(vocabulary.size, rows):
        return f"it has {vocabulary.size:,} tokens, and the embedding {rows:,} rows"
    if beyond := [number for number in stops if vocabulary.size <= number < rows]:
        return f"it has no token {beyond[0]}"
    for token, number in vocabulary.ids.items():
        if number in stops and token not in vocabulary.added and not _MARKUP.fullmatch(token):
            return f"it has the ordinary token {token!r} at {number}"
    return None


def _implied(case: Case) -> dict[str, object]:
    """What generation took from the model's config while it had no file of its own."""
    config = case.draft.config or {}
    legacy = ("max_length", "min_length", "num_beams", "do_sample", "temperature", "top_k", "top_p")
    penalties = ("length_penalty", "repetition_penalty", "no_repeat_ngram_size", "early_stopping")
    return {
        key: value
        for key, value in config.items()
        if value is not None and (key.endswith("_token_id") or key in (*legacy, *penalties))
    }
