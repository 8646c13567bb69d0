"""The worker's side of the conversation: lines of JSON, and the tensors' bytes."""

from __future__ import annotations

import json
import os
from functools import cache
from typing import IO, Any

from ckptdiff.backends.answers import Midway


@cache
def streams() -> tuple[IO[bytes], IO[bytes]]:
    """Whatever a library prints or reads must stay out of the conversation."""
    own = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    return own


def say(line: str) -> None:
    streams()[1].write(f"\n{line}\n".encode())
    streams()[1].flush()


def tell(message: Midway) -> None:
    say(json.dumps(vars(message)))


def fetch(tensor: int, start: int, out: memoryview) -> None:
    tell(Midway("needs bytes", len(out), tensor, start))
    incoming: Any = streams()[0]
    if incoming.readinto(out) != len(out):
        raise EOFError("the parent has gone")
