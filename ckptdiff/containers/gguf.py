"""The GGUF format.

The gguf package decodes the values. Its reader takes seconds over a vocabulary, needs a local file
and cannot say what survives damage; hence this one for the header.
"""

from __future__ import annotations

import math
import struct
from functools import cache
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ckptdiff.containers.recipes import Unread
from ckptdiff.containers.walk import MAX_NAME, MAX_TENSORS, name_too_long, too_many
from ckptdiff.core.checkpoint import Damage, WeightFile
from ckptdiff.core.dtypes import BY_NAME, Array
from ckptdiff.core.errors import BeyondLimit, DamagedFile, Unsupported
from ckptdiff.core.files import Source
from ckptdiff.core.names import count
from ckptdiff.core.rounding import Rounding
from ckptdiff.core.tensors import Computed, Shape, Stored, Tensor, file_bytes

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 8_000_000  # settings and their items; a large vocabulary has about one million

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {
    "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64", "I8": "int8",
    "I16": "int16", "I32": "int32", "I64": "int64",
}  # fmt: skip
# Measured on real matrices. The other types' errors follow from their bits.
_ERRORS = {
    "Q8_0": 0.0056, "Q6_K": 0.019, "Q5_K": 0.037, "Q5_1": 0.039, "Q5_0": 0.045, "Q4_K": 0.074,
    "IQ4_XS": 0.079, "Q4_1": 0.081, "Q4_0": 0.091, "MXFP4": 0.118, "Q3_K": 0.156, "Q2_K": 0.305,
}  # fmt: skip


# For each weight, with its share of the scales.
BITS_BY_TYPE = {
    kind.name: 8 * size / block for kind, (block, size) in gguf.GGML_QUANT_SIZES.items()
}


class Blocks(Computed):
    def __init__(self, shape: Shape, raw: Tensor, kind: Type, calibrated: bool) -> None:
        run, self._size = gguf.GGML_QUANT_SIZES[kind]
        error = _ERRORS.get(kind.name, 2 * 2 ** (-8 * self._size / run))
        super().__init__(shape, run, [raw], Rounding(kind.name, error, run, calibrated))
        self._kind = kind

    def compute(self, first: int, stop: int) -> Array:
        # As one row, which the package decodes in one go.
        raw = self.pieces[0].read(first * self._size, stop * self._size)
        return np.asarray(gguf.dequantize(raw[None], self._kind))


def read_gguf(source: Source) -> WeightFile:
    """Whatever is wrong with the file comes back as `damage`."""
    file = WeightFile(source, "gguf")
    try:
        with source.open() as stream:
            _read(file, _Header(source, stream))
    except DamagedFile as damage:
        kind: Any = "truncated" if damage.form == "header-cut" else "unreadable"
        file.root, file.damage = None, Damage(kind, source.name, str(damage), form=damage.form)
    except BeyondLimit as limit:
        file.root, file.damage = None, Damage("limit", source.name, f"{source.name} {limit}")
    return file


class _Header:
    def __init__(self, source: Source, stream: Any) -> None:
        self._source, self._stream = source, stream
        self.position = self._entries = 0

    def malformed(self, problem: str) -> DamagedFile:
        return DamagedFile(self._source.name, problem, "malformed-header")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._source.size:
            problem = f"ends after {self._source.size:,} bytes, inside its header"
            raise DamagedFile(self._source.name, f"{problem}; no tensor survives", "header-cut")
        if self.position > MAX_HEADER_BYTES:
            raise BeyondLimit(f"has a header beyond the limit of {MAX_HEADER_BYTES >> 20} MB")
        return bytes(self._stream.read(size))

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def counted(self, entries: int) -> int:
        self._entries += entries
        if self._entries > MAX_ENTRIES:
            raise BeyondLimit(f"has more metadata than the limit of {MAX_ENTRIES:,} entries")
        return entries

    def value(self, key: str) -> Any:
        (kind,) = self.numbers("I")
        if is_list := kind == _ARRAY:
            kind, length = self.numbers("IQ")
        length = self.counted(length) if is_list else 1
        if kind == _STRING:
            items = [self.text() for _ in range(length)]
        elif kind in _NUMBERS:
            items = list(self.numbers(f"{length}{_NUMBERS[kind]}"))
        else:
            raise self.malformed(f"gives {key[:MAX_NAME]} the unknown type {kind}")
        return items if is_list else items[0]


def _read(file: WeightFile, header: _Header) -> None:
    _, version, tensors, settings = header.numbers("4sIQQ")
    if version not in (2, 3):
        if version in (1, 2 << 24, 3 << 24) or 3 < version < 16:
            form = "big-endian" if version >> 24 else f"version {version}"
            raise Unsupported(f"{file.source.name} is a {form} GGUF, which ckptdiff does not read")
        raise header.malformed(f"claims the GGUF version {version}")
    if tensors > MAX_TENSORS:
        raise too_many()
    metadata: dict[str, Any] = {}
    for _ in range(header.counted(settings)):
        if (key := header.text()) in metadata:
            raise header.malformed(f"lists the setting {key[:MAX_NAME]} twice")
        metadata[key] = header.value(key)
    file.metadata = metadata
    entries: dict[str, tuple[Shape, int, int]] = {}
    for _ in range(tensors):
        name, (axes,) = header.text(), header.numbers("I")
        if len(name) > MAX_NAME:
            raise name_too_long()
        if axes > 4 or name in entries:
            raise header.malformed(
                f"lists {name} " + (f"with {axes} axes" if axes > 4 else "twice")
            )
        *sizes, kind, offset = header.numbers(f"{axes}QIQ")
        if math.prod(filter(None, sizes)) >= 2**60:
            raise header.malformed(f"gives {name} an impossible shape")
        entries[name] = tuple(sizes[::-1]), kind, offset
    _lay_out(file, header, entries)


def _lay_out(file: WeightFile, header: _Header, entries: dict[str, tuple[Shape, int, int]]) -> None:
    source, metadata = file.source, file.metadata or {}
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise header.malformed("has an alignment that is no power of two")
    start = header.position + -header.position % alignment
    calibrated = any(key.startswith("quantize.imatrix") for key in metadata)
    tensors: dict[str, Tensor] = {}
    lost = []
    end: int | None = 0  # None after a tensor of unknown size
    for name, (shape, number, offset) in entries.items():
        if end is not None and offset != end + -end % alignment:
            raise header.malformed(f"has inconsistent offsets, from {name} on")
        if number not in gguf.GGML_QUANT_SIZES:
            tensors[name], end = Unread(f"the GGUF type {number}"), None
            continue
        kind = Type(number)
        run, size = gguf.GGML_QUANT_SIZES[kind]
        if (shape[-1] if shape else 1) % run:
            raise header.malformed(f"gives {name} rows that are no whole blocks of {kind.name}")
        end = offset + math.prod(shape) // run * size
        if kind.name in _PLAIN:
            tensors[name] = Stored(BY_NAME[_PLAIN[kind.name]], shape, source, start + offset)
        elif _decodes(kind):
            raw = file_bytes(source, start + offset, start + end)
            tensors[name] = Blocks(shape, raw, kind, calibrated)
        else:
            tensors[name] = Unread(f"the GGUF type {kind.name}")
        if start + end > source.size:
            lost.append(name)
    file.root = tensors
    if lost:
        message = (
            f"{source.name} ends after {source.size:,} of its {start + (end or 0):,} bytes: "
            f"{count(len(lost), 'tensor')} cut off, {len(tensors) - len(lost):,} intact"
        )
        file.damage = Damage("truncated", source.name, message, tuple(lost), "data-cut")


@cache
def _decodes(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
