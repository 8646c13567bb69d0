"""One pass over the data, which keeps four bytes for each row: its length in tokens."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from ckptdiff.diagnosis import Case
from ckptdiff.errors import CkptdiffError
from ckptdiff.expected import ExpectedModel
from ckptdiff.expected.model import live
from ckptdiff.loaders.datasets import Row, rows_of, splits
from ckptdiff.loaders.reference import Reference
from ckptdiff.names import listing
from ckptdiff.storage import Location

_ID_COLUMNS = ("input_ids", "decoder_input_ids", "labels")
_TEXT_COLUMNS = ("text", "messages", "sentence", "content", "document", "transcription", "ids")
_TARGET_COLUMN = re.compile(r"label|decoder|target|summary|highlights|completion|answer|output")
_WRITTEN_IDS = re.compile(r"\s*\[?[-\d\s,;]*\]?\s*")
_ROWS_AT_ONCE = 256
_IGNORED_LABEL = -100
NO_TOKENS = -1  # the cell holds no sequence, as a class label does


@dataclass(frozen=True)
class Data:
    location: Location
    columns: Sequence[str] = ()

    def choose(self, present: list[str]) -> list[str]:
        spelled = {name.lower(): name for name in present}
        if self.columns:
            chosen = [c if c in present else spelled.get(c.lower(), "") for c in self.columns]
        else:
            chosen = [spelled[name] for name in _ID_COLUMNS if name in spelled]
            if not any(name.lower().endswith("ids") for name in chosen):
                chosen += [spelled[name] for name in _TEXT_COLUMNS if name in spelled][:1]
        if not chosen or "" in chosen:
            problem = f"lacks {listing(self.columns)}" if self.columns else "has no usual column"
            raise CkptdiffError(
                f"{self.location.text} {problem}; choose with --column among {listing(present, 12)}"
            )
        return chosen


@dataclass
class Column:
    label: str  # with its split
    is_target: bool
    lengths: array[int] = field(default_factory=lambda: array("i"))
    stray_rows: array[int] = field(default_factory=lambda: array("q"))  # have an id with no row
    stray_ids: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Survey:
    case: Case
    model: ExpectedModel
    base: Reference | None  # where else a tokenizer may be
    data: Data
    table_rows: dict[bool, int | None]  # of the token table, by whether the column is a target

    def columns(self) -> Iterator[Column]:
        for split, sources in splits(self.data.location).items():
            columns: dict[str, Column] = {}
            rows = (row for source in sources for row in rows_of(source, self.data.choose))
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                for name in batch[0]:
                    if name not in columns:
                        label = f"{split}/{name}" if split else name
                        columns[name] = Column(label, self._is_target(name))
                    self._add(columns[name], name, batch)
            yield from columns.values()

    def _is_target(self, name: str) -> bool:
        blueprint = self.model.blueprint
        # A model that listens or looks takes text only in its decoder.
        named = _TARGET_COLUMN.search(name.lower()) or blueprint.main_input != "input_ids"
        return bool(named and blueprint.fields.get("is_encoder_decoder"))

    def _add(self, column: Column, name: str, batch: list[Row]) -> None:
        first = len(column.lengths)
        cells = [self._cell(name, row.get(name), first + n) for n, row in enumerate(batch)]
        texts = [cell for cell in cells if isinstance(cell, str)]
        encoded = iter(self._encode(texts, column.is_target) if texts else ())
        rows = self.table_rows[column.is_target]
        for number, cell in enumerate(cells, first):
            ids = next(encoded) if isinstance(cell, str) else cell
            column.lengths.append(NO_TOKENS if ids is None else len(ids))
            if ids and rows and not 0 <= min(ids) <= max(ids) < rows:
                masked = {_IGNORED_LABEL} if "label" in name.lower() else set()
                if strays := {i for i in ids if not 0 <= i < rows} - masked:
                    column.stray_rows.append(number)
                    column.stray_ids.update(islice(strays, max(100 - len(column.stray_ids), 0)))

    def _cell(self, name: str, value: Any, number: int) -> str | list[int] | None:
        holds_ids = name.lower().endswith(("ids", "labels"))
        if isinstance(value, str):
            listed = holds_ids or re.fullmatch(r"\s*\[-?\d.*\d\]\s*", value, re.S)
            if listed and _WRITTEN_IDS.fullmatch(value):
                return [int(word) for word in re.findall(r"-?\d{1,18}", value)]
            if name.lower().endswith("ids"):
                raise self._unusable(name, number)
            if holds_ids and not self._is_target(name):
                return None  # the names of classes
            return value.encode(errors="replace").decode()
        if value is None or isinstance(value, (int, float)):
            return None
        if isinstance(value, list):
            if len(value) == 1 and isinstance(value[0], list):  # saved with its batch dimension
                value = value[0]
            if all(type(item) is int for item in value):
                return list(value)
            # Chat messages. Their template is a program, and so is not run.
            if all(isinstance(item, dict) and "content" in item for item in value):
                return self._cell("text", "\n".join(str(m["content"]) for m in value), number)
            if name.lower() == "labels":
                return None  # scores, or a spectrogram
        raise self._unusable(name, number)

    def _unusable(self, name: str, number: int) -> CkptdiffError:
        return CkptdiffError(
            f"{self.data.location.text}: {name} in row {number:,} is neither text nor a whole list "
            "of token ids"
        )

    @cached_property
    def _encode(self) -> Callable[[list[str], bool], list[list[int]]]:
        own = self.case.checkpoint.folder if self.case.has_side_files else None
        for folder in (own, self.base and self.base.folder):
            files = folder.files if folder else ()
            if any(re.search(r"^tokenizer\.json|^vocab\.|\.(model|spm)$", name) for name in files):
                return live("tokenize").encoder(folder, self.model.config)  # type: ignore[no-any-return]
        raise CkptdiffError(
            "the data is text, and no tokenizer is in reach; give a model that has one with "
            "--against"
        )
