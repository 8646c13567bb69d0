from __future__ import annotations

import math
from itertools import groupby

import numpy as np

from ckptdiff.containers.torch_zip import Entry
from ckptdiff.convert.quantized import unpack
from ckptdiff.core.dtypes import UINT8, Array
from ckptdiff.core.names import brief, count
from ckptdiff.core.tensors import Computed, Stored, Tensor
from ckptdiff.core.units import size_text
from ckptdiff.diagnosis import Case, Effects, Known, Rule, advice
from ckptdiff.diagnosis.identity_blocks import identity_blocks
from ckptdiff.stats.scan import ZERO_BLOCK_BYTES, Runs, zero_runs

ZEROED = Rule(
    "zeroed-blocks",
    "error",
    "A stretch of a file is zeros where it should hold weights.",
    "A copy or a parallel download was interrupted after the file had got its full size, so it "
    "loads. The stretch is at least 4 kB long, borders on ordinary values, and ignores the "
    "matrix's rows or keeps to the disk's blocks. Padding rows, pruned weights and masks do not. "
    "Quantized weights are judged by their stored bytes. Where a checksum exists, it decides "
    "instead.",
    "None: the values are gone. Copy the file again.",
    loses_values=True,
)

_DISK_BLOCK = 4096
_NEIGHBOURS = 16
_CHANCE_ZEROS = 4  # a row next to rows of zeros may itself begin or end with a few
_CODES_SAMPLED = 256
_NO_CHANCE = 1e-12


def check(case: Case) -> Effects:
    scans = {n: scan for n, scan in case.values.scans().items() if not _codes(case, n)}
    codes = _quantized(case)
    tensors = {name: case.draft.tensors[name] for name in scans} | codes
    runs = {name: scan.zero_runs for name, scan in scans.items()}
    runs |= zip(codes, zero_runs(list(codes.values()), case.options.workers), strict=True)
    matrices = {
        name: tensor
        for name, tensor in tensors.items()
        if runs[name] and len(tensor.shape) > 1 and not _vouched_for(case, tensor)
    }
    empty = [name for name in matrices if _is_empty(tensors[name], runs[name])]
    holes = {
        name: size
        for name in matrices.keys() - empty
        if (size := sum(_hole(tensors[name], *run) for run in runs[name]))
    }
    wiped = _wiped_together(tensors, runs, set(empty).intersection(codes))
    if not (files := {source for name in (*holes, *wiped) for source in tensors[name].sources()}):
        return
    meant = {name for names in identity_blocks(case, empty).values() for name in names}
    blank = [
        name
        for name in empty
        if name not in meant and "lora_" not in name
        if files.intersection(tensors[name].sources())
    ]
    # Scales and norms in the same stretch need no finding of their own.
    zeros = [
        name
        for name, scan in scans.items()
        if scan.constant == 0 and name not in meant and files.intersection(tensors[name].sources())
    ]
    yield Known(values_explained=[*blank, *codes.keys() & holes, *zeros])
    total = sum(holes.values()) + sum(tensors[name].nbytes for name in blank)
    yield ZEROED.found(
        f"At least {size_text(total)} of {brief({file.name for file in files})} are zeros, across "
        f"{count(len(holes) + len(blank), 'tensor')}: {brief([*holes, *blank])}. The file loads, "
        "with holes in its weights; a copy of it was probably interrupted.",
        advice("copy or download the file again"),
        tensors=[*holes, *blank],
        bytes=total,
    )


def _codes(case: Case, name: str) -> Stored | None:
    """Where a quantized matrix is stored: as integers, or in blocks of bytes."""
    tensor = case.draft.tensors[name]
    stored = tensor.pieces[0] if isinstance(tensor, Computed) and tensor.rounding else tensor
    # bitsandbytes' 4-bit codes are floats by name only.
    is_codes = stored.dtype.kind == "int" or f"{name}.absmax" in case.draft.tensors
    usual = len(tensor.shape) > 1 and stored.dtype.bits <= 32 and stored.dtype.name != "bool"
    return stored if is_codes and usual and isinstance(stored, Stored) else None


def _quantized(case: Case) -> dict[str, Tensor]:
    """Each quantized matrix as its stored bytes, with a row for each row of weights."""
    tensors = case.draft.tensors
    found = {
        name: stored
        for name in tensors
        if (stored := _codes(case, name)) and stored.nbytes >= _DISK_BLOCK
        if case.values.readable(name) and not _vouched_for(case, stored)
    }
    if not found:
        return {}
    case.draft.source.fetch()
    unreadable = [name for name in tensors if not case.values.readable(name)]
    packed = unpack(tensors, case.quantization, unreadable).packed
    matrices: dict[str, Tensor] = {}
    for name, stored in found.items():
        shape = tensors[name].shape
        if min(shape) == 1 and name in packed:  # bitsandbytes stores one long column
            shape = packed[name].shape or shape
        elif name.endswith("_blocks"):  # MXFP4 gives each block of a row an axis
            shape = (*shape[:-2], math.prod(shape[-2:]))
        rows = math.prod(shape[:-1]) if shape[-1] > _NEIGHBOURS else shape[0]
        if rows and stored.nbytes % rows == 0:
            size = (rows, stored.nbytes // rows)
            matrices[name] = Stored(UINT8, size, stored.source, stored.offset)
    return matrices


def _is_empty(tensor: Tensor, runs: Runs) -> bool:
    return _ends_in_zeros(tensor, runs) and runs[-1][0] == 0


def _ends_in_zeros(tensor: Tensor, runs: Runs) -> bool:
    """The scan leaves out what is less than a block."""
    left = tensor.units - runs[-1][1] if runs else tensor.units
    if not runs or left * tensor.dtype.itemsize >= ZERO_BLOCK_BYTES:
        return False
    return not tensor.read(runs[-1][1]).any()


def _wiped_together(
    tensors: dict[str, Tensor], runs: dict[str, Runs], empty: set[str]
) -> list[str]:
    """Those of these matrices that lie in one stretch of zeros which ignores the tensors' bounds.

    Pruning may empty neighbouring matrices too, but it stops where they do.
    """
    places = {
        name: (tensor.source.name, tensor.offset)
        for name, tensor in tensors.items()
        if empty and isinstance(tensor, Stored) and tensor.nbytes >= _DISK_BLOCK
    }
    wiped = []
    for _, in_file in groupby(sorted(places, key=places.__getitem__), lambda n: places[n][0]):
        names, spilled = list(in_file), False
        for is_empty, group in groupby(names, lambda n: _is_empty(tensors[n], runs[n])):
            stretch = list(group)
            if not is_empty:
                spilled = _ends_in_zeros(tensors[stretch[-1]], runs[stretch[-1]])
            elif len(empty.intersection(stretch)) > 1 and (spilled or stretch[-1] == names[-1]):
                wiped += stretch
    return wiped


def _vouched_for(case: Case, tensor: Tensor) -> bool:
    """It was never copied, or its checksum has spoken."""
    summed = all(isinstance(source, Entry) and source.crc for source in tensor.sources())
    return case.checkpoint.format.in_memory or (summed and not case.options.reads_once)


def _recurs(tensor: Tensor, edge: int, run: tuple[int, int], row: int) -> bool:
    """Whether the nearest row outside the run is zero in the same columns, as pruning leaves it."""
    start, stop = run
    first = edge if edge == start else max(edge - _NEIGHBOURS, edge - edge % row)
    length = min(_NEIGHBOURS, row - first % row, stop - first)
    above = first - ((first - start) // row + 1) * row
    below = first + -((first - stop) // row) * row
    places = [place for place in (above, below) if 0 <= place <= tensor.numel - length]
    return any(not tensor.values(place, place + length).any() for place in places)


def _chance_zeros(beside: Array) -> int | None:
    """How many zeros may follow these values by chance; None if they are no ordinary weights."""
    if beside.dtype.kind in "fc":
        nearest = beside[:_NEIGHBOURS]
        ordinary = nearest.size and nearest.all() and 2 * np.unique(nearest).size >= nearest.size
        return _CHANCE_ZEROS if ordinary else None
    # Zero is a common code, the more so after pruning. A mask has only two.
    codes = beside[:_CODES_SAMPLED]
    share = (codes.size - np.count_nonzero(codes) + 1) / (codes.size + 1)
    if share > 0.6 or np.unique(codes).size <= 2:
        return None
    return math.ceil(math.log(_NO_CHANCE) / math.log(share))


def _hole(tensor: Tensor, start: int, stop: int) -> int:
    """The run's size in bytes if it looks like damage, else 0. The scan gives it only roughly."""
    size, row = tensor.dtype.itemsize, tensor.numel // tensor.shape[0]
    row = tensor.shape[-1] if tensor.shape[-1] > _NEIGHBOURS else row  # not a kernel's width
    reach = ZERO_BLOCK_BYTES // size + _CODES_SAMPLED
    before = np.trim_zeros(tensor.values(max(start - reach, 0), start), "b")
    after = np.trim_zeros(tensor.values(stop, stop + reach), "f")
    start = max(start - reach, 0) + before.size
    stop = min(stop + reach, tensor.numel) - after.size
    margins = {
        position: margin
        for position, beside in ((start, before[::-1]), (stop, after))
        if (margin := _chance_zeros(beside))
        if not _recurs(tensor, position, (start, stop), row)
    }
    ends = list(margins)
    whole_rows = stop - start >= 2 * row
    mid_row = any(margin < position % row < row - margin for position, margin in margins.items())
    on_blocks = isinstance(tensor, Stored) and [
        position for position in ends if (tensor.offset + position * size) % _DISK_BLOCK == 0
    ]
    # One row of zeros is a padding row, wherever it lies.
    by_blocks = on_blocks == ends == [start, stop] and (whole_rows or mid_row)
    damaged = (whole_rows and mid_row) or by_blocks or (on_blocks and mid_row)
    return (stop - start) * size if damaged and (stop - start) * size >= _DISK_BLOCK else 0
