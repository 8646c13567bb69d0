from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.backends import Unavailable
from ckptdiff.backends.answers import Usage
from ckptdiff.core.config_edits import leaf
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import brief, indices, listing, ranges, unwrapped
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.explainer.question import Question

UNUSED = Rule(
    "ddp-unused-parameter",
    "error",
    "DDP stopped because a parameter got no gradient.",
    "DDP numbers the trainable parameters in the model's order. Forward and backward passes on a "
    "scaled-down copy then tell a parameter that is never used from one that short inputs leave "
    "out.",
    "Freeze the first kind. For the second, drop or pad the short samples: "
    "`find_unused_parameters` hides the fault, and costs time in every step.",
)

_FAILURE = r"Expected to have finished reduction|did not receive grad"
_INDICES = r"indices which did not receive grad for rank \d+:((?: ?\d{1,9}(?![\d/%.:-]))+)"
_NAMES = r"Parameters which did not receive grad for rank \d+: ((?:[\w.]{1,400}, )*[\w.]{1,400})"
_OR_FLAG = "find_unused_parameters=True also runs, but hides it and costs time"


def explain(question: Question) -> Iterator[Finding]:
    if not question.last(_FAILURE):
        return
    usage = None
    _ = question.model.blueprint
    try:
        usage = question.model.usage()
    except Unavailable as reason:
        question.skip("the probe", str(reason))
    suspects = [*usage.never, *usage.from_length] if usage else []
    names = _named(question, suspects)
    if usage is None:
        if names:
            yield UNUSED.found(
                f"{brief(names)} got no gradient.",
                advice(f"freeze it if the loss never uses it; {_OR_FLAG}"),
                tensors=names,
            ).finding
        return
    question.observed.append(
        f"A scaled-down copy of {question.model.blueprint.class_name} ran forward and backward on "
        f"lengths from {min(usage.lengths)} to {max(usage.lengths):,}."
    )
    if not set(names) & set(suspects):
        if names:
            question.observed.append(f"There, {brief(names)} always got a gradient.")
        # Names, unlike numbers, do not shift.
        if suspects and not (question.last(_NAMES) or _dropped_layers(question, names)):
            question.inferred.append(
                "The text does not point to the parameters below, but the probe does. Frozen "
                "layers and adapters shift DDP's numbers."
            )
            names = suspects
    yield from _causes(question, usage, names)


def _named(question: Question, suspects: list[str]) -> list[str]:
    blueprint = question.model.blueprint
    if match := question.last(_NAMES):
        names = [unwrapped(name) for name in match[1].split(", ")]
        question.observed.append(f"DDP names {brief(names)}.")
        return names
    listed = re.findall(
        _INDICES, "\n".join(" ".join(x.split()) for x in question.text.splitlines())
    )
    numbers = sorted({int(word) for words in listed for word in words.split()})
    if not numbers:
        return []
    # Whether fixed tables are frozen depends on the release, and on how the model was made.
    orders = [
        [name for name in blueprint.parameters if name not in blueprint.frozen],
        blueprint.parameters,
    ]
    possibilities = [[order[n] for n in numbers] for order in orders if numbers[-1] < len(order)]
    if not possibilities:
        question.observed.append(
            f"DDP lists parameter {numbers[-1]:,}, but {blueprint.class_name} has only "
            f"{len(blueprint.parameters):,}; if the class is another, name it with --class."
        )
        return []
    names = max(possibilities, key=lambda each: len(set(each) & set(suspects)))
    question.observed.append(
        f"DDP lists parameter {ranges(numbers)}; in the model's order that is {brief(names)}."
    )
    question.inferred.append("The numbers are read as if you froze nothing and added no adapter.")
    return names


def _dropped_layers(question: Question, names: list[str]) -> list[str]:
    fields = question.model.blueprint.fields
    drops = [field for field, value in fields.items() if "layerdrop" in field and value]
    return drops if names and all(map(indices, names)) else []


def _causes(question: Question, usage: Usage, names: list[str]) -> Iterator[Finding]:
    if never := [name for name in names if name in usage.never]:
        question.observed.append(f"{brief(never)} got no gradient at any length.")
        without = (
            f" in a batch without {listing(usage.inputs_left_out)}" if usage.inputs_left_out else ""
        )
        always = ", or give every batch that input" if usage.inputs_left_out else ""
        yield UNUSED.found(
            f"Never used{without}, as nothing leads from there to the model's output: "
            f"{brief(never)}.",
            advice(
                "unless your own loss uses it, freeze it with requires_grad_(False) before DDP "
                f"wraps the model{always}; {_OR_FLAG}"
            ),
            tensors=never,
            used="never",
        ).finding
    for length in sorted({usage.from_length[name] for name in names if name in usage.from_length}):
        yield _short_input(
            question, length, [n for n in names if usage.from_length.get(n) == length]
        )
    if rest := [name for name in names if name not in (*usage.never, *usage.from_length)]:
        yield _by_chance(question, rest)


def _short_input(question: Question, length: int, names: list[str]) -> Finding:
    fields = question.model.blueprint.fields
    sized = [
        f
        for f, v in fields.items()
        if type(v) is int
        and v == length
        and re.search("block|window|chunk|radius|stride|pool|len", leaf(f))
    ]
    which = f" ({sized[0]})" if len(sized) == 1 else ""
    question.observed.append(
        f"{brief(names)} got no gradient at {length - 1:,} tokens or fewer, and one at {length:,}."
    )
    question.inferred.append(
        f"That step's batch most likely held only samples of fewer than {length:,} tokens, such "
        "as a nearly empty document. On one GPU nothing waits for the gradient."
    )
    return UNUSED.found(
        f"{brief(names)} is unused below {length:,} tokens{which}.",
        advice(
            f"drop or pad such samples, which ckptdiff verify MODEL --data FILE lists; {_OR_FLAG}"
        ),
        tensors=names,
        used="from_length",
        shortest=length,
        field=sized[0] if which else None,
    ).finding


def _by_chance(question: Question, names: list[str]) -> Finding:
    remedy = "look for a branch in your own forward or loss; find_unused_parameters=True allows one"
    cause = "though the model itself always uses it"
    if drops := _dropped_layers(question, names):
        cause, remedy = f"as {listing(drops)} skips layers at random", f"set {listing(drops)} to 0"
    elif all("expert" in name for name in names):
        cause, remedy = "as no token was routed to it", "set find_unused_parameters=True"
    question.inferred.append(
        f"{brief(names)} was left out by chance or by your code, not by the input's length."
    )
    return UNUSED.found(
        f"{brief(names)} got no gradient, {cause}.", advice(remedy), tensors=names, used="always"
    ).finding
