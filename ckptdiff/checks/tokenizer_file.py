from __future__ import annotations

import hashlib
from collections.abc import Iterator

from ckptdiff.diagnosis import Case, Diagnosis, Rule, advice
from ckptdiff.errors import one_line
from ckptdiff.expected import library_version
from ckptdiff.loaders.side_files import read_json

ORDER = 605

INVALID = Rule(
    "tokenizer-invalid",
    "warning",
    "tokenizer.json is valid JSON, but the tokenizers library refuses it.",
    "It was edited by hand, or written by a newer release than the installed one. It is a warning "
    "as some tokenizer classes take only the vocabulary from the file.",
    "Upgrade tokenizers, or copy the file from the base model if no tokens were added.",
)

_FILE = "tokenizer.json"


def check(case: Case) -> Iterator[Diagnosis]:
    source = case.checkpoint.folder.files.get(_FILE) if case.checkpoint.owns_folder else None
    version = library_version("tokenizers")
    if source is None or version is None or read_json(source)[1]:
        return
    content = source.read()
    question = [INVALID.name, version, hashlib.sha256(content).hexdigest()]
    if refusal := case.options.cache.answer(question, lambda: _refusal(content)):
        yield INVALID.found(
            f"tokenizers {version} refuses {_FILE}: {refusal}. The weights do not depend on it.",
            advice("upgrade tokenizers, or copy the file again from where it was saved"),
            about_files=[_FILE],
        )


def _refusal(content: bytes) -> str:
    from tokenizers import Tokenizer

    try:
        Tokenizer.from_buffer(content)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        return one_line(error, 200).removeprefix("Cannot instantiate Tokenizer from buffer: ")
    return ""
