from __future__ import annotations

from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.shared_rules import PARTIAL
from ckptdiff.lineage.finder import other_saves

REFUSED = Rule(
    "resume-refused",
    "warning",
    "A strict resume, such as Accelerate's, fails on a checkpoint that from_pretrained would load.",
    "It loads strictly. Another release of transformers stored tables and buffers that the "
    "installed one computes, or spelled names differently. That release still resumes from it. "
    "It also needs both names of a tied weight in a .bin file, and the scheduler's file.",
    "None; the finding says how to resume all the same.",
)


def check(case: Case) -> Effects:
    if case.training.writer == "accelerate" and case.part_name == "model":
        yield from _no_scheduler(case)
    yield from _names(case)
    yield from _ties(case)


def _no_scheduler(case: Case) -> Effects:
    files = case.checkpoint.folder.files
    if any(name.startswith(("scheduler", "custom_checkpoint")) for name in files):
        return
    # A scheduler leaves that field in the optimizer. DeepSpeed keeps its own in its own files.
    scheduled = case.checks_optimizer and any("initial_lr" in g for g in case.training.groups)
    if not scheduled or case.checkpoint.format.has_engine:
        return
    others = other_saves(case.checkpoint.folder)
    if others and not any(name.startswith("scheduler") for f in others for name in f.files):
        yield PARTIAL.found(
            "The optimizer ran under a scheduler, but no checkpoint of the run has a "
            "scheduler.bin: Accelerate was never told of it. A resume starts the schedule over.",
            advice(
                "give the scheduler to accelerator.prepare or register_for_checkpointing from now "
                "on; to resume from here, step a new one up to the saved step after load_state"
            ),
            about_files=["scheduler.bin"],
        )
    else:
        yield REFUSED.found(
            "The optimizer ran under a scheduler, but there is no scheduler.bin. If the scheduler "
            "is prepared, accelerator.load_state raises; if not, the schedule starts over.",
            advice(
                "fetch that file if it was saved. If not, step a new scheduler up to the saved "
                "step, and prepare or register it from now on"
            ),
            about_files=["scheduler.bin"],
        )


def _ties(case: Case) -> Effects:
    """safetensors' own loader knows of ties; torch's does not."""
    checkpoint = case.checkpoint
    own_loop = not checkpoint.owns_folder and "optimizer" in checkpoint.parts
    strict = own_loop or checkpoint.format.resumed_by == "accelerate"
    pickled = any(file.container == "torch" for file in case.draft.source.files)
    if not (strict and pickled and case.part_name == "model" and case.has_model) or case.missing:
        return
    omitted = [name for name in case.blueprint.tie_of if name not in case.view.found]
    if omitted and not case.stored_as_base_model:
        yield REFUSED.found(
            f"{brief(omitted, 2)} is not stored, so a resume with load_state_dict raises. "
            "from_pretrained ties it, and is not affected.",
            advice("resume with strict=False, if the model ties it too"),
            tensors=omitted,
            about_files=["random_states_0.pkl"],
        )


def _names(case: Case) -> Effects:
    if (
        case.checkpoint.format.resumed_by != "accelerate"
        or case.part_name != "model"
        or not case.has_model
    ):
        return
    view, shapes = case.view, case.blueprint.shapes
    if case.stored_as_base_model:
        return  # which class the script builds is not known
    # Any other stranger may belong to a wrapper of the user's own.
    known = {*view.load.ignored, *case.blueprint.unsaved, *shapes}
    refused = [
        name
        for name in view.tensors
        if name not in shapes and name not in view.unpacked.pieces
        if view.load.model_name(name) in known
    ]
    if refused:
        yield REFUSED.found(
            f"On {view.backend.library} the model has no {brief(refused, 2)}, so "
            "accelerator.load_state raises. from_pretrained is not affected.",
            advice(
                "resume with the release that wrote it, or load the weights with from_pretrained "
                "and call load_state(..., strict=False)"
            ),
            tensors=refused,
            about_files=["random_states_0.pkl"],
        )
