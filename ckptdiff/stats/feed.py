"""Feeds a range to a compiled kernel, in blocks that stay in a core's own cache.

Bytes that lie together in a local file are read by the compiled code itself, so a whole range
passes without the GIL. The blocks are the same either way, and so are the sums.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ckptdiff.dtypes import Array
from ckptdiff.stats import jit
from ckptdiff.stats.jobs import Range, reused_buffer
from ckptdiff.storage import keep_open

BLOCK_BYTES = 512 << 10  # shared by the tensors read in step
_IN_MEMORY = -1
_CAN_PREAD = os.name == "posix" and sys.maxsize > 2**32
_PREAD = ctypes.CDLL(None).pread if _CAN_PREAD else None

Chunks = Iterator[tuple[int, list[Array]]]


def declined(kernel: jit.Compiled | None, part: Range, sums: Any) -> Chunks:
    """Adds what the kernel can take to `sums`, and yields the rest as `Range.chunks` would."""
    if kernel is None:
        yield from part.chunks()
        return
    sizes = [tensor.dtype.itemsize for tensor in part.tensors]
    block = BLOCK_BYTES // len(sizes) // max(sizes)
    start = part.start
    with keep_open():
        while start < part.stop and (sides := _in_files(part, start, block)):
            start += _run(kernel, sides, part.stop - start, block, sums)
            stop = min(start + block, part.stop)
            yield from _from_memory(kernel, Range(part.tensors, start, stop), block, sums)
            start = stop
    yield from _from_memory(kernel, Range(part.tensors, start, part.stop), block, sums)


def _in_files(part: Range, start: int, block: int) -> list[int] | None:
    sides: list[int] = []
    for slot, tensor in enumerate(part.tensors):
        size = tensor.dtype.itemsize
        place = tensor.file_position(start * size) if _PREAD else None
        if place is None:
            return None
        sides += [*place, size, jit.address(reused_buffer(slot, block * size))]
    return sides


def _from_memory(kernel: jit.Compiled, part: Range, block: int, sums: Any) -> Chunks:
    for start, items in part.chunks():
        done, count = 0, items[0].size
        while done < count:
            sides = [n for a in items for n in (_IN_MEMORY, 0, a.itemsize, jit.address(a[done:]))]
            done += _run(kernel, sides, count - done, block, sums)
            if done < count:
                yield start + done, [a[done : done + block] for a in items]
            done += block


def _run(kernel: jit.Compiled, sides: Sequence[int], count: int, block: int, sums: Any) -> int:
    packed = (ctypes.c_int64 * len(sides))(*sides)
    return int(kernel.stream(_PREAD, packed, count - count % kernel.step, block, sums))
