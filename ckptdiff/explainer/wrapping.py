"""Rejoins the lines that a terminal broke at its last column, be it in a word or a number."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from itertools import pairwise

from rich.cells import cell_len

_NARROWEST = 10
_COLOURS = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")
# How a line of a log begins, so that a line which just fills the width is not joined to it.
_BEGINNING = re.compile(
    r"\[(?:rank|default)\d+\]:|Traceback \(|Parameters? (?:indices )?which| {2,4}File \""
    r"| {0,2}\d{1,3}%\||(?:[A-Z]\w{0,60}|(?:\w{1,40}\.){1,6}[A-Z]\w{0,60})(?:Error|Exception):"
)


def layouts(text: str) -> list[str]:
    """The text rejoined and as it is, the likelier first: nothing marks a break as a terminal's."""
    unquoted = text if re.search(r"^[^>\r\n]", text, re.M) else re.sub(r"(?m)^> ?", "", text)
    lines = re.split(r"\r\n?|\n", textwrap.dedent(unquoted))
    width = _width(lines)
    if not width:
        return [text]
    pieces, full, ragged = [], 0, 0
    for line, following in pairwise([*lines, ""]):
        widths, joint = _widths(line), "\n"
        if following.strip() and not _begins_a_line(line, following):
            if width in widths:
                joint, full = "", full + 1
            elif width - 1 in widths:  # copying drops a space in the last column
                joint = " "
            elif 1 < width - len(line) <= len(following.partition(" ")[0]) < width // 2:
                ragged += 1  # as if broken between words, by an editor or a forum
        pieces += [line, joint]
    rejoined = "".join(pieces)
    return [text] if not full else [text, rejoined] if ragged > full else [rejoined, text]


def _widths(line: str) -> set[int]:
    """Whatever broke the line may or may not have counted colour codes, tabs and wide letters."""
    if line.isascii() and line.isprintable():
        return {len(line)}
    shown = _COLOURS.sub("", line)
    spread = shown.expandtabs()
    return {len(line), len(line.expandtabs()), len(shown), len(spread), cell_len(spread)}


def _width(lines: list[str]) -> int | None:
    """The one that most lines fill and fewest exceed, as some words may be typed around a paste."""
    filled: Counter[int] = Counter()
    least: Counter[int] = Counter()
    for widths in (_widths(line) for line in lines if len(line) >= _NARROWEST // 2):
        filled.update(widths)
        least[min(widths)] += 1
    scores, longer = {}, 0
    for width in sorted((width for width in filled if width >= _NARROWEST), reverse=True):
        scores[width] = filled[width] - longer
        longer += least[width]
    return max(scores, key=scores.__getitem__, default=None)


def _begins_a_line(line: str, following: str) -> bool:
    after_a_rule = line.endswith(("---", "-+-", "+-")) and following[0] not in "-+"
    return after_a_rule or _BEGINNING.match(_COLOURS.sub("", following[:200])) is not None
