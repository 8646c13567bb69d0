from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.libraries import kind_of
from ckptdiff.core.results import InspectResult, TensorInfo
from ckptdiff.several.parts import chosen, summed_up


def inspect(checkpoint: Checkpoint, part: str | None) -> InspectResult:
    """The tensors and files of a further model have its name and a slash before their own."""
    whole = _inspect(*chosen(checkpoint, part))
    if part or not checkpoint.members:
        return replace(whole, parts=checkpoint.every_part, part=part or whole.part)
    parts = {name: _inspect(each(), None, among=True) for name, each in checkpoint.members.items()}
    results = {"": whole} | {f"{name}/": result for name, result in parts.items()}
    by_dtype = sum((Counter(each.parameters_by_dtype) for each in results.values()), Counter())
    return replace(
        summed_up(whole, parts, None),
        parts=checkpoint.every_part,
        part=", ".join(parts if checkpoint.only_members else ["model", *parts]),
        files=[prefix + file for prefix, each in results.items() for file in each.files],
        parameters=sum(by_dtype.values()),
        bytes=sum(each.bytes for each in results.values()),
        parameters_by_dtype=dict(by_dtype.most_common()),
        tensors=[
            replace(tensor, name=prefix + tensor.name)
            for prefix, each in results.items()
            for tensor in each.tensors
        ],
    )


def _inspect(opened: Checkpoint, part: str | None, among: bool = False) -> InspectResult:
    read = opened.part(part)
    damage = read.damage
    if damage and not (read.tensors or among):
        raise CkptdiffError(damage[0].message)
    distinct = {tensor.identity(): tensor for tensor in read.tensors.values()}.values()
    by_dtype: Counter[str] = Counter()
    for tensor in distinct:
        by_dtype[tensor.stored_as] += tensor.numel
    model_type = opened.model_type or kind_of(opened.config)
    return InspectResult(
        ok=True,
        notices=[*opened.notices, *(f"damaged: {each.message}" for each in damage)],
        checkpoint=opened.location,
        layout=opened.format.name,
        parts=opened.parts,
        part=part or opened.parts[0],
        step=opened.step,
        model_type=model_type if isinstance(model_type, str) else None,
        files=[file.source.name for file in read.files],
        parameters=sum(by_dtype.values()),
        bytes=sum(tensor.stored_bytes for tensor in distinct),
        parameters_by_dtype=dict(by_dtype.most_common()),
        tensors=[
            TensorInfo(n, t.shape, t.stored_as, t.stored_bytes) for n, t in read.tensors.items()
        ],
    )
