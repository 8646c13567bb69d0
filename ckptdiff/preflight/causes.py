"""What the lengths and the ids of a column mean for the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ckptdiff.backends import TransformersBackend, Unavailable
from ckptdiff.core.dtypes import Array
from ckptdiff.core.findings import Finding, Severity
from ckptdiff.core.names import brief, count, listing
from ckptdiff.diagnosis import Case, Rule, advice
from ckptdiff.diagnosis.positions import PositionTable
from ckptdiff.preflight.rules import MALFORMED, OUTLIERS, REGROWS, STRAY_IDS, TOO_LONG, TOO_SHORT
from ckptdiff.preflight.survey import NO_TOKENS, Column

_LISTED_ROWS = 10_000
_LEAST_OUTLIER = {"token": 64, "frame": 256, "sample": 32_000, "pixel": 256 * 256}
_FILL = "drop or fill them; in CSV, cells such as NA, null and None are read as no value"


@dataclass(frozen=True)
class Judge:
    case: Case
    model: TransformersBackend
    column: Column
    lengths: Array
    unit: str = "token"
    note: Callable[[int], str] | None = None  # what to say of a row, in place of its length

    def findings(self, tables: list[PositionTable]) -> Iterator[Finding]:
        column = self.column
        side = "decoder" if column.is_target else "encoder"
        own = [table for table in tables if table.side in (None, side) and table.unit == "token"]
        fitting = self.lengths >= 0
        if own and (table := min(own, key=lambda each: each.longest)):
            fitting &= self.lengths <= table.longest
            yield from self.beyond(table, np.flatnonzero(self.lengths > table.longest))
        elif not tables:
            yield from self._beyond_context()
        yield from self.strays()
        yield from self.found(
            MALFORMED,
            np.flatnonzero(self.lengths == NO_TOKENS),
            "with no value, or a lone number, where the others have a sequence",
            _FILL,
        )
        yield from self._short()
        yield from self.outliers(fitting)

    def empty(self) -> Iterator[Finding]:
        rows = np.array(self.column.empty_rows)
        return self.found(MALFORMED, rows, "with no value, where the others have one", _FILL)

    def unrendered(self) -> Iterator[Finding]:
        return self.found(
            MALFORMED,
            np.array(self.column.refused_rows),
            f"that the chat template fails on ({self.column.refusal})",
            "drop or correct them",
        )

    def odd(self) -> Iterator[Finding]:
        return self.found(
            MALFORMED,
            np.array(self.column.odd_rows),
            "with a name or a fraction, where the others have a class id",
            "write every label as a whole number",
        )

    def strays(self) -> Iterator[Finding]:
        column, ids = self.column, sorted(self.column.stray_ids)
        if column.bound:
            yield from self.found(
                STRAY_IDS,
                np.array(column.stray_rows),
                f"with ids that {column.bound.what} do not cover "
                f"({listing(list(map(str, ids)), 4)})",
                column.bound.remedy,
                ids=ids,
            )

    def found(
        self,
        rule: Rule,
        rows: Array,
        problem: str,
        remedy: str,
        severity: Severity | None = None,
        tensors: Iterable[str] = (),
        **more: Any,
    ) -> Iterator[Finding]:
        if not rows.size:
            return
        shown = [self._shown(int(row)) for row in rows[:5]]
        rest = f" and {rows.size - 5:,} more" if rows.size > 5 else ""
        yield rule.found(
            f"{self.column.label} has {count(rows.size, 'row')} {problem}. Counting from 0: "
            f"{', '.join(shown)}{rest}.",
            advice(remedy),
            severity=severity,
            tensors=tensors,
            column=self.column.label,
            unit=self.unit,
            count=rows.size,
            rows=rows[:_LISTED_ROWS].tolist(),
            lengths=self.lengths[rows[:_LISTED_ROWS]].tolist(),
            **more,
        ).finding

    def _shown(self, row: int) -> str:
        if self.note:
            return f"{row} ({self.note(row)})"
        return f"{row} ({count(int(n), self.unit)})" if (n := self.lengths[row]) >= 0 else str(row)

    def beyond(self, table: PositionTable, rows: Array) -> Iterator[Finding]:
        found = partial(
            self.found, tensors=[table.name], field=table.field, longest=table.longest * table.step
        )
        over = f"of more than {table.limit}"
        if table.kind != "growing":
            return found(TOO_LONG, rows, f"{over}, too long for {table}", table.remedy)
        saved = (*self.model.blueprint.shapes, *self.case.checkpoint.part().tensors)
        return found(
            REGROWS,
            rows,
            f"{over}, which would regrow {table}",
            f"drop or cut them, or raise {table.field} before training",
            "warning" if table.name in saved else "note",
        )

    def _beyond_context(self) -> Iterator[Finding]:
        fields = self.model.blueprint.fields
        for field in ("text_config.max_position_embeddings", "max_position_embeddings"):
            if type(limit := fields.get(field)) is int and limit > 0:
                yield from self.found(
                    TOO_LONG,
                    np.flatnonzero(self.lengths > limit),
                    f"beyond {field} ({limit:,}), which run but exceed the model's context",
                    "cut them, unless you are extending the context",
                    "warning",
                    field=field,
                    longest=limit,
                )
                return

    def _short(self) -> Iterator[Finding]:
        try:
            needs = self.model.usage().from_length
        except Unavailable as reason:
            self.case.skip(TOO_SHORT.name, str(reason))
            needs = {}
        if self.model.blueprint.fields.get("is_encoder_decoder"):
            needs = {n: k for n, k in needs.items() if ("decoder" in n) == self.column.is_target}
        # Which experts a short input reaches is a matter of chance, and not of its length.
        needs = {name: length for name, length in needs.items() if "expert" not in name}
        least = max(needs.values(), default=1)
        yield from self.found(
            TOO_SHORT,
            np.flatnonzero((self.lengths >= 0) & (self.lengths < least)),
            f"of fewer than {least:,} tokens, which leave {brief(needs, 2)} without a gradient"
            if needs
            else "without a token",
            "drop or pad them; DDP fails on a batch that has no other rows",
            tensors=needs,
            shortest=least,
        )

    def outliers(self, fitting: Array) -> Iterator[Finding]:
        if not (usual := self.lengths[self.lengths > 0]).size:
            return
        low, median, high = np.percentile(usual, (25, 50, 75), method="lower").tolist()
        fence = max(high * max(4, (high / low) ** 2), _LEAST_OUTLIER[self.unit])
        rows = np.flatnonzero(fitting & (self.lengths > fence))
        more = "larger" if self.unit == "pixel" else "longer"
        yield from self.found(
            OUTLIERS,
            rows,
            f"far {more} than the median of {count(median, self.unit)}",
            "drop or cut them: a batch that holds one may run out of memory",
            median=median,
        )
