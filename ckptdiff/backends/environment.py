"""The interpreter whose libraries are the backends, and the one way to ask them."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import cast

from ckptdiff.backends.answers import LoadReport, Serve, Shapes
from ckptdiff.backends.cache import Cache
from ckptdiff.backends.libraries import Installed, installed
from ckptdiff.backends.records import in_worker
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.releases import release_of

_OLDEST_TRANSFORMERS = (4, 57)


class Environment:
    def __init__(self, python: str | None = None, cache: bool = True) -> None:
        """`python` is as the user gave it; None stands for the interpreter that runs ckptdiff."""
        self.python, self.remembers = python, cache
        self._executable = None if python is None else _executable(python)
        self._cache = Cache(on_disk=cache)
        if python is not None:
            self._check_release()

    def version(self, library: str) -> str | None:
        return self._installed["versions"].get(library)

    @property
    def has_transformers_4(self) -> bool:
        return (self.version("transformers") or "").startswith("4.")

    @in_worker("fields.of_config")
    def config_fields(self, config: Config) -> Config:
        """With their defaults, less the harmless ones and those that the model's code ignores."""

    @in_worker("fields.of_generation")
    def generation_fields(self, config: Config, settings: Config | None) -> Config:
        """Likewise for generate(); empty for a model that does not generate."""

    @in_worker("fields.usual_in_generation")
    def generation_field_names(self) -> list[str]: ...

    @in_worker("processors.defaults")
    def processor_defaults(self, class_name: str) -> Config:
        """The defaults of the settings that this processor takes beside its parts."""

    @in_worker("settings.generation_refusal")
    def generation_refusal(self, settings: Config) -> str:
        """Why from_pretrained would refuse this generation config; empty if it would not."""

    @in_worker("settings.trainer_state_fields")
    def trainer_state_fields(self) -> list[str]: ...

    @in_worker("adapter.fields")
    def adapter_fields(self, settings: Config) -> Config:
        """An adapter's config with PEFT's defaults."""

    @in_worker("templates.digest")
    def template_digest(self, source: str) -> str:
        """Of a chat template's syntax tree, so that comments and layout do not count."""

    @in_worker("diffusion_lora.load")
    def load_lora(self, name: str, configs: dict[str, Config], shapes: Shapes) -> LoadReport:
        """What load_lora_weights of the pipeline class `name`, with these components, reports."""

    def ask(self, function: str, *arguments: object) -> object:
        """The answer of `function`, such as "load.predict", in the package `worker`."""
        return self.remembered([function, arguments], lambda: self.run(function, *arguments))

    def remembered(self, question: object, compute: Callable[[], object]) -> object:
        return self._cache.answer([self._installed, _own_code(), question], compute)

    def run(self, function: str, *arguments: object, serve: Serve | None = None) -> object:
        from ckptdiff.backends.process import ask_worker  # a cached run has no need of it

        return ask_worker(self._executable, function, arguments, serve)

    @cached_property
    def _installed(self) -> Installed:
        if self.python is None:
            return installed()
        return cast(Installed, self.run("serve.installed"))

    def _check_release(self) -> None:
        version = self.version("transformers") or ""
        release = release_of(version)
        if release < _OLDEST_TRANSFORMERS or release == (5, 0):
            raise CkptdiffError(
                f"--python {self.python}: it has transformers {version}; ckptdiff can ask 4.57, "
                "and 5.1 or newer"
            )


def _executable(python: str) -> str:
    """A path, a name on PATH, or an environment's folder. A link stays one, as a venv needs."""
    path = os.path.expanduser(python)
    inside = [os.path.join(path, folder, "python") for folder in ("bin", "Scripts", ".")]
    for candidate in [path, *inside] if python else ():
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise CkptdiffError(f"--python {python}: there is no interpreter there")


@cache
def _own_code() -> str:
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("backends/**/*.py"), *package.glob("core/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
