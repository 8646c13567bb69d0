"""Everything that a rule may look at."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckptdiff.checkpoint import Checkpoint, Config, Part
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.training import Training
from ckptdiff.diagnosis.view import View
from ckptdiff.errors import DamagedFile
from ckptdiff.expected import Blueprint, Cache, ExpectedModel, Unavailable
from ckptdiff.expected.config_edits import flat_fields
from ckptdiff.findings import Skipped
from ckptdiff.loaders.adapters import is_adapter
from ckptdiff.loaders.reference import Reference
from ckptdiff.loaders.side_files import json_object
from ckptdiff.loaders.state_dicts import holder_of
from ckptdiff.loaders.tokenizer import Vocabulary, read_vocabulary
from ckptdiff.stats import Scan, Workers, scans
from ckptdiff.storage import Source
from ckptdiff.tensors import Tensor

NO_CONFIG = "no config is in reach; give one with --against"


@dataclass(frozen=True)
class Options:
    part: str | None = None
    model_class: str | None = None
    weights: str | None = None
    config_edits: dict[str, Any] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)
    shapes_only: bool = False
    repairing: bool = False
    to_torch_file: bool = False  # which can hold all that a torch file as input does
    reads_once: bool = False  # leave out what takes a second pass over the weights
    ignore: frozenset[str] = frozenset()
    flags: frozenset[str] = frozenset()  # the lossy fixes allowed, as their command-line flags
    workers: Workers = field(default_factory=Workers)
    cache: Cache = field(default_factory=Cache)


class Case:
    """`draft.config` is what the tensors are held against: MODEL's, or the checkpoint's own."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config | None,
        reference: Reference | None,
        options: Options,
        foreign_config: bool,
    ) -> None:
        self.checkpoint = checkpoint
        self.training = Training(checkpoint)
        self.reference = reference
        self.options = options
        self.part_name = options.part or checkpoint.parts[0]
        # An adapter is held against its base by rules of its own; the others see no model.
        self.is_adapter = is_adapter(checkpoint, self.part_name)
        # True when the checkpoint has a config of its own, and is being held against another.
        self.foreign_config = foreign_config and not self.is_adapter
        self.checked_as: tuple[str, str] | None = None  # an adapter's base: class and name
        self.draft = Draft.of(checkpoint.part(self.part_name), None if self.is_adapter else config)
        self.model_class = options.model_class
        self.settled: set[str] = set()
        self.values_explained: set[str] = set()  # stored names whose values have a finding
        # Other weight files with the same values, which any change to the tensors makes stale.
        self.equal_copies: list[str] = []
        self.compared_copies: list[Part] = []
        self.scanned_parts: set[str] = set()  # besides the one under examination
        self.skipped: list[Skipped] = []
        self._views: list[View] = []
        self._scans: dict[Tensor, Scan] = {}

    def skip(self, check: str, reason: str) -> None:
        if Skipped(check, reason) not in self.skipped:
            self.skipped.append(Skipped(check, reason))

    def view_of(self, draft: Draft, model_class: str | None = None) -> View:
        if draft.config is None:
            raise Unavailable(NO_CONFIG)
        model = ExpectedModel(draft.config, model_class or self.model_class, self.options.cache)
        for view in self._views:
            if view.model.config is model.config and view.model.class_name == model.class_name:
                if view.tensors is draft.tensors:
                    return view
                model = view.model  # it remembers its blueprint
        unreadable = {name for damage in draft.source.damage for name in damage.lost}
        view = View(draft.tensors, model, bool(self.quantization), unreadable)
        self._views = [*self._views[-3:], view]
        return view

    @property
    def view(self) -> View:
        return self.view_of(self.draft)

    @property
    def blueprint(self) -> Blueprint:
        return self.view.blueprint

    @property
    def has_model(self) -> bool:
        try:
            _ = self.view.load
        except Unavailable:
            return False
        return True

    @property
    def quantization(self) -> dict[str, Any]:
        config = (self.checkpoint.config if self.foreign_config else self.draft.config) or {}
        for section in (config, config.get("text_config")):
            if isinstance(section, dict) and isinstance(section.get("quantization_config"), dict):
                return dict(section["quantization_config"])
        return {}

    @property
    def incomplete(self) -> bool:
        """Whether a file's list of tensors is unknown, so that absent names prove nothing."""
        part = self.draft.source
        unlisted = any(file.damage and not file.root for file in part.files)
        return unlisted or any(d.kind == "missing" or not part.tensors for d in part.damage)

    @property
    def missing(self) -> list[str]:
        load = self.view.load
        names = [] if self.incomplete else [*load.missing, *load.unconvertible, *self.view.holes]
        return self._open(dict.fromkeys(names))

    @property
    def unexpected(self) -> list[str]:
        return self._open(self.view.load.unexpected)

    @property
    def mismatched(self) -> dict[str, list[list[int]]]:
        view = self.view
        names = self._open(view.load.mismatched)
        if self.incomplete:  # a stack of experts may be short only because a shard is absent
            names = [n for n in names if not view.converted.intersection(view.stored_as(n))]
        return {name: view.load.mismatched[name] for name in names}

    @property
    def stored_as_base_model(self) -> bool:
        """Whether the weights were saved from the bare model, though the class has a head."""
        prefix = f"{self.blueprint.base_prefix}."
        has_head = any(name.startswith(prefix) for name in self.blueprint.shapes)
        return has_head and not any(name.startswith(prefix) for name in self.draft.tensors)

    def model_names(self, stored: Iterable[str]) -> list[str]:
        return [self.view.load.model_name(name) if self.has_model else name for name in stored]

    def _open(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.settled]

    def readable(self, name: str) -> bool:
        """Whether this stored tensor's values may be, and can be, read."""
        return not self.options.shapes_only and self.draft.tensors[name] not in self.unreadable

    @cached_property
    def unreadable(self) -> set[Tensor]:
        """Rules add to it as they find damage."""
        part = self.checkpoint.part(self.part_name)
        return {part.tensors[n] for d in part.damage for n in d.lost if n in part.tensors}

    def set_aside(self, file: str) -> bool:
        """Read no more values from this file. Returns whether any were still being read."""

        def draws_on_it(tensor: Tensor) -> bool:
            try:
                return any(source.name == file for source in tensor.sources())
            except DamagedFile as damage:
                return damage.file == file

        parts: list[Draft | Part] = [self.draft, self.checkpoint.part(self.part_name)]
        parts += [self.training.optimizer] if self.minds_optimizer else []
        tensors = {tensor for part in parts for tensor in part.tensors.values()} - self.unreadable
        affected = set(filter(draws_on_it, tensors))
        self.unreadable.update(affected)
        return bool(affected)

    def scans(self, names: Collection[str] | None = None) -> dict[str, Scan]:
        """One pass over every readable float tensor, however many rules ask."""
        floats = {
            name: tensor
            for name, tensor in self.draft.tensors.items()
            if tensor.dtype.kind in ("float", "complex") and self.readable(name)
            if names is None or name in names
        }
        if new := [tensor for tensor in floats.values() if tensor not in self._scans]:
            self.draft.source.fetch()
            self._scans.update(zip(new, scans(new, self.options.workers), strict=True))
        return {name: self._scans[tensor] for name, tensor in floats.items()}

    def know_scans(self, scans: dict[Tensor, Scan]) -> None:
        """Take over results from a pass that has just streamed the same values."""
        self._scans.update(scans)

    @property
    def keeps_file_form(self) -> bool:
        """Whether a repaired copy is the input file over again, with all its other entries."""
        files = self.checkpoint.part(self.part_name).files
        one_file = len(files) == 1 and not self.checkpoint.owns_folder
        return (
            self.options.to_torch_file
            and one_file
            and files[0].container == "torch"
            and holder_of(files[0].root, self.checkpoint.part(self.part_name)) is not None
        )

    @property
    def keeps_optimizer(self) -> bool:
        return self.checkpoint.keeps_layout or self.keeps_file_form

    @property
    def minds_optimizer(self) -> bool:
        """A repair that leaves the optimizer behind need not read it."""
        wanted = self.keeps_optimizer or not self.options.repairing
        return wanted and self.part_name == "model"

    @property
    def has_side_files(self) -> bool:
        """A lone file may sit among unrelated ones; a model config beside it shows otherwise."""
        return self.checkpoint.owns_folder or self.checkpoint.config is not None or self.is_adapter

    def side_json(self, name: str) -> dict[str, Any] | None:
        on_disk = self.checkpoint.folder.files.get(name) if self.has_side_files else None
        content = self.draft.side_files.get(name, on_disk)
        return (json_object(content) or None) if isinstance(content, Source) else content

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return read_vocabulary(self.checkpoint.folder) if self.has_side_files else None

    @cached_property
    def reference_fields(self) -> dict[str, Any]:
        return self.fields_of(self.reference.config) if self.reference else {}

    def fields_of(self, config: Config) -> dict[str, Any]:
        """Another config with its defaults, if it is of the same model type."""
        if not config or config.get("model_type") != (self.draft.config or {}).get("model_type"):
            return {}
        try:
            return ExpectedModel(config, None, self.options.cache).blueprint.fields
        except Unavailable:
            return flat_fields(config)

    @property
    def config_name(self) -> str:
        """What to call the config in a message."""
        own = self.checkpoint.config is not None and not self.foreign_config
        return "the config" if own or not self.reference else f"the config of {self.reference.name}"
