from __future__ import annotations

from ckptdiff.containers.recipes import Unread
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice

META = Rule(
    "tensor-without-values",
    "error",
    "A tensor was saved from the meta device: the file has its shape, and no values.",
    "It happens when a model is saved while parts of it are offloaded, or were never loaded. "
    "load_state_dict cannot copy from such a tensor.",
    "None. Save again with every weight in memory, or with save_pretrained, which fetches "
    "offloaded ones.",
    loses_values=True,
)
UNREAD = Rule(
    "tensor-unread",
    "warning",
    "A tensor is stored in a form that ckptdiff does not read.",
    "torch.save wrote it with a rebuild function that ckptdiff does not know, as for a nested "
    "tensor. It is probably sound; neither its shape nor its values were checked.",
    "None. repair writes no copy that would lack it. Save it as a plain tensor to have it checked.",
)


def check(case: Case) -> Effects:
    optimizer = case.training.optimizer.tensors if case.checks_optimizer else {}
    by_reason: dict[str, dict[str, Unread]] = {}
    for name, tensor in (*case.draft.tensors.items(), *optimizer.items()):
        if isinstance(tensor, Unread):
            by_reason.setdefault(tensor.reason, {})[name] = tensor
    for reason, tensors in by_reason.items():
        yield Known(unreadable=tensors.values())
        message = f"{brief(tensors)}: {reason}."
        if all(tensor.is_meta for tensor in tensors.values()):
            remedy = advice("save again with every weight in memory, none offloaded or on meta")
            yield META.found(message, remedy, tensors=tensors, blocks_repair=True)
            continue
        yield Skipped(f"the shape and values of {brief(tensors)}", reason)
        yield UNREAD.found(
            message,
            advice("save it as a plain tensor, to have it checked or rewritten"),
            tensors=tensors,
            settles=[*tensors, *case.model_names(tensors)],
            # Only a folder's files can be copied as they are.
            blocks_repair=not case.checkpoint.keeps_layout,
        )
