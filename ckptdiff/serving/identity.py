"""Whether the server computes what the model does, or what its base does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ckptdiff.backends import Unavailable
from ckptdiff.backends.endpoint import Served
from ckptdiff.backends.outputs import Scores
from ckptdiff.comparison.served import agreement, error_of, share_of_training
from ckptdiff.core.findings import Finding, Skipped
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.model import Model

OTHER_MODEL = Rule(
    "server-model-differs",
    "error",
    "With `--server`: the server's logprobs are not this model's.",
    "Its own tokens are scored locally, and the gap is far beyond what its precision explains. It "
    "serves other weights, or reads a setting differently, such as the rope base.",
    "Verify the file that the server loads, with this model as `--source`.",
)
SERVES_BASE = Rule(
    "server-serves-base",
    "error",
    "With `--server`: the server computes what the base does, without the training.",
    "The request names the base and not the adapter, the adapter's keys match nothing, or the base "
    "was exported. This shows through quantization, as rounding errors have no direction.",
    "Ask for the adapter's name with `--server-model`, or serve the merged model.",
)
Score = Callable[[Model], list[Scores]]


@dataclass(frozen=True)
class Identity:
    same: bool | None
    summary: str
    kl: float | None = None
    remark: Finding | Skipped | None = None


def identify(
    served: Served, model: Model, base: Model | None, scores: list[Scores], score: Score
) -> Identity:
    if (measured := agreement(model, scores, score, error_of(served.bits))) is None:
        return Identity(None, "undecided: it gives no logprobs, or too few")
    explains = f"rounding to {served.precision or '16 bits'} gives about {measured.explained:.2g}"
    figures = f"KL {measured.kl:.2g} over {measured.places} tokens, where {explains}"
    kl = measured.kl
    skipped, (share, error) = None, (1.0, 0.0)
    if base:
        try:
            share, error = share_of_training(scores, score(base))
        except Unavailable as reason:
            skipped = Skipped(f"whether it serves {base.name}", str(reason), failed=True)
            base = None
    if base and share + 3 * error < 0.5 and abs(share) < 0.25 + 3 * error:
        found = SERVES_BASE.found(
            f"Asked for {served.model}, the server computes what {base.name} does: its logprobs "
            f"have {max(share, 0):.0%} of the change that training made.",
            advice("give the adapter's name as --server-model, or serve the merged model"),
            share=share,
        )
        return Identity(False, f"it serves the base, {base.name}", kl, found.finding)
    if measured.same is False:
        found = OTHER_MODEL.found(
            f"The server does not compute what {model.name} computes: {figures}.",
            advice(
                "verify the file that it loads with this model as --source, and check its "
                "options for rope, the context and a quantized KV cache"
            ),
            kl=kl,
        )
        return Identity(False, "it is not this model", kl, found.finding)
    has_training = share - 3 * error > 0.5
    if base and measured.same and not has_training:
        why = f"these prompts do not tell it from {base.name}; give some from your task with --text"
        return Identity(None, f"undecided: {why}", kl)
    summary = f"it is this model: {figures}" if measured.same else f"undecided: {figures}"
    if not (measured.same or served.bits):
        summary += ", and it does not say whether it is quantized"
    if base and has_training:
        summary += f". It has the training, and is not {base.name}"
    return Identity(measured.same, summary, kl, skipped)
