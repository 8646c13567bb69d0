"""Runs two models on one input, and measures where and how far they part."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from ckptdiff.backends import distances
from ckptdiff.backends.answers import Unavailable
from ckptdiff.backends.distances import Output
from ckptdiff.backends.outputs import FLOAT32_NOISE, ConfigEffect, RunRequest, SideBySide
from ckptdiff.backends.worker import build
from ckptdiff.backends.worker.leaves import layer_errors, probing
from ckptdiff.backends.worker.rounding_noise import rounding_noise
from ckptdiff.backends.worker.runner import bare, forward, load
from ckptdiff.backends.worker.samples import Sample, sample_for, tokenizer_of
from ckptdiff.backends.worker.traces import Event, first_difference, tracing
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import edited, flat_fields
from ckptdiff.core.findings import Skipped
from ckptdiff.core.results import TokenDifference
from ckptdiff.core.settings import is_harmless

_SHOWN_TOKENS = 8


def compare(side_a: RunRequest, side_b: RunRequest, rounded: dict[str, float]) -> SideBySide:
    """`rounded` has the tensors of A that B may hold rounded, each with the largest such error."""
    a, b = _loaded(side_a), _loaded(side_b)
    sample = sample_for(bare(a), side_a)
    trace: list[Event] = []
    with tracing(b, trace.append):
        output_b = forward(b, sample.inputs)
    effects, b_as_a = _config_effects(side_a, side_b, sample, trace)
    with probing(a, b_as_a or b) as leaves:
        output_a = forward(a, sample.inputs)
    starts = {event.module: place for place, event in reversed(list(enumerate(trace)))}
    has_new_head = output_a.has_logits and sample.targets is None
    found = SideBySide(
        sample.used,
        classes=[type(bare(model)).__name__ for model in (a, b)],
        shapes=[list(output.main.shape) for output in (output_a, output_b)],
        layers=layer_errors(list(leaves.values()), starts, has_new_head),
        loss_a=sample.loss(output_a.main),
        loss_b=sample.loss(output_b.main) if _same_task(a, b) else None,
        config_effects=effects,
    )
    if found.shapes[0][:-1] == found.shapes[1][:-1] and _same_task(a, b):
        kl = distances.divergences(output_a, output_b) if output_a.has_logits else None
        found.distance = distances.distance(output_a, output_b, kl)
        found.share_of_new_tokens = distances.share_of_new_tokens(output_a, output_b)
        if kl is not None:
            found.top1, found.tokens = _choices(output_a, output_b, kl, sample, bare(a))
        if rounded and not effects and found.distance.error > 10 * FLOAT32_NOISE:
            found.noise, found.noise_margin = rounding_noise(
                a, sample, output_a, leaves.values(), rounded, found.distance
            )
    del output_a, output_b
    if sample.processed:
        found.processor_gap = _processor_gap(sample, sample_for(bare(b), side_b))
    if sample.tokenizer and (encodings := _encodings(sample, side_b)):
        own = sample_for(bare(b), side_b)
        found.encodings, found.loss_b = encodings, own.loss(forward(b, own.inputs).main)
    return found


def _loaded(side: RunRequest) -> PreTrainedModel:
    try:
        return load(side)
    except Unavailable as reason:
        raise Unavailable(f"{side.name}: {reason}") from reason


def _same_task(a: PreTrainedModel, b: PreTrainedModel) -> bool:
    tasks = {type(bare(model)).__name__.partition("For")[2] for model in (a, b)}
    return len(tasks) == 1 and bare(a).can_generate() == bare(b).can_generate()


def _choices(
    a: Output, b: Output, divergences: torch.Tensor, sample: Sample, model: PreTrainedModel
) -> tuple[float, list[TokenDifference]]:
    """The share of equal top choices, and some positions: first those with another choice."""
    kl, tops = divergences.nan_to_num(0).tolist(), distances.top_choices(a, b)
    changed = {n for n, (ours, theirs) in enumerate(tops) if ours != theirs}
    ids = sample.inputs.get("input_ids", torch.empty(0)).flatten().tolist()
    labels = getattr(model.config, "id2label", None) or {}

    def context(n: int) -> str:
        if sample.tokenizer and len(ids) == len(tops):
            return str(sample.tokenizer.decode(ids[max(n - 5, 0) : n + 1]))
        return f"position {n}"

    def word(choice: int) -> str:
        if len(labels) == a.main.shape[-1]:
            return str(labels.get(choice, choice))
        if sample.tokenizer and a.main.dim() == 3:
            return str(sample.tokenizer.decode([choice]))
        return f"id {choice}"

    shown = changed | {n for n, each in enumerate(kl) if each > 1e-6 and sample.tokenizer}
    worst = sorted(shown, key=lambda n: (n not in changed, -kl[n]))[:_SHOWN_TOKENS]
    tokens = [TokenDifference(context(n), word(tops[n][0]), word(tops[n][1]), kl[n]) for n in worst]
    return 1 - len(changed) / len(tops), tokens


def _processor_gap(ours: Sample, theirs: Sample) -> float | None:
    gaps = (
        distances.relative_error(value, theirs.inputs[name])
        for name, value in ours.inputs.items()
        if theirs.processed and torch.is_tensor(value) and value.is_floating_point()
    )
    return max((gap for gap in gaps if gap > 10 * FLOAT32_NOISE), default=None)


def _encodings(sample: Sample, side_b: RunRequest) -> list[str] | None:
    """For each side, the first tokens on which the two disagree, as text and as ids."""
    tokenizers = sample.tokenizer, tokenizer_of(side_b)
    if tokenizers[1] is None or tokenizers[1] is tokenizers[0]:
        return None
    a, b = (each(side_b.text, verbose=False)["input_ids"] for each in tokenizers)
    if a == b:
        return None
    at = next(n for n in range(len(a) + 1) if a[n : n + 1] != b[n : n + 1])
    pieces = zip(tokenizers, (a[at : at + 3], b[at : at + 3]), strict=True)
    return [f"{tokenizer.decode(ids)!r} as {ids}" for tokenizer, ids in pieces]


def _config_effects(
    side_a: RunRequest, side_b: RunRequest, sample: Sample, trace: list[Event]
) -> tuple[list[ConfigEffect], PreTrainedModel | None]:
    """The fields for which A's value changes what B computes, and B with all of those."""
    config_a, config_b = (
        build.with_defaults(build.make_config(s.config)) for s in (side_a, side_b)
    )
    if config_a.get("model_type") != config_b.get("model_type"):
        return [], None
    ours, theirs = flat_fields(config_a, whole="rope"), flat_fields(config_b, whole="rope")
    wanted = {
        field: value
        for field, value in ours.items()
        if theirs.get(field, value) != value and not is_harmless(field, "forward pass")
    }

    def tried(edits: Config) -> list[int | None]:
        """Where B then parts from its own run; empty if its weights do not fit those values."""
        try:
            return [first_difference(load(side_b, edited(config_b, edits)), sample.inputs, trace)]
        except Unavailable:
            return []

    if not wanted or (together := tried(wanted)) == [None]:
        sample.used.untried += _without_effect(wanted)
        return [], None
    alone = {f: tried({f: value}) if len(wanted) > 1 else together for f, value in wanted.items()}
    groups = [({field: wanted[field]}, place) for field, found in alone.items() for place in found]
    # Such as the head counts and the head size, which fit the weights only together.
    if bound := {field: wanted[field] for field, found in alone.items() if not found}:
        groups += [(bound, place) for place in tried(bound)]
    effects = [
        ConfigEffect(trace[place].made_by, place, group, {field: theirs[field] for field in group})
        for group, place in groups
        if place is not None
    ]
    sample.used.untried += _without_effect(f for g, place in groups if place is None for f in g)
    edits = {field: value for effect in effects for field, value in effect.a.items()}
    return effects, load(side_b, edited(config_b, edits)) if edits else None


def _without_effect(fields: Iterable[str]) -> list[Skipped]:
    why = "it differs, and changed nothing on this sample; a longer or another input may show it"
    return [Skipped(field, why) for field in fields]
