"""What the API takes for a checkpoint or for a model: a path, or a live object."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Protocol

from ckptdiff.checkpoint import Checkpoint
from ckptdiff.errors import CkptdiffError
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.reference import Reference, open_reference


class _Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


class _ConfigObject(Protocol):
    def to_json_string(self) -> str: ...


Where = str | os.PathLike[str]
Weights = Where | _Module | Mapping[str, Any]
Model = Where | _Module | _ConfigObject


def open_weights(weights: Weights) -> Checkpoint:
    if isinstance(weights, (str, os.PathLike)):
        return open_checkpoint(weights)
    from ckptdiff.expected.live.objects import open_object

    return open_object(weights)


def open_model(against: Model | None) -> Reference | None:
    if against is None or isinstance(against, (str, os.PathLike)):
        return None if against is None else open_reference(against)
    from ckptdiff.expected.live.objects import config_of

    if (config := config_of(against)) is None:
        raise CkptdiffError(
            f"against takes a path, a transformers model or its config, not a "
            f"{type(against).__name__}"
        )
    return Reference(f"<{type(against).__name__}>", config, None)
