"""Whether the tokenizers library reads a tokenizer.json."""

from __future__ import annotations

from tokenizers import Tokenizer

from ckptdiff.core.errors import one_line


def refusal(content: str) -> str:
    try:
        Tokenizer.from_str(content)
    except BaseException as error:  # a panic in Rust is no Exception
        return one_line(error, 200)
    return ""
