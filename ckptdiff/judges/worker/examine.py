"""Runs one model, with nothing to compare it with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.activations import ACT2FN

from ckptdiff.core.config_edits import edited, leaf
from ckptdiff.judges.answers import Unavailable
from ckptdiff.judges.worker import build
from ckptdiff.judges.worker.runner import Side, bare, forward, load
from ckptdiff.judges.worker.samples import sample_for
from ckptdiff.judges.worker.traces import first_float, watching

_FLOAT16_MAX = 65504
_ACTIVATIONS = ("gelu", "relu", "silu", "relu2")
_ACTIVATION_FIELD = re.compile(r"hidden_act(ivation)?|activation(_function)?")
_HEAD_COUNT = re.compile(r"num_attention_heads|n_heads?|num_heads")
_KEY_VALUE_HEADS = re.compile(r"num_key_value_heads|num_kv_heads|n_kv_heads")
_HEAD_SIZES = range(4, 257)
_TRIAL_TOKENS = 96


def examine(side: Side, text: str, length: int) -> dict[str, Any]:
    model = load(side)
    sample = sample_for(bare(model), side, text, length)
    seen: dict[str, Any] = {}

    def after(name: str, output: Any) -> None:
        if (values := first_float(output)) is None or not values.numel():
            return
        largest = float(torch.stack(values.aminmax()).abs().max())
        if not math.isfinite(largest):
            seen.setdefault("non_finite", name)
        # A mask's fill is the lowest number of whichever dtype the model runs in.
        elif _FLOAT16_MAX < largest < 1e30:
            seen.setdefault("overflow", [name, largest])

    with watching(model, lambda *_: None, after):
        output, has_logits, _ = forward(model, sample.inputs)
    rows = output.reshape(-1, output.shape[-1])
    lowest, highest = rows.aminmax(dim=0)
    # A model may rule tokens out with minus infinity.
    broken = bool(highest.isnan().any() or not highest.max().isfinite())
    spread = float((highest - lowest).nan_to_num(0).max())
    losses, ids = sample.losses(output), sample.inputs.get("input_ids")
    varied = ids is None or len(ids.unique()) > 1
    return {
        "described": sample.described,
        "notices": sample.notices,
        "untried": sample.untried,
        "loss": None if losses is None else float(losses.mean()),
        "chance": math.log(output.shape[-1]) if has_logits else None,
        "non_finite": seen.get("non_finite", "") if broken else None,
        "overflow": seen.get("overflow"),
        "constant": varied
        and len(rows) > 1
        and not broken
        and spread <= 1e-7 * float(highest.max().abs()),
    }


def search(side: Side, text: str, length: int) -> list[dict[str, Any]]:
    """The edits that change no shape and seem to help on a short text, scored on the whole."""
    candidates = list(_candidates(build.config_fields(side["config"])))
    as_it_is, *trials = losses_under(side, [{}, *candidates], text, min(length, _TRIAL_TOKENS))
    now = _mean(as_it_is)
    ranked = sorted((_mean(each), n) for n, each in enumerate(trials) if each)
    best = [candidates[n] for loss, n in ranked[:2] if loss < now]
    scores = losses_under(side, [{}, *best], text, length) if best else []
    return [{"edits": e, "losses": s} for e, s in zip([{}, *best], scores, strict=False)]


def _mean(losses: list[float] | None) -> float:
    mean = sum(losses) / len(losses) if losses else math.inf
    return math.inf if math.isnan(mean) else mean


def losses_under(
    side: Side, readings: list[dict[str, Any]], text: str, length: int
) -> list[list[float] | None]:
    """For each set of config edits the loss at each position, or None if it does not run so."""
    scores: list[list[float] | None] = []
    for edits in readings:
        try:
            model = load(side, edited(side["config"], edits))
            sample = sample_for(bare(model), side, text, length)
            losses = (
                None if sample.targets is None else sample.losses(forward(model, sample.inputs)[0])
            )
        except Unavailable:
            losses = None
        scores.append(None if losses is None else losses.tolist())
    return scores


def _candidates(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for field, value in fields.items():
        if "vision" in field or "audio" in field:
            continue
        if _ACTIVATION_FIELD.fullmatch(leaf(field)) and isinstance(value, str) and value in ACT2FN:
            family = "gelu" if "gelu" in value else value.replace("swish", "silu")
            yield from ({field: other} for other in _ACTIVATIONS if other != family)
        elif _HEAD_COUNT.fullmatch(leaf(field)) and type(value) is int and value > 0:
            section = field.removesuffix(leaf(field))
            own = {f: v for f, v in fields.items() if f == section + leaf(f) and type(v) is int}
            yield from _head_counts(field, own, section)


def _head_counts(field: str, fields: dict[str, int], section: str) -> Iterator[dict[str, Any]]:
    """Each other way to cut the same projections into heads."""
    width = next(
        (fields[f] for f in fields if leaf(f) in ("hidden_size", "n_embd", "dim", "d_model")), 0
    )
    size_field = f"{section}head_dim"
    size = fields.get(size_field) or width // fields[field]
    counts = {f: v for f, v in fields.items() if f == field or _KEY_VALUE_HEADS.fullmatch(leaf(f))}
    for other in _HEAD_SIZES:
        usual = other % 16 == 0 or size < 16
        if size and other != size and usual and all(n * size % other == 0 for n in counts.values()):
            edits = {name: n * size // other for name, n in counts.items()}
            yield edits | ({size_field: other} if size_field in fields else {})
