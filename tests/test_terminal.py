import contextlib
import os
import subprocess
import sys

import pytest

from tests.support import FIXTURES, cli

pty = pytest.importorskip("pty")
COMMANDS = ["compare", "explain", "inspect", "repair", "rules", "timeline", "verify"]
COMPARE = [sys.executable, "-m", "ckptdiff", "compare", "gpt2-run", "gpt2-base"]


def in_terminal(**variables):
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
    ours, theirs = pty.openpty()
    with subprocess.Popen(COMPARE, stdout=theirs, env=environment, cwd=FIXTURES):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    return shown.decode()


def test_colour_only_in_a_terminal_that_wants_it():
    assert "\x1b[" in in_terminal()
    assert "\x1b" not in in_terminal(NO_COLOR="1")
    assert b"\x1b" not in subprocess.run(COMPARE, capture_output=True, cwd=FIXTURES).stdout


def test_a_narrow_terminal():
    lines = in_terminal(NO_COLOR="1", COLUMNS="50").splitlines()
    assert max(map(len, lines)) <= 50 and any("rel L2: " in line for line in lines)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    code, text, _ = cli(command, "--help")
    assert code == 0 and f"Example: ckptdiff {command} " in text


@pytest.mark.parametrize(
    ("typed", "offered"), [("ti", ["timeline"]), ("verify x --sh", ["--shapes-only"])]
)
def test_shell_completion(typed, offered):
    words = {"COMP_WORDS": f"ckptdiff {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = {**os.environ, "_CKPTDIFF_COMPLETE": "complete_bash", **words}
    process = subprocess.run(COMPARE[:3], env=environment, capture_output=True, text=True)
    assert process.stdout.split() == offered
