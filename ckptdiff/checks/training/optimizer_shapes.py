from __future__ import annotations

from collections import Counter

from ckptdiff.core.checkpoint import is_optimizer
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.damage import FILE_MISSING
from ckptdiff.diagnosis.optimizers import parameter_shape
from ckptdiff.loaders.members import is_sentence_model

MISMATCH = Rule(
    "optimizer-mismatch",
    "error",
    "The optimizer has state for parameters that the weights do not have, by shape or by number.",
    "The weights were resized or replaced after the save. Trainer may resume with moments of the "
    "wrong size and say nothing. For Accelerate, whose optimizers may also train tensors that are "
    "not in a model, it is a warning.",
    "None. Use the weights alone, with a fresh optimizer.",
)


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    models = [name for name in checkpoint.parts if not is_optimizer(name)]
    plain = (
        checkpoint.keeps_layout and models == [case.part_name] and "optimizer" in checkpoint.parts
    )
    # Where weights are absent or misshapen, that finding is the cause of this one.
    if (
        not plain
        or case.incomplete
        or (case.has_model and (case.view.load.missing or case.view.load.mismatched))
    ):
        return
    members = [member().part() for member in checkpoint.members.values()]
    was_checked = (case.has_model or case.is_adapter) and case.draft.tensors
    if not (was_checked or checkpoint.only_members) or case.quantization:
        return
    lacks_a_module = is_sentence_model(checkpoint.folder) and case.has_found(FILE_MISSING)
    if lacks_a_module or any(part.damage for part in members):
        return
    state = case.draft.optimizers.get("optimizer") or checkpoint.part("optimizer").state or {}
    shapes = Counter(tensor.shape for tensor in case.draft.tensors.values())
    if case.has_model:  # some tables are trained but not stored
        shapes |= Counter(map(tuple, (case.blueprint.shapes | case.view.found).values()))
    shapes += Counter(tensor.shape for part in members for tensor in part.tensors.values())
    entries = state.get("state", {}).values()
    known = ("exp_avg", "exp_avg_sq", "exp_avg_sq_row", "row_var", "momentum_buffer")
    # Low-rank and flattened optimizers keep moments in shapes of their own.
    usual = [
        s
        for s in entries
        if isinstance(s, dict) and any(k in s for k in known) and "projector" not in s
    ]
    found = Counter(shape for slots in usual if (shape := parameter_shape(slots)))
    strays = found - shapes
    if strays and case.is_adapter and "prompt_embeddings" in case.draft.tensors:
        yield MISMATCH.found(
            "PEFT saves the prompt, and not the encoder that was trained to make it. The adapter "
            "is whole, but a resume goes on with a fresh encoder.",
            severity="warning",
            about_files=[file.source.name for file in checkpoint.part("optimizer").files],
        )
    elif strays and any(len(shape) > 1 for shape in found):
        yield MISMATCH.found(
            f"The optimizer has state for {count(sum(strays.values()), 'parameter')} of shape "
            f"{listing([str(list(shape)) for shape in strays])}, which the weights do not have. A "
            "resume fails, or goes on with the wrong moments.",
            advice("load the weights with from_pretrained, and train on with a fresh optimizer"),
            severity="error" if checkpoint.format.resumed_by == "trainer" else "warning",
            about_files=[file.source.name for file in checkpoint.part("optimizer").files],
            shapes=list(strays),
        )
