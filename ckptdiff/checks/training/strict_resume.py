from __future__ import annotations

from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice

REFUSED = Rule(
    "resume-refused",
    "warning",
    "Accelerate's load_state refuses names that from_pretrained would pass over or translate.",
    "It loads strictly. Another release of transformers stored tables and buffers that the "
    "installed one computes, or spelled names otherwise. That release still resumes from it.",
    "None: without those tensors, the release that wrote them would refuse it.",
)


def check(case: Case) -> Effects:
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
            f"On {view.judge.library} the model has no "
            f"{brief(refused, 2)}, so accelerator.load_state raises. from_pretrained does not "
            "mind.",
            advice(
                "resume with the release that wrote it, or load the weights with from_pretrained "
                "and call load_state(..., strict=False)"
            ),
            tensors=refused,
            about_files=["random_states_0.pkl"],
        )
