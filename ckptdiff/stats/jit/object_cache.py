"""Keeps compiled kernels beside the package's bytecode, since compiling is slow to start.

Machine code is trusted as that bytecode is, so it stays out of the prediction cache, which users
may share or restore from elsewhere.
"""

from __future__ import annotations

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def object_code(recipe: str, compile_it: Callable[[], bytes]) -> bytes:
    """`recipe` is all that the code depends on: the source, the compiler and the processor."""
    folder = Path(importlib.util.cache_from_source(__file__)).parent
    path = folder / f"kernel-{_digest(recipe.encode()).decode()}.o"
    with suppress(OSError):
        checksum, _, code = path.read_bytes().partition(b"\n")
        if checksum == _digest(code):  # unlike a file that another process is still writing
            return code
    code = compile_it()
    if not sys.dont_write_bytecode:
        with suppress(OSError):
            path.write_bytes(_digest(code) + b"\n" + code)
    return code


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
