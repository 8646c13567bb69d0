"""A case as a model that can be run, and what a difference in loss proves."""

from __future__ import annotations

import math
import statistics
from contextlib import suppress
from dataclasses import replace

from ckptdiff.adapters.whole import applied
from ckptdiff.backends import Unavailable
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.model import Model

# On plain English healthy models score 1 to 4 nats, and broken ones above 8.
_HEALTHY_LOSS, _HEALTHY_SHARE_OF_CHANCE = 6.0, 0.6
_LEAST_GAIN, _LEAST_Z = 0.05, 4.0


def runnable(case: Case, draft: Draft | None = None) -> Model:
    """Raises Unavailable if there is no whole model."""
    draft = draft or case.draft
    if draft.source.damage or any(t in case.known.unreadable for t in draft.tensors.values()):
        raise Unavailable("some of its weights cannot be read")
    draft.source.fetch()
    if case.is_adapter:
        return applied(case.adapter_of(draft))
    others = [each for each in (case.reference, case.options.source) if each]
    model = replace(case.model_of(draft), lenders=tuple(each.folder for each in others))
    if not model.converter.needs_example:
        backend = case.view_of(draft).model
        return replace(model, config=backend.config, class_name=backend.class_name)
    if not (others and (others[-1].given or others[-1].weights(values=False))):
        kind = case.checkpoint.format.label
        raise Unavailable(f"a {kind} needs the model that it came from; give that with --source")
    return model.standard(others[-1])


def mean_loss(case: Case, draft: Draft | None = None) -> float | None:
    """None without --run, for a model that has no loss, and for one that does not load."""
    runner = case.options.runner
    with suppress(Unavailable):
        if runner and (losses := runner.losses_under(runnable(case, draft), [{}])[0].losses):
            return statistics.fmean(losses)
    return None


def healthy_loss(case: Case) -> float:
    tokens = max([2, *case.blueprint.vocabulary_fields.values()])
    return min(_HEALTHY_LOSS, _HEALTHY_SHARE_OF_CHANCE * math.log(tokens))


def clearly_better(case: Case, losses: list[float] | None, rival: list[float] | None) -> bool:
    """By a paired test over the positions, and only if the model then works."""
    if not (losses and rival and len(losses) == len(rival) > 2) or not math.isfinite(sum(losses)):
        return False
    if statistics.fmean(losses) > healthy_loss(case) or not math.isfinite(sum(rival)):
        return statistics.fmean(losses) <= healthy_loss(case)
    gains = [theirs - ours for ours, theirs in zip(losses, rival, strict=True)]
    error = statistics.stdev(gains) / math.sqrt(len(gains))
    return statistics.fmean(gains) >= max(_LEAST_GAIN, _LEAST_Z * error)
