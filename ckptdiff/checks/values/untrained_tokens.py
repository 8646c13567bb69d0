from __future__ import annotations

import re

import numpy as np

from ckptdiff.backends.readings import TokenizerReading
from ckptdiff.core.dtypes import Array
from ckptdiff.core.tensors import Tensor, crop, repeat
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.resize import mean_along
from ckptdiff.diagnosis.shared_rules import CONSTANT
from ckptdiff.diagnosis.token_values import Tables, rows_at, tables_of
from ckptdiff.diagnosis.tokens import quoted, stop_ids

UNTRAINED = Rule(
    "token-untrained",
    "warning",
    "Added tokens have rows that were never trained.",
    "The rows are still zero, the mean of the others, or the same as another token's. It happens "
    "when LoRA leaves the embedding and the head out. The model cannot tell such tokens apart, nor "
    "learn to end its turn with one. It is a warning for those that the chat template or "
    "generation uses, or if none of the new tokens was trained. A row that began at random cannot "
    "be told from a trained one.",
    "None. Train again with `modules_to_save` or `trainable_token_indices`.",
)

_MOST_TOKENS = 512
_SAMPLED_ROWS = 256
_COLUMNS = 64
# Of a typical value. Resizing leaves noise of 3e-5, and one step of Adam moves every value more.
_ALIKE = 2.5e-4
_OF_MEDIA = re.compile("image|img|video|vision|audio", re.IGNORECASE)  # replaced before the lookup


@needs(TRANSFORMERS, superseded_by=CONSTANT)
def check(case: Case) -> Effects:
    own = case.side_files.tokenizer
    if own is None or case.options.reads_once:
        return
    tables = tables_of(case)
    if tables is None:
        return
    added = {t: n for t, n in own.added.items() if n < tables.rows and not _OF_MEDIA.search(t)}
    written = own.template_tokens
    stops = [] if case.is_adapter else stop_ids(case)
    ends = {token for template in own.templates.values() for token in template.ends_turn}
    ends |= {token for token, number in added.items() if number in stops}
    if tables.embedding is None:
        if written and not case.is_adapter:
            yield Skipped(UNTRAINED.name, "the embedding is packed, or cannot be read")
        return
    chosen = sorted(added, key=lambda t: (t not in written | ends, -added[t]))[:_MOST_TOKENS]
    ids = {token: added[token] for token in sorted(chosen, key=added.__getitem__)}
    # A token that ends an answer is only ever predicted, and one of a prompt only ever read.
    read = _untrained(tables.embedding, ids, own, tables.head is tables.embedding)
    predicted = read if tables.head is tables.embedding else {}
    if ends and tables.head and tables.head is not tables.embedding:
        predicted = _untrained(tables.head, ids, own, True)
    states = {t: how for t in ids if (how := (predicted if t in ends else read).get(t))}
    # torch keeps the padding row of an embedding at zero.
    padding = [v for f, v in tables.blueprint.fields.items() if f.endswith("pad_token_id")]
    states = {t: how for t, how in states.items() if not (how == "zero" and ids[t] in padding)}
    if own.roles.get("pad_token") not in ends:
        states.pop(own.roles.get("pad_token", ""), None)
    yield from _reported(case, own, tables, states, written | ends, ids)


def _reported(
    case: Case,
    own: TokenizerReading,
    tables: Tables,
    states: dict[str, str],
    in_use: set[str],
    ids: dict[str, int],
) -> Effects:
    theirs = case.side_files.model_tokenizer
    if theirs:
        new = [token for token in ids if token not in theirs.added and ids[token] >= theirs.size]
    else:  # resizing appends them, at the mean
        first = min((ids[t] for t, how in states.items() if "mean" in how), default=tables.rows)
        new = [token for token in ids if ids[token] >= first]
    new = [token for token in new if token != own.roles.get("pad_token")]
    used = [token for token in states if token in in_use]
    if not (tokens := [*used, *(token for token in new if token in states and token not in used)]):
        return
    effect = "The model cannot tell these tokens from other untrained ones."
    if used:
        effect = (
            f"The chat template or generation uses {quoted(used)}: the model cannot tell such "
            "tokens apart, nor end its turn with one."
        )
    serious = used or len(tokens) == len(new)
    yield UNTRAINED.found(
        f"The embedding rows of {quoted(tokens)} are {states[tokens[0]]}, so they were never "
        "trained." + (f" {effect}" if serious else ""),
        advice("train again, with the embedding and the head among the trained modules")
        if serious
        else None,
        severity="warning" if serious else "note",
        tokens={ids[token]: token for token in tokens[:100]},
    )


def _untrained(
    table: Tensor, ids: dict[str, int], own: TokenizerReading, is_head: bool
) -> dict[str, str]:
    """How each such token's row shows it."""
    height, added = table.shape[0], set(own.added.values())
    spread = range(0, min(own.size, height), max(min(own.size, height) // _SAMPLED_ROWS, 1))
    if not (ids and (ordinary := [number for number in spread if number not in added])):
        return {}
    usual, rows = rows_at(table, ordinary), rows_at(table, ids.values())
    size = float(np.median(np.abs(usual - usual.mean(0))))
    if not (size > 0 and np.isfinite(rows).all()):
        return {}
    limit, states = _ALIKE * size, {}
    columns = rows[:, :: max(rows.shape[1] // _COLUMNS, 1)]
    means: list[Array] = []
    for place, (token, number) in enumerate(ids.items()):
        near_mean = _alike(rows[place], usual.mean(0), 6 * size / len(ordinary) ** 0.5)
        # The first such row is where the table ended when it was resized.
        if near_mean and number and not means:
            means.append(_mean_below(table, number))
        if _alike(rows[place], 0, limit):
            states[token] = "zero"
        elif any(_alike(rows[place], mean, limit) for mean in means):
            states[token] = "identical to the mean of the others"
        elif is_head and near_mean:
            continue  # the first steps of Adam move a head's new rows alike, though they train
        elif _alike(columns, columns[place], limit).sum() > 1:
            states[token] = "identical to other added tokens'"
    return states


def _alike(rows: Array, row: Array | float, limit: float) -> Array:
    """In nearly all their values, as rounding to bfloat16 moves a few far."""
    return np.asarray((np.abs(rows - row) <= limit).mean(axis=-1) >= 0.9)


def _mean_below(table: Tensor, rows: int) -> Array:
    mean = mean_along(crop(table, (rows, table.shape[1])), 0)
    return repeat(mean, table.dtype, mean.shape).values()  # rounded as the table is
