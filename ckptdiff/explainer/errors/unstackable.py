from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.explainer.question import NUMBER, Question

UNBATCHED = Rule(
    "gradients-not-per-sample",
    "error",
    "Per-sample gradients do not stack, because a module's input has no batch dimension.",
    "Position ids are commonly made once and broadcast, so their table gets one gradient where the "
    "others get one for each sample. A forward pass on a scaled-down copy finds such modules, and "
    "tries whether passing the ids cures them.",
    "Pass the ids expanded to the batch, or freeze the module.",
)
UNPADDED = Rule(
    "batch-not-padded",
    "error",
    "A collator tried to stack samples of different lengths.",
    "The wording is the same as for per-sample gradients; the traceback tells them apart.",
    "Use a collator that pads.",
)

_WORDING = (
    rf"stack expects each tensor to be equal size, but got \[{NUMBER}[\d, ]{{0,60}}\] at entry "
    rf"{NUMBER} and \[{NUMBER}[\d, ]{{0,60}}\] at entry {NUMBER}"
)


def explain(question: Question) -> Iterator[Finding]:
    if not (match := question.last(_WORDING)):
        return
    first_size, first, size, entry = map(int, match.groups())
    question.observed.append(
        f"Entry {first} has size {first_size:,}, and entry {entry:,} has {size:,}."
    )
    per_sample = re.search("opacus|grad_sample|per_param_norms", question.sentence)
    if not per_sample and re.search("collate|dataloader", question.sentence):
        question.observed.append("The traceback goes through a collator.")
        yield UNPADDED.found(
            f"Samples of {first_size:,} and {size:,} items are in one batch, without padding.",
            advice(
                "use a collator that pads, such as DataCollatorWithPadding or "
                "DataCollatorForSeq2Seq"
            ),
        ).finding
        return

    blueprint, probe = question.model.blueprint, question.model.unbatched()
    if not probe.leading:
        question.observed.append(
            f"In a scaled-down copy of {blueprint.class_name}, every module's input has the batch "
            f"dimension."
        )
        return
    trained = [name for name in blueprint.parameters if name not in blueprint.frozen]
    # If the very first parameter is the odd one, the entry named is the first ordinary one.
    entries = {
        n: trained[n] for n in (entry, first) if n < len(trained) and trained[n] in probe.leading
    }
    if not (entries or per_sample or 1 in (size, first_size)):
        return
    for number, name in entries.items():
        question.observed.append(f"In the model's order, entry {number:,} is {name}.")
    if not entries:
        question.inferred.append(
            "Frozen layers or parameter groups have shifted the entry's number."
        )
    for name in entries.values() or list(probe.leading)[:1]:
        question.observed.append(
            f"In a scaled-down copy run on a batch of {probe.batch}, the input of its module has a "
            f"first dimension of {probe.leading[name]}."
            if entries
            else f"In a scaled-down copy, the input of {name} has no batch dimension."
        )
    batch, odd = (size, first_size) if first in entries or first_size == 1 else (first_size, size)
    question.inferred.append(
        f"The entries are per-sample gradients, and the batch size is {batch:,}."
    )
    cured = {name for names in probe.cured_by.values() for name in names}
    remedies = []
    for argument, names in probe.cured_by.items():
        question.observed.append(
            f"With {argument} given for each sample, {brief(names)} is batched."
        )
        remedies.append(
            f"pass {argument} expanded to the batch: torch.arange(length).expand(batch, length)"
        )
    if rest := [name for name in probe.leading if name not in cured and name in trained]:
        remedies.append(
            f"freeze {brief(rest)} with requires_grad_(False), and so leave it untrained"
        )
    yield UNBATCHED.found(
        f"The input of {brief(probe.leading)} has no batch dimension and is broadcast, so it has "
        f"{odd:,} per-sample gradient{'s' * (odd != 1)} where the others have {batch:,}.",
        advice("; and ".join(remedies)),
        tensors=probe.leading,
        entry=entry,
        cured_by=probe.cured_by,
        freeze=rest,
    ).finding
