"""Element types, under torch's names, with their spellings in each container.

numpy lacks bfloat16 and the 8-bit floats. ml_dtypes has them, but takes 0.7 s to import, which is
longer than most commands run; so they are held as integers and decoded here.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.lazy import cached_property

Array = NDArray[Any]


class FloatFormat(NamedTuple):
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    largest: float


_FLOAT_FORMATS = {
    "float64": FloatFormat(52, -1022, sys.float_info.max),
    "float32": FloatFormat(23, -126, (2 - 2**-23) * 2.0**127),
    "bfloat16": FloatFormat(7, -126, (2 - 2**-7) * 2.0**127),
    "float16": FloatFormat(10, -14, 65504.0),
    "float8_e4m3fn": FloatFormat(3, -6, 448.0),
    "float8_e5m2": FloatFormat(2, -14, 57344.0),
    "float8_e4m3fnuz": FloatFormat(3, -7, 240.0),
    "float8_e5m2fnuz": FloatFormat(2, -15, 57344.0),
    "float8_e8m0fnu": FloatFormat(0, -127, 2.0**127),
}


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    # "opaque" types pack their values in a way that only their writer knows: they compare by bytes.
    kind: Literal["float", "int", "complex", "opaque"]
    safetensors: str | None = None
    torch_storage: str | None = None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The unit in which values are read: one element, or one byte of a sub-byte type."""
        if self.kind == "opaque" or self.name.startswith(("bfloat", "float8")):
            return np.dtype(f"u{self.itemsize}")
        return np.dtype(self.name)

    @cached_property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def format(self) -> FloatFormat:
        return _FLOAT_FORMATS[self.name]

    @property
    def half_step(self) -> float:
        """The largest relative error that rounding to this float type leaves."""
        return 2.0 ** -(self.format.mantissa_bits + 1)

    @property
    def is_plain_float(self) -> bool:
        """Narrower floats mean nothing without a scale."""
        return self.kind == "float" and self.bits > 8

    def decode(self, raw: Array) -> Array:
        """The values that `raw` stands for, exactly, in a type that numpy can compute with."""
        if self.name == "bfloat16":
            wide = raw.astype(np.uint32)
            wide <<= 16
            return wide.view(np.float32)
        if self.name.startswith("float8"):
            return np.asarray(self._byte_values[raw])
        if self.name == "bool":
            return raw.view(np.uint8)
        return raw.astype(np.float32) if self.name == "float16" else raw

    def encode(self, values: Array) -> Array:
        """`values` as this type stores them, rounded as torch rounds them."""
        with np.errstate(all="ignore"):
            if self.name == "bfloat16":
                bits = values.astype(np.float32, copy=False).view(np.uint32)
                nearest = np.asarray(bits >> 16)
                nearest &= 1
                nearest += 0x7FFF
                nearest += bits
                nearest >>= 16
                nearest[np.isnan(values)] = 0x7FC0
                return nearest.astype(np.uint16)
            if self.kind == "opaque" or self.name.startswith("float8"):
                raise CkptdiffError(f"ckptdiff does not compute new {self.name} values")
            return values.astype(self.numpy)

    def round(self, values: Array) -> Array:
        """The nearest values of this float type, ties to even, as float64."""
        mantissa_bits, min_exponent, largest = self.format
        with np.errstate(all="ignore"):
            wide: Array = values.astype(np.float64)
            step = np.maximum(np.frexp(wide)[1] - 1, min_exponent) - mantissa_bits
            rounded = np.ldexp(np.rint(np.ldexp(wide, -step)), step)
            return np.where(np.abs(rounded) > largest, np.copysign(np.inf, wide), rounded)

    def overflows(self, value: float) -> bool:
        return bool(np.isinf(self.round(np.array(value))))

    @cached_property
    def _byte_values(self) -> Array:
        mantissa_bits, min_exponent, largest = self.format
        byte = np.arange(256)
        if self.name == "float8_e8m0fnu":  # an exponent and nothing else
            return np.where(byte == 255, np.nan, np.ldexp(1.0, byte - 127)).astype(np.float32)
        exponent, fraction = np.divmod(byte & 0x7F, 1 << mantissa_bits)
        significand = (exponent > 0) + fraction / (1 << mantissa_bits)
        size = np.ldexp(significand, np.maximum(exponent, 1) - 1 + min_exponent)
        size[size > largest] = np.nan
        if self.name == "float8_e5m2":
            size[byte & 0x7F == 0x7C] = np.inf
        if self.name.endswith("fnuz"):  # its one NaN takes the place of negative zero
            size[0x80] = np.nan
        return np.asarray(np.where(byte & 0x80, -size, size), np.float32)

    def __str__(self) -> str:
        return self.name


_ALL = (
    DType("float64", 64, "float", "F64", "DoubleStorage"),
    DType("float32", 32, "float", "F32", "FloatStorage"),
    DType("float16", 16, "float", "F16", "HalfStorage"),
    DType("bfloat16", 16, "float", "BF16", "BFloat16Storage"),
    DType("float8_e4m3fn", 8, "float", "F8_E4M3"),
    DType("float8_e5m2", 8, "float", "F8_E5M2"),
    DType("float8_e4m3fnuz", 8, "float", "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 8, "float", "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 8, "float", "F8_E8M0"),
    DType("int64", 64, "int", "I64", "LongStorage"),
    DType("int32", 32, "int", "I32", "IntStorage"),
    DType("int16", 16, "int", "I16", "ShortStorage"),
    DType("int8", 8, "int", "I8", "CharStorage"),
    DType("uint64", 64, "int", "U64"),
    DType("uint32", 32, "int", "U32"),
    DType("uint16", 16, "int", "U16"),
    DType("uint8", 8, "int", "U8", "ByteStorage"),
    DType("bool", 8, "int", "BOOL", "BoolStorage"),
    DType("complex128", 128, "complex", None, "ComplexDoubleStorage"),
    DType("complex64", 64, "complex", "C64", "ComplexFloatStorage"),
    DType("complex32", 32, "opaque"),
    DType("float4_e2m1fn", 4, "opaque", "F4"),
    DType("float6_e2m3fn", 6, "opaque", "F6_E2M3"),
    DType("float6_e3m2fn", 6, "opaque", "F6_E3M2"),
    DType("qint8", 8, "opaque", None, "QInt8Storage"),
    DType("quint8", 8, "opaque", None, "QUInt8Storage"),
    DType("qint32", 32, "opaque", None, "QInt32Storage"),
    DType("quint4x2", 8, "opaque", None, "QUInt4x2Storage"),
    DType("quint2x4", 8, "opaque", None, "QUInt2x4Storage"),
    DType("bits16", 16, "opaque"),
    *(DType(name, 8, "opaque") for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
)

BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in _ALL if dtype.safetensors}
BY_TORCH_STORAGE = {dtype.torch_storage: dtype for dtype in _ALL if dtype.torch_storage}

FLOAT32 = BY_NAME["float32"]
UINT8 = BY_NAME["uint8"]
BFLOAT16 = BY_NAME["bfloat16"]
FLOAT16 = BY_NAME["float16"]
HALF_PRECISION = (BFLOAT16, FLOAT16)


def narrowest_dtype(values: Array) -> DType:
    """Values keep the few bits of the narrowest dtype that they went through."""
    return next((each for each in HALF_PRECISION if (each.round(values) == values).all()), FLOAT32)
