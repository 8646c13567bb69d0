"""Everything that a check may look at."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckptdiff.backends import Blueprint, TransformersBackend, Unavailable
from ckptdiff.comparison import Comparison
from ckptdiff.convert import AS_STORED
from ckptdiff.convert.quantized import quantization_of
from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.core.config_edits import edited, flat_fields
from ckptdiff.core.errors import CkptdiffError, unexpected
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.libraries import TRANSFORMERS, kind_of, library_of
from ckptdiff.core.releases import edits_for_v4
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.rule import Rule
from ckptdiff.diagnosis.side_files import SideFiles
from ckptdiff.diagnosis.state import Options, State
from ckptdiff.diagnosis.values import Values
from ckptdiff.diagnosis.view import View
from ckptdiff.loaders.foreign import Foreign, foreign_format
from ckptdiff.model import Model

NO_CONFIG = "no config was found; verify takes one with --against"


class Case(State):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config | None,
        reference: Model | None,
        options: Options,
        foreign_config: bool,
    ) -> None:
        super().__init__(checkpoint, config, reference, options)
        part = self.draft.source
        # True when the checkpoint has a config of its own, and is being checked against another.
        self.foreign_config = foreign_config and not self.is_adapter
        self.skipped: list[Skipped] = []
        self.values = Values(self)
        self.side_files = SideFiles(self)
        self._views: list[View] = []
        self.foreign_format: Foreign | None = None
        found = None if self.is_adapter or foreign_config else foreign_format(checkpoint, part)
        # A module of the user's own may well have that program's names, or be one rank's.
        if (
            found
            and not options.backend
            and (found.piece or found.quantized or not self._mostly_fits())
        ):
            self.foreign_format = found

    def _mostly_fits(self) -> bool:
        """Some of transformers' own models are stored under such names, and may have a fault."""
        if not self.has_model:
            return False
        load = self.view.load
        return 4 * (len(load.unexpected) + len(load.mismatched)) < len(self.draft.tensors)

    @cached_property
    def with_source(self) -> Comparison:
        """The source as A, and the checkpoint as it is when this is first asked for."""
        assert self.options.source
        self.draft.source.fetch()
        source = replace(self.options.source, class_name=self.options.model_class)
        return Comparison(source, self._own_model, self.options.workers)

    @cached_property
    def with_reference(self) -> Comparison | None:
        """MODEL as A. None unless its weights are sound and on this machine."""
        if not (self.reference and self.reference.weights(values=True)):
            return None
        return Comparison(self.reference, self._own_model, self.options.workers)

    @property
    def _own_model(self) -> Model:
        chosen = self.known.model_class or self.options.model_class
        lenders = (self.reference.folder,) if self.reference else ()
        return replace(
            self.model, config=self.draft.config or {}, class_name=chosen, lenders=lenders
        )

    def comparison_of(self, *sides: dict[str, Tensor]) -> Comparison:
        """Of two sets of weights for this model, as they are stored."""
        model = Model("", self.options.environment, self.draft.config or {}, converter=AS_STORED)
        a, b = (replace(model, given=tensors) for tensors in sides)
        return Comparison(a, b, self.options.workers)

    def has_found(self, rule: Rule) -> bool:
        return rule.name in self.known.rules

    @property
    def has_adapter_to_check(self) -> bool:
        """Whether this is an adapter whose tensors are known, and which no finding explains yet."""
        tensors = self.draft.tensors
        listed = self.is_adapter and bool(tensors) and not self.incomplete
        return listed and tensors.keys().isdisjoint(self.known.settled)

    def skip(self, check: str, reason: str, failed: bool = False) -> None:
        if (skipped := Skipped(check, reason, failed)) not in self.skipped:
            self.skipped.append(skipped)

    @contextmanager
    def surviving(self, check: str) -> Iterator[None]:
        """Turns a crash in the block into a failed check, so that the other findings survive."""
        try:
            yield
        except (CkptdiffError, Unavailable):
            raise
        except Exception as error:
            self.skip(check, unexpected(error), failed=True)

    def view_of(self, draft: Draft, model_class: str | None = None) -> View:
        if self.foreign_format:
            raise Unavailable(f"ckptdiff does not know the layout of {self.foreign_format.writer}")
        backend = self.options.backend
        if backend is None:
            if draft.config is None:
                raise Unavailable(NO_CONFIG)
            chosen = model_class or self.known.model_class or self.options.model_class
            backend = TransformersBackend(draft.config, self.options.environment, chosen)
        for view in self._views:
            if view.backend == backend:
                if view.tensors is draft.tensors:
                    return view
                backend = view.backend  # it remembers its blueprint
        unreadable = {name for damage in draft.source.damage for name in damage.lost}
        view = View(draft.tensors, backend, self.quantization, unreadable)
        self._views = [*self._views[-3:], view]
        return view

    def try_view(self, draft: Draft, model_class: str | None = None) -> View | None:
        """None where the library cannot build that draft's model, or cannot load into it."""
        try:
            view = self.view_of(draft, model_class)
            _ = view.load
        except Unavailable:
            return None
        return view

    def fits(self, draft: Draft) -> bool:
        """Whether every name and shape of that draft would load."""
        view = self.try_view(draft)
        return view is not None and not (view.misfits or view.load.mismatched)

    @property
    def view(self) -> View:
        return self.view_of(self.draft)

    @property
    def blueprint(self) -> Blueprint:
        return self.view.blueprint

    @property
    def by_transformers(self) -> bool:
        """Whether its causes may lie in a transformers config, or in from_pretrained."""
        return self.options.backend is None and library_of(self.draft.config) is TRANSFORMERS

    @property
    def has_model(self) -> bool:
        return self.try_view(self.draft) is not None

    @property
    def has_transformers_model(self) -> bool:
        return self.has_model and self.by_transformers

    @property
    def quantization(self) -> Config:
        return quantization_of(self.checkpoint.config if self.foreign_config else self.draft.config)

    @property
    def local_path(self) -> str:
        """Of its first weight file, for another program."""
        if (place := self.draft.source.files[0].source.local_place(0)) is None:
            raise Unavailable("the file is not on this machine")
        return place[0]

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
        is_prefixed = any(name.startswith(self.blueprint.body) for name in self.draft.tensors)
        return self.blueprint.has_head and not is_prefixed

    def model_names(self, stored: Iterable[str]) -> list[str]:
        return [self.view.load.model_name(name) if self.has_model else name for name in stored]

    def _open(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.known.settled]

    @cached_property
    def reference_fields(self) -> Config:
        return self.fields_of(self.reference.config) if self.reference else {}

    def fields_of(self, config: Config) -> Config:
        """Another config with its defaults, if it is of the same model type."""
        if not config or kind_of(config) != kind_of(self.draft.config):
            return {}
        if self.options.environment.has_transformers_4:
            config = edited(config, edits_for_v4(config))
        try:
            return TransformersBackend(config, self.options.environment).blueprint.fields
        except Unavailable:
            return flat_fields(config)

    @property
    def config_name(self) -> str:
        """What to call the config in a message."""
        own = self.checkpoint.config is not None and not self.foreign_config
        return "the config" if own or not self.reference else f"the config of {self.reference.name}"
