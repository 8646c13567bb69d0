from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.core.names import listing, parent
from ckptdiff.diagnosis import Rule, advice, undecided
from ckptdiff.diagnosis.positions import PositionTable, position_tables
from ckptdiff.diagnosis.tokens import token_tables
from ckptdiff.explainer.question import NUMBER, Question

TOO_LONG = Rule(
    "sequence-too-long",
    "error",
    "A sequence was longer than a position table.",
    "Libraries word it as two sizes that must match, an index out of bounds, or a length that "
    "exceeds the maximum. The finding names the table, its config field, and whether it is "
    "learned.",
    "Drop or cut such samples; `verify --data` lists them. Only a fixed table can be rebuilt "
    "longer.",
)
BEYOND = Rule(
    "index-beyond-table",
    "error",
    "A token id, a label or a position had no row in its table.",
    "Where the error gives no numbers and the traceback does not show the lookup, the finding "
    "lists the model's tables.",
    "`verify --data` finds the rows; `verify` finds a tokenizer that outgrew the embedding.",
)

# The two sizes come in either order. With `True`, the larger is only an index.
_SIZES = (
    (rf"size of tensor a \({NUMBER}\) must match the size of tensor b \({NUMBER}\)", False),
    (rf"expanded size of the tensor \({NUMBER}\) must match the existing size \({NUMBER}\)", False),
    (rf"length (?:of )?{NUMBER} cannot exceed the maximum[a-z ]{{0,40}} {NUMBER}", False),
    (
        rf"[Ss]ize does not match at dimension \d expected index "
        rf"\[\d+, {NUMBER}\] to be \D{{1,40}}\d+, {NUMBER}\]",
        False,
    ),
    (rf"index {NUMBER} is out of bounds for dimension (?:\d+ )?with size {NUMBER}", True),
    (rf"index out of range: Tried to access index {NUMBER} out of table with {NUMBER}", True),
)
_NO_NUMBERS = (
    r"index out of range in self|srcIndex < srcSelectDimSize|ind >= ?0 && ind < ind_dim_size"
    r"|idx_dim >= 0 && idx_dim < index_size"
)
_LABEL = rf"Target {NUMBER} is out of bounds|t >= 0 && t < n_classes"
_TOKENIZER_WARNING = (
    rf"longer than the specified maximum sequence length[a-z ]{{0,30}} \({NUMBER} > \d+\)"
)


def explain(question: Question) -> Iterator[Finding]:
    if re.search(r"exp_avg|optim[/\\]adam", question.sentence):
        return  # the sizes are an optimizer's
    for wording, is_index in _SIZES:
        if match := question.last(wording):
            size, larger = sorted(map(int, match.groups()))
            question.observed.append(f'The error says: "{match[0]}".')
            yield from _with_sizes(question, size, larger, is_index)
            return
    if match := question.last(_LABEL):
        yield _label(question, match)
    elif match := question.last(_NO_NUMBERS):
        question.observed.append(f'A lookup went beyond its table: "{match[0]}".')
        yield _without_sizes(question)


def _with_sizes(question: Question, size: int, larger: int, is_index: bool) -> Iterator[Finding]:
    tables = [t for t in position_tables(question.model) if size in (t.rows, t.value, t.longest)]
    if tables := _likeliest(question, tables):
        yield _too_long(question, tables, None if is_index else larger)
    elif is_index and (ids := [n for n, rows in _token_tables(question) if rows == size]):
        yield _stray_id(question, ids[0], size)
    else:
        name = question.model.blueprint.class_name
        question.observed.append(f"No position table of {name} has the size {size:,}.")


def _token_tables(question: Question) -> list[tuple[str, int]]:
    blueprint = question.model.blueprint
    return token_tables(blueprint, blueprint.shapes)


def _likeliest(question: Question, tables: list[PositionTable]) -> list[PositionTable]:
    """Encoder and decoder may have tables of one size; the traceback shows which was running."""
    called = re.findall(r"self\.(?:model\.)?(encoder|decoder)\(", question.sentence)[-1:]
    return [table for table in tables if [table.side] == called] or tables


def _too_long(question: Question, tables: list[PositionTable], length: int | None) -> Finding:
    table = tables[0]
    if length is None and (warned := question.last(_TOKENIZER_WARNING)):
        length = int(warned[1])
    sequence = {"decoder": "A label sequence", "encoder": "An input", None: "A sequence"}[
        table.side
    ]
    sequence = "A sequence" if tables[1:] else sequence
    length = length and length * table.step
    has = f"{length:,} {table.unit}s" if length else f"more than {table.limit}"
    question.observed += [f"The model has {each}." for each in tables]
    question.inferred.append(
        f"{sequence} has {has}. Shorter ones run, so the failure can come late."
    )
    bound = (
        " generation_max_length and max_new_tokens do not bound labels."
        if (table.side == "decoder" and table.unit == "token")
        else ""
    )
    return TOO_LONG.found(
        f"{sequence} has {has}, too many for {' or '.join(map(str, tables))}.{bound}",
        advice(f"{table.remedy}; ckptdiff verify MODEL --data FILE lists the rows"),
        tensors=[each.name for each in tables],
        field=table.field,
        longest=table.longest * table.step,
        length=length,
        learned=table.kind == "learned",
    ).finding


def _without_sizes(question: Question) -> Finding:
    tables = [table for table in position_tables(question.model) if table.kind != "growing"]
    tokens = _token_tables(question)

    def looked_up(name: str) -> bool:
        attribute = parent(name).rpartition(".")[2]
        return f"self.{attribute}(" in question.sentence

    by_position = _likeliest(question, [table for table in tables if looked_up(table.name)])
    by_token = [table for table in tokens if looked_up(table[0])]
    blueprint = question.model.blueprint
    others = [name for name in blueprint.embeddings if looked_up(name)]
    if others and not (by_position or by_token):
        question.observed.append(f"The traceback shows a lookup in {parent(others[0])}.")
        rows = blueprint.shapes[others[0]][0]
        return BEYOND.found(
            f"An index is negative, or is {rows:,} or more, and so has no row in {others[0]}.",
            advice(f"keep that input within 0..{rows - 1:,}, or leave it out"),
            tensors=others[:1],
            rows=rows,
        ).finding
    if by_position or by_token:
        shown = by_position[0].name if by_position else by_token[0][0]
        question.observed.append(f"The traceback shows a lookup in {parent(shown)}.")
    if by_position:
        return _too_long(question, by_position, None)
    if by_token or (tokens and not tables):
        return _stray_id(question, *(by_token or tokens)[0])
    choices = [f"a token id beyond the {rows:,} rows of {name}" for name, rows in tokens[:1]]
    choices += [f"a sequence too long for {table}" for table in tables]
    question.inferred.append("The text does not show which table it was.")
    return BEYOND.found(
        f"The cause is {', or '.join(choices) or 'an index beyond an embedding'}.",
        advice("ckptdiff verify MODEL --data FILE tells which, and lists the rows"),
        tensors=[*(name for name, _ in tokens[:1]), *(table.name for table in tables)],
    ).finding


def _stray_id(question: Question, name: str, rows: int) -> Finding:
    fields = listing(list(question.model.blueprint.vocabulary_fields)[:1])
    question.inferred.append(
        "The tokenizer has added tokens or is another model's, or a label's -100 is among the "
        "inputs."
    )
    return BEYOND.found(
        f"A token id is negative, or is {rows:,} or more: outside the learned table {name} "
        f"({fields}).",
        advice(
            "ckptdiff verify MODEL --data FILE lists the ids; for added tokens, call "
            "resize_token_embeddings(len(tokenizer))"
        ),
        tensors=[name],
        rows=rows,
    ).finding


def _label(question: Question, match: re.Match[str]) -> Finding:
    blueprint = question.model.blueprint
    by_token = blueprint.generates or blueprint.class_name.endswith(("MaskedLM", "ForCTC"))
    sizes = blueprint.vocabulary_fields if by_token else {}
    field, size = next(iter(sizes.items()), ("num_labels", blueprint.fields.get("num_labels")))
    question.observed.append(f'The loss refused a label: "{match[0]}". {field} is {size}.')
    # A larger size in the config alone would make the next load fail.
    possibilities = (
        {
            "the labels hold added tokens": "call resize_token_embeddings(len(tokenizer)), and "
            "train the new rows",
            "not": "encode them with the model's own tokenizer",
        }
        if by_token
        else {
            f"there are {size} classes": "number the labels from 0",
            "there are more": f"train a new head, built on the base model with a larger {field}",
        }
    )
    return BEYOND.found(
        f"A label{f' is {int(match[1]):,},' if match[1] else ' is'} beyond the model's outputs: "
        f"{field} is {size}.",
        undecided(possibilities),
        field=field,
    ).finding
