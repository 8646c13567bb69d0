"""The loop around a kernel:

    int64 stream(pread, int64 sides[][4], int64 count, int64 block, double *sums)

A side is a file descriptor, an offset, an item size and a buffer; with a negative descriptor the
buffer holds the values already. It stops at the first block that it cannot read in full or that
the kernel declines, and returns how many values were taken.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

_INT, _INT64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_PREAD = ir.FunctionType(_INT64, [_INT, _BYTES, _INT64, _INT64])


def add_stream(kernel: Any, side_count: int) -> None:
    arguments = [_PREAD.as_pointer(), _INT64.as_pointer(), _INT64, _INT64, kernel.args[3].type]
    function = ir.Function(kernel.module, ir.FunctionType(_INT64, arguments), "stream")
    pread, sides, count, block, sums = function.args
    entry, head, work, stop = (function.append_basic_block() for _ in range(4))
    code = ir.IRBuilder(entry)
    code.branch(head)

    code.position_at_end(head)
    done = code.phi(_INT64)
    done.add_incoming(_INT64(0), entry)
    left = code.sub(count, done)
    length = code.select(code.icmp_signed("<", left, block), left, block)
    code.cbranch(code.icmp_signed(">", left, _INT64(0)), work, stop)

    code.position_at_end(work)
    blocks = []
    for side in range(side_count):
        descriptor, offset, size, buffer = (
            code.load(code.gep(sides, [_INT64(4 * side + field)])) for field in range(4)
        )
        passed, wanted = code.mul(done, size), code.mul(length, size)
        in_file = code.icmp_signed(">=", descriptor, _INT64(0))
        blocks.append(code.inttoptr(code.select(in_file, buffer, code.add(buffer, passed)), _BYTES))
        with code.if_then(in_file):
            request = [code.trunc(descriptor, _INT), blocks[-1], wanted, code.add(offset, passed)]
            with code.if_then(code.icmp_signed("!=", code.call(pread, request), wanted)):
                code.ret(done)
    taken = code.call(kernel, [blocks[0], blocks[-1], length, sums])
    done.add_incoming(code.add(done, length), code.block)
    code.cbranch(code.icmp_signed("!=", taken, _INT64(0)), head, stop)

    code.position_at_end(stop)
    code.ret(done)
