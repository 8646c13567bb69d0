from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.explainer.question import Question

EXHAUSTED = Rule(
    "batch-size-exhausted",
    "error",
    "`auto_find_batch_size` ran out of memory at every batch size.",
    "Each out-of-memory error restarts training with a smaller batch. It reaches zero if one "
    "sample alone does not fit, or if memory stays taken from one attempt to the next.",
    "`timeline` shows where the restarts were, and `verify --data` lists the longest samples.",
)


def explain(question: Question) -> Iterator[Finding]:
    if not question.last("No executable batch size found"):
        return
    question.observed.append("The search for a batch size reached zero.")
    question.inferred += [
        "If some steps ran first, a very long sample is the likely cause. If none did, the model "
        "and its optimizer do not fit at all.",
        "Each restart set the step and the epoch back and overwrote earlier checkpoints, but kept "
        "the weights and the optimizer.",
    ]
    yield EXHAUSTED.found(
        "auto_find_batch_size ran out of memory at every batch size, down to a single sample.",
        advice(
            "ckptdiff timeline RUN shows the restarts; ckptdiff verify MODEL --data FILE lists the "
            "longest samples, to drop or cut"
        ),
    ).finding
