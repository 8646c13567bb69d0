"""The model's real tokenizer, built from installed code alone."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import transformers

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import one_line
from ckptdiff.judges.answers import Unavailable
from ckptdiff.judges.worker.build import make_config


def encode(config: Config, folder: str, texts: list[str], targets: bool) -> list[list[int]]:
    """`targets` says whether the texts are what a decoder is to produce."""
    given = {"text_target" if targets else "text": texts}
    return list(tokenizer_in(folder, json.dumps(config))(**given, verbose=False)["input_ids"])


@lru_cache(2)
def tokenizer_in(folder: str, config: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder,
            config=make_config(json.loads(config)),
            trust_remote_code=False,
            local_files_only=True,
        )
    except Exception as error:
        raise Unavailable(one_line(error, 200)) from error
