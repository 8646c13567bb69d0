"""One draft checked against one model: what would load, and under which names."""

from __future__ import annotations

from dataclasses import dataclass

from ckptdiff.backends import Backend, Blueprint, LoadReport, TransformersBackend, Unavailable
from ckptdiff.convert.quantized import Unpacked, as_stored, unpack
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.grouping import grouped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import parent, pattern
from ckptdiff.core.tensors import Tensor


@dataclass(frozen=True, eq=False)
class View:
    """Whatever needs the model raises Unavailable if it cannot be built."""

    tensors: dict[str, Tensor]
    backend: Backend
    quantization: Config
    unreadable: set[str]

    @property
    def has_config(self) -> bool:
        return isinstance(self.backend, TransformersBackend)

    def unless_strict(self, effect: str) -> str:
        """What names that do not pair off lead to. `effect` is that of a load which goes on."""
        return f"{self.backend.call} raises." if self.backend.strict else effect

    @property
    def model(self) -> TransformersBackend:
        """For the questions that take a config."""
        if not isinstance(self.backend, TransformersBackend):
            raise Unavailable("it takes a transformers config")
        return self.backend

    @property
    def blueprint(self) -> Blueprint:
        return self.backend.blueprint

    @cached_property
    def unpacked(self) -> Unpacked:
        if not self.has_config:  # a live module that is quantized has the packed tensors itself
            return as_stored(self.tensors)
        kind = self.model.config.get("model_type")
        return unpack(self.tensors, self.quantization, self.unreadable, kind)

    @cached_property
    def load(self) -> LoadReport:
        _ = self.blueprint  # fails with the better message
        return self.backend.load(self.unpacked.headers)

    @cached_property
    def _stored(self) -> dict[str, list[str]]:
        return grouped(self.unpacked.headers, self.load.model_name)

    @cached_property
    def converted(self) -> set[str]:
        return set(self.load.converted)

    def stored_as(self, model_name: str) -> list[str]:
        """The stored names that the loader puts into this tensor."""
        return self._stored.get(model_name, [])

    def stored_or_own(self, model_names: list[str]) -> list[str]:
        return [stored for name in model_names for stored in self.stored_as(name) or [name]]

    def with_pieces(self, new_names: dict[str, str]) -> dict[str, str]:
        """Renames of stored names, in which a packed weight's pieces follow their module."""
        packed = self.unpacked.packed
        modules = {parent(old): parent(new) for old, new in new_names.items() if old in packed}
        moves = {old: new for old, new in new_names.items() if old not in packed}
        for name in self.tensors if modules else ():
            module = parent(name)
            while module and module not in modules:  # bitsandbytes nests its pieces
                module = parent(module)
            if module and name in self.unpacked.pieces:
                moves[name] = modules[module] + name.removeprefix(module)
        return moves

    def plain_tensor(self, model_name: str) -> str | None:
        """The one stored tensor that loads into this one just as it is, if there is such."""
        stored = self.stored_as(model_name)
        if len(stored) != 1 or stored[0] in self.converted or stored[0] in self.unpacked.packed:
            return None
        return stored[0]

    @cached_property
    def found(self) -> dict[str, list[int]]:
        """The stored shape of each of the model's tensors that the checkpoint provides."""
        load, blueprint = self.load, self.blueprint
        absent = {*load.missing, *load.excused, *load.unconvertible}
        absent.update(name for name in blueprint.tie_of if name not in self._stored)
        shapes = {name: shape for name, shape in blueprint.shapes.items() if name not in absent}
        return shapes | {name: found for name, (found, _) in load.mismatched.items()}

    @cached_property
    def holes(self) -> list[str]:
        """Absent, and passed over as part of an optional module whose other layers are stored."""
        stored = {pattern(name) for name in self.found} if self.load.excused else set()
        excused = (name for name in self.load.excused if name not in self.blueprint.tie_of)
        return [name for name in excused if pattern(name) in stored]

    @cached_property
    def not_loaded(self) -> set[str]:
        """Stored names that the loader has no parameter for."""
        shapes = self.blueprint.shapes
        return {name for name in self.unpacked.headers if self.load.model_name(name) not in shapes}

    @cached_property
    def _patterns(self) -> set[str]:
        return {pattern(name) for name in (*self.blueprint.shapes, *self.blueprint.unsaved)}

    def qualified(self, name: str) -> str:
        """An unplaced name, with the base model's prefix added or removed as the model has it."""
        spellings = self.blueprint.spellings(name)
        return next((s for s in spellings if pattern(s) in self._patterns), name)

    @property
    def misfits(self) -> int:
        """How many names do not pair off. Lower is better."""
        return len(self.load.missing) + len(self.load.unexpected) + len(self.load.unconvertible)
