"""The scan's pass: the bits of the largest magnitude. Floats order like their bits."""

from __future__ import annotations

from collections.abc import Sequence

from ckptdiff.stats.jit.emit import INT64, Kernel, Value, integers, splat


class Magnitude(Kernel):
    STEP = 64

    def emit(self) -> Value:
        dtype = self.types[0]
        words = integers(dtype.bits, self.STEP)
        without_sign = splat(words, (1 << (dtype.bits - 1)) - 1)

        def larger(x: Value, y: Value) -> Value:
            return self.ir.select(self.ir.icmp_unsigned(">", x, y), x, y)

        def step(i: Value, state: Sequence[Value]) -> list[Value]:
            return [
                larger(self.ir.and_(self.load(self.a, i, dtype, words), without_sign), state[0])
            ]

        _, (top,) = self.loop((INT64(0), self.count, self.STEP), [splat(words, 0)], step)
        return self.ir.zext(self.reduce(top, larger), INT64)
