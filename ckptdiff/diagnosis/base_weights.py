"""MODEL's own weights, and the frozen ones that were saved around an adapter."""

from __future__ import annotations

from ckptdiff.core.checkpoint import Part
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis.adapter import base_of
from ckptdiff.diagnosis.case import Case
from ckptdiff.judges import Unavailable
from ckptdiff.loaders.adapters import frozen_of
from ckptdiff.loaders.partitions import find_partitions
from ckptdiff.loaders.reference import Reference
from ckptdiff.loaders.shards import INDEX
from ckptdiff.loaders.weight_sets import read_weight_set, weight_sets


def weights_of(model: Reference, values: bool) -> Part | None:
    """None if it has no sound weights, or if their values are wanted and would be a download."""
    folder = model.folder
    if not (folder and (sets := weight_sets(folder, None))):
        return None
    stem, _, ending = sets[0].removesuffix(INDEX).rpartition(".")
    files = (s for n, s in folder.files.items() if n.startswith(stem) and n.endswith(ending))
    if values and not all(source.at_hand for source in files):
        return None
    part = read_weight_set(folder, sets[0])
    return None if part.damage else part


def frozen_weights(case: Case) -> dict[str, Tensor]:
    """By the base model's names. Empty also where the save itself says what was trained."""
    checkpoint = case.checkpoint
    if not case.is_adapter or case.draft.source.damage or case.draft.source.trained:
        return {}
    if "base" in checkpoint.parts:
        return checkpoint.part("base").tensors
    partitions = find_partitions(checkpoint.folder) if "partitions" in checkpoint.parts else None
    whole = partitions.openers["model"]() if partitions else Part()
    return {} if whole.trained or whole.damage else frozen_of(whole)


def original_weights(case: Case) -> Part | None:
    try:
        return None if case.options.shapes_only else weights_of(base_of(case), values=True)
    except Unavailable:
        return None


def frozen_caveat(case: Case) -> str | None:
    """For a fix that takes the adapter out of a whole model."""
    if frozen_weights(case) and original_weights(case) is None:
        return (
            "if weights outside the adapter were trained too, such as norms or a head, they stay "
            "behind; a local base model as --against would show it"
        )
    return None
