"""Compiles and calls the fused kernels. Where that is impossible, numpy does the work."""

from __future__ import annotations

import ctypes
import math
import platform
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from ckptdiff.dtypes import Array, DType
from ckptdiff.stats.sums import Difference, Tolerance

Kernel = Callable[[int, int, int, Any], int]

_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
)
_compiling = threading.Lock()


class RunningSums:
    """The sums over one range, kept where the kernel can add to them without the GIL."""

    def __init__(self, kernel: Kernel, lanes: int, tolerance: Tolerance) -> None:
        self._kernel = kernel
        self._lanes = lanes
        self._tolerance = tolerance
        self._sums = (ctypes.c_double * 10)(*[0.0] * 8, tolerance.atol, tolerance.rtol)
        self._chunk: Array | None = None

    @staticmethod
    def start(types: tuple[DType, DType], tolerance: Tolerance) -> RunningSums | None:
        with _compiling:
            compiled = _compile(types, bool(tolerance))
        return RunningSums(compiled[0], compiled[1], tolerance) if compiled else None

    def add(self, a: Array, b: Array) -> int:
        """Returns how many leading values it took: none if any is not finite, or too large."""
        if a is not self._chunk:
            self._chunk, self._addresses = a, (a.ctypes.data, b.ctypes.data)
        vectors = a.size // self._lanes
        taken = vectors and self._kernel(*self._addresses, vectors, self._sums)
        return vectors * self._lanes if taken else 0

    def result(self) -> Difference:
        squares_a, squares_b, squares_gap, dot, changed, far, uncast, max_abs = self._sums[:8]
        norm_a, norm_b = math.sqrt(squares_a), math.sqrt(squares_b)
        return Difference(
            changed=int(changed),
            max_abs=max_abs,
            l2=math.sqrt(squares_gap),
            norm_a=norm_a,
            norm_b=norm_b,
            cosine=dot / norm_a / norm_b if norm_a and norm_b else 0.0,
            close=not (far if self._tolerance else changed),
            cast=not uncast,
        )


@cache
def _compile(types: tuple[DType, DType], tolerant: bool) -> tuple[Kernel, int, object] | None:
    try:
        import llvmlite.binding as llvm

        from ckptdiff.stats import kernel_ir

        features = llvm.get_host_cpu_features()
        # Without half-precision instructions LLVM would call a runtime that is not linked in.
        if not features.get("f16c") and platform.machine().lower() not in ("arm64", "aarch64"):
            return None
        if not all(map(kernel_ir.supports, types)):
            return None
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2, jit=True
        )
        llvm.check_jit_execution()
        module = llvm.parse_assembly(kernel_ir.build(types, tolerant))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
    except (ImportError, OSError, RuntimeError):  # no wheel, or executable memory is forbidden
        return None
    # The engine owns the machine code, so it stays in the cache with the function.
    return _SIGNATURE(engine.get_function_address("difference")), kernel_ir.LANES, engine


def available(types: tuple[DType, DType]) -> bool:
    return RunningSums.start(types, Tolerance()) is not None
