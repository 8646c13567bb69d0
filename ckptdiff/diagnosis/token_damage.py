"""Which tokens have NaN or infinity in their rows, and what that does to the user."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.names import count, listing
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.token_values import tables_of
from ckptdiff.diagnosis.tokens import MARKUP, stop_ids

_CHUNK_VALUES = 1 << 20


def affected_tokens(case: Case, damaged: Collection[str]) -> tuple[str, list[Config]]:
    """Sentences to add to a finding, and each such row's id, token and whether it is in use."""
    embedding, head = _tables(case)
    tensors = [case.draft.tensors[name] for name in damaged]
    tables = [table for table in dict.fromkeys((embedding, head)) if table and table in tensors]
    rows = sorted({row for table in tables for row in _bad_rows(table)})
    # Where training diverged, most rows are lost and no token is to blame.
    if not rows or 2 * len(rows) > tables[0].shape[0]:
        return "", []
    tokens, complete, reserved = _vocabulary(case)

    def in_use(row: int) -> bool | None:
        if row in tokens:
            return row not in reserved
        return False if complete else None

    groups = {
        "in use": [row for row in rows if in_use(row)],
        "not in use, as neither the chat template nor generation needs such a token": [
            row for row in rows if row in reserved
        ],
        "not in use, as the tokenizer has no such token": [
            row for row in rows if row not in tokens and complete
        ],
        "which may be in use: there is no tokenizer to check that": [
            row for row in rows if in_use(row) is None
        ],
    }
    text = "".join(
        f" They are in {count(len(ids), 'token row')}, {state}: "
        + listing([f"{tokens[n]!r} (id {n})" if n in tokens else f"id {n}" for n in ids], 5)
        + "."
        for state, ids in groups.items()
        if ids
    )
    if head in tables:
        text += " The output layer has such rows, so they spoil every prediction all the same."
    elif len(tensors) == 1 and head:
        text += " Only an input that contains one of these ids is affected."
    return text, [{"id": row, "token": tokens.get(row), "in_use": in_use(row)} for row in rows]


def _tables(case: Case) -> tuple[Tensor | None, Tensor | None]:
    """The embedding and the output layer, which may be the same."""
    if names := case.stored.converter.token_tables:
        return case.draft.tensors.get(names[0]), case.draft.tensors.get(names[1])
    tables = tables_of(case)
    return (tables.embedding, tables.head) if tables else (None, None)


def _bad_rows(table: Tensor) -> list[int]:
    step = max(_CHUNK_VALUES // table.shape[-1], 1)
    return [
        first + int(row)
        for first in range(0, table.shape[0], step)
        for row in np.flatnonzero(~np.isfinite(table.matrix(first, first + step)).all(axis=1))
    ]


def _vocabulary(case: Case) -> tuple[dict[int, str], bool, set[int]]:
    """The tokens by id, whether those are all of them, and the ids of the reserved ones."""
    if case.stored.converter.needs_example and (own := case.stored.standard().vocabulary):
        unused = own.added.difference(own.special.values())
        spare = {own.ids[token] for token in unused if token not in str(own.template)}
        return own.tokens_from(0), own.complete, spare
    vocabulary, tokenizer = case.side_files.vocabulary, case.side_files.tokenizer
    if vocabulary is None:
        return {}, False, set()
    tokens = vocabulary.tokens_from(0)
    if tokenizer is None:  # without it, nothing shows that a token is spare
        return tokens, vocabulary.complete, set()
    used = tokenizer.template_tokens
    # An added word, unlike markup, is found in ordinary text.
    markup = set(filter(MARKUP.fullmatch, vocabulary.added))
    spare = {vocabulary.ids[token] for token in markup - used - set(vocabulary.special.values())}
    return tokens, vocabulary.complete, spare.difference([] if case.is_adapter else stop_ids(case))
