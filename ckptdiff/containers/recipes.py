"""Tensors of a torch file that are not simply its bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckptdiff.core.dtypes import Array, DType
from ckptdiff.core.errors import Unsupported
from ckptdiff.core.tensors import Tensor

_UNKNOWN = DType("unknown", 8, "opaque")


class Unread(Tensor):
    """Holds the place of a tensor whose values are out of reach, so that nothing can drop it."""

    __slots__ = ("form",)

    def __init__(self, form: str, dtype: DType | None = None, shape: Sequence[int] = ()):
        super().__init__(dtype or _UNKNOWN, shape)
        self.form = form

    @property
    def is_meta(self) -> bool:
        """Then its dtype and shape are known, and nobody has its values."""
        return self.dtype != _UNKNOWN

    @property
    def reason(self) -> str:
        if self.is_meta:
            return "saved from the meta device, without values"
        return f"saved with {self.form}, which ckptdiff does not read"

    @property
    def units(self) -> int:
        # Readers ask this first, and so stop before they plan for a size that no file backs.
        raise Unsupported(f"a tensor was {self.reason}; ckptdiff verify names it")

    def read_into(self, start: int, out: Array) -> None:
        _ = self.units


class Signed(Tensor):
    """A view with torch's lazy `neg` or `conj` bit, which is saved beside the unchanged bytes."""

    __slots__ = ("base", "conjugated", "negated")

    def __init__(self, base: Tensor, negated: bool, conjugated: bool) -> None:
        super().__init__(base.dtype, base.shape)
        self.base = base
        self.negated = negated
        self.conjugated = conjugated

    @property
    def scattered(self) -> bool:
        return self.base.scattered

    def identity(self) -> object:
        return (self.base.identity(), self.negated, self.conjugated)

    def read_into(self, start: int, out: Array) -> None:
        self.base.read_into(start, out)
        size = self.dtype.itemsize
        if self.dtype.name.startswith("complex"):
            out[size // 2 - 1 :: size] ^= 0x80 * self.negated
            out[size - 1 :: size] ^= 0x80 * (self.negated != self.conjugated)
        elif self.negated and self.dtype.kind == "float":
            out[size - 1 :: size] ^= 0x80
        elif self.negated:
            items = out.view(f"u{size}")
            np.negative(items, out=items)
