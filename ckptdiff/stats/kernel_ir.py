"""The fused pass over two chunks, as LLVM IR with explicit vectors, for any pair of dtypes.

    int64 difference(A *a, B *b, int64 vectors, double sums[10])

It adds to `sums` (a², b², (a-b)², ab, changed, beyond tolerance, not a cast; then the maximum
gap; then come atol and rtol as inputs) and returns 1. All arithmetic is in float64, where the
squares of narrower types can neither overflow nor vanish. If a sum shows that a value was not
finite, or was an integer too large for float64, it adds nothing and returns 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ckptdiff.dtypes import DType
from ckptdiff.stats.sums import roundings

LANES = 8
Value = Any

_DOUBLE, _INT64 = ir.DoubleType(), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()
_DOUBLES, _INTS = ir.VectorType(_DOUBLE, LANES), ir.VectorType(_INT64, LANES)
_FAST = ("contract",)  # allows fused multiply-add, and nothing that would hide a NaN
_COMPARED_AT_ONCE = 4


def supports(dtype: DType) -> bool:
    return dtype.kind == "int" or (
        dtype.kind == "float" and dtype.name not in ("float64", "float8_e8m0fnu")
    )


def build(types: tuple[DType, DType], tolerant: bool) -> str:
    module = ir.Module()
    signature = ir.FunctionType(_INT64, [_BYTES, _BYTES, _INT64, _DOUBLE.as_pointer()])
    _Kernel(ir.Function(module, signature, "difference"), types, tolerant).emit()
    return str(module)


def _splat(kind: Any, value: float) -> Value:
    return ir.Constant(kind, [ir.Constant(kind.element, value)] * kind.count)


def _lanes(bits: int, count: int = LANES) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


class _Kernel:
    def __init__(self, function: Any, types: tuple[DType, DType], tolerant: bool) -> None:
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.a, self.b, self.vectors, self.sums = function.args
        self.types = types
        self.tolerant = tolerant

    def emit(self) -> None:
        zero = _splat(_DOUBLES, 0.0)
        start, equal_squares = _INT64(0), zero
        if self.types[0] == self.types[1]:
            start, equal_squares = self._equal_prefix()
        self.atol, self.rtol = (self._broadcast(self.ir.load(self._slot(i))) for i in (8, 9))
        none = _splat(_INTS, 0)
        initial = [equal_squares, equal_squares, zero, equal_squares, none, none, none, zero]
        _, totals = self._loop(start, 1, initial, self._accumulate)
        self._commit(totals)

    def _equal_prefix(self) -> tuple[Value, Value]:
        """While the bytes are equal, the squares of one side are all that is needed."""
        dtype = self.types[0]

        def equal(i: Value) -> Value:
            words = _lanes(64, _COMPARED_AT_ONCE * dtype.itemsize)
            a, b = (self._load(side, i, dtype, words) for side in (self.a, self.b))
            mask = ir.IntType(words.count)
            differing = self.ir.bitcast(self.ir.icmp_unsigned("!=", a, b), mask)
            return self.ir.icmp_unsigned("==", differing, mask(0))

        def add_squares(i: Value, sums: Sequence[Value]) -> list[Value]:
            places = (self.ir.add(i, _INT64(k)) for k in range(_COMPARED_AT_ONCE))
            values = [self._decode(self.a, place, dtype) for place in places]
            return [self._add_product(s, v, v) for s, v in zip(sums, values, strict=True)]

        zeros = [_splat(_DOUBLES, 0.0)] * _COMPARED_AT_ONCE
        end, (total, *others) = self._loop(_INT64(0), len(zeros), zeros, add_squares, equal)
        for other in others:
            total = self.ir.fadd(total, other)
        return end, total

    def _accumulate(self, i: Value, sums: Sequence[Value]) -> list[Value]:
        squares_a, squares_b, squares_gap, dot, changed, far, uncast, largest = sums
        a, b = self._decode(self.a, i, self.types[0]), self._decode(self.b, i, self.types[1])
        gap = self._abs(self.ir.fsub(a, b))
        differs = self.ir.fcmp_ordered("!=", a, b)
        if self.tolerant:
            allowed = self.ir.fadd(self.atol, self.ir.fmul(self.rtol, self._abs(b)))
            far = self._count(far, self.ir.fcmp_ordered(">", gap, allowed))
        if any(roundings(*self.types)):
            uncast = self._count(uncast, self._not_a_cast(a, b, differs))
        return [
            self._add_product(squares_a, a, a),
            self._add_product(squares_b, b, b),
            self._add_product(squares_gap, gap, gap),
            self._add_product(dot, a, b),
            self._count(changed, differs),
            far,
            uncast,
            self._max(gap, largest),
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
        power = self._mask(value, 0x7FF << 52)
        power = self._max(power, _splat(_DOUBLES, 2.0**min_exponent))
        larger = self.ir.fmul(power, _splat(_DOUBLES, 1.5 * 2.0 ** (52 - mantissa_bits)))
        return self.ir.fsub(self.ir.fadd(value, larger), larger)

    def _commit(self, totals: list[Value]) -> None:
        if not any(roundings(*self.types)):
            totals[6] = totals[4]
        *sums, largest = totals
        scalars = [self._reduce(vector, self.ir.fadd) for vector in sums]
        limit = 2.0**106 if any(t.kind == "int" and t.bits == 64 for t in self.types) else 1e300
        sound = self.ir.fcmp_ordered("<", self.ir.fadd(scalars[0], scalars[1]), _DOUBLE(limit))
        with self.ir.if_then(sound):
            for index, scalar in enumerate(scalars):
                slot = self._slot(index)
                self.ir.store(self.ir.fadd(self.ir.load(slot), scalar), slot)
            slot = self._slot(len(scalars))
            self.ir.store(self._max(self._reduce(largest, self._max), self.ir.load(slot)), slot)
        self.ir.ret(self.ir.zext(sound, _INT64))

    def _decode(self, side: Value, i: Value, dtype: DType) -> Value:
        raw = self._load(side, i, dtype, _lanes(dtype.bits))
        if dtype.kind == "int":
            signed = dtype.name.startswith("int")
            return (self.ir.sitofp if signed else self.ir.uitofp)(raw, _DOUBLES)
        if dtype.bits == 8:
            return self._decode_float8(raw, dtype)
        if dtype.name == "bfloat16":
            raw = self.ir.shl(self.ir.zext(raw, _lanes(32)), _splat(_lanes(32), 16))
        return self._widen(raw, ir.HalfType() if dtype.name == "float16" else ir.FloatType())

    def _decode_float8(self, raw: Value, dtype: DType) -> Value:
        """Line its fields up with float16's, then correct the exponent's bias."""
        mantissa_bits, min_exponent, _ = dtype.format
        words = _lanes(16)
        wide = self.ir.zext(raw, words)
        size = self.ir.and_(wide, _splat(words, 0x7F))
        sign = self.ir.shl(self.ir.xor(wide, size), _splat(words, 8))
        half = self.ir.or_(sign, self.ir.shl(size, _splat(words, 10 - mantissa_bits)))
        if dtype.name != "float8_e5m2":
            bits, nan = (wide, 0x80) if dtype.name.endswith("fnuz") else (size, 0x7F)
            is_nan = self.ir.icmp_unsigned("==", bits, _splat(words, nan))
            half = self.ir.select(is_nan, _splat(words, 0x7E00), half)
        value = self._widen(half, ir.HalfType())
        return self.ir.fmul(value, _splat(_DOUBLES, 2.0 ** (min_exponent + 14)))

    def _widen(self, bits: Value, kind: Any) -> Value:
        return self.ir.fpext(self.ir.bitcast(bits, ir.VectorType(kind, LANES)), _DOUBLES)

    def _loop(
        self,
        start: Value,
        step: int,
        initial: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], list[Value]],
        condition: Callable[[Value], Value] | None = None,
    ) -> tuple[Value, list[Value]]:
        """Fold `body` over the vectors from `start`. Returns where it stopped, and the state."""
        entry = self.ir.block
        head, test, work, done = (self.ir.append_basic_block() for _ in range(4))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        i, *state = phis = [self.ir.phi(value.type) for value in (start, *initial)]
        following = self.ir.add(i, _INT64(step))
        self.ir.cbranch(self.ir.icmp_signed("<=", following, self.vectors), test, done)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition(i) if condition else ir.IntType(1)(1), work, done)
        self.ir.position_at_end(work)
        updated = [following, *body(i, state)]
        for phi, first, later in zip(phis, (start, *initial), updated, strict=True):
            phi.add_incoming(first, entry)
            phi.add_incoming(later, work)
        self.ir.branch(head)
        self.ir.position_at_end(done)
        return i, state

    def _load(self, side: Value, i: Value, dtype: DType, kind: Any) -> Value:
        address = self.ir.gep(side, [self.ir.mul(i, _INT64(LANES * dtype.itemsize))])
        return self.ir.load(self.ir.bitcast(address, kind.as_pointer()), align=1)

    def _slot(self, index: int) -> Value:
        return self.ir.gep(self.sums, [_INT64(index)])

    def _add_product(self, total: Value, x: Value, y: Value) -> Value:
        return self.ir.fadd(total, self.ir.fmul(x, y, flags=_FAST), flags=_FAST)

    def _count(self, counts: Value, condition: Value) -> Value:
        return self.ir.sub(counts, self.ir.sext(condition, _INTS))

    def _mask(self, value: Value, bits: int) -> Value:
        masked = self.ir.and_(self.ir.bitcast(value, _INTS), _splat(_INTS, bits))
        return self.ir.bitcast(masked, _DOUBLES)

    def _abs(self, value: Value) -> Value:
        return self._mask(value, (1 << 63) - 1)

    def _max(self, x: Value, y: Value) -> Value:
        return self.ir.select(self.ir.fcmp_ordered(">", x, y), x, y)

    def _broadcast(self, scalar: Value) -> Value:
        vector = _splat(_DOUBLES, 0.0)
        for lane in range(LANES):
            vector = self.ir.insert_element(vector, scalar, ir.IntType(32)(lane))
        return vector

    def _reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        if vector.type == _INTS:
            vector = self.ir.sitofp(vector, _DOUBLES)
        total, *others = (self.ir.extract_element(vector, ir.IntType(32)(i)) for i in range(LANES))
        for other in others:
            total = combine(total, other)
        return total
