"""What the partitioned formats share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ckptdiff.checkpoint import Damage, Part, WeightFile
from ckptdiff.names import count
from ckptdiff.tensors import Joined, Shape, Tensor

# A block of a tensor: where it starts, and its values.
Tile = tuple[Shape, Tensor]


@dataclass
class Partitions:
    layout: str
    where: str
    openers: dict[str, Callable[[], Part]]
    step: Callable[[], int | None] = lambda: None
    damage: list[Damage] = field(default_factory=list)  # to files that hold no tensors


@contextmanager
def structure_of(name: str, part: Part) -> Iterator[None]:
    """Pickled metadata can hold anything; whatever does not fit the format is damage."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        part.tensors = {}
        # Not the error's own text, which may quote a pickled object of any size.
        detail = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        cause = f"{type(error).__name__}: {detail[:200]}"
        message = f"{name} does not have the structure that its writer gives it ({cause})"
        part.damage.append(Damage("unreadable", name, message))


def as_name(name: Any) -> str:
    if not isinstance(name, (str, int)):
        raise TypeError("a name is not text")
    return str(name)


def assemble(shape: Shape, tiles: Sequence[Tile], axis: int = 0) -> Tensor | None:
    """The tensor that the tiles make up, or None if they leave a hole. Replicas count once."""
    if axis == len(shape) or (tiles and 0 in shape):
        return Tensor(tiles[0][1].dtype, shape) if 0 in shape else tiles[0][1] if tiles else None
    bands: dict[int, list[Tile]] = {}
    for corner, tensor in tiles:
        if tensor.numel:
            bands.setdefault(corner[axis], []).append((corner, tensor))
    pieces: list[Tensor] = []
    end = 0
    for start in sorted(bands):
        if len({(t.shape[axis], t.dtype) for _, t in bands[start]}) > 1 or start != end:
            return None
        piece = assemble(shape, bands[start], axis + 1)
        if piece is None or (pieces and piece.dtype != pieces[0].dtype):
            return None
        pieces.append(piece)
        end += piece.shape[axis]
    if end != shape[axis] or not pieces:
        return None
    return pieces[0] if len(pieces) == 1 else Joined(pieces, axis)


def holes(where: str, names: Sequence[str]) -> Damage:
    message = f"the files in {where} cover only part of {count(len(names), 'tensor')}"
    return Damage("missing", where, f"{message}; a rank's file is missing", tuple(names))


def copies_among(files: Iterable[WeightFile]) -> list[Damage]:
    """Of files that must each hold another share, those that are one of the others over again."""
    first: dict[tuple[int, ...], str] = {}
    damages = []
    for file in files:
        name = file.source.name
        if file.checksums and (original := first.setdefault(file.checksums, name)) != name:
            message = f"{name} and {original} are the same file, so one rank's share is missing"
            damages.append(Damage("missing", name, message, form="duplicate-rank"))
    return damages
