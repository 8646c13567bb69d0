"""Which libraries this interpreter has, found without importing them."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict

from ckptdiff.core.libraries import LIBRARIES

_ASKED = ("torch", "peft", "tokenizers", *(library.module for library in LIBRARIES))
# Whether a processor can be built depends on these.
_OPTIONAL = ("torchvision", "PIL", "torchaudio", "librosa", "sentencepiece")


class Installed(TypedDict):
    versions: dict[str, str | None]
    stamps: list[float]  # they tell one installation from another, down to an edited checkout
    optional: list[str]


@cache
def installed() -> Installed:
    origins = {name: spec.origin for name in _ASKED if (spec := find_spec(name)) and spec.origin}
    return {
        "versions": {name: _version(name, origin) for name, origin in origins.items()},
        "stamps": [*sys.version_info[:2], *(os.stat(path).st_mtime for path in origins.values())],
        "optional": [name for name in _OPTIONAL if find_spec(name)],
    }


def _version(name: str, origin: str) -> str | None:
    # importlib.metadata would do, but importing it takes a fifth of a cached run.
    records = list(Path(origin).parents[1].glob(f"{name}-*.dist-info"))
    if len(records) == 1:
        return records[0].name.removeprefix(f"{name}-").removesuffix(".dist-info")
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
