"""Compiles and calls the fused kernels. Where that is impossible, numpy does the work."""

from __future__ import annotations

import ctypes
import importlib
import platform
from dataclasses import dataclass
from functools import cache
from typing import Any

from ckptdiff.core.dtypes import Array, DType
from ckptdiff.core.forks import lock_that_forks_wait_for
from ckptdiff.stats.jit.object_cache import object_code

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_KERNEL = ctypes.CFUNCTYPE(_COUNT, _POINTER, _POINTER, _COUNT, _POINTER)
_STREAM = ctypes.CFUNCTYPE(_COUNT, _POINTER, _POINTER, _COUNT, _COUNT, _POINTER)
_compiling = lock_that_forks_wait_for()  # LLVM's binding takes a lock of its own inside


@dataclass(frozen=True)
class Compiled:
    call: Any  # both release the GIL
    stream: Any
    step: int
    engine: object  # owns the machine code


def kernel(name: str, types: tuple[DType, ...], tolerant: bool = False) -> Compiled | None:
    with _compiling:
        return _compile(name, types, tolerant)


@cache
def _compile(name: str, types: tuple[DType, ...], tolerant: bool) -> Compiled | None:
    if any(
        t.kind not in ("int", "float") or t.name in ("float64", "float8_e8m0fnu") for t in types
    ):
        return None
    try:
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
        # Without half-precision instructions LLVM would call a runtime that is not linked in.
        if not features.get("f16c") and platform.machine().lower() not in ("arm64", "aarch64"):
            return None
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        processor = {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
        machine = llvm.Target.from_triple(triple).create_target_machine(
            **processor, opt=1, jit=True
        )
        llvm.check_jit_execution()
        kind = getattr(importlib.import_module(f"{__name__}.{name}"), name.title())
        source = kind(types, tolerant).source()
        code = object_code(
            f"{llvm.llvm_version_info} {triple} {processor} {source}",
            lambda: machine.emit_object(llvm.parse_assembly(source)),
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    except (ImportError, OSError, RuntimeError):  # no wheel, or executable memory is forbidden
        return None
    find = engine.get_function_address
    return Compiled(_KERNEL(find("kernel")), _STREAM(find("stream")), kind.STEP, engine)


def address(chunk: Array) -> int:
    # Several times quicker than `chunk.ctypes.data`, and this runs under the GIL.
    return ctypes.addressof(ctypes.c_char.from_buffer(chunk.data))
