"""CRC-32 over ranges, so that it runs on the same workers as every other statistic."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from ckptdiff.core.tensors import Tensor
from ckptdiff.stats.jobs import Range, Workers

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 holds its polynomials with the lowest power in the highest bit


def checksums(tensors: Sequence[Tensor], workers: Workers) -> list[int]:
    results = [0] * len(tensors)
    for index, (crc, size) in workers.run(_of_range, [(t,) for t in tensors], "checksums"):
        results[index] = _shifted(results[index], size) ^ crc
    return results


def _of_range(part: Range) -> tuple[int, int]:
    crc = 0
    for _, (raw,) in part.chunks():
        crc = zlib.crc32(raw.data, crc)
    return crc, part.nbytes


def _shifted(crc: int, size: int) -> int:
    """`crc` times x to the power of 8 * size. zlib's crc32_combine is not in Python."""
    power = _ONE >> 8
    while size and crc:
        crc = _product(crc, power) if size & 1 else crc
        power, size = _product(power, power), size >> 1
    return crc


def _product(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        product ^= b if a & (_ONE >> bit) else 0
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product
