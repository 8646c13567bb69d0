"""The floor: two threads that read files into one reused buffer each, and do nothing else."""

import mmap
import os
import sys
import threading

BLOCK = 512 << 10


def _read_half(paths, half):
    buffer = mmap.mmap(-1, BLOCK)  # page-aligned, which copies faster
    for path in paths:
        with open(path, "rb") as file:
            middle = os.path.getsize(path) // (2 * BLOCK) * BLOCK
            for offset in range(half * middle, (half + 1) * middle, BLOCK):
                os.preadv(file.fileno(), [buffer], offset)


def plain_read(*paths):
    threads = [threading.Thread(target=_read_half, args=(paths, half)) for half in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    plain_read(*sys.argv[1:])
