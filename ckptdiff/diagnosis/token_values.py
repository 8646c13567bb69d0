"""The stored rows of a model's tokens, and MODEL's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckptdiff.adapters.adapter import whole_tensors
from ckptdiff.backends import Blueprint, Unavailable
from ckptdiff.core.dtypes import Array
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis.base_weights import original_weights
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.tokens import token_tables

_SAMPLED_ROWS = 48


@dataclass(frozen=True)
class Tables:
    """Either is None if its values are packed, out of reach, or changed by an adapter."""

    blueprint: Blueprint
    rows: int
    name: str
    embedding: Tensor | None
    head: Tensor | None  # the embedding again, if they are tied


def tables_of(case: Case) -> Tables | None:
    """None for a model that embeds no tokens."""
    try:
        if case.is_adapter:
            return _of_adapter(case) if case.has_adapter_to_check else None
        stored = {name: case.view.plain_tensor(name) for name in case.view.found}
    except Unavailable:
        return None
    tensors = {n: case.draft.tensors[s] for n, s in stored.items() if s and case.values.readable(s)}
    return _tables(case.blueprint, case.view.found, tensors)


def _of_adapter(case: Case) -> Tables | None:
    blueprint, own = case.adapter.backend().blueprint, case.draft.tensors
    saved = whole_tensors(own)
    base = original_weights(case)
    tensors = dict(base.tensors if base else {})
    tensors |= {name: own[key] for name, key in saved.items() if case.values.readable(key)}
    shapes = blueprint.shapes | {name: list(own[key].shape) for name, key in saved.items()}
    if any(re.search(r"lora_embedding|trainable_tokens|lm_head\.lora_", name) for name in own):
        tensors = {}
    return _tables(blueprint, shapes, tensors, saved)


def _tables(
    blueprint: Blueprint,
    shapes: dict[str, list[int]],
    tensors: dict[str, Tensor],
    own_heads: Iterable[str] = (),
) -> Tables | None:
    if not (found := token_tables(blueprint, shapes)):
        return None
    name, rows = max(found, key=lambda table: table[1])

    def plain(names: Iterable[str]) -> Tensor | None:
        fitting = (tensors[n] for n in names if n in tensors and tensors[n].shape[:1] == (rows,))
        return next((t for t in fitting if t.dtype.is_plain_float), None)

    tied = blueprint.tie_of.get(name, [name])
    heads = [n for n in blueprint.linear if blueprint.shapes[n] == blueprint.shapes[name]][-1:]
    shares = bool(heads) and heads[0] in tied and heads[0] not in own_heads
    return Tables(blueprint, rows, name, plain([name, *tied]), plain(tied if shares else heads))


def kinship(
    case: Case, tables: Tables, places: dict[int, int]
) -> Literal["equal", "near", "unrelated"]:
    """How these rows stand to those of MODEL's that they are mapped to. Unknown is unrelated."""
    theirs = _model_embedding(case, tables)
    if theirs is None or tables.embedding is None:
        return "unrelated"
    height = theirs.shape[0]
    pairs = [pair for pair in places.items() if pair[1] < height]
    if not (pairs := pairs[:: max(len(pairs) // _SAMPLED_ROWS, 1)]):
        return "unrelated"
    own, mapped = rows_at(tables.embedding, dict(pairs)), rows_at(theirs, (n for _, n in pairs))
    others = rows_at(theirs, ((n + height // 3) % height for _, n in pairs))
    if np.array_equal(own, mapped):
        return "equal"
    near, far = (np.median(np.linalg.norm(own - rows, axis=1)) for rows in (mapped, others))
    return "near" if near < far / 2 else "unrelated"


def is_learned_anew(case: Case, tables: Tables) -> bool:
    """Whether the embedding is known to owe nothing to MODEL's."""
    theirs = _model_embedding(case, tables)
    if theirs is None or tables.embedding is None:
        return False
    shared = min(tables.rows, theirs.shape[0])
    ids = range(0, shared, max(shared // _SAMPLED_ROWS, 1))
    a, b = (rows - rows.mean(0) for rows in (rows_at(tables.embedding, ids), rows_at(theirs, ids)))
    # Unrelated values correlate by about one over the root of their number.
    chance = np.linalg.norm(a) * np.linalg.norm(b) / np.sqrt(a.size)
    return bool(np.vdot(a, b) < 4 * chance)


def _model_embedding(case: Case, tables: Tables) -> Tensor | None:
    """MODEL's, if it is on this machine."""
    weights = case.reference and tables.embedding and case.reference.weights(values=True)
    if not (weights and tables.embedding):
        return None
    names = tables.blueprint.tie_of.get(tables.name, [tables.name])
    for name in (each for n in names for each in tables.blueprint.spellings(n)):
        tensor = weights.tensors.get(name)
        if tensor and tensor.shape[1:] == tables.embedding.shape[1:]:
            return tensor if tensor.dtype.kind == "float" else None
    return None


def rows_at(table: Tensor, ids: Iterable[int]) -> Array:
    return np.concatenate([table.matrix(n, n + 1) for n in ids]).astype(np.float32)
