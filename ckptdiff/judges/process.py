"""Starts the worker, keeps it for the next question, and holds it to its limits from outside."""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptdiff.core.errors import JudgeBroke
from ckptdiff.judges.answers import RELAYED_ERRORS, Unavailable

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
from ckptdiff.judges.worker.serve import serve
serve(int(sys.argv[2]))
"""

_workers: dict[str | None, _Worker] = {}
_one_at_a_time = threading.Lock()


def ask_worker(python: str | None, function: str, arguments: Sequence[Any]) -> Any:
    with _one_at_a_time:
        if python in _workers and _workers[python].process.poll() is not None:
            _workers.pop(python).stop()
        if python not in _workers:
            _workers[python] = _Worker(python)
        try:
            reply = _workers[python].ask(function, arguments)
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
            raise JudgeBroke(f"{self._name} does not start: {error.strerror}") from error

    def ask(self, function: str, arguments: Sequence[Any]) -> dict[str, Any]:
        module = function.partition(".")[0]
        if module not in self._imported:  # importing is not counted against the question
            reply = self._exchange("serve.prepare", [module], importing=True)
            if "error" in reply:
                return reply
            self._imported.add(module)
        return self._exchange(function, arguments)

    def _exchange(
        self, function: str, arguments: Sequence[Any], importing: bool = False
    ) -> dict[str, Any]:
        question, lines = f"{json.dumps([function, arguments])}\n".encode(), []

        def talk() -> None:
            assert self.process.stdin and self.process.stdout
            with suppress(OSError, ValueError):  # it has ended, or was stopped
                self.process.stdin.write(question)
                self.process.stdin.flush()
                # An interpreter may print a greeting before the worker takes over its output.
                lines.append(next((x for x in self.process.stdout if x.startswith(b'{"')), b""))

        thread = threading.Thread(target=talk, daemon=True)
        thread.start()
        self._watch(thread, importing)
        if not (lines and lines[0].endswith(b"\n")):
            raise JudgeBroke(f"{self._name} {self._last_words()}; that is no verdict on the model")
        return dict(json.loads(lines[0]))

    def _watch(self, thread: threading.Thread, importing: bool) -> None:
        import psutil

        with suppress(psutil.Error):  # it has ended
            usage = psutil.Process(self.process.pid)
            start = seconds = sum(usage.cpu_times()[:2])
            held, idle = usage.memory_info().rss, 0.0
            while thread.join(_TICK_SECONDS) or thread.is_alive():  # type: ignore[func-returns-value]
                seconds, before = sum(usage.cpu_times()[:2]), seconds
                # Ticks are counted, as the clock also runs while a laptop sleeps.
                idle = 0 if seconds - before > _TICK_SECONDS / 4 else idle + _TICK_SECONDS
                if idle > MAX_IDLE_SECONDS * (5 if importing else 1):
                    raise JudgeBroke(f"{self._name} hangs; that is no verdict on the model")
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
            return f"was ended by signal {-code}" + ", perhaps for lack of memory" * (code == -9)
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 300, 0))
        last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"ended without an answer{f': {last}' if last else ''}"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._errors):
            with suppress(OSError):
                stream and stream.close()
