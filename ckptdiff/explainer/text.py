"""An error as people paste it, made plain."""

from __future__ import annotations

import html
import json
import os
import re
import traceback
from collections import deque
from functools import partial
from typing import IO

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.storage import locate

MAX_BYTES = 16 << 20  # of a longer log, the end is read
_BLOCK_BYTES = 1 << 20

_ESCAPES = re.compile(
    r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|\u241b)?\[[0-9;]{0,30}[mK](?<!\[m)(?<!\[K)|\x1b\[[0-9;?]{0,30}[A-Za-z]"
)
# What launchers, loggers, pytest and quoting put at the start of a line.
_LEAD = re.compile(
    r"^(?:[ \t]{0,40}(?:\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std\w+>:|\d+: |[>│┃]|E {3}"
    r"|\([\w ]{1,40}pid=\d+[^)\n]{0,40}\)|\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}Z?\]?)){1,6}",
    re.M,
)
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u00a0\u2026│┃\r", "''\"\" .  \n")


def text_of(error: str | os.PathLike[str] | BaseException) -> str:
    if isinstance(error, BaseException):
        return "".join(traceback.format_exception(error))
    if isinstance(error, str) and re.search(r"\s", error) and not os.path.isfile(error):
        return error
    return read_text(error)


def read_text(path: str | os.PathLike[str]) -> str:
    if (file := locate(path, hub_ids=False).file) is None:
        raise CkptdiffError(f"{path} is a folder; explain takes a file that holds the error's text")
    skipped = max(file.size - MAX_BYTES, 0) // 4 * 4
    return decoded(file.read(0, min(skipped, 4)) + file.read(skipped))


def read_stream(stream: IO[bytes]) -> str:
    mark = stream.read(4)  # it shows the encoding
    blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
    return decoded(mark + b"".join(deque(blocks, MAX_BYTES // _BLOCK_BYTES + 1)))


def decoded(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw), errors="replace")


def cleaned(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\\n", "\n").replace("\\t", "\t")
    text = html.unescape(re.sub(r"&#[0-9]{10,}", "", text))  # it raises for a very long number
    return _LEAD.sub("", _ESCAPES.sub("", text)).translate(_PLAIN)


def unwrapped_lines(text: str) -> str:
    """For sentences that a terminal or a forum has broken across lines."""
    return " ".join(text.split())
