"""The scan's pass: the bits of the largest magnitude. Floats order like their bits.

`sums` holds how many values were taken, the largest bits so far, and as an input those of the
largest finite value. A block that goes beyond that, or has a stretch of zeros, is declined.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from ckptdiff.stats.jit.emit import DOUBLE, INT64, Kernel, Value, integers, splat


class Magnitude(Kernel):
    STEP = 64

    def emit(self) -> Value:
        dtype = self.types[0]
        words = integers(dtype.bits, self.STEP)
        without_sign = splat(words, (1 << (dtype.bits - 1)) - 1)

        def larger(x: Value, y: Value) -> Value:
            return self.ir.select(self.ir.icmp_unsigned(">", x, y), x, y)

        def step(i: Value, state: Sequence[Value]) -> list[Value]:
            sizes = self.ir.and_(self.load(self.a, i, dtype, words), without_sign)
            filled = self.any(self.ir.icmp_unsigned("!=", sizes, splat(words, 0)))
            return [larger(sizes, state[0]), self.ir.and_(state[1], filled)]

        initial = [splat(words, 0), ir.IntType(1)(1)]
        _, (top, filled) = self.loop((INT64(0), self.count, self.STEP), initial, step)
        bits = self.ir.uitofp(self.reduce(top, larger), DOUBLE)
        finite = self.ir.fcmp_ordered("<=", bits, self.ir.load(self.slot(2)))
        sound = self.ir.and_(finite, filled)
        return self.commit(sound, [self.ir.sitofp(self.count, DOUBLE)], bits)
