"""Runs a command several times, and prints its best time and its peak memory."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from timeit import timeit

import psutil

# A child's peak memory starts at its parent's, so a bare interpreter does the launching.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""  # noqa: E501


@dataclass
class Bench:
    folder: Path
    runs: int
    peers: Path | None

    def time(self, label, command, code=0, runs=None, before=None):
        self.in_turns({label: (command, code)}, runs, before)

    def in_turns(self, commands, runs=None, before=None):
        """Commands that are to be compared alternate, so that they meet the same noise."""
        results = {label: [] for label in commands}
        for _ in range(runs or self.runs):
            for label, (command, code) in commands.items():
                if before:
                    before()
                results[label].append(self._run(command, code))
        for label, measured in results.items():
            seconds, peaks = zip(*measured, strict=True)
            print(f"| {label} | {min(seconds):.2f} | {max(peaks):,.0f} |", flush=True)

    def _run(self, command, code):
        self._warm(command)
        environment = {**os.environ, "CKPTDIFF_CACHE": str(self.folder / "cache")}
        launch = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
        elapsed, peak, found = subprocess.check_output(launch, env=environment).split()
        if int(found) != code:
            raise SystemExit(f"exit code {int(found)}, not {code}: {command}")
        return float(elapsed), int(peak) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)

    def tree_memory(self, label, command):
        """One run, with the memory of the process and its children added up as it goes."""
        environment = {**os.environ, "CKPTDIFF_CACHE": str(self.folder / "cache")}
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in tree))
            time.sleep(0.02)
        if process.returncode > 1:
            raise SystemExit(f"exit code {process.returncode}: {command}")
        seconds = time.perf_counter() - start
        print(f"| {label}, all processes | {seconds:.2f} | {peak / 1e6:,.0f} |", flush=True)

    def calls(self, functions):
        """Start-up aside: functions called in turns in this process, after a round to warm up."""
        os.environ["CKPTDIFF_CACHE"] = str(self.folder / "cache")
        rounds = [[timeit(f, number=1) for f in functions.values()] for _ in range(self.runs + 1)]
        for label, seconds in zip(functions, zip(*rounds[1:], strict=True), strict=True):
            print(f"| start-up aside: {label} | {min(seconds):.2f} | |", flush=True)

    def _warm(self, command):
        """Read the inputs just before: a system may drop idle pages from its cache at any time."""
        buffer = bytearray(1 << 20)
        for path in (Path(word) for word in map(str, command) if word.startswith(str(self.folder))):
            for file in path.rglob("*") if path.is_dir() else [path]:
                if file.is_file() and file.stat().st_blocks * 1024 > file.stat().st_size:
                    with open(file, "rb", buffering=0) as stream:
                        while stream.readinto(buffer):
                            pass

    def ckptdiff(self, label, *arguments, **options):
        self.time(label, [sys.executable, "-m", "ckptdiff", *arguments], **options)

    def python(self, label, program, *arguments, **options):
        self.time(label, [sys.executable, "-c", program, *arguments], **options)
