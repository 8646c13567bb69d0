"""A config as one side of a comparison: the shapes that it implies, and no values."""

from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.backends.answers import headers_of
from ckptdiff.convert import AS_STORED
from ckptdiff.core.dtypes import FLOAT32
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.tensors import Tensor
from ckptdiff.model import Model


def against_config(a: Model, reference: Model) -> tuple[Model, Model]:
    """Both sides, without what the loader neither needs nor minds, such as old attention masks."""
    model = reference.backend
    try:
        blueprint = model.blueprint
        load = model.load(headers_of(a.tensors))
    except Unavailable as reason:
        raise CkptdiffError(f"cannot derive shapes from {reference.name}: {reason}") from reason
    implied = {name: Tensor(FLOAT32, shape) for name, shape in blueprint.shapes.items()}
    for owner, *copies in blueprint.tied:
        implied |= dict.fromkeys(copies, implied[owner])
    ignored, excused = set(load.ignored), set(load.excused) - set(blueprint.tie_of)
    stored = {n: t for n, t in a.tensors.items() if load.model_name(n) not in ignored}
    needed = {name: tensor for name, tensor in implied.items() if name not in excused}
    config = {**reference.config, "tie_word_embeddings": bool(blueprint.tied)}
    ours, theirs = (
        Model(name, a.environment, config, given=tensors, converter=AS_STORED)
        for name, tensors in ((a.name, stored), (reference.name, needed))
    )
    return ours, theirs
