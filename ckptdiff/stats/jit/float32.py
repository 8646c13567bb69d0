"""The same sums as in float64, for two tensors of one float type and at three times the speed.

It works in float32 and stays as trustworthy: each short block's sums move to float64 before
rounding can pile up; a block that may hold the largest gap is measured again in float64; and if
a sum is so large or so small that float32 may have failed, it adds nothing and returns 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from ckptdiff.stats.jit.emit import (
    DOUBLE,
    DOUBLES,
    FLOATS,
    INT64,
    LANES,
    Kernel,
    Value,
    integers,
    splat,
)

_SMALLEST_SAFE_SUM = 1e-22  # squares below 1e-38 vanish; a chunk of them is nothing beside this


class Float32(Kernel):
    STEP = 16 * LANES  # 16 roundings of 2**-24 keep a norm within 1e-6 at the very worst

    def emit(self) -> Value:
        zero = splat(DOUBLES, 0.0)
        start, (equal,) = self.loop(
            (INT64(0), self.count, self.STEP),
            [zero],
            self._add_squares,
            lambda i: self.same_bytes(i, self.STEP),
        )
        # Rounding keeps order, so a gap that rounds to less than the largest so far is less.
        so_far = self.ir.fptrunc(self.input(7), FLOATS)
        initial = [equal, equal, zero, equal, splat(integers(32), 0)]
        initial += [self.max(so_far, splat(FLOATS, 1e-45)), zero]
        _, (*sums, _, largest) = self.loop((start, self.count, self.STEP), initial, self._block)
        squares_a, squares_b, squares_gap, dot, changed = map(self.total, sums)
        unchanged = self.ir.fcmp_ordered("==", changed, DOUBLE(0))
        conditions = [
            self._in_range(squares_a),
            self._in_range(squares_b),
            self.ir.or_(unchanged, self._in_range(squares_gap)),
        ]
        totals = [squares_a, squares_b, squares_gap, dot, changed, changed, changed]
        return self.commit(reduce(self.ir.and_, conditions), totals, self.reduce(largest, self.max))

    def _in_range(self, total: Value) -> Value:
        large_enough = self.ir.fcmp_ordered(">", total, DOUBLE(_SMALLEST_SAFE_SUM))
        return self.ir.and_(large_enough, self.ir.fcmp_ordered("<", total, DOUBLE(1e37)))

    def _vectors(self, side: Value, i: Value) -> Iterator[Value]:
        """A block's values, in an order that is the same for both sides."""
        dtype, words = self.types[0], integers(32)
        if dtype.name != "bfloat16":
            yield from (self.floats(side, i, dtype, k) for k in range(0, self.STEP, LANES))
            return
        for offset in range(0, self.STEP, 2 * LANES):  # each word is two upper halves of a float32
            pairs = self.load(side, i, dtype, words, offset)
            yield self.ir.bitcast(self.ir.shl(pairs, splat(words, 16)), FLOATS)
            yield self.ir.bitcast(self.ir.and_(pairs, splat(words, -(1 << 16))), FLOATS)

    def _add_squares(self, i: Value, sums: Sequence[Value]) -> list[Value]:
        chains = [splat(FLOATS, 0.0)] * 2  # two, so that neither waits on the other
        for n, a in enumerate(self._vectors(self.a, i)):
            chains[n % 2] = self.add_product(chains[n % 2], a, a)
        return [self.ir.fadd(sums[0], self.ir.fpext(self.ir.fadd(*chains), DOUBLES))]

    def _block(self, i: Value, state: Sequence[Value]) -> list[Value]:
        *sums, changed, record, largest = state
        parts = [top := splat(FLOATS, 0.0)] * 4
        for a, b in zip(self._vectors(self.a, i), self._vectors(self.b, i), strict=True):
            gap = self.abs(self.ir.fsub(a, b))
            factors = zip(parts, (a, b, gap, a), (a, b, gap, b), strict=True)
            parts = [self.add_product(*each) for each in factors]
            changed = self.tally(changed, self.ir.fcmp_ordered("!=", a, b))
            top = self.max(gap, top)
        sums = [
            self.ir.fadd(s, self.ir.fpext(p, DOUBLES)) for s, p in zip(sums, parts, strict=True)
        ]
        contends = self.any(self.ir.fcmp_ordered(">=", top, record))
        stop = self.ir.select(contends, self.ir.add(i, INT64(self.STEP)), i)
        _, (largest,) = self.loop((i, stop, LANES), [largest], self._exact_gap)
        return [*sums, changed, self.max(top, record), largest]

    def _exact_gap(self, i: Value, state: Sequence[Value]) -> list[Value]:
        a, b = (self.doubles(side, i, self.types[0]) for side in (self.a, self.b))
        return [self.max(self.abs(self.ir.fsub(a, b)), state[0])]
