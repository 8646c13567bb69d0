"""What the lengths and the ids of a column mean for the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptdiff.diagnosis import Case, Rule, advice
from ckptdiff.diagnosis.adapter import base_model, base_of, whole_tensors
from ckptdiff.diagnosis.positions import PositionTable, position_tables
from ckptdiff.diagnosis.tokens import token_tables
from ckptdiff.dtypes import Array
from ckptdiff.errors import CkptdiffError
from ckptdiff.expected import ExpectedModel, Unavailable
from ckptdiff.findings import Finding, Severity
from ckptdiff.names import brief, count, listing
from ckptdiff.preflight.survey import NO_TOKENS, Column, Data, Survey

TOO_LONG = Rule(
    "data-too-long",
    "error",
    "Rows are longer than the model's position table.",
    "The run fails at the first batch that holds one, which may be hours in. For a model without "
    "a table, rows beyond `max_position_embeddings` are a warning. Text is counted as it is, "
    "before any truncation of yours.",
    "Drop or cut the rows.",
)
REGROWS = Rule(
    "data-regrows-table",
    "warning",
    "Rows would make the model regrow a sinusoidal table.",
    "A library that stores the table then writes checkpoints that it cannot load. It is a note if "
    "neither the checkpoint nor the installed transformers stores it.",
    "Drop or cut the rows, or raise the config's limit before training.",
)
TOO_SHORT = Rule(
    "data-too-short",
    "warning",
    "Rows are empty, or so short that a parameter goes unused.",
    "DDP fails on a batch made only of such rows. The length comes from forward and backward "
    "passes on a narrow copy of the architecture.",
    "Drop or pad the rows.",
)
STRAY_IDS = Rule(
    "data-id-out-of-range",
    "error",
    "Rows hold token ids that have no embedding row.",
    "They were made with another tokenizer, or with added tokens. On a GPU this is a device-side "
    "assertion. Labels may be -100.",
    "Tokenize with the model's tokenizer, or grow the embedding.",
)
OUTLIERS = Rule(
    "data-length-outlier",
    "warning",
    "A few rows are so much longer than the rest that they threaten memory.",
    "A batch is padded to its longest row. An outlier has over 64 tokens and exceeds the upper "
    "quartile by a factor of 4, or by the square of the quartiles' ratio if that is more.",
    "Drop or cut the rows, or choose the batch size for them.",
)
RULES = (TOO_LONG, REGROWS, TOO_SHORT, STRAY_IDS, OUTLIERS)

_LISTED_ROWS = 10_000
_LEAST_OUTLIER = 64


def check_data(case: Case, data: Data) -> list[Finding]:
    try:
        base = base_of(case) if case.is_adapter else case.reference
        model = base_model(case, base) if base and case.is_adapter else case.view.model
        tables = position_tables(model)
    except Unavailable as reason:
        raise CkptdiffError(f"--data needs the model, but {reason}") from reason
    token_rows = _token_rows(case, model)
    findings: list[Finding] = []
    seen = []
    for column in Survey(case, model, base, data, token_rows).columns():
        lengths = np.array(column.lengths)
        if (lengths != NO_TOKENS).any():
            findings += _Judge(case, model, column, lengths).findings(tables, token_rows)
            seen.append(
                f"{column.label} ({count(lengths.size, 'row')}, the longest {lengths.max():,} "
                f"tokens)"
            )
    if not seen:
        raise CkptdiffError(f"{data.location.text} has no rows of text or token ids")
    case.checkpoint.notices.append(f"checked {listing(seen, 6)} in {data.location.text}")
    return [finding for finding in findings if finding.rule not in case.options.ignore]


def _token_rows(case: Case, model: ExpectedModel) -> dict[bool, int | None]:
    if case.is_adapter:  # it may bring a grown embedding of its own
        saved = whole_tensors(case.draft.tensors)
        found = model.blueprint.shapes | {
            n: list(case.draft.tensors[s].shape) for n, s in saved.items()
        }
    else:
        found = model.blueprint.shapes | case.view.found
    tables = dict(token_tables(model.blueprint, found))
    return {
        target: max(
            [r for n, r in tables.items() if ("decoder" in n) == target] or tables.values(),
            default=None,
        )
        for target in (False, True)
    }


@dataclass(frozen=True)
class _Judge:
    case: Case
    model: ExpectedModel
    column: Column
    lengths: Array

    def findings(
        self, tables: list[PositionTable], token_rows: dict[bool, int | None]
    ) -> Iterator[Finding]:
        column = self.column
        side = "decoder" if column.is_target else "encoder"
        own = [table for table in tables if table.side in (None, side)]
        fitting = self.lengths >= 0
        if own and (table := min(own, key=lambda each: each.longest)):
            fitting &= self.lengths <= table.longest
            yield from self._beyond(table)
        elif not tables:
            yield from self._beyond_context()
        if column.stray_rows:
            yield from self._found(
                STRAY_IDS,
                np.array(column.stray_rows),
                f"with ids that the embedding's {token_rows[column.is_target]:,} rows do not cover "
                f"({listing(list(map(str, sorted(column.stray_ids))), 4)})",
                "tokenize with the model's own tokenizer, or grow the embedding",
                ids=sorted(column.stray_ids),
            )
        yield from self._short()
        yield from self._outliers(fitting)

    def _found(
        self,
        rule: Rule,
        rows: Array,
        problem: str,
        remedy: str,
        severity: Severity | None = None,
        **more: Any,
    ) -> Iterator[Finding]:
        if not rows.size:
            return
        shown = [f"{row} ({count(int(self.lengths[row]), 'token')})" for row in rows[:5]]
        rest = f" and {rows.size - 5:,} more" if rows.size > 5 else ""
        yield rule.found(
            f"{self.column.label} has {count(rows.size, 'row')} {problem}. Counting from 0: "
            f"{', '.join(shown)}{rest}.",
            advice(remedy),
            severity=severity,
            column=self.column.label,
            count=rows.size,
            rows=rows[:_LISTED_ROWS].tolist(),
            lengths=self.lengths[rows[:_LISTED_ROWS]].tolist(),
            **more,
        ).finding

    def _beyond(self, table: PositionTable) -> Iterator[Finding]:
        rows = np.flatnonzero(self.lengths > table.longest)
        facts: Any = {"tensors": [table.name], "field": table.field, "longest": table.longest}
        over = f"of more than {table.longest:,} tokens"
        if table.kind != "growing":
            return self._found(
                TOO_LONG, rows, f"{over}, too long for {table}", table.remedy, **facts
            )
        saved = (*self.model.blueprint.shapes, *self.case.checkpoint.part().tensors)
        return self._found(
            REGROWS,
            rows,
            f"{over}, which would regrow {table}",
            f"drop or cut them, or raise {table.field} before training",
            "warning" if table.name in saved else "note",
            **facts,
        )

    def _beyond_context(self) -> Iterator[Finding]:
        fields = self.model.blueprint.fields
        for field in ("text_config.max_position_embeddings", "max_position_embeddings"):
            if type(limit := fields.get(field)) is int and limit > 0:
                yield from self._found(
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
        yield from self._found(
            TOO_SHORT,
            np.flatnonzero((self.lengths >= 0) & (self.lengths < least)),
            f"of fewer than {least:,} tokens, which leave {brief(needs, 2)} without a gradient"
            if needs
            else "without a token",
            "drop or pad them; DDP fails on a batch that has no other rows",
            tensors=needs,
            shortest=least,
        )

    def _outliers(self, fitting: Array) -> Iterator[Finding]:
        if not (usual := self.lengths[self.lengths > 0]).size:
            return
        low, median, high = np.percentile(usual, (25, 50, 75), method="lower").tolist()
        fence = max(high * max(4, (high / low) ** 2), _LEAST_OUTLIER)
        rows = np.flatnonzero(fitting & (self.lengths > fence))
        yield from self._found(
            OUTLIERS,
            rows,
            f"far longer than the median of {count(median, 'token')}",
            "drop or cut them: a batch that holds one may run out of memory",
            median=median,
        )
