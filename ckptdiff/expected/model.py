"""The questions that can be asked about one config and model class."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Collection
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any

from ckptdiff.checkpoint import Config
from ckptdiff.errors import JudgeBroke, one_line
from ckptdiff.expected.adapter_load import AdapterLoad
from ckptdiff.expected.answers import (
    Blueprint,
    Headers,
    Prediction,
    Solution,
    Table,
    Unavailable,
    Unbatched,
    Usage,
)
from ckptdiff.expected.cache import Cache
from ckptdiff.expected.config_edits import Edits, edited, without

# Fields that differ between the checkpoints of a run and change no tensor.
_VOLATILE = ("_name_or_path", "_commit_hash")


@dataclass(frozen=True)
class ExpectedModel:
    """Every method raises Unavailable when transformers cannot build the model here."""

    config: Config
    class_name: str | None  # None: the config's own `architectures`, else the base model
    cache: Cache

    def with_edits(self, edits: Edits) -> ExpectedModel:
        return replace(self, config=edited(self.config, edits))

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint(**self._ask("build", "blueprint"))

    def classes(self) -> list[str]:
        """Every model class that takes this config."""
        return list(self._ask("build", "classes"))

    def predict(self, headers: Headers) -> Prediction:
        return Prediction(**self._ask("load", "predict", headers))

    def governed_axes(self, field: str) -> dict[str, int]:
        """The tensors whose size follows an integer field one for one, each with its axis."""
        return dict(self._ask("solver", "governed_axes", field))

    def solve(
        self, found: dict[str, list[int] | None], missing: Collection[str], settled: Collection[str]
    ) -> Solution:
        """`found` has each stored tensor's shape, or None if unknown, under the model's name."""
        return Solution(**self._ask("solver", "solve", found, sorted(missing), sorted(settled)))

    def fixed_tables(self, names: Collection[str]) -> dict[str, Table]:
        """Those of the named tensors that the model computes from a formula."""
        answer = self._ask("initial", "fixed_tables", sorted(names))
        return {name: Table(**table) for name, table in answer.items()}

    def growing_length(self, name: str, rows: int) -> int | None:
        """The sequence length at which a forward pass regrows a table to `rows`, if any does."""
        length: int | None = self._ask("initial", "growing_length", name, rows)
        return length

    def first_growth(self, name: str, rows: int) -> int | None:
        """The shortest sequence that makes a forward pass regrow the table, if any does."""
        length: int | None = self._ask("initial", "first_growth", name, rows)
        return length

    def longest_input(self, limit: int, name: str) -> int:
        """How many tokens fit a learned table, whose first rows some models set aside."""
        return int(self._ask("probes", "longest_input", limit, name))

    def usage(self) -> Usage:
        """Which parameters get a gradient, tried on a narrow copy over input lengths."""
        return Usage(**self._ask("probes", "usage"))

    def unbatched(self) -> Unbatched:
        """The modules whose input lacks the batch dimension, tried on a narrow copy."""
        return Unbatched(**self._ask("probes", "unbatched"))

    def born_constant(self, names: Collection[str]) -> list[str]:
        """Those of the named tensors that the model's initialiser fills with one value."""
        return list(self._ask("initial", "born_constant", sorted(names)))

    def generation_refusal(self, settings: dict[str, Any]) -> str:
        """Why from_pretrained would refuse this generation config; empty if it would not."""
        return str(self._ask("settings", "generation_refusal", settings))

    def trainer_state_fields(self) -> list[str]:
        return list(self._ask("settings", "trainer_state_fields"))

    def load_adapter(self, settings: Config, shapes: dict[str, list[int]]) -> AdapterLoad:
        """What PEFT makes of an adapter with this config and these tensors, on this model."""
        return AdapterLoad(**self._ask("adapter", "load_adapter", settings, shapes))

    def _ask(self, module: str, function: str, *arguments: Any) -> Any:
        config = without(self.config, _VOLATILE)

        def compute() -> Any:
            with live("session").quiet_and_offline():
                return _plain(getattr(live(module), function)(config, self.class_name, *arguments))

        return self.cache.answer([function, config, self.class_name, arguments], compute)


def live(module: str) -> Any:
    """Import a module that needs torch and transformers."""
    collecting = gc.isenabled()
    gc.disable()  # these imports make no garbage, and looking for it costs a fifth of their time
    try:
        return importlib.import_module(f"ckptdiff.expected.live.{module}")
    except (ImportError, OSError, RuntimeError) as error:
        if module == "adapter":  # PEFT is optional
            raise Unavailable(f"peft cannot be imported: {one_line(error)}") from error
        raise JudgeBroke(f"transformers cannot be imported: {one_line(error)}") from error
    finally:
        if collecting:
            gc.enable()


def _plain(answer: Any) -> Any:
    if is_dataclass(answer):
        return {name: getattr(answer, name) for name in answer.__dataclass_fields__}
    return {k: _plain(v) for k, v in answer.items()} if isinstance(answer, dict) else answer
