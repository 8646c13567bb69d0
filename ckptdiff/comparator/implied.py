"""A config as one side of a comparison: the shapes that it implies, and no values."""

from __future__ import annotations

from ckptdiff.comparator.pairing import Side
from ckptdiff.core.dtypes import FLOAT32
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.tensors import Tensor
from ckptdiff.judges import Environment, Unavailable
from ckptdiff.loaders.reference import Reference


def against_config(a: Side, reference: Reference, environment: Environment) -> tuple[Side, Side]:
    """Both sides, without what the loader neither needs nor minds, such as old attention masks."""
    model = environment.judge(reference.config)
    try:
        blueprint = model.blueprint
        load = model.predict({name: (t.dtype.name, t.shape) for name, t in a.tensors.items()})
    except Unavailable as reason:
        raise CkptdiffError(f"cannot derive shapes from {reference.name}: {reason}") from reason
    implied = {name: Tensor(FLOAT32, shape) for name, shape in blueprint.shapes.items()}
    for owner, *copies in blueprint.tied:
        implied |= dict.fromkeys(copies, implied[owner])
    ignored, excused = set(load.ignored), set(load.excused) - set(blueprint.tie_of)
    stored = {n: t for n, t in a.tensors.items() if load.model_name(n) not in ignored}
    needed = {name: tensor for name, tensor in implied.items() if name not in excused}
    config = {**reference.config, "tie_word_embeddings": bool(blueprint.tied)}
    return Side(stored, config), Side(needed, config)
