from __future__ import annotations

import numpy as np

from ckptdiff.containers.torch_zip import Entry
from ckptdiff.core.names import brief, count
from ckptdiff.core.tensors import Stored, Tensor
from ckptdiff.core.units import size_text
from ckptdiff.diagnosis import Case, Effects, Known, Rule, advice
from ckptdiff.stats.scan import ZERO_BLOCK_BYTES

ZEROED = Rule(
    "zeroed-blocks",
    "error",
    "A stretch of a file is zeros where it should hold weights.",
    "A copy or a parallel download was interrupted after the file had got its full size, so it "
    "loads. The stretch is at least 4 kB long, borders on ordinary values, and ignores the "
    "matrix's rows or keeps to the disk's blocks. Padding rows, pruned weights and masks do not. "
    "Where a checksum exists, it decides instead.",
    "None: the values are gone. Copy the file again.",
    loses_values=True,
)

_DISK_BLOCK = 4096
_NEIGHBOURS = 16
_CHANCE_ZEROS = 4  # a row next to rows of zeros may itself begin or end with a few


def check(case: Case) -> Effects:
    tensors, scans = case.draft.tensors, case.values.scans()
    holes = {
        name: size
        for name, scan in scans.items()
        if scan.zero_runs and scan.constant is None and len(tensors[name].shape) > 1
        if not _vouched_for(case, tensors[name])
        if (size := sum(_hole(tensors[name], *run) for run in scan.zero_runs))
    }
    if not holes:
        return
    files = {source for name in holes for source in tensors[name].sources()}
    blank = [
        name
        for name, scan in scans.items()
        if scan.constant == 0 and len(tensors[name].shape) > 1 and "lora_" not in name
        if files.intersection(tensors[name].sources())
    ]
    yield Known(values_explained=blank)
    total = sum(holes.values()) + sum(tensors[name].nbytes for name in blank)
    yield ZEROED.found(
        f"At least {size_text(total)} of {brief({file.name for file in files})} are zeros, across "
        f"{count(len(holes) + len(blank), 'tensor')}: {brief([*holes, *blank])}. The file loads, "
        "with holes in its weights; a copy of it was probably interrupted.",
        advice("copy or download the file again"),
        tensors=[*holes, *blank],
        bytes=total,
    )


def _vouched_for(case: Case, tensor: Tensor) -> bool:
    """It was never copied, or its checksum has spoken."""
    summed = all(isinstance(source, Entry) and source.crc for source in tensor.sources())
    return case.checkpoint.format.in_memory or (summed and not case.options.reads_once)


def _recurs(tensor: Tensor, edge: int, run: tuple[int, int], row: int) -> bool:
    """Whether the nearest row outside the run is zero in the same columns, as pruning leaves it."""
    start, stop = run
    first = edge if edge == start else max(edge - _NEIGHBOURS, edge - edge % row)
    length = min(_NEIGHBOURS, row - first % row, stop - first)
    above, below = (
        first - ((first - start) // row + 1) * row,
        first + -((first - stop) // row) * row,
    )
    places = [place for place in (above, below) if 0 <= place <= tensor.numel - length]
    return any(not tensor.values(place, place + length).any() for place in places)


def _hole(tensor: Tensor, start: int, stop: int) -> int:
    """The run's size in bytes if it looks like damage, else 0. The scan gives it only roughly."""
    size, row = tensor.dtype.itemsize, tensor.numel // tensor.shape[0]
    row = tensor.shape[-1] if tensor.shape[-1] > _NEIGHBOURS else row  # not a kernel's width
    reach = ZERO_BLOCK_BYTES // size + _NEIGHBOURS
    before = np.trim_zeros(tensor.values(max(start - reach, 0), start), "b")
    after = np.trim_zeros(tensor.values(stop, stop + reach), "f")
    start = max(start - reach, 0) + before.size
    stop = min(stop + reach, tensor.numel) - after.size
    ends = [
        position
        for position, beside in ((start, before[-_NEIGHBOURS:]), (stop, after[:_NEIGHBOURS]))
        if beside.size and beside.all() and 2 * np.unique(beside).size >= beside.size
        if not _recurs(tensor, position, (start, stop), row)
    ]
    whole_rows = stop - start >= 2 * row
    mid_row = any(_CHANCE_ZEROS < position % row < row - _CHANCE_ZEROS for position in ends)
    on_blocks = isinstance(tensor, Stored) and [
        position for position in ends if (tensor.offset + position * size) % _DISK_BLOCK == 0
    ]
    # One row of zeros is a padding row, wherever it lies.
    by_blocks = on_blocks == ends == [start, stop] and (whole_rows or mid_row)
    damaged = (whole_rows and mid_row) or by_blocks or (on_blocks and mid_row)
    return (stop - start) * size if damaged and (stop - start) * size >= _DISK_BLOCK else 0
