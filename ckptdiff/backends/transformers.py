"""A config's own library as its backend. Questions beyond sizes are for transformers alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from ckptdiff.backends.answers import (
    Blueprint,
    Headers,
    LoadReport,
    Respelling,
    Solution,
    Table,
    Unbatched,
    Usage,
)
from ckptdiff.backends.environment import Environment
from ckptdiff.backends.intake import Intake
from ckptdiff.backends.records import in_worker
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import Edits, edited, without
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.libraries import library_of

# They differ between the checkpoints of a run, which would then share no cached answer.
VOLATILE = ("_name_or_path", "_commit_hash")


@dataclass(frozen=True, eq=False)
class TransformersBackend:
    """Besides a Backend's two questions, it answers those that only a config makes possible."""

    live: ClassVar[bool] = False

    config: Config
    environment: Environment
    class_name: str | None = None  # by default the config's `architectures`, else the base model

    @property
    def library(self) -> str:
        library = library_of(self.config)
        return f"{library.package} {self.environment.version(library.module)}"

    @property
    def call(self) -> str:
        return library_of(self.config).call

    @property
    def strict(self) -> bool:
        return library_of(self.config).strict

    def __eq__(self, other: object) -> bool:
        # By identity, as 1, 1.0 and True are equal to Python and not to transformers.
        same_config = isinstance(other, TransformersBackend) and other.config is self.config
        return same_config and vars(other)["class_name"] == self.class_name

    def with_edits(self, edits: Edits) -> TransformersBackend:
        return replace(self, config=edited(self.config, edits))

    @cached_property
    def blueprint(self) -> Blueprint:
        return self._blueprint()

    @in_worker("build.blueprint")
    def _blueprint(self) -> Blueprint: ...

    @in_worker("build.classes")
    def classes(self) -> list[str]:
        """Every model class that takes this config."""

    @in_worker("load.predict")
    def load(self, headers: Headers, /) -> LoadReport: ...

    @in_worker("solver.governed_axes")
    def governed_axes(self, field: str) -> dict[str, int]:
        """The tensors whose size follows an integer field one for one, each with its axis."""

    @in_worker("solver.solve")
    def solve(
        self, found: dict[str, list[int] | None], missing: list[str], settled: list[str]
    ) -> Solution:
        """`found` has each stored tensor's shape, or None if unknown, under the model's name."""

    @in_worker("initial.fixed_tables")
    def fixed_tables(self, names: list[str]) -> dict[str, Table]:
        """Those of the named tensors that the model computes from a formula."""

    @in_worker("initial.growing_length")
    def growing_length(self, name: str, rows: int) -> int | None:
        """The sequence length at which a forward pass regrows a table to `rows`, if any does."""

    @in_worker("initial.first_growth")
    def first_growth(self, name: str, rows: int) -> int | None:
        """The shortest sequence that makes a forward pass regrow the table, if any does."""

    @in_worker("initial.initially_constant")
    def initially_constant(self, names: list[str]) -> list[str]:
        """Those of the named tensors that the model's initialiser fills with one value."""

    @in_worker("probes.longest_input")
    def longest_input(self, limit: int, name: str) -> int:
        """How many tokens fit a learned table, whose first rows some models set aside."""

    @in_worker("probes.usage")
    def usage(self) -> Usage:
        """Which parameters get a gradient, tried on a scaled-down copy over input lengths."""

    @in_worker("probes.unbatched")
    def unbatched(self) -> Unbatched:
        """The modules whose input lacks the batch dimension, tried on a scaled-down copy."""

    @in_worker("fields.pad_affects_positions")
    def pad_affects_positions(self) -> bool:
        """RoBERTa and its kin count positions from the pad id on, so another id shifts them."""

    @in_worker("fields.forward_reads")
    def forward_reads(self, field: str) -> bool:
        """Whether the class's own forward() consults this field of the config."""

    @in_worker("translate.respell")
    def respell(self, headers: Headers, like: Headers) -> Respelling:
        """These tensors under the names, and in the arrangement, that `like` uses."""

    @in_worker("media.inputs")
    def media_inputs(self) -> list[str]:
        """The arguments by which the model takes sound or images."""

    @in_worker("media.intake")
    def intake(self, name: str) -> Intake: ...

    @in_worker("media.refusal")
    def input_refusal(self, name: str, shape: list[int]) -> str:
        """What the forward pass raises on one row of this shape; empty if it runs."""

    @in_worker("media.frames")
    def frames(self, lengths: list[int]) -> list[int]:
        """How many frames the encoder makes of inputs of these lengths."""

    @in_worker("media.drops_blank")
    def drops_blank(self) -> bool:
        """Whether the CTC loss takes a blank among the labels for padding; releases differ."""

    def ask(self, function: str, *arguments: object) -> object:
        config = without(self.config, VOLATILE)
        return self.environment.ask(function, config, self.class_name, *arguments)
