"""A report for a forum post or a pull request. Whatever is not a plain word is set as code."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckptdiff.report.outline import Block

_PLAIN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*|\d[\d,.]*(?:e[+-]\d+)?%?|-|")
_WORDS = re.compile(r"\[[\d, ]*\]\S*|\S+")  # a shape is one word


def markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(_block(block, first=block is blocks[0]) for block in blocks)


def _block(block: Block, first: bool) -> str:
    lines = block.lines
    if block.kind == "heading":
        rest = f": {_text(lines[0])}" if lines[0] else ""
        return f"{'###' if first else '####'} {_text(block.title)}{rest}"
    if block.kind == "paragraph":
        return _text(lines[0])
    if block.kind == "labelled":
        items = (
            "".join(f"\n- {_text(line)}" for line in lines) if lines[1:] else f" {_text(lines[0])}"
        )
        return f"**{block.title}:**{items}"
    if block.kind == "table":
        from tabulate import tabulate

        cells = [[_text(cell).replace("|", "\\|") for cell in row] for row in block.rows]
        align = ["left"] * (len(lines) - block.numeric) + ["right"] * block.numeric
        return tabulate(cells, lines, "pipe", disable_numparse=True, colalign=align)
    text = "\n".join(lines)
    if block.kind == "command" and not lines[1:]:
        return f"**{block.title}:** {_code(text)}"
    fence = _longer_than_any(text, 3)
    return f"**{block.title}:**\n\n{fence}\n{text}\n{fence}"


def _text(text: str) -> str:
    return " ".join(map(_word, _WORDS.findall(text)))


def _word(word: str) -> str:
    lead, core = word[: word.startswith("(")], word.removeprefix("(").rstrip(".,;:)")
    tail = word[len(lead) + len(core) :]
    return word if _PLAIN.fullmatch(core) else f"{lead}{_code(core)}{tail}"


def _code(text: str) -> str:
    ticks = _longer_than_any(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def _longer_than_any(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
