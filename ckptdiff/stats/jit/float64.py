"""The fused pass for any pair of dtypes, in float64, where no narrower type's square overflows.

It adds to `sums`: a², b², (a-b)², ab, how many changed, lie beyond the tolerance, are no cast;
then comes the largest gap, then atol and rtol as inputs. If a sum shows that a value was not
finite, or was an integer too large for float64, it adds nothing and returns 0.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckptdiff.core.dtypes import DType
from ckptdiff.stats.jit.emit import DOUBLE, DOUBLES, INT64, LANES, Kernel, Value, integers, splat
from ckptdiff.stats.sums import roundings

_EQUAL_BLOCK = 4 * LANES


class Float64(Kernel):
    def emit(self) -> Value:
        zero, none = splat(DOUBLES, 0.0), splat(integers(64), 0)
        start, equal = self._equal_prefix() if self.types[0] == self.types[1] else (INT64(0), zero)
        self.atol, self.rtol = self.input(8), self.input(9)
        initial = [equal, equal, zero, equal, none, none, none, zero]
        _, (*sums, largest) = self.loop((start, self.count, LANES), initial, self._accumulate)
        totals = [self.total(vector) for vector in sums]
        if not any(roundings(*self.types)):
            totals[6] = totals[4]
        limit = 2.0**106 if any(t.kind == "int" and t.bits == 64 for t in self.types) else 1e300
        sound = self.ir.fcmp_ordered("<", self.ir.fadd(totals[0], totals[1]), DOUBLE(limit))
        return self.commit(sound, totals, self.reduce(largest, self.max))

    def _equal_prefix(self) -> tuple[Value, Value]:
        """While the bytes are equal, the squares of one side are all that is needed."""
        offsets = range(0, _EQUAL_BLOCK, LANES)

        def add_squares(i: Value, sums: Sequence[Value]) -> list[Value]:
            values = [self.doubles(self.a, i, self.types[0], offset) for offset in offsets]
            return [self.add_product(s, v, v) for s, v in zip(sums, values, strict=True)]

        end, (total, *others) = self.loop(
            (INT64(0), self.count, _EQUAL_BLOCK),
            [splat(DOUBLES, 0.0)] * len(offsets),
            add_squares,
            lambda i: self.same_bytes(i, _EQUAL_BLOCK),
        )
        for other in others:
            total = self.ir.fadd(total, other)
        return end, total

    def _accumulate(self, i: Value, sums: Sequence[Value]) -> list[Value]:
        squares_a, squares_b, squares_gap, dot, changed, far, uncast, largest = sums
        a, b = self.doubles(self.a, i, self.types[0]), self.doubles(self.b, i, self.types[1])
        gap = self.abs(self.ir.fsub(a, b))
        differs = self.ir.fcmp_ordered("!=", a, b)
        if self.tolerant:
            allowed = self.ir.fadd(self.atol, self.ir.fmul(self.rtol, self.abs(b)))
            far = self.tally(far, self.ir.fcmp_ordered(">", gap, allowed))
        if any(roundings(*self.types)):
            uncast = self.tally(uncast, self._not_a_cast(a, b, differs))
        return [
            self.add_product(squares_a, a, a),
            self.add_product(squares_b, b, b),
            self.add_product(squares_gap, gap, gap),
            self.add_product(dot, a, b),
            self.tally(changed, differs),
            far,
            uncast,
            self.max(gap, largest),
        ]

    def _not_a_cast(self, a: Value, b: Value, differs: Value) -> Value:
        a_to_b, b_to_a = roundings(*self.types)
        checks = [(a_to_b, a, self.types[1], b), (b_to_a, b, self.types[0], a)]
        for possible, wide, dtype, narrow in checks:
            if possible:
                unexplained = self.ir.fcmp_ordered("!=", self._round(wide, dtype), narrow)
                differs = self.ir.and_(differs, unexplained)
        return differs

    def _round(self, value: Value, dtype: DType) -> Value:
        """Adding and subtracting a larger number makes the hardware drop the excess bits."""
        mantissa_bits, min_exponent, _ = dtype.format
        power = self.max(self.mask(value, 0x7FF << 52), splat(DOUBLES, 2.0**min_exponent))
        larger = self.ir.fmul(power, splat(DOUBLES, 1.5 * 2.0 ** (52 - mantissa_bits)))
        return self.ir.fsub(self.ir.fadd(value, larger), larger)
