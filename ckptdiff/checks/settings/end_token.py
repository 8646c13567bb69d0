from __future__ import annotations

from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, advice, lossless, undecided
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.tokens import (
    MARKUP,
    end_that_is_no_token,
    fills,
    generation_in_config,
    has_a_foreign_tokenizer,
    quoted,
    stop_ids,
    token_table,
)
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.loaders.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, read_json
from ckptdiff.loaders.tokenizer import Vocabulary

NOT_STOPPED = Rule(
    "eos-not-stopped",
    "warning",
    "Generation does not stop on the tokenizer's end token, or on the one that ends a chat's turn.",
    "A fine-tune learned a new end token, such as a chat template's, and the generation config "
    "still lists only the old one. The model then writes on to the length limit in a pipeline, "
    "though it may stop in servers that ask the tokenizer.",
    "repair adds the id and keeps those already listed, unless the tokenizer looks like another "
    "model's, or the template ends its turns with one of those. If the template has several ways "
    "to end a turn, `--run` renders it to see which.",
)

FIELD = "eos_token_id"


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    vocabulary = case.side_files.vocabulary
    if vocabulary is None or not case.blueprint.generates or not (table := token_table(case)):
        return
    if has_a_foreign_tokenizer(case):
        return  # its end token proves nothing
    generation = case.side_files.json(GENERATION_CONFIG)
    if generation is None and read_json(case.checkpoint.folder.files.get(GENERATION_CONFIG))[1]:
        return  # nothing may replace settings that cannot be read
    end, stops, rows = vocabulary.id_of("eos_token"), stop_ids(case), table[1]
    if end is not None and end < rows and end not in stops and (generation is not None or stops):
        said = f"The tokenizer ends text with {vocabulary.special['eos_token']!r}"
        yield _outvoted(case, vocabulary, end) or _not_stopped(case, vocabulary, rows, end, said)
    yield from _of_turns(case, vocabulary, rows, end)


def _outvoted(case: Case, vocabulary: Vocabulary, end: int) -> Diagnosis | None:
    """Where the chat template and the generation config agree, the tokenizer is the odd one."""
    tokenizer = case.side_files.tokenizer
    stops = stop_ids(case)
    own = vocabulary.special["eos_token"]
    if not (tokenizer and (template := tokenizer.templates.get("default"))):
        return None
    agreed = [token for token in template.ends_turn if tokenizer.added[token] in stops]
    if not agreed or own in template.tokens:
        return None
    possibilities = {
        "it was trained on chats": f"set eos_token to {agreed[0]!r} in {TOKENIZER_CONFIG}",
        f"its texts ended with {own!r}": f"add {end} to {FIELD} in {GENERATION_CONFIG}",
    }
    return NOT_STOPPED.found(
        f"The tokenizer's eos_token is {own!r}, but the chat template ends a turn with "
        f"{agreed[0]!r}, and generation stops on that. A script or a server that asks the "
        "tokenizer will run on past the end.",
        undecided(possibilities),
        eos_token_id=end,
        stops_on=stops,
    )


def _of_turns(case: Case, vocabulary: Vocabulary, rows: int, reported: int | None) -> Effects:
    tokenizer = case.side_files.tokenizer
    if not (tokenizer and (template := tokenizer.templates.get("default"))):
        return
    text = chat_template(case.model.folder)
    tokens = [*tokenizer.added, *vocabulary.ids]
    if (
        isinstance(text, str)
        and vocabulary.complete
        and (marker := end_that_is_no_token(text, tokens))
    ):
        yield NOT_STOPPED.found(
            f"The chat template ends a turn with {marker!r}, which is no token of this tokenizer. "
            "generate() will run on past the end.",
            advice("pass that text as stop_strings, or use the tokenizer that it was trained with"),
        )
    # Some models stop where the next turn opens.
    stops = {*stop_ids(case), reported}
    if any(tokenizer.added[token] in stops for token in template.in_turns):
        return
    ends = [token for token in template.ends_turn if tokenizer.added[token] < rows]
    if len(ends) == 1:
        said = f"The chat template ends a turn with {ends[0]!r}"
        yield _not_stopped(case, vocabulary, rows, tokenizer.added[ends[0]], said)
    elif ends:
        yield NOT_STOPPED.found(
            f"The chat template ends a turn with one of {quoted(ends)}, and generation stops on "
            "none of them. generate() will run on past the end.",
            advice("repair with --run, which renders the template to see which"),
        )


def _not_stopped(case: Case, vocabulary: Vocabulary, rows: int, end: int, said: str) -> Diagnosis:
    generation, stops = case.side_files.json(GENERATION_CONFIG), stop_ids(case)
    where = GENERATION_CONFIG if generation is not None else "the config"
    message = (
        f"{said} (id {end}), but {where} stops {f'only on {stops}' if stops else 'on no token'}."
    )
    fixed = None
    if doubt := _doubt(vocabulary, rows, stops):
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
        edit = {FIELD: [*stops, end] if stops else end}
        settings = generation or generation_in_config(case, case.draft.config or {})
        fixed = case.draft.with_files({GENERATION_CONFIG: settings | edit})
    return NOT_STOPPED.found(message, fix, fixed=fixed, eos_token_id=end, stops_on=stops)


def _doubt(vocabulary: Vocabulary, rows: int, stops: list[int]) -> str | None:
    if not vocabulary.complete:
        return None
    if not fills(vocabulary.size, rows):
        return f"it has {vocabulary.size:,} tokens, and the embedding {rows:,} rows"
    if beyond := [number for number in stops if vocabulary.size <= number < rows]:
        return f"it has no token {beyond[0]}"
    for token, number in vocabulary.ids.items():
        if number in stops and token not in vocabulary.added and not MARKUP.fullmatch(token):
            return f"it has the ordinary token {token!r} at {number}"
    return None
