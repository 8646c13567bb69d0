"""Whether training goes on from where the save left it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import advice
from ckptdiff.history.resumes import NOT_RESTORED
from ckptdiff.loaders.records import Record
from ckptdiff.watching.events import Event, shown
from ckptdiff.watching.of_loads import Load
from ckptdiff.watching.rules import INCOMPLETE, STALE_OPTIMIZER, STATE_LOST, UNSAVED_STATE

_A_CAST = 0.02
_MAKE_IT_LATER = "make the optimizer after this load, and after any change to the model's layers"
_UNFREEZE = (
    "they were all frozen when the optimizer was made, as PeftModel.from_pretrained leaves an "
    "adapter; give that is_trainable=True"
)


def at_first_step(load: Load, step: Event, record: Record | None) -> Iterator[Finding]:
    if step.get("is_frozen"):
        yield STALE_OPTIMIZER.found(
            f"The optimizer that steps at {step['where']} has nothing to train: every parameter of "
            f"the model from {load.source} is frozen.",
            advice(_UNFREEZE),
        ).finding
        return
    if step.get("left_out"):
        yield STALE_OPTIMIZER.found(
            f"The optimizer that steps at {step['where']} does not hold {step['left_out']:,} of "
            f"the {step['parameters']:,} parameters of the model from {load.source}. They get "
            "gradients, and never change.",
            advice(_UNFREEZE if step["is_empty"] else _MAKE_IT_LATER),
        ).finding
        return
    if not step["is_restored"]:
        if step["is_whole"] and step["optimizer_saved"]:
            yield optimizer_afresh(load)
        return
    if step["schedule_lost"]:
        yield STATE_LOST.found(
            f"The optimizer was restored with {load.source}, but its scheduler was not: the "
            "learning rate is back at its start.",
            advice("make the scheduler before the optimizer is loaded, and save and load it too"),
        ).finding
    if name := step["scheduler_astray"]:
        yield STALE_OPTIMIZER.found(
            f"{name} came out of {load.source} with a copy of the optimizer, and sets the rate of "
            "that. The optimizer that trains no longer follows it.",
            advice("after this load, set that scheduler's .optimizer to the one that trains"),
        ).finding
    if name := step["average_lost"]:
        yield STATE_LOST.found(
            f"{load.source} holds an average of the weights, but at the first step `{name}` does "
            "not have its values: the average starts again.",
            advice(f"after this load, restore {name} from the checkpoint too"),
        ).finding
    for name, before in record.counters.items() if record else ():
        if before > 1 and step["counters"].get(name, before) <= 1 < before:
            yield UNSAVED_STATE.found(
                f"{_attribute(name)} was {before:,} when {load.source} was saved, and is "
                f"{step['counters'][name]} at the first step after the resume. It is a plain int, "
                "which state_dict leaves out, so whatever goes by it starts again.",
                advice(_register(name, "torch.tensor(0)")),
                tensors=[name.partition(":")[2]],
            ).finding


def counting_anew(load: Load, first: Event, second: Event) -> Iterator[Finding]:
    """Without a record, only an average's counter is known to belong to the whole run."""
    for name, value in first["averages"].items():
        if 0 <= value <= 1 and second["averages"].get(name) == value + 1:
            yield UNSAVED_STATE.found(
                f"{_attribute(name)} counts from {value} again after the resume from "
                f"{load.source}. It is a plain int, which state_dict leaves out, so any warm-up of "
                "the average starts again, and wipes out what it held.",
                advice(_register(name, "torch.tensor(0)")),
                tensors=[name.partition(":")[2]],
            ).finding


def optimizer_afresh(load: Load) -> Finding:
    step = "call optimizer.load_state_dict after this load, once the optimizer is made"
    if load.event["call"] == "from_pretrained":
        step = "resume with trainer.train(resume_from_checkpoint=...)"
    return STATE_LOST.found(
        f"Training goes on from the weights in {load.source}, but not from the optimizer that was "
        "saved with them: its moments start again from zero.",
        advice(f"{step}; if this is a new fine-tune, nothing needs to be done"),
    ).finding


def rebuilt_otherwise(load: Load, record: Record | None) -> Iterator[Finding]:
    now = (load.use or {}).get("tensors") or {}
    for name, (size, total, signed) in record.tensors.items() if record else ():
        ours = now.get(name)
        if (
            ours
            and ours[0] == size
            and math.dist(ours[1:], (total, signed)) > _A_CAST * max(total, ours[1])
        ):
            yield UNSAVED_STATE.found(
                f"{_attribute(name)} has other values than when {load.source} was saved. It is a "
                "plain tensor, which state_dict leaves out, so the model computes something else.",
                advice(_register(name, "...")),
                tensors=[name.partition(":")[2]],
            ).finding


def _attribute(name: str) -> str:
    owner, _, path = name.partition(":")
    return f"{owner}.{path.rpartition('.')[2]}"


def _register(name: str, value: str) -> str:
    owner, _, attribute = _attribute(name).rpartition(".")
    return f"in {owner}, use self.register_buffer({attribute!r}, {value}), or save it by hand"


def never_loaded(file: Event) -> Finding:
    return INCOMPLETE.found(
        f"{shown(file['path'])} is read and would fit, but training starts without it.",
        advice("give its weights to model.load_state_dict with strict=True, and filter no key out"),
        where=file["where"],
    ).finding


def took_nothing(event: Event) -> Finding:
    return NOT_RESTORED.found(
        f"accelerator.load_state restored nothing from {shown(event['path'])}, as no model was "
        "prepared yet. Training starts again from the base, while the step count goes on.",
        advice("move this line below accelerator.prepare"),
    ).finding
