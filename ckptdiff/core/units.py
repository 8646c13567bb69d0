"""Sizes as people write and read them."""

from __future__ import annotations

import re

from ckptdiff.core.errors import CkptdiffError


def parse_size(size: str | int) -> int:
    """ "5GB", "500 MiB" or a number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if match:
        power = " KMGT".index(match[2] or " ")
        if total := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return total
    raise CkptdiffError(f"{size} is not a size; write it like 5GB or 500MB")


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} TB"
