from __future__ import annotations

from dataclasses import replace

from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.needs import A_CONFIG, KNOWN_FORMAT, needs
from ckptdiff.loaders.layouts.loose_files import weight_files
from ckptdiff.loaders.side_files import CONFIG
from ckptdiff.loaders.weight_sets import safe_weights

MISNAMED = Rule(
    "weights-misnamed",
    "error",
    "A model folder keeps its weights under a name that from_pretrained does not look for.",
    "The file was renamed, or saved by hand beside a config. For a PyTorch file, which a training "
    "loop of your own may well load, it is a warning.",
    "repair writes a model folder, if there is only one file that could be meant.",
)

_MOST_IN_A_PIECE = 8


@needs(A_CONFIG, KNOWN_FORMAT)
def check(case: Case) -> Effects:
    checkpoint, part = case.checkpoint, case.draft.source
    if not (checkpoint.picked and checkpoint.config and part.files) or case.is_adapter:
        return
    if CONFIG not in checkpoint.folder.files:
        return
    name = part.index_name or part.files[0].source.name
    if _is_a_piece(case):
        yield MISNAMED.found(
            f"{name} holds only a part of the model, {brief(part.tensors, 2)}: its trainer saves "
            "what it trained. from_pretrained finds no weights here, and nothing can resume.",
            advice("load those tensors onto the base model, as the training script does"),
            severity="warning",
        )
        return
    message = f"The weights are in {name}, so from_pretrained on the folder finds none."
    alone = weight_files(checkpoint.folder) == [name]
    yield MISNAMED.found(
        message,
        lossless(
            f"store them as {safe_weights(checkpoint.config)}", "the folder has no other weights"
        )
        if alone
        else advice("repair the file that you mean; that writes a model folder"),
        severity="error" if alone and part.files[0].container == "safetensors" else "warning",
        fixed=replace(case.draft) if alone else None,
        about_files=[name],
    )


def _is_a_piece(case: Case) -> bool:
    """A model with a vocabulary has a table with at least so many rows."""
    tokens, part = (case.checkpoint.config or {}).get("vocab_size"), case.draft.source
    sizes = (size for tensor in part.tensors.values() for size in tensor.shape)
    few = len(part.tensors) <= _MOST_IN_A_PIECE and not part.damage
    return few and type(tokens) is int and max(sizes, default=tokens) < tokens
