"""What a transform is given, and what it answers."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from ckptdiff.core.names import pattern
from ckptdiff.core.tensors import Shape, Tensor


@dataclass(frozen=True)
class Packed:
    """A weight that is stored in another form."""

    name: str  # what the plain layer calls it
    method: str
    shape: Shape | None  # None if the packing does not tell
    bits: int | None = None
    groups: int | None = None
    has_scale: bool = True
    pieces: Collection[str] = ()  # the further names that it may be stored under


@dataclass
class Stored:
    tensors: dict[str, Tensor]
    declared: bool  # whether the config has a quantization section
    unreadable: Collection[str]
    _shapes: dict[tuple[str, Shape], Shape | None] = field(default_factory=dict)

    def recorded_shape(self, record: str, packed: Tensor) -> Shape | None:
        # One read for each kind of layer: on the hub, each is a request.
        key = (pattern(record), packed.shape)
        if key not in self._shapes:
            readable = record in self.tensors and record not in self.unreadable
            self._shapes[key] = _read_shape(self.tensors[record]) if readable else None
        return self._shapes[key]


class Transform(Protocol):
    def __call__(self, name: str, stored: Stored) -> Packed | None:
        """The weight that this stored tensor stands for, if it marks this format."""


def _read_shape(record: Tensor) -> Shape | None:
    if record.nbytes > 1 << 16:
        return None
    try:
        is_json = record.dtype.name == "uint8"
        sizes = json.loads(record.read().tobytes())["shape"] if is_json else record.read().tolist()
        return tuple(sizes) if all(type(n) is int and 0 < n < 2**31 for n in sizes) else None
    except (ValueError, KeyError, TypeError):
        return None
