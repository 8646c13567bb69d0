from __future__ import annotations

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import as_ids, flat_fields
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import brief, count, listing
from ckptdiff.diagnosis import Case, Diagnosis, Draft, Effects, Rule, advice, lossy
from ckptdiff.diagnosis.config_fix import config_fix, own_config_agrees
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.resize import resized_for, stored_sizes
from ckptdiff.diagnosis.tokens import fills, ids_beyond, quoted, stop_ids, token_table
from ckptdiff.loaders.side_files import GENERATION_CONFIG

SIZE = Rule(
    "embedding-mismatch",
    "error",
    "The embedding has another number of rows than the config's vocabulary size.",
    "Tokens were added, or the table was padded to a multiple, and the config did not follow. The "
    "finding says whether the tokenizer uses the rows in question. `ignore_mismatched_sizes=True` "
    "is no remedy: it resets every row. More rows than tokens is only padding, and is not "
    "reported. Against MODEL, a fine-tune whose own config, rows and tokenizer agree gets a note.",
    "By default repair corrects the config. `--truncate-embeddings` cuts every vocabulary-sized "
    "axis (embedding, head, biases, optimizer moments) to MODEL's size and lists the tokens that "
    "lose their rows. `--grow-embeddings` appends untrained rows at the mean, up to MODEL's or the "
    "tokenizer's size.",
)

TRUNCATE, GROW = "--truncate-embeddings", "--grow-embeddings"


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    for field in case.blueprint.vocabulary_fields:
        if not case.mismatched and not case.options.flags & {TRUNCATE, GROW}:
            return
        _, sizes = stored_sizes(case, field)
        if sizes and (diagnosis := _diagnose(case, field, sizes)):
            yield diagnosis


def _diagnose(case: Case, field: str, sizes: dict[str, int]) -> Diagnosis | None:
    configured = case.blueprint.fields[field]
    smallest, largest = min(sizes.values()), max(sizes.values())
    table = token_table(case)
    vocabulary = case.side_files.vocabulary if table and table[0] in sizes else None
    # Some models keep rows of their own after the vocabulary's.
    needed = vocabulary.size - (table[1] - sizes[table[0]]) if vocabulary and table else 0
    goal = _requested_size(case, field, smallest, largest, needed)
    wanted = configured if goal is None or largest != configured else goal
    if smallest == largest == wanted:
        return None

    stored = {name: case.view.stored_or_own([name])[0] for name in sizes}
    by_size = {
        n: [stored[k] for k, v in sizes.items() if v == n] for n in sorted({*sizes.values()})
    }
    have = listing([f"{brief(names)} {_has(names)} {n:,} rows" for n, names in by_size.items()])
    source = f"{case.config_name} gives" if wanted == configured else "the flag asks for"
    message = f"{have}; {source} {field} {wanted:,}. "
    if table and table[0] in sizes:
        message += _tokenizer_view(case, sizes[table[0]], wanted)
    evidence: Config = {"field": field, "rows": largest, "expected_rows": wanted}
    evidence["tokenizer_size"] = vocabulary.size if vocabulary else None

    fixed: Draft | None = None
    if goal is not None:
        fix, lost = _resize_fix(case, smallest, largest, goal)
        fixed = _with_valid_ids(case, resized_for(case, field, goal), goal)
        evidence["tokens_without_rows"] = lost
    elif smallest != largest:
        message += "The tensors disagree with each other, so no config fits them all."
        fix = _resize_fix(case, smallest, largest, max(largest, needed))[0]
    elif largest < needed <= configured:
        fix = _resize_fix(case, smallest, largest, configured)[0]
    elif own_config_agrees(case, {field: largest}) and _follows_tokenizer(case, largest, needed):
        return SIZE.found(
            f"{message}The checkpoint's own config, rows and tokenizer agree; load it with those.",
            severity="note",
            tensors=stored.values(),
            fixed=case.draft.with_config({field: largest}),
            **evidence,
        )
    elif own_config_agrees(case, {field: largest}) and max(stop_ids(case), default=0) >= configured:
        message += "Generation ends on one of those rows, so training used them."
        fix = advice("load it with its own config.json, and the tokenizer that it was trained with")
    elif own_config_agrees(case, {field: largest}):
        message += "The checkpoint's own config.json agrees with its rows, and loads as it is."
        fix = _resize_fix(case, smallest, largest, configured)[0]
    else:
        message += "from_pretrained stops with a size mismatch."
        resized = _was_resized(case, configured, largest)
        witness = (
            "the tokenizer fits the config's vocabulary, apart from its added tokens"
            if resized
            else "every vocabulary-sized tensor has that size"
        )
        fix, fixed = config_fix(case, {field: largest}, witness, casts_doubt=not resized)
    return SIZE.found(
        message.strip(),
        fix,
        tensors=(stored[name] for name, size in sizes.items() if size != wanted),
        fixed=fixed,
        settles=() if fixed else sizes,
        **evidence,
    )


def _follows_tokenizer(case: Case, rows: int, needed: int) -> bool:
    """Whether the embedding was resized for this tokenizer, with or without padding."""
    vocabulary = case.side_files.vocabulary
    if vocabulary is None or not 0 < needed <= rows:
        return False
    base_rows = min(case.blueprint.vocabulary_fields.values(), key=lambda size: abs(size - rows))
    return needed > base_rows or (needed == rows and _was_resized(case, base_rows, rows))


def _was_resized(case: Case, before: int, rows: int) -> bool:
    """Whether the tokenizer is that of a model with `before` rows, which then got `rows`."""
    vocabulary = case.side_files.vocabulary
    return (
        vocabulary is not None
        and vocabulary.size <= rows
        and vocabulary.size_before_additions <= before
        and fills(vocabulary.size, min(before, rows))
    )


def _has(names: list[str]) -> str:
    return "has" if len(names) == 1 else "have"


def _requested_size(case: Case, field: str, smallest: int, largest: int, needed: int) -> int | None:
    """The size that the flags ask for, if they allow every step to it."""
    flags = case.options.flags
    goal: int = case.reference_fields.get(field) or case.blueprint.fields[field]
    if GROW in flags:
        goal = max(goal, needed, 0 if TRUNCATE in flags else largest)
    allowed = (largest <= goal or TRUNCATE in flags) and (smallest >= goal or GROW in flags)
    return goal if allowed and not smallest == largest == goal else None


def _tokenizer_view(case: Case, rows: int, wanted: int) -> str:
    vocabulary = case.side_files.vocabulary
    if rows == wanted:
        return ""
    if vocabulary is None:
        return "There is no tokenizer in the folder to show whether those rows are in use. "
    tokens = vocabulary.tokens_from(min(rows, wanted), max(rows, wanted))
    kind = "extra" if rows > wanted else "missing"
    if tokens and rows < wanted:
        return f"The tokenizer has tokens without a row: {quoted(tokens.values())}. "
    if tokens:
        return (
            f"The tokenizer uses {len(tokens):,} of the {abs(rows - wanted):,} {kind} rows, for "
            f"{quoted(tokens.values())}. "
        )
    if not vocabulary.complete:
        return f"No added token uses the {kind} rows. "
    return f"The tokenizer has {vocabulary.size:,} tokens and uses none of the {kind} rows. "


def _resize_fix(case: Case, smallest: int, largest: int, goal: int) -> tuple[Fix, dict[int, str]]:
    steps, flags, lost = [], [], {}
    if largest > goal:
        lost = (
            case.side_files.vocabulary.tokens_from(goal, largest)
            if case.side_files.vocabulary
            else {}
        )
        cost = f"; {quoted(lost.values())} lose their rows" if lost else ""
        steps.append(f"cut to {goal:,} rows, dropping {count(largest - goal, 'row')}{cost}")
        flags.append(TRUNCATE)
    if smallest < goal:
        added = count(goal - smallest, "untrained row")
        steps.append(f"grow to {goal:,} rows, appending {added}, set to the average embedding")
        flags.append(GROW)
    # A tokenizer that uses none of the rows may be the base's, which makes a cut unsafe.
    witness = "no token loses its row" if largest <= goal else None
    return lossy(" and ".join(steps), *flags, witness=witness), lost


def _with_valid_ids(case: Case, draft: Draft, rows: int) -> Draft:
    """A pad id beyond the table would stop the model from being built at all."""

    def corrected(fields: Config) -> Config:
        edits = {}
        for field, value in ids_beyond(fields, rows).items():
            kept = [i for i in as_ids(value) if i < rows]
            base = case.reference_fields.get(field)
            edits[field] = kept or (None if ids_beyond({field: base}, rows) else base)
        return edits

    draft = draft.with_config(corrected(flat_fields(draft.config or {})))
    generation = case.side_files.json(GENERATION_CONFIG) or {}
    if edits := corrected(generation):
        draft = draft.with_files({GENERATION_CONFIG: generation | edits})
    return draft
