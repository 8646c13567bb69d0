"""What the API takes for a checkpoint or for a model: a path, or a live object."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from ckptdiff.checkpoint import Checkpoint
from ckptdiff.errors import CkptdiffError, DamagedFile
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.reference import Reference, open_reference
from ckptdiff.results import Result
from ckptdiff.storage import watching_cache

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound=Result)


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


def naming_stand_ins(command: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The result, or the error, says for which inputs the hub cache stood in for the hub."""

    @wraps(command)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with watching_cache() as cache:
            try:
                result = command(*args, **kwargs)
            except CkptdiffError as error:
                if cache.notices and not isinstance(error, DamagedFile):
                    error.args = ("; ".join([str(error), *cache.notices]),)
                raise
        return replace(result, notices=[*result.notices, *cache.notices])

    return run
