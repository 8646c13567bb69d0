"""A tensor is a recipe: a dtype, a shape and a way to read any range of its row-major bytes.

Recipes compose, so a view of a torch storage, a tensor split over ranks and a table with rows
appended look the same to every reader, and none needs more memory than the range asked for.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from ckptdiff.core.dtypes import BY_NAME, FLOAT32, UINT8, Array, DType
from ckptdiff.core.files import Source
from ckptdiff.core.rounding import Rounding

Shape = tuple[int, ...]

_MAX_SPAN_BYTES = 1 << 20


class Tensor:
    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: DType, shape: Sequence[int]) -> None:
        self.dtype = dtype
        self.shape: Shape = tuple(shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether it extends along more than one axis, unlike a bias or a norm's weight."""
        return sum(size > 1 for size in self.shape) > 1

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.bits // 8

    @property
    def units(self) -> int:
        """How many items of `dtype.numpy` it holds: its elements, unless they are packed."""
        return self.nbytes // self.dtype.itemsize

    @property
    def scattered(self) -> bool:
        """Whether neighbouring values lie far apart, so that larger reads pay off."""
        return False

    @property
    def rounding(self) -> Rounding | None:
        """The quantized format that its values were decoded from."""
        return next(filter(None, (piece.rounding for piece in self._drawn_on())), None)

    @property
    def stored_as(self) -> str:
        return rounding.name if (rounding := self.rounding) else self.dtype.name

    @property
    def stored_bytes(self) -> int:
        return self.nbytes

    def identity(self) -> object:
        """Equal for two recipes only if they read the same stored bytes."""
        return id(self)

    def read_into(self, start: int, out: Array) -> None:
        """Fill the contiguous uint8 array `out` from byte `start`, a multiple of the item size."""
        raise NotImplementedError

    def sources(self) -> Iterator[Source]:
        """The files, or entries of an archive, that it draws on."""
        for piece in self._drawn_on():
            yield from piece.sources()

    def _drawn_on(self) -> Sequence[Tensor]:
        base = getattr(self, "base", None)
        return (base,) if base else getattr(self, "pieces", ())

    def file_position(self, start: int) -> tuple[int, int] | None:
        """Where byte `start` lies, if the tensor is one stretch of a local file."""
        return None

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """Items `start` to `stop` of the flattened tensor, as they are stored."""
        stop = self.units if stop is None else min(stop, self.units)
        out = np.empty((stop - start) * self.dtype.itemsize, np.uint8)
        if out.size:
            self.read_into(start * self.dtype.itemsize, out)
        return out.view(self.dtype.numpy)

    def values(self, start: int = 0, stop: int | None = None) -> Array:
        return self.dtype.decode(self.read(start, stop))

    def matrix(self, first: int, stop: int) -> Array:
        """These rows' values, with every axis but the last folded into one."""
        width = self.shape[-1] if self.shape else 1
        return self.values(first * width, stop * width).reshape(-1, width)

    def array(self) -> Array:
        """All values at once. Only for tensors known to be small."""
        return self.values().reshape(self.shape)


class Stored(Tensor):
    """Consecutive bytes of a file."""

    __slots__ = ("offset", "source")

    def __init__(self, dtype: DType, shape: Sequence[int], source: Source, offset: int) -> None:
        super().__init__(dtype, shape)
        self.source = source
        self.offset = offset

    @property
    def rounding(self) -> None:
        return None

    def identity(self) -> object:
        return (id(self.source), self.offset, self.shape, self.dtype.name)

    def sources(self) -> Iterator[Source]:
        yield self.source

    def read_into(self, start: int, out: Array) -> None:
        self.source.read_into(self.offset + start, out.data)

    def file_position(self, start: int) -> tuple[int, int] | None:
        return self.source.file_position(self.offset + start)


class InMemory(Tensor):
    __slots__ = ("_bytes",)

    def __init__(self, values: Array, dtype: DType | None = None) -> None:
        super().__init__(dtype or BY_NAME[values.dtype.name], values.shape)
        self._bytes = np.ascontiguousarray(values).reshape(-1).view(np.uint8)

    def read_into(self, start: int, out: Array) -> None:
        out[:] = self._bytes[start : start + out.size]


class Window(Tensor):
    """Consecutive bytes of another tensor, under a new shape."""

    __slots__ = ("base", "offset")

    def __init__(self, base: Tensor, shape: Sequence[int], offset: int) -> None:
        super().__init__(base.dtype, shape)
        self.base = base
        self.offset = offset

    @property
    def scattered(self) -> bool:
        return self.base.scattered

    def read_into(self, start: int, out: Array) -> None:
        self.base.read_into(self.offset + start, out)


class Strided(Tensor):
    """A view of another tensor's flattened values; offset and strides count elements."""

    __slots__ = ("base", "offset", "strides")

    def __init__(self, base: Tensor, shape: Shape, offset: int, strides: Shape) -> None:
        super().__init__(base.dtype, shape)
        self.base = base
        self.offset = offset
        self.strides = strides

    @property
    def scattered(self) -> bool:
        return True

    def identity(self) -> object:
        return (self.base.identity(), self.offset, self.shape, self.strides)

    def read_into(self, start: int, out: Array) -> None:
        size = self.dtype.itemsize
        items = out.view(f"V{size}")
        done = 0
        for corner, extent in _boxes(self.shape, start // size, start // size + items.size):
            count = math.prod(extent)
            first = self.offset + sum(i * s for i, s in zip(corner, self.strides, strict=True))
            self._gather(first, items[done : done + count].reshape(extent))
            done += count

    def _gather(self, first: int, box: Array) -> None:
        size = box.itemsize
        reach = [(n - 1) * stride for n, stride in zip(box.shape, self.strides, strict=True)]
        span = sum(reach) + 1
        axis = reach.index(max(reach))
        # Reading through a gap beats a separate read until the gap is some pages long.
        wide_gaps = (self.strides[axis] - (span - reach[axis])) * size > 32_768
        if span > 1 and (span * size > _MAX_SPAN_BYTES or wide_gaps):
            half = box.shape[axis] // 2
            before = (slice(None),) * axis
            self._gather(first, box[(*before, slice(half))])
            self._gather(first + half * self.strides[axis], box[(*before, slice(half, None))])
            return
        raw = self.base.read(first, first + span).view(np.uint8)
        box[...] = np.ndarray(box.shape, box.dtype, raw, 0, [s * size for s in self.strides])


class Joined(Tensor):
    """Tensors of one dtype, concatenated along an axis."""

    __slots__ = ("_rows", "_starts", "pieces")

    def __init__(self, pieces: Sequence[Tensor], axis: int = 0) -> None:
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        super().__init__(pieces[0].dtype, shape)
        self.pieces = [piece for piece in pieces if piece.numel]
        # Seen as a matrix of `_rows` rows, each piece supplies a band of byte columns.
        self._rows = max(math.prod(shape[:axis]), 1)
        self._starts = [0, *accumulate(piece.nbytes // self._rows for piece in self.pieces)]

    @property
    def scattered(self) -> bool:
        return any(piece.scattered for piece in self.pieces)

    def covering(self, start: int, stop: int) -> tuple[Tensor, int]:
        """As few of its pieces as hold these bytes, and the byte at which they begin."""
        first, last = (bisect_right(self._starts, each) - 1 for each in (start, stop - 1))
        if self._rows > 1 or not 0 <= first <= last < len(self.pieces):
            return self, 0
        if first == last:
            return self.pieces[first], self._starts[first]
        flat = [view(piece, (piece.numel,)) for piece in self.pieces[first : last + 1]]
        return Joined(flat), self._starts[first]

    def read_into(self, start: int, out: Array) -> None:
        width = self._starts[-1]
        done = 0
        while done < out.size:
            row, column = divmod(start + done, width)
            whole_rows = (out.size - done) // width if column == 0 else 0
            if whole_rows > 1:
                count = whole_rows * width
                self._read_rows(row, out[done : done + count].reshape(whole_rows, width))
            else:
                i = bisect_right(self._starts, column) - 1
                left, right = self._starts[i : i + 2]
                count = min(right - column, out.size - done)
                offset = row * (right - left) + column - left
                self.pieces[i].read_into(offset, out[done : done + count])
            done += count

    def _read_rows(self, row: int, out: Array) -> None:
        for piece, left, right in zip(self.pieces, self._starts, self._starts[1:], strict=False):
            band = np.empty((len(out), right - left), np.uint8)
            piece.read_into(row * (right - left), band.reshape(-1))
            out[:, left:right] = band


class Cast(Tensor):
    __slots__ = ("base",)

    def __init__(self, base: Tensor, dtype: DType) -> None:
        super().__init__(dtype, base.shape)
        self.base = base

    def read_into(self, start: int, out: Array) -> None:
        items = out.view(self.dtype.numpy)
        first = start // self.dtype.itemsize
        items[:] = self.dtype.encode(self.base.values(first, first + items.size))


class Computed(Tensor):
    """float32 values that are worked out from other tensors, in runs of `run` values."""

    def __init__(
        self, shape: Sequence[int], run: int, pieces: Sequence[Tensor], rounding: Rounding | None
    ) -> None:
        super().__init__(FLOAT32, shape)
        self.run = run
        self.pieces = pieces
        self._rounding = rounding
        _keep_freed_memory()

    @property
    def rounding(self) -> Rounding | None:
        return self._rounding

    @property
    def stored_bytes(self) -> int:
        return sum(piece.stored_bytes for piece in self.pieces)

    def compute(self, first: int, stop: int) -> Array:
        """The values of these runs."""
        raise NotImplementedError

    def read_into(self, start: int, out: Array) -> None:
        items = out.view(np.float32)
        first, skipped = divmod(start // 4, self.run)
        with np.errstate(all="ignore"):
            values = self.compute(first, first - (-(skipped + items.size) // self.run))
            items[:] = values.reshape(-1)[skipped : skipped + items.size]


@cache
def _keep_freed_memory() -> None:
    """glibc keeps freed blocks up to the largest that it has seen freed. Until then, each of
    numpy's temporaries is mapped anew, which takes as long as computing it."""
    np.empty(16 << 20, np.uint8)


def transposed(tensor: Tensor) -> Tensor:
    rows, columns = tensor.shape
    return view(tensor, (columns, rows), 0, (1, columns))


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def view(
    base: Tensor, shape: Sequence[int], offset: int = 0, strides: Sequence[int] | None = None
) -> Tensor:
    """What `torch.as_strided` gives, as the plainest recipe that can express it."""
    if strides is not None and 0 not in shape:
        plain = row_major(shape)
        if any(n > 1 and s != p for n, s, p in zip(shape, strides, plain, strict=True)):
            return Strided(base, tuple(shape), offset, tuple(strides))
    skipped = offset * base.dtype.bits // 8
    if isinstance(base, Stored):
        return Stored(base.dtype, shape, base.source, base.offset + skipped)
    return Window(base, shape, skipped)


def stretch(tensor: Tensor, shape: Sequence[int], offset: int) -> Tensor:
    """Consecutive values, drawn only on the pieces that hold them: one layer of a stack, say."""
    size, start = math.prod(shape) * tensor.dtype.bits // 8, offset * tensor.dtype.bits // 8
    while isinstance(tensor, (Joined, Window)) and size:
        if isinstance(tensor, Window):
            start += tensor.offset
            tensor = tensor.base
            continue
        inner, skipped = tensor.covering(start, start + size)
        is_narrower = inner.nbytes < tensor.nbytes
        tensor, start = inner, start - skipped
        if not is_narrower:
            break
    return view(tensor, shape, start * 8 // tensor.dtype.bits)


def crop(tensor: Tensor, shape: Sequence[int], corner: Sequence[int] = ()) -> Tensor:
    """The block of this shape that starts at `corner`, by default at the origin."""
    strides = row_major(tensor.shape)
    offset = sum(i * stride for i, stride in zip(corner, strides, strict=False))
    return view(tensor, shape, offset, strides)


def repeat(values: Array, dtype: DType, shape: Sequence[int]) -> Tensor:
    """`values` broadcast to `shape`, without holding the result in memory."""
    stored = np.ascontiguousarray(dtype.encode(np.atleast_1d(values)))
    strides = [s // dtype.itemsize for s in np.broadcast_to(stored, tuple(shape)).strides]
    return view(InMemory(stored, dtype), shape, 0, strides)


def file_bytes(source: Source, start: int, stop: int) -> Tensor:
    return Stored(UINT8, (stop - start,), source, start)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cover a flat range with rectangular blocks, in order, each as (corner, extent)."""
    strides = row_major(shape)
    while start < stop:
        corner = tuple(start // stride % n for stride, n in zip(strides, shape, strict=True))
        axis = next(a for a, s in enumerate(strides) if start % s == 0 and s <= stop - start)
        length = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield corner, (1,) * axis + (length, *shape[axis + 1 :])
        start += length * strides[axis]
