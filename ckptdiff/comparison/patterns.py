"""How one tensor came from another, judged on a sample of their rows."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.dtypes import HALF_PRECISION, Array, DType
from ckptdiff.core.names import brief, indices, listing, parent
from ckptdiff.core.names import pattern as family
from ckptdiff.core.results import Pattern
from ckptdiff.core.rounding import SLACK
from ckptdiff.core.tensors import Shape, Tensor

FAR = 0.5  # relative L2; two unrelated tensors are 1.4 apart
NEVER_BY_TRAINING = ("offset", "scaled", "transposed", "permuted", "moved")

_ROWS, _COLUMNS, _FINGERPRINT = 32, 1 << 14, 256
_LEAST_VALUES = 16
_LEFT_OVER = 0.1  # of the difference, that an explanation may leave
_LEFT_OVER_IF_FAR = 0.4  # what was moved may have been trained as well
_LEAST_SCALING = 0.04  # weight decay alone shrinks a tensor by less
_UNRELATED = 0.2  # cosine
_MOST_FRUITLESS_SEARCHES = 2  # for one kind of layer; each reads a whole matrix
_BLOCK_VALUES = 1 << 20
_FUSED = (["gate_proj", "up_proj"], ["q_proj", "k_proj", "v_proj"])
ROTARY = re.compile(r"\.([qk]_proj|attn_[qk])\.")


@dataclass(frozen=True)
class Match:
    kind: str
    words: str  # with {} for the other side's name
    origin: str | None = None  # the tensor that it was moved from
    amount: float = 1.0  # of an offset or a scaling
    axis: str | None = None  # "rows" or "columns", of a permuted matrix

    def summary(self, other: str) -> str:
        return self.words.replace("{}", other) + (self.origin or "")

    def as_pattern(self, other: str) -> Pattern:
        return Pattern(self.kind, self.summary(other), self.origin)


def in_a_sentence(matches: dict[str, Match], labels: list[str], other: str) -> str:
    """For tensors with one pattern. `labels` are the names that they are stored under."""
    match = next(iter(matches.values()))
    if match.kind != "moved":
        rotary = match.axis == "rows" and all(map(ROTARY.search, labels))
        hint = (
            " Converters reorder these rows for rotary embeddings, head by head." if rotary else ""
        )
        return f"{brief(labels)} {'are' if labels[1:] else 'is'} {match.summary(other)}.{hint}"
    origins = {name: match.origin or "" for name, match in matches.items()}
    if labels[1:] and all(
        family(name) == family(origin) != origin for name, origin in origins.items()
    ):
        for place, word in ((0, "layer"), (-1, "expert")):
            moves = sorted({(indices(n)[place], indices(old)[place]) for n, old in origins.items()})
            if all(a != b for a, b in moves) and (
                not place or all(".experts." in n for n in origins)
            ):
                moved = listing([f"{word} {a} has those of {word} {b}" for a, b in moves])
                return f"Tensors of {other} are out of place: {moved}. They are {brief(labels)}."
    more = f" Also out of place: {brief(labels[1:])}." if labels[1:] else ""
    return f"{labels[0]} is {match.summary(other)}.{more}"


def rounded_to(name: str) -> Match:
    return Match("rounding", f"{{}}'s, rounded to {name}")


def before_rounding_to(name: str) -> Match:
    return Match("rounding", f"{{}}'s, before it was rounded to {name}")


def usual_error(*tensors: Tensor) -> float:
    """In relative L2, the most that the quantized formats of these explain."""
    return SLACK * math.hypot(*(t.rounding.error for t in tensors if t.rounding))


class Matcher:
    """`theirs` are all the other side's tensors, among which a moved one is looked for."""

    def __init__(self, theirs: dict[str, Tensor], config: Config) -> None:
        self._theirs = theirs
        spread = config.get("initializer_range")
        self._initial_spread = spread if isinstance(spread, float) else 0.02
        self._fingerprints: dict[Shape, tuple[list[str], Array]] = {}
        self._fruitless: Counter[str] = Counter()

    def match(self, name: str, ours: Tensor, theirs: Tensor) -> Match | None:
        if not (_is_weight(ours) and _is_weight(theirs)):
            return None
        with np.errstate(all="ignore"):
            if ours.shape != theirs.shape:
                turned = _turned(ours) == theirs.shape
                return _transposed(ours, theirs) if turned else None
            x, y = _sample(ours), _sample(theirs)
            if not 0 < _norm(x - y) < math.inf:
                return None
            return _arithmetic(x, y, ours, theirs) or self._elsewhere(name, x, y, ours, theirs)

    def origin(self, ours: Tensor) -> Match | None:
        """For a tensor that has no partner."""
        with np.errstate(all="ignore"):
            if not _is_weight(ours) or not (x := _sample(ours)).std() > 0:
                return None
            return self._moved(
                x, ours, None, (_LEFT_OVER + usual_error(ours)) * float(x.std()) * x.size**0.5
            )

    def _elsewhere(
        self, name: str, x: Array, y: Array, ours: Tensor, theirs: Tensor
    ) -> Match | None:
        gap, is_matrix = _norm(x - y), len(x) > 1
        far = gap > FAR * _norm(y)
        if is_matrix and not far:
            return None
        if x.min() == x.max():
            usual = x.flat[0] in (0, 1) and not is_matrix and gap > 0.02 * x.size**0.5
            return (
                Match("initial", f"back at its initial values, all {x.flat[0]:g}")
                if usual
                else None
            )
        # Tensors that are near each other anyway, such as norms, must match more closely.
        allowed = min(gap, math.sqrt(2) * _norm(x)) * (
            _LEFT_OVER_IF_FAR if far and x.size >= 64 else _LEFT_OVER
        )
        square = is_matrix and _turned(ours) == ours.shape
        found = _transposed(ours, theirs) if square else None
        found = found or self._moved(x, ours, theirs, allowed)
        found = found or self._permuted(name, x, y, theirs, allowed)
        found = found or (self._dealt_out(name, x, theirs, allowed) if is_matrix else None)
        if found or not is_matrix or x.size < 256 or not _norm(y):
            return found
        if abs(float((x * y).sum())) > _UNRELATED * _norm(x) * _norm(y):
            return None
        if self._looks_initial(x, ours) and not self._looks_initial(y, theirs):
            return Match("initial", "back at initial values: random, as in a new model")
        return Match("unrelated", "unrelated to {}'s")

    def _dealt_out(self, name: str, x: Array, theirs: Tensor, allowed: float) -> Match | None:
        """Whether its rows come from all the matrices that some trainers keep as one."""
        module, kind = parent(parent(name)), name.rpartition(".")[2]
        for members in _FUSED:
            names = [f"{module}.{member}.{kind}" for member in members]
            others = [
                t for n in names if (t := self._theirs.get(n)) and t.shape[1:] == theirs.shape[1:]
            ]
            searches = f"fused {family(name)}"
            if (
                name in names
                and others[1:]
                and self._fruitless[searches] < _MOST_FRUITLESS_SEARCHES
            ):
                if _is_among(x, chain.from_iterable(map(_blocks, others)), allowed):
                    how = "interleaved, as when a fused matrix is cut in the wrong order"
                    return Match("permuted", f"{{}}'s {listing(members)}, with their rows {how}")
                self._fruitless[searches] += 1
        return None

    def _looks_initial(self, x: Array, tensor: Tensor) -> bool:
        """transformers draws from a bell curve, and torch evenly."""
        spread, margin = float(x.std()), 4 / math.sqrt(x.size)
        tails = float(((x / spread) ** 4).mean())
        bound = 1 / math.sqrt(tensor.numel / tensor.shape[0])
        return any(
            abs(spread / wanted - 1) < margin + 0.01 and abs(tails - shape) < 6 * margin
            for wanted, shape in ((self._initial_spread, 3.0), (bound / math.sqrt(3), 1.8))
        )

    def _moved(
        self, x: Array, ours: Tensor, partner: Tensor | None, allowed: float
    ) -> Match | None:
        if ours.shape not in self._fingerprints:
            names = [n for n, t in self._theirs.items() if t.shape == ours.shape and _is_weight(t)]
            prints = [_fingerprint(self._theirs[name]) for name in names]
            self._fingerprints[ours.shape] = names, np.array(prints)
        names, table = self._fingerprints[ours.shape]
        if not names:
            return None
        name = names[int(np.square(table - _fingerprint(ours)).sum(1).argmin())]
        other = self._theirs[name]
        if other is partner or not _norm(x - _sample(other)) < allowed:
            return None
        return Match("moved", "{}'s ", name)

    def _permuted(
        self, name: str, x: Array, y: Array, theirs: Tensor, allowed: float
    ) -> Match | None:
        if len(x) == 1:
            whole = x.size == theirs.numel
            # Two draws from one distribution are close too, once sorted.
            alike = _norm(np.sort(x) - np.sort(y)) < 0.004 * _norm(x - y)
            return Match("permuted", "{}'s, permuted") if whole and alike else None
        if not 0.5 * _norm(y) < _norm(x) < 2 * _norm(y):
            return None
        some = x.T[:: max(x.shape[1] // 64, 1)]
        if len(x) >= 16 and _is_among(some, iter([y.T]), allowed * (len(some) / x.shape[1]) ** 0.5):
            return Match("permuted", "{}'s, with the columns permuted", axis="columns")
        if self._fruitless[family(name)] < _MOST_FRUITLESS_SEARCHES:
            if _is_among(x, _blocks(theirs), allowed):
                return Match("permuted", "{}'s, with the rows permuted", axis="rows")
            self._fruitless[family(name)] += 1
        return None


def _arithmetic(x: Array, y: Array, ours: Tensor, theirs: Tensor) -> Match | None:
    gap, noise = _norm(x - y), usual_error(ours, theirs)
    if gap <= noise * _norm(y):
        return None
    for dtype in HALF_PRECISION:
        if _rounds_to(y, x, dtype):
            return rounded_to(dtype.name)
        if _rounds_to(x, y, dtype):
            return before_rounding_to(dtype.name)
    allowed = _LEFT_OVER * gap + noise * _norm(x)
    # A norm that starts as all ones is both scaled and offset; exporters add 1.
    offset = float((x - y).mean())
    left_over = _norm(x - y - offset)
    if abs(offset) > 0.4 and left_over < allowed + 0.15 * gap * (abs(abs(offset) - 1) < 0.05):
        return Match(
            "offset", f"{{}}'s {'plus' if offset > 0 else 'minus'} {abs(offset):.2g}", amount=offset
        )
    scale = float((x * y).sum() / np.square(y).sum()) if y.std() > 0 else 1.0
    if abs(scale - 1) > _LEAST_SCALING and _norm(x - scale * y) < min(allowed, 0.5 * _norm(x)):
        return Match("scaled", f"{{}}'s times {scale:.3g}", amount=scale)
    return None


def _rounds_to(fine: Array, coarse: Array, dtype: DType) -> bool:
    """The first row nearly always decides, at a fraction of the cost."""
    return all(np.array_equal(dtype.round(fine[:stop]), coarse[:stop]) for stop in (1, None))


def _turned(tensor: Tensor) -> Shape | None:
    """The shape of a matrix, or of a stack of experts, once it is transposed."""
    shape = tensor.shape
    is_stack = len(shape) == 3 and min(shape[1:]) > 16
    return (*shape[:-2], shape[-1], shape[-2]) if is_stack or len(shape) == 2 else None


def _transposed(ours: Tensor, theirs: Tensor) -> Match | None:
    size = min(_ROWS, *ours.shape[-2:])
    x, y = (_rows(t, range(size))[:, :size] for t in (ours, theirs))
    apart = ~np.eye(size, dtype=bool)
    close = _norm((x - y.T)[apart]) < FAR * _norm(y[apart])
    return Match("transposed", "{}'s, transposed") if close and size >= 3 else None


def _is_among(wanted: Array, candidates: Iterator[Array], allowed: float) -> bool:
    """Whether each wanted row has a candidate of its own, this close in all."""
    least, places, start = np.full(len(wanted), np.inf), np.zeros(len(wanted), int), 0
    for block in candidates:
        block = block[:, : wanted.shape[1]]
        squares = np.square(block).sum(1) - 2 * wanted.astype(block.dtype) @ block.T
        better = squares.min(1) < least
        places[better] = start + squares.argmin(1)[better]
        least, start = np.fmin(least, squares.min(1)), start + len(block)
    # Among many short rows, one is near any other.
    allowed *= 1 if wanted.shape[1] >= 32 else _LEFT_OVER / _LEFT_OVER_IF_FAR
    distance = math.sqrt(max(float(least.sum() + np.square(wanted).sum()), 0))
    return distance < allowed and 2 * len(set(places.tolist())) > len(wanted)


def _is_weight(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "float" and tensor.numel >= _LEAST_VALUES


def _height(tensor: Tensor) -> int:
    """A stack of experts counts as one matrix, and a convolution's kernels lie along the rows."""
    if not tensor.is_matrix:
        return 1
    stacked = len(tensor.shape) == 3 and (tensor.shape[2] > 16 or tensor.shape[0] == 1)
    return math.prod(tensor.shape[: 1 + stacked])


def _rows(tensor: Tensor, rows: range) -> Array:
    width = tensor.numel // _height(tensor)
    read = [tensor.values(n * width, n * width + min(width, _COLUMNS)) for n in rows]
    return np.array(read, np.float64)


def _sample(tensor: Tensor) -> Array:
    """An odd step, so that it does not fall on the same row of every head."""
    height = _height(tensor)
    return _rows(tensor, range(0, height, height // _ROWS | 1)[: 2 * _ROWS])


def _fingerprint(tensor: Tensor) -> Array:
    start = max(tensor.numel // 2 - _FINGERPRINT, 0)
    return np.nan_to_num(tensor.values(start, start + _FINGERPRINT).astype(np.float32))


def _blocks(tensor: Tensor) -> Iterator[Array]:
    width = tensor.numel // _height(tensor)
    if width > _BLOCK_VALUES:
        return
    step = _BLOCK_VALUES // width * width
    for start in range(0, tensor.numel, step):
        yield tensor.values(start, start + step).reshape(-1, width)


def _norm(values: Array) -> float:
    return math.sqrt(np.square(values).sum())


def glance(ours: Tensor, theirs: Tensor) -> float:
    """Their relative distance over a few values in the middle."""
    if not (ours.shape == theirs.shape and _is_weight(ours) and _is_weight(theirs)):
        return math.inf
    x, y = _fingerprint(ours), _fingerprint(theirs)
    with np.errstate(all="ignore"):
        return _norm(x - y) / _norm(y) if _norm(y) else math.inf
