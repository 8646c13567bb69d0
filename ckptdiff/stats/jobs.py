"""Cutting tensors into ranges and running them on every core."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from ckptdiff.core.dtypes import Array
from ckptdiff.core.files import keep_open
from ckptdiff.core.progress import Progress
from ckptdiff.core.tensors import Tensor
from ckptdiff.stats import cluster

Result = TypeVar("Result")

# Shared by the tensors read in step. Large enough that threads seldom meet at the GIL.
CHUNK_BYTES = 2 << 20
_SCATTERED_CHUNK_BYTES = 4 << 20
# Ranges depend on the tensors alone, so sums are the same for any number of workers.
JOB_BYTES = 32 << 20
_MOST_RANGES_IN_A_JOB = 512
_MOST_DEFAULT_THREADS = 32

_thread = threading.local()


@dataclass(frozen=True)
class Range:
    """Items `start` to `stop` of tensors that are read in step."""

    tensors: tuple[Tensor, ...]
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * sum(tensor.dtype.itemsize for tensor in self.tensors)

    def chunks(self) -> Iterator[tuple[int, list[Array]]]:
        """Each chunk's position and stored items, in buffers that the next chunk overwrites."""
        scattered = any(tensor.scattered for tensor in self.tensors)
        size = _SCATTERED_CHUNK_BYTES if scattered else CHUNK_BYTES // len(self.tensors)
        step = size // max(tensor.dtype.itemsize for tensor in self.tensors)
        count = 0
        for start in range(self.start, self.stop, step):
            if count != min(step, self.stop - start):
                count = min(step, self.stop - start)
                buffers = [
                    reused_buffer(slot, count * tensor.dtype.itemsize)
                    for slot, tensor in enumerate(self.tensors)
                ]
                items = [b.view(t.dtype.numpy) for b, t in zip(buffers, self.tensors, strict=True)]
            for tensor, buffer in zip(self.tensors, buffers, strict=True):
                tensor.read_into(start * tensor.dtype.itemsize, buffer)
            yield start, items


def reused_buffer(slot: int, size: int) -> Array:
    buffers: dict[int, Array] = _thread.__dict__.setdefault("buffers", {})
    if slot not in buffers or buffers[slot].size < size:
        padded = np.empty(max(size, CHUNK_BYTES) + 64, np.uint8)
        buffers[slot] = padded[-padded.ctypes.data % 64 :]
    return buffers[slot][:size]


@dataclass(frozen=True)
class Workers:
    """Who does the reading: `jobs` threads, by default one for each core; or a Dask cluster."""

    jobs: int | None = None
    scheduler: str | None = None

    def run(
        self, work: Callable[[Range], Result], groups: Sequence[tuple[Tensor, ...]], label: str
    ) -> Iterator[tuple[int, Result]]:
        """Apply `work` to every range of every group. Yields (group index, result), in order."""
        progress = Progress(label, sum(tensor.nbytes for group in groups for tensor in group))
        jobs = list(islice(stream := _jobs(groups), 1))
        if not jobs:
            return
        with cluster.connected(self.scheduler) if self.scheduler else self._threads() as pool:
            submit, width = pool
            for job, results in _in_order(submit, work, chain(jobs, stream), 4 * width):
                progress.advance(sum(part.nbytes for _, part in job))
                yield from zip((index for index, _ in job), results, strict=True)

    @contextmanager
    def _threads(self) -> Iterator[tuple[Callable[..., Any], int]]:
        threads = self.jobs or min(_cores(), _MOST_DEFAULT_THREADS)
        pool = ThreadPoolExecutor(threads)
        try:
            yield pool.submit, threads
        finally:
            pool.shutdown(cancel_futures=True)


Job = list[tuple[int, Range]]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _jobs(groups: Sequence[tuple[Tensor, ...]]) -> Iterator[Job]:
    job: Job = []
    size = 0
    for index, group in enumerate(groups):
        step = JOB_BYTES // max(tensor.dtype.itemsize for tensor in group)
        for start in range(0, group[0].units, step):
            part = Range(group, start, min(start + step, group[0].units))
            job.append((index, part))
            size += part.nbytes
            if size >= JOB_BYTES or len(job) >= _MOST_RANGES_IN_A_JOB:
                yield job
                job, size = [], 0
    if job:
        yield job


def _in_order(
    submit: Callable[..., Any], work: Callable[[Range], Result], jobs: Iterable[Job], ahead: int
) -> Iterator[tuple[Job, list[Result]]]:
    """Only a few jobs wait at a time, so memory does not grow with the checkpoint."""
    waiting: deque[tuple[Job, Future[list[Result]]]] = deque()
    for job in jobs:
        waiting.append((job, submit(_run_job, work, [part for _, part in job])))
        if len(waiting) >= ahead:
            oldest, future = waiting.popleft()
            yield oldest, future.result()
    for job, future in waiting:
        yield job, future.result()


def _run_job(work: Callable[[Range], Result], parts: list[Range]) -> list[Result]:
    with keep_open():
        return [work(part) for part in parts]
