"""Changes a model's small files until the library reads them as wanted."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from textwrap import shorten

from ckptdiff.backends import Unavailable
from ckptdiff.backends.readings import Refused
from ckptdiff.core.releases import tokenizer_configs
from ckptdiff.loaders.side_files import TOKENIZER_CONFIG
from ckptdiff.model.model import Model


@dataclass(frozen=True)
class FaultyField:
    file: str
    field: str
    value: object

    def __str__(self) -> str:
        return f"{self.field} in {self.file}, which is {shorten(json.dumps(self.value), 80)}"


def field_at_fault(
    model: Model, files: Iterable[str], use: Callable[[Model], object]
) -> FaultyField | None:
    """The one field of these files without which the library no longer refuses `use`."""
    return next(filter(None, (_fault_in(model, file, use) for file in files)), None)


def _fault_in(model: Model, file: str, use: Callable[[Model], object]) -> FaultyField | None:
    settings = model.json(file) or {}

    def works_without(fields: list[str]) -> bool:
        try:
            use(model.with_files({file: {f: v for f, v in settings.items() if f not in fields}}))
        except (Refused, Unavailable):
            return False
        return True

    # A load can take a second, so the search is by halves. What chooses the class stays.
    suspects = [f for f in settings if not f.endswith(("_class", "_type", "backend"))]
    if not (suspects and works_without(suspects)):
        return None
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = first if works_without(first) else second
    return (
        FaultyField(file, suspects[0], settings[suspects[0]]) if works_without(suspects) else None
    )


def with_tokenizer_as_saved(model: Model) -> Model | None:
    """With a tokenizer_config.json under which it encodes as tokenizer.json says."""
    if (wanted := model.tokenizer_files.encoding_as_saved()) is None:
        return None
    settings = model.json(TOKENIZER_CONFIG) or {}
    for each in tokenizer_configs(settings, bool(wanted.before), bool(wanted.after)):
        candidate = model.with_files({TOKENIZER_CONFIG: each})
        with suppress(Refused):
            if candidate.tokenizer.encoding == wanted:
                return candidate
    return None
