"""One row for each tensor of either side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from ckptdiff.comparison.comparison import Comparison
from ckptdiff.comparison.gaps import Pair
from ckptdiff.comparison.pairing import Pairing
from ckptdiff.comparison.patterns import Match, Matcher, before_rounding_to, rounded_to, usual_error
from ckptdiff.comparison.ties import join_swapped_copies, tied_copies
from ckptdiff.containers.recipes import Unread
from ckptdiff.core.errors import Unsupported
from ckptdiff.core.files import keep_open
from ckptdiff.core.results import NonFiniteValues, Status, TensorDiff
from ckptdiff.core.tensors import Shape, Tensor, crop
from ckptdiff.model import Model
from ckptdiff.stats import Difference, NonFinite, Tolerance, Workers, differences, scans
from ckptdiff.stats.difference import comparable


@dataclass(frozen=True)
class RowOptions:
    tolerance: Tolerance = field(default_factory=Tolerance)
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    shapes_only: bool = False
    patterns: bool = False

    def selects(self, *names: str) -> bool:
        def matches(globs: Sequence[str]) -> bool:
            return any(fnmatchcase(name, glob) for glob in globs for name in names)

        return not (self.include or self.exclude) or (
            (not self.include or matches(self.include)) and not matches(self.exclude)
        )


def is_same(row: TensorDiff, ignore_dtype: bool = False) -> bool:
    same_type = ignore_dtype or row.dtype_a == row.dtype_b
    needless = row.status in ("tied", "ignored", "rebuilt")
    return needless or (row.status in ("identical", "close", "cast") and same_type)


def rows_of(comparison: Comparison, options: RowOptions) -> list[TensorDiff]:
    """In A's order, then those that only B has."""
    (a, b), workers = comparison.comparable, comparison.workers
    _refuse_unread(a, b, options)
    shared = comparison.pairing
    pairing = Pairing(dict(shared.pairs), dict(shared.only_a), dict(shared.only_b))
    swapped = join_swapped_copies(pairing, a, b)
    chosen = {
        name: p
        for name, p in pairing.pairs.items()
        if options.selects(name, p[0], a.stored_name(name), b.stored_name(p[0]))
    }
    overlaps = {} if options.shapes_only else _overlaps(chosen, a)
    measured = differences(list(overlaps.values()), options.tolerance, workers)
    found = dict(zip(overlaps, measured, strict=True))
    rows = {}
    for name, (name_b, tensor_b) in chosen.items():
        row = _paired_row(name, a.tensors[name], name_b, tensor_b, options.shapes_only)
        if name in found:
            row = _with_statistics(row, found[name], overlaps[name][0].shape)
        if name in swapped and row.status == "identical":
            row = replace(row, status="tied", tied_to=name_b)
        rows[name] = row
    if not options.shapes_only:
        _scan_reshaped(rows, a, chosen, workers)
    rows |= _unpaired_rows(pairing.only_a, a, b, "only_a", options, workers)
    ordered = [rows[name] for name in a.tensors if name in rows]
    if options.patterns and not options.shapes_only:
        matcher = Matcher(b.tensors, a.config or b.config)
        with keep_open():
            ordered = [_with_pattern(row, a, b, pairing, matcher) for row in ordered]
        ordered = _without_chance_rounding(ordered)
    ordered += _unpaired_rows(pairing.only_b, b, a, "only_b", options, workers).values()
    return ordered


def one_sided_row(
    name: str, tensor: Tensor, in_a: bool, non_finite: NonFiniteValues | None = None
) -> TensorDiff:
    shape, dtype = tensor.shape, tensor.stored_as
    if in_a:
        return TensorDiff(name, None, "only_a", shape, None, dtype, None, non_finite_a=non_finite)
    return TensorDiff(name, name, "only_b", None, shape, None, dtype, non_finite_b=non_finite)


def _with_pattern(
    row: TensorDiff, a: Model, b: Model, pairing: Pairing, matcher: Matcher
) -> TensorDiff:
    ours, found = a.tensors[row.name], None
    if row.status == "only_a":
        found = matcher.origin(ours) if pairing.only_b else None
    elif row.status in ("cast", "changed", "reshaped"):
        found = _match(row, ours, pairing.pairs[row.name][1], matcher)
    if found and found.origin:
        found = replace(found, origin=b.stored_name(found.origin))
    return replace(row, pattern=found.as_pattern("B")) if found else row


def _without_chance_rounding(rows: list[TensorDiff]) -> list[TensorDiff]:
    """A lightly trained norm rounds back to its 16-bit base. A matrix has values too small to."""
    rounded = [row for row in rows if row.pattern and row.pattern.kind == "rounding"]
    trained = any(row.status == "changed" and not row.pattern for row in rows)
    if not trained or any(len(row.shape_a or ()) > 1 for row in rounded):
        return rows
    doubtful = {row.name for row in rounded if row.status == "changed"}
    return [replace(row, pattern=None) if row.name in doubtful else row for row in rows]


def _match(row: TensorDiff, ours: Tensor, theirs: Tensor, matcher: Matcher) -> Match | None:
    """The statistics rule most patterns out, so that an honest fine-tune costs few more reads."""
    if row.status == "reshaped":
        return matcher.match(row.name, ours, theirs)
    if not (row.l2 and row.norm_b is not None):
        return None
    distance = row.l2 / row.norm_b if row.norm_b else math.inf
    floor = max(t.rounding.absolute if t.rounding else 0 for t in (ours, theirs))
    if row.status == "cast" or distance <= usual_error(ours, theirs) or (row.max_abs or 1) <= floor:
        if Pair(ours, theirs).is_one_format:
            return None
        coarser = max((ours, theirs), key=lambda t: (usual_error(t), -t.dtype.bits))
        if coarser is ours:
            return rounded_to(ours.stored_as)
        return before_rounding_to(theirs.stored_as)
    in_place = 1 - (row.cosine or 0) ** 2 < (0.1 * distance) ** 2 + usual_error(ours, theirs) ** 2
    may_be_rounded = (
        distance < 2**-8 and ours.dtype.bits > 16 and _is_narrow(ours) != _is_narrow(theirs)
    )
    is_vector = len(ours.shape) < 2
    if not (may_be_rounded or (distance > 0.03 and (in_place or is_vector or distance > 0.3))):
        return None
    return matcher.match(row.name, ours, theirs)


def _is_narrow(tensor: Tensor) -> bool:
    """Whether its first values have the few bits of a 16-bit float."""
    return not (tensor.values(0, 16).astype("float32").view("uint32") & 0x1FFF).any()


def _refuse_unread(a: Model, b: Model, options: RowOptions) -> None:
    for label, side in (("A", a), ("B", b)):
        for name, tensor in side.tensors.items():
            unread = isinstance(tensor, Unread) and options.selects(name) and tensor
            if unread and not (unread.is_meta and options.shapes_only):
                raise Unsupported(f"{name} in {label} was {unread.reason}; see --exclude")


def _overlaps(pairs: dict[str, tuple[str, Tensor]], a: Model) -> dict[str, tuple[Tensor, Tensor]]:
    overlaps = {}
    for name, (_, tensor_b) in pairs.items():
        tensor_a = a.tensors[name]
        if not comparable(tensor_a, tensor_b) or len(tensor_a.shape) != len(tensor_b.shape):
            continue
        shape = tuple(map(min, tensor_a.shape, tensor_b.shape))
        if tensor_a.shape == tensor_b.shape:
            overlaps[name] = (tensor_a, tensor_b)
        elif 0 not in shape and tensor_a.dtype.bits >= 8:
            overlaps[name] = (crop(tensor_a, shape), crop(tensor_b, shape))
    return overlaps


def _paired_row(name: str, a: Tensor, name_b: str, b: Tensor, shapes_only: bool) -> TensorDiff:
    status: Status = "identical"
    if a.shape != b.shape:
        status = "reshaped"
    elif a.stored_as != b.stored_as:
        status = "cast" if shapes_only else "changed"
    return TensorDiff(name, name_b, status, a.shape, b.shape, a.stored_as, b.stored_as)


def _with_statistics(row: TensorDiff, found: Difference, shape: Shape) -> TensorDiff:
    status: Status = "close" if found.close else "changed"
    if row.status == "reshaped":
        status = "reshaped"
    elif row.dtype_a != row.dtype_b and found.cast:
        status = "cast"
    elif not found.changed:
        status = "identical"
    cosine = None
    if found.measured and found.norm_a and found.norm_b:
        cosine = max(-1.0, min(found.cosine, 1.0)) if found.changed else 1.0
    relative = found.l2 / found.norm_b if found.norm_b else (None if found.l2 else 0.0)
    return replace(
        row,
        status=status,
        max_abs=found.max_abs if found.measured else None,
        l2=found.l2 if found.measured else None,
        rel_l2=relative if found.measured else None,
        cosine=cosine,
        changed_values=found.changed,
        norm_b=found.norm_b,
        overlap=shape if status == "reshaped" else None,
        non_finite_a=_located(found.non_finite_a, shape),
        non_finite_b=_located(found.non_finite_b, shape),
    )


def _located(found: NonFinite, shape: Shape) -> NonFiniteValues | None:
    return NonFiniteValues(found.nan, found.inf, found.positions(shape)) if found else None


def _non_finite(tensors: list[Tensor], workers: Workers) -> list[NonFiniteValues | None]:
    found = zip(scans(tensors, workers), tensors, strict=True)
    return [_located(scan.non_finite, tensor.shape) for scan, tensor in found]


def _scan_reshaped(
    rows: dict[str, TensorDiff], a: Model, pairs: dict[str, tuple[str, Tensor]], workers: Workers
) -> None:
    """A NaN may sit outside the overlap, in the very rows that were added."""
    names = [name for name, row in rows.items() if row.status == "reshaped"]
    found = _non_finite([t for name in names for t in (a.tensors[name], pairs[name][1])], workers)
    for name, in_a, in_b in zip(names, found[::2], found[1::2], strict=True):
        rows[name] = replace(rows[name], non_finite_a=in_a, non_finite_b=in_b)


def _unpaired_rows(
    unpaired: dict[str, Tensor],
    side: Model,
    other: Model,
    status: Status,
    options: RowOptions,
    workers: Workers,
) -> dict[str, TensorDiff]:
    copies = tied_copies(unpaired, side, other, not options.shapes_only)
    chosen = {name: tensor for name, tensor in unpaired.items() if options.selects(name)}
    scanned = [] if options.shapes_only else [name for name in chosen if name not in copies]
    bad = dict(zip(scanned, _non_finite([chosen[n] for n in scanned], workers), strict=True))
    rows = {}
    for name, tensor in chosen.items():
        row = one_sided_row(name, tensor, in_a=status == "only_a", non_finite=bad.get(name))
        rows[name] = replace(row, status="tied", tied_to=copies[name]) if name in copies else row
    return rows
