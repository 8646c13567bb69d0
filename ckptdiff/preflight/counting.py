"""Tokenizes any amount of text in bounded memory: a tokenizer needs 150 bytes a character."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Encode = Callable[[list[str]], list[list[int]]]
_Item = TypeVar("_Item")

PIECE_CHARACTERS = 1 << 18
_ITEMS_AT_ONCE = 256


def batches(items: Iterable[_Item], size_of: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == _ITEMS_AT_ONCE or size >= PIECE_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def tokens_of(texts: list[str], encode: Encode) -> Iterator[tuple[int, list[int]]]:
    """For each text its length in tokens, and the ids that occur in it."""
    short = (text for text in texts if len(text) <= PIECE_CHARACTERS)
    encoded = (ids for batch in batches(short, len) for ids in encode(batch))
    for text in texts:
        if len(text) <= PIECE_CHARACTERS:
            ids = next(encoded)
            yield len(ids), ids
        else:
            yield _in_pieces(text, encode)


def _in_pieces(text: str, encode: Encode) -> tuple[int, list[int]]:
    special = len(encode([""])[0])  # the tokens that every piece gets, and the whole only once
    length, seen, start = special, set(), 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        space = text.rfind(" ", start + PIECE_CHARACTERS // 2, end)
        end = space if space > 0 and end < len(text) else end
        (ids,) = encode([text[start:end]])
        length, start = length + len(ids) - special, end
        seen.update(ids)
    return length, list(seen)
