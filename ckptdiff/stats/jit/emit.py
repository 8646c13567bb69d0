"""Building blocks for kernels in LLVM IR. Every kernel has the same signature:

    int64 kernel(A *a, B *b, int64 count, double *sums)

Vectors are explicit, so no optimiser has to run and a kernel compiles in milliseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ckptdiff.core.dtypes import DType
from ckptdiff.stats.jit.stream import add_stream

Value = Any

LANES = 8
DOUBLE, INT64 = ir.DoubleType(), ir.IntType(64)
DOUBLES, FLOATS = ir.VectorType(DOUBLE, LANES), ir.VectorType(ir.FloatType(), LANES)

_BYTES = ir.IntType(8).as_pointer()
_FUSED = ("contract",)  # allows fused multiply-add, and nothing that would hide a NaN


def splat(kind: Any, value: float) -> Value:
    return ir.Constant(kind, [ir.Constant(kind.element, value)] * kind.count)


def integers(bits: int, count: int = LANES) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


class Kernel:
    STEP = LANES  # `count` must be a multiple of this

    def __init__(self, types: tuple[DType, ...], tolerant: bool) -> None:
        self.types = types
        self.tolerant = tolerant
        signature = ir.FunctionType(INT64, [_BYTES, _BYTES, INT64, DOUBLE.as_pointer()])
        function = ir.Function(ir.Module(), signature, "kernel")
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.a, self.b, self.count, self.sums = function.args

    def source(self) -> str:
        self.ir.ret(self.emit())
        add_stream(self.ir.function, len(self.types))
        return str(self.ir.module)

    def emit(self) -> Value:
        raise NotImplementedError

    def loop(
        self,
        span: tuple[Value, Value, int],
        initial: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], list[Value]],
        condition: Callable[[Value], Value] | None = None,
    ) -> tuple[Value, list[Value]]:
        """Fold `body` over (start, stop, step). Returns where it stopped, and the state."""
        start, stop, step = span
        entry = self.ir.block
        head, test, work, done = (self.ir.append_basic_block() for _ in range(4))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        i, *state = phis = [self.ir.phi(value.type) for value in (start, *initial)]
        following = self.ir.add(i, INT64(step))
        self.ir.cbranch(self.ir.icmp_signed("<=", following, stop), test, done)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition(i) if condition else ir.IntType(1)(1), work, done)
        self.ir.position_at_end(work)
        updated = [following, *body(i, state)]
        for phi, first, later in zip(phis, (start, *initial), updated, strict=True):
            phi.add_incoming(first, entry)
            phi.add_incoming(later, self.ir.block)
        self.ir.branch(head)
        self.ir.position_at_end(done)
        return i, state

    def load(self, side: Value, i: Value, dtype: DType, kind: Any, offset: int = 0) -> Value:
        place = self.ir.mul(self.ir.add(i, INT64(offset)), INT64(dtype.itemsize))
        return self.ir.load(self.ir.bitcast(self.ir.gep(side, [place]), kind.as_pointer()), align=1)

    def floats(self, side: Value, i: Value, dtype: DType, offset: int = 0) -> Value:
        """A vector of any float type up to float32, as float32."""
        raw = self.load(side, i, dtype, integers(dtype.bits), offset)
        if dtype.bits == 8:
            return self._from_float8(raw, dtype)
        if dtype.name == "float16":
            return self._from_half(raw)
        if dtype.name == "bfloat16":
            raw = self.ir.shl(self.ir.zext(raw, integers(32)), splat(integers(32), 16))
        return self.ir.bitcast(raw, FLOATS)

    def doubles(self, side: Value, i: Value, dtype: DType, offset: int = 0) -> Value:
        if dtype.kind == "float":
            return self.ir.fpext(self.floats(side, i, dtype, offset), DOUBLES)
        convert = self.ir.sitofp if dtype.name.startswith("int") else self.ir.uitofp
        return convert(self.load(side, i, dtype, integers(dtype.bits), offset), DOUBLES)

    def _from_half(self, bits: Value) -> Value:
        return self.ir.fpext(self.ir.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)

    def _from_float8(self, raw: Value, dtype: DType) -> Value:
        """Line its fields up with float16's, then correct the exponent's bias."""
        mantissa_bits, min_exponent, _ = dtype.format
        words = integers(16)
        wide = self.ir.zext(raw, words)
        size = self.ir.and_(wide, splat(words, 0x7F))
        sign = self.ir.shl(self.ir.xor(wide, size), splat(words, 8))
        half = self.ir.or_(sign, self.ir.shl(size, splat(words, 10 - mantissa_bits)))
        if dtype.name != "float8_e5m2":
            bits, nan = (wide, 0x80) if dtype.name.endswith("fnuz") else (size, 0x7F)
            is_nan = self.ir.icmp_unsigned("==", bits, splat(words, nan))
            half = self.ir.select(is_nan, splat(words, 0x7E00), half)
        return self.ir.fmul(self._from_half(half), splat(FLOATS, 2.0 ** (min_exponent + 14)))

    def same_bytes(self, i: Value, count: int) -> Value:
        dtype = self.types[0]
        words, step = integers(64, 4), 32 // dtype.itemsize
        differing = splat(words, 0)
        for offset in range(0, count, step):
            a, b = (self.load(side, i, dtype, words, offset) for side in (self.a, self.b))
            differing = self.ir.or_(differing, self.ir.xor(a, b))
        return self.ir.not_(self.any(self.ir.icmp_unsigned("!=", differing, splat(words, 0))))

    def any(self, conditions: Value) -> Value:
        mask = ir.IntType(conditions.type.count)
        return self.ir.icmp_unsigned("!=", self.ir.bitcast(conditions, mask), mask(0))

    def add_product(self, total: Value, x: Value, y: Value) -> Value:
        return self.ir.fadd(total, self.ir.fmul(x, y, flags=_FUSED), flags=_FUSED)

    def tally(self, counts: Value, condition: Value) -> Value:
        return self.ir.sub(counts, self.ir.sext(condition, counts.type))

    def mask(self, value: Value, bits: int) -> Value:
        words = integers(64 if value.type == DOUBLES else 32)
        masked = self.ir.and_(self.ir.bitcast(value, words), splat(words, bits))
        return self.ir.bitcast(masked, value.type)

    def abs(self, value: Value) -> Value:
        return self.mask(value, (1 << (63 if value.type == DOUBLES else 31)) - 1)

    def max(self, x: Value, y: Value) -> Value:
        return self.ir.select(self.ir.fcmp_ordered(">", x, y), x, y)

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        lanes = range(vector.type.count)
        total, *others = (self.ir.extract_element(vector, ir.IntType(32)(i)) for i in lanes)
        for other in others:
            total = combine(total, other)
        return total

    def total(self, vector: Value) -> Value:
        exact = vector if vector.type == DOUBLES else self.ir.sitofp(vector, DOUBLES)
        return self.reduce(exact, self.ir.fadd)

    def slot(self, index: int) -> Value:
        return self.ir.gep(self.sums, [INT64(index)])

    def input(self, index: int) -> Value:
        vector = splat(DOUBLES, 0.0)
        for lane in range(LANES):
            vector = self.ir.insert_element(vector, self.ir.load(self.slot(index)), INT64(lane))
        return vector

    def commit(self, sound: Value, totals: Sequence[Value], largest: Value) -> Value:
        """Add to `sums` if the result can be trusted, and say whether it could."""
        with self.ir.if_then(sound):
            for index, total in enumerate(totals):
                slot = self.slot(index)
                self.ir.store(self.ir.fadd(self.ir.load(slot), total), slot)
            slot = self.slot(len(totals))
            self.ir.store(self.max(largest, self.ir.load(slot)), slot)
        return self.ir.zext(sound, INT64)
