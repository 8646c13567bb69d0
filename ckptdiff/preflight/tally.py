"""Takes the sound and the images out of each row, and keeps only their form."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, Literal

import numpy as np

from ckptdiff.backends import TransformersBackend
from ckptdiff.backends.intake import INPUTS
from ckptdiff.core.dtypes import Array
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.tensors import Shape
from ckptdiff.loaders.datasets import Remarks, Row
from ckptdiff.loaders.datasets.arrays import Ragged, as_array
from ckptdiff.loaders.datasets.common import Encoded
from ckptdiff.loaders.datasets.headers import Picture, Sound, Unread, Unusable, picture_in, sound_in

Form = Shape | Sound | Picture | Unread | Unusable | None
Role = Literal["input", "target", "mask", "audio", "image"]

MASK = "attention_mask"
RAGGED = Unusable("whose lists have unequal lengths, and so make no tensor")
NO_ARRAY = Unusable("that are no list of numbers")
_LARGEST = float(np.finfo(np.float32).max)  # beyond it a value reaches the model as infinity
_ELSEWHERE = Unread("they only name a file, and no file outside the data is read")


@dataclass
class Tally:
    role: Role
    forms: dict[Form, int] = field(default_factory=lambda: {None: 0})  # each with its number
    numbers: array[int] = field(default_factory=lambda: array("i"))  # of each row's form
    non_finite: array[int] = field(default_factory=lambda: array("q"))

    def each(self, value_of: Callable[[Any], int]) -> Array:
        """For each row, what `value_of` makes of its form."""
        return np.take([value_of(form) for form in self.forms], np.asarray(self.numbers))

    def rows(self, forms: Collection[object]) -> Array:
        return np.flatnonzero(self.each(lambda form: form in forms))

    def form_of(self, row: int) -> Any:
        return list(self.forms)[self.numbers[row]]

    def mapped(self, change: Callable[[Any], Form]) -> Tally:
        forms: dict[Form, int] = {None: 0}
        numbers = self.each(lambda form: forms.setdefault(change(form), len(forms)))
        return replace(self, forms=forms, numbers=array("i", numbers.astype(np.intc).tobytes()))

    def add(self, cell: object, stored: Encoded | None) -> None:
        form = None if cell is None else self._form(cell, stored or Encoded(self.role))
        self.numbers.append(self.forms.setdefault(form, len(self.forms)))

    def _form(self, cell: object, stored: Encoded) -> Form:
        if self.role not in ("audio", "image"):
            return self._shape(cell)
        cell = cell if isinstance(cell, dict) else {"bytes": cell, "path": cell}
        content, rate = cell.get("bytes"), cell.get("sampling_rate")
        if self.role == "audio" and type(rate) is int and rate > 0 and "array" in cell:
            shape = self._shape(cell["array"])
            return Sound(rate, max(shape)) if isinstance(shape, tuple) else shape
        if not isinstance(content, bytes):
            named = isinstance(cell.get("path"), str)
            return _ELSEWHERE if named else Unread("they hold no file")
        found = sound_in(content) if self.role == "audio" else picture_in(content)
        # `datasets` converts to what the feature says, as it decodes.
        if isinstance(found, Sound) and stored.rate:
            return Sound(stored.rate, -(-found.samples * stored.rate // found.rate))
        if isinstance(found, Picture) and stored.mode:
            return replace(found, mode=stored.mode)
        return found

    def _shape(self, cell: object) -> Shape | Unusable:
        if (found := as_array(cell)) is None:
            return NO_ARRAY
        values = found.values if isinstance(found, Ragged) else found
        if self.role == "mask":
            return (int(np.count_nonzero(values)),)
        if values.size and not -_LARGEST <= float(values.min()) <= float(values.max()) <= _LARGEST:
            self.non_finite.append(len(self.numbers))
        return RAGGED if isinstance(found, Ragged) else tuple(found.shape)


@dataclass
class Media:
    """The columns of one split that hold sound or images for this model."""

    model: TransformersBackend
    tallies: dict[str, Tally] = field(default_factory=dict)
    _rows: int = 0
    _roles: dict[tuple[str, Encoded | None], Role | None] = field(default_factory=dict)

    @cached_property
    def taken(self) -> list[str]:
        """The arguments of the forward pass that are sound or images."""
        return self.model.media_inputs()

    def role(self, name: str, remarks: Remarks) -> Role | None:
        key = name, remarks.encoded.get(name)
        if key not in self._roles:
            self._roles[key] = self._role(name.lower(), key[1])
        return self._roles[key]

    def _role(self, name: str, stored: Encoded | None) -> Role | None:
        blueprint = self.model.blueprint
        kind = stored.kind if stored else name
        if kind == "audio":
            return "audio" if {"input_features", "input_values"} & {*self.taken} else None
        if kind == "image":
            return "image" if "pixel_values" in self.taken and "label" not in name else None
        if name in INPUTS:
            return "input" if name in self.taken else None
        if name == "labels" and "reduction_factor" in blueprint.fields:
            return "target" if "decoder_input_values" in self.taken else None
        return "mask" if name == MASK and blueprint.class_name.endswith("ForCTC") else None

    def usual(self, present: list[str], remarks: Remarks) -> list[str]:
        """Arrays that are ready for the model, or else the files that they will be made of."""
        roles = {name: self.role(name, remarks) for name in present}
        if ready := [name for name in present if roles[name] == "input"]:
            return ready + [name for name in present if roles[name] == "mask"]
        files = [name for name in present if roles[name] in ("audio", "image")]
        if self.model.blueprint.main_input == "input_ids" and "input_ids" in present:
            return []
        # A second column of images holds masks, as a rule.
        return sorted(files, key=lambda name: name.lower() != roles[name])[:1]

    def taken_from(self, row: Row, remarks: Remarks) -> Row:
        """What is left of the row."""
        for name in row:
            if name not in self.tallies and (role := self.role(name, remarks)):
                self.tallies[name] = Tally(role, numbers=array("i", repeat(0, self._rows)))
        self._rows += 1
        for name, tally in self.tallies.items():
            tally.add(row.pop(name, None), remarks.encoded.get(name))
        return row
