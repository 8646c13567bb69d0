"""Starts the worker, keeps it for the next question, and holds it to its limits from outside."""

from __future__ import annotations

import atexit
import contextvars
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from ckptdiff.backends.answers import RELAYED_ERRORS, Midway, Serve, Unavailable
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import BackendBroke
from ckptdiff.core.files import keep_open

MAX_SECONDS = 120.0  # of the processor, so that a busy machine changes no verdict
MAX_IDLE_SECONDS = 120.0
MAX_BYTES = 4 << 30
_TICK_SECONDS = 0.1

# Loads this package by its place, as its site-packages would hide the other interpreter's own.
_START = """
import sys
if sys.version_info < (3, 10):
    sys.exit("it is Python %d.%d, and ckptdiff needs 3.10 or newer" % sys.version_info[:2])
sys.path[:] = sys.argv[3:] or [entry for entry in sys.path if entry]
import importlib.util
absent = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
if absent:
    sys.exit("it lacks " + " and ".join(absent))
spec = importlib.util.spec_from_file_location("ckptdiff", sys.argv[1])
sys.modules["ckptdiff"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from ckptdiff.backends.worker.serve import serve
serve(int(sys.argv[2]))
"""

_workers: dict[str | None, _Worker] = {}
_one_at_a_time = threading.Lock()


def ask_worker(
    python: str | None, function: str, arguments: Sequence[object], serve: Serve | None
) -> object:
    with _one_at_a_time:
        if python in _workers and _workers[python].process.poll() is not None:
            _workers.pop(python).stop()
        if python not in _workers:
            _workers[python] = _Worker(python)
        try:
            reply = _workers[python].ask(function, arguments, serve)
        except BaseException:  # Ctrl-C too: its next line would answer the wrong question
            _workers.pop(python).stop()
            raise
    if "error" in reply:
        raise RELAYED_ERRORS[reply["error"]](reply["message"])
    return reply["answer"]


@atexit.register
def stop_workers() -> None:
    while _workers:
        _workers.popitem()[1].stop()


def _forget_workers() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()
    _workers.clear()


if hasattr(os, "register_at_fork"):  # a forked child must not talk over its parent's pipes
    os.register_at_fork(after_in_child=_forget_workers)


class _Worker:
    def __init__(self, python: str | None) -> None:
        self._name = f"the process that asks transformers{f' ({python})' if python else ''}"
        self._imported: set[str] = set()
        self._steps, self._serving = 0, False
        package = str(Path(__file__).parents[1] / "__init__.py")
        path = [] if python else [os.path.abspath(entry) for entry in sys.path]
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (`stop` closes it)
            self.process = subprocess.Popen(
                [python or sys.executable, "-c", _START, package, str(os.getpid()), *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
            )
        except OSError as error:
            raise BackendBroke(f"{self._name} does not start: {error.strerror}") from error

    def ask(self, function: str, arguments: Sequence[object], serve: Serve | None) -> Config:
        module = function.partition(".")[0]
        if module not in self._imported:  # importing is not counted against the question
            reply = self._exchange(["serve.prepare", [module]], None, importing=True)
            if "error" in reply:
                return reply
            self._imported.add(module)
        return self._exchange([function, arguments], serve)

    def _exchange(self, question: object, serve: Serve | None, importing: bool = False) -> Config:
        line = f"{json.dumps(question, default=vars)}\n".encode()
        reply: Future[Config | None] = Future()

        def talk() -> None:
            try:
                with keep_open():
                    reply.set_result(self._talk(line, serve))
            except BaseException as error:
                reply.set_exception(error)

        # The context carries the listener for progress.
        threading.Thread(target=contextvars.copy_context().run, args=(talk,), daemon=True).start()
        self._watch(reply, importing)
        if (answer := reply.result()) is None:
            raise BackendBroke(
                f"{self._name} {self._last_words()}; this says nothing about the model"
            )
        return answer

    def _talk(self, question: bytes, serve: Serve | None) -> Config | None:
        assert self.process.stdout
        self._send(question)
        for line in self.process.stdout:
            # An interpreter may print a greeting before the worker takes over its output.
            if line.startswith(b'{"') and line.endswith(b"\n"):
                message: Config = json.loads(line)
                if "answer" in message or "error" in message:
                    return message
                self._steps, self._serving = self._steps + 1, True
                if serve and (data := serve(Midway(**message))) is not None:
                    self._send(data)
                self._serving = False
        return None

    def _send(self, data: bytes | memoryview) -> None:
        assert self.process.stdin
        with suppress(OSError):  # it has ended, as the next read shows
            self.process.stdin.write(data)
            self.process.stdin.flush()

    def _watch(self, reply: Future[Config | None], importing: bool) -> None:
        """A model that is being run takes what it takes, as long as it goes on reading weights."""
        import psutil

        with suppress(psutil.Error):  # it has ended
            usage = psutil.Process(self.process.pid)
            start = seconds = sum(usage.cpu_times()[:2])
            held, idle, steps = usage.memory_info().rss, 0.0, self._steps
            while not wait([reply], _TICK_SECONDS).done:
                seconds, before = sum(usage.cpu_times()[:2]), seconds
                # Ticks are counted, as the clock also runs while a laptop sleeps.
                idle = 0 if seconds - before > _TICK_SECONDS / 4 else idle + _TICK_SECONDS
                if self._serving or steps != self._steps:
                    start, idle, steps = seconds, 0, self._steps
                if idle > MAX_IDLE_SECONDS * (5 if importing else 1):
                    raise BackendBroke(f"{self._name} hangs; this says nothing about the model")
                if importing:
                    continue
                if seconds - start > MAX_SECONDS:
                    raise Unavailable(f"the model takes more than the limit of {MAX_SECONDS:g} s")
                if usage.memory_info().rss - held > MAX_BYTES:
                    limit = f"{MAX_BYTES / 2**30:g} GiB"
                    raise Unavailable(f"the model takes more memory than the limit of {limit}")

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode
        if code is not None and code < 0:
            return f"was ended by signal {-code}" + (
                ", perhaps for lack of memory" if (code == -9) else ""
            )
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 300, 0))
        last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"ended without an answer{f': {last}' if last else ''}"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._errors):
            with suppress(OSError):
                stream and stream.close()
