"""What the API takes for a checkpoint or for a model: a path, or a live object."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec, Protocol, TypeVar

from ckptdiff.backends import Backend, Environment
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError, DamagedFile, NotACheckpoint
from ckptdiff.core.findings import Finding
from ckptdiff.core.results import Result
from ckptdiff.core.secrets import mask_error, without_secrets
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.adapters import is_adapter
from ckptdiff.loaders.against_weights import names_weights, pretrained_folder, state_dict_in
from ckptdiff.loaders.runs import numbered_folders
from ckptdiff.model import Model, open_reference
from ckptdiff.storage import locate, watching_cache

if TYPE_CHECKING:
    from ckptdiff.comparison.live_modules import LiveModules
    from ckptdiff.diagnosis import Options
    from ckptdiff.model.runner import Runner

_MOST_CHARACTERS = 1 << 15  # far more than the tokens that are run

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound=Result)


class _Module(Protocol):
    def state_dict(self) -> Mapping[str, object]: ...


class _ConfigObject(Protocol):
    def to_json_string(self) -> str: ...


Where = str | os.PathLike[str]
Weights = Where | _Module | Mapping[str, object]
Against = Where | _Module | _ConfigObject | Mapping[str, object]


def open_weights(weights: Weights) -> Checkpoint:
    if isinstance(weights, (str, os.PathLike)):
        return open_checkpoint(weights)
    from ckptdiff.loaders.live import open_object

    return open_object(weights)


def open_one_model(weights: Weights) -> Checkpoint:
    """A folder of a whole project is answered with its models."""
    try:
        return open_weights(weights)
    except NotACheckpoint as error:
        if not (isinstance(weights, (str, os.PathLike)) and os.path.isdir(weights)):
            raise
        from ckptdiff.tracing.for_verify import pointing_to_trace

        raise pointing_to_trace(error, locate(weights)) from None


def merged_step(
    checkpoint: Checkpoint,
    adapter: Weights,
    source: Weights | None,
    against: Model | None,
    options: Options,
) -> tuple[Weights, list[Finding]]:
    """Of a run that is given as --adapter, the checkpoint that was merged."""
    if not isinstance(adapter, (str, os.PathLike)) or options.shapes_only:
        return adapter, []
    run = locate(adapter)
    if run.file or not numbered_folders(run.folder):
        return adapter, []
    from ckptdiff.tracing.for_verify import merged_checkpoint

    if isinstance(source, (str, os.PathLike)):
        against = open_reference(source, options.environment)
    return merged_checkpoint(checkpoint, run, against, options) or (adapter, [])


def open_model(against: Against | None, environment: Environment) -> Model | None:
    if against is None or isinstance(against, (str, os.PathLike)):
        return None if against is None else open_reference(against, environment)
    from ckptdiff.loaders.live import config_of

    if (config := config_of(against)) is None:
        raise CkptdiffError(
            "against takes a path, a transformers model or its config, and outside timeline "
            f"any nn.Module or state dict; not a {type(against).__name__}"
        )
    return Model(f"<{type(against).__name__}>", environment, config, live=True)


def open_backend(
    against: Against | None, environment: Environment
) -> tuple[Model | None, Backend | None]:
    """transformers loads what has a config; any other module is its own backend."""
    if isinstance(against, Mapping):
        return None, _backend_of(open_weights(against))
    if isinstance(against, (str, os.PathLike)):
        location = locate(against)
        if names_weights(location) and not pretrained_folder(location):
            return None, _backend_of(open_checkpoint(location))
        return open_reference(pretrained_folder(location) or location, environment), None
    if against is not None:
        from ckptdiff.loaders.live import is_plain_module

        if is_plain_module(against):
            from ckptdiff.backends.module import ModuleBackend

            return None, ModuleBackend(against)
    return open_model(against, environment), None


def _backend_of(checkpoint: Checkpoint) -> Backend:
    from ckptdiff.backends.state_dict import StateDictBackend

    tensors = state_dict_in(checkpoint)
    integers = [name for name, tensor in tensors.items() if tensor.dtype.kind != "float"]
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return StateDictBackend(checkpoint.location, shapes, integers, checkpoint.format.in_memory)


def open_modules(a: Weights, b: Weights, inputs: object, fitting: bool) -> LiveModules:
    if not fitting:
        raise CkptdiffError("inputs needs run=True, and takes no text, device, part or shapes_only")
    from ckptdiff.comparison.live_modules import LiveModules

    return LiveModules.of(a, b, inputs)


def open_source(
    source: Weights | None,
    adapter: Weights | None,
    against: Model | None,
    options: Options,
    copy: Checkpoint,
) -> Model:
    """An adapter alone, under either name, stands for its own base with it."""
    from ckptdiff.verifier import open_original

    if options.shapes_only:
        raise CkptdiffError(
            "--source and --adapter need the values, which --shapes-only leaves out"
        )
    if adapter is None:
        assert source is not None
        return open_original(open_weights(source), against, options, copy)
    opened = open_weights(adapter)
    if opened.format.exporter:
        kind = opened.format.label
        raise CkptdiffError(f"--adapter {opened.location}: give the PEFT folder, not a {kind}")
    if not is_adapter(opened, opened.parts[0]):
        raise CkptdiffError(f"--adapter {opened.location}: it is a whole model, not an adapter")
    if not (source is None or isinstance(source, (str, os.PathLike))):
        raise CkptdiffError("with an adapter, source takes the path or the hub id of its base")
    base = against if source is None else open_reference(source, options.environment)
    return open_original(opened, base, options)


def open_runner(
    environment: Environment, run: bool, text: Where | None, device: str | None, shapes_only: bool
) -> Runner | None:
    if run and shapes_only:
        raise CkptdiffError(
            "--run needs the values, which --shapes-only and a config as B leave out"
        )
    if not run:
        if text is not None or device is not None:
            raise CkptdiffError(f"{'--device' if text is None else '--text'} needs --run")
        return None
    from ckptdiff.model.runner import Runner

    return Runner(
        environment, None if text is None else _read_text(os.fspath(text)), device or "cpu"
    )


def with_runs(
    options: Options,
    run: bool,
    text: Where | None,
    device: str | None,
    url: str | None,
    served_model: str | None,
) -> Options:
    """With --run and --server. The latter runs the local model too, and so takes --text."""
    environment, shapes_only = options.environment, options.shapes_only
    if url is None:
        if served_model is not None:
            raise CkptdiffError("--server-model needs --server")
        return replace(options, runner=open_runner(environment, run, text, device, shapes_only))
    if shapes_only:
        raise CkptdiffError("--server needs the values, which --shapes-only leaves out")
    from ckptdiff.backends.endpoint import Endpoint
    from ckptdiff.diagnosis.state import Server

    Endpoint(url, None)  # a bad URL is refused before any work
    runner = open_runner(environment, True, text, device, False)
    assert runner
    return replace(
        options, runner=runner if run else None, server=Server(url, served_model, runner)
    )


def _read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS).strip()
    except OSError as error:
        raise CkptdiffError(f"--text {path}: {error.strerror}; it takes a file") from error
    except ValueError as error:
        raise CkptdiffError(f"--text {path}: it is not UTF-8 text; save it as that") from error
    if not text or "\0" in text:
        raise CkptdiffError(f"--text {path}: it is {'not UTF-8 text' if text else 'empty'}")
    return text


def naming_stand_ins(command: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The result, or the error, says for which inputs the hub cache stood in for the hub.

    Both leave the API here, so this is also where their secrets are masked.
    """

    @wraps(command)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with watching_cache() as cache:
            try:
                result = command(*args, **kwargs)
            except Exception as error:
                is_ours = isinstance(error, CkptdiffError)
                if cache.notices and is_ours and not isinstance(error, DamagedFile):
                    error.args = ("; ".join([str(error), *cache.notices]),)
                mask_error(error)
                raise
        return without_secrets(replace(result, notices=[*result.notices, *cache.notices]))

    return run
