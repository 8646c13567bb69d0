"""Text for a terminal. Everything passes through here, which masks secrets and escape codes."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ckptdiff.core.secrets import masked

_COLOURS = {"error": "1;31", "warning": "1;33", "good": "1;32", "strong": "1", "faint": "2"}
_LABEL_WIDTH = 9
_FLAG_AND_VALUE = re.compile(r"(?<!\S)--[a-z-]+ '[^']*'")


def printable(text: str) -> str:
    text = masked(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def shape_text(shape: Sequence[int] | None) -> str:
    return "-" if shape is None else str(list(shape))


@dataclass(frozen=True)
class Branch:
    """One line of a tree."""

    lead: str  # the lines that are drawn before it
    name: str
    what: str
    status: str
    style: str
    details: Sequence[str]


class Page:
    def __init__(self, width: int, colour: bool, fitted: bool = False) -> None:
        """`fitted` is for a terminal; in a pipe, a row or a heading stays one line for grep."""
        self._fitted = fitted
        self.width = max(width, 40)
        self._colour = colour
        self._lines: list[str] = []

    def text(self) -> str:
        return "\n".join(self._lines).rstrip()

    def _styled(self, text: str, style: str) -> str:
        return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if self._colour else text

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def heading(
        self, word: str, rest: str = "", style: str = "strong", whole: bool = False
    ) -> None:
        self.gap()
        if self._fitted and not whole and len(word) + 2 + len(rest) > self.width:
            self._lines.append(self._styled(printable(word), style))
            self.paragraph(rest)
        else:
            self._lines.append(
                f"{self._styled(printable(word), style)}  {printable(rest)}".rstrip()
            )

    def _wrapped(self, text: str, indent: int) -> list[str]:
        """A flag stays on one line with its quoted value, so that the two can be pasted."""
        text = _FLAG_AND_VALUE.sub(lambda match: match[0].replace(" ", "\0"), printable(text))
        lines = textwrap.wrap(
            text, self.width - indent, break_long_words=False, break_on_hyphens=False
        )
        return [line.replace("\0", " ") for line in lines]

    def paragraph(self, text: str, indent: int = 2) -> None:
        self._lines += [" " * indent + line for line in self._wrapped(text, indent)]

    def labelled(self, label: str, texts: Iterable[str], *, wrap: bool = True) -> None:
        """A label in the margin. Commands are not wrapped, so that they can be pasted."""
        # With one space after it, a label would read as the first word of the sentence.
        label = f"{label}: " if len(label) > _LABEL_WIDTH - 2 else label
        margin = max(len(label), _LABEL_WIDTH)
        for text in texts:
            for line in self._wrapped(text, margin) if wrap else [printable(text)]:
                self._lines.append(self._styled(label.ljust(margin), "strong") + line)
                label = ""

    def verbatim(self, lines: Sequence[str]) -> None:
        """Not indented, so that they can be pasted into a file."""
        self._lines += map(printable, lines)

    def tree(self, branches: Sequence[Branch]) -> None:
        self.gap()
        rows = [(printable(each.lead + each.name), printable(each.what)) for each in branches]
        # One long path, such as a hub id at the root, must not push the columns apart.
        left = max((len(name) for name, what in rows if what), default=0)
        middle = max(len(what) for _, what in rows)
        for (name, what), each in zip(rows, branches, strict=True):
            status = self._styled(each.status, each.style) if each.status else ""
            self._lines.append(f"{name:{left}}   {what:{middle}}   {status}".rstrip())

    def plot(self, title: str, caption: str, lines: Sequence[str]) -> None:
        if lines:
            self.heading(title, caption)
            self._lines += [printable(line).rstrip() for line in lines]

    def table(
        self, headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: int = 0
    ) -> None:
        """The last `numeric` columns are aligned right."""
        from tabulate import tabulate

        cells = [[printable(cell) for cell in row] for row in rows]
        if cells:
            align = ["left"] * (len(headers) - numeric) + ["right"] * numeric
            text = tabulate(cells, headers, "plain", disable_numparse=True, colalign=align)
            head, *body = (f"  {line}".rstrip() for line in text.split("\n"))
            if not self._fitted or max(map(len, (head, *body))) <= self.width:
                self._lines += [self._styled(head, "faint"), *body]
                return
        for name, *others in cells:  # too wide: each row becomes a short paragraph
            self.paragraph(name)
            self.paragraph(
                ", ".join(map(": ".join, zip(headers[1:], others, strict=True))), indent=4
            )
