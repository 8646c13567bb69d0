"""What the lengths and the ids of a column mean for the model."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptdiff.diagnosis import Case, Rule, advice
from ckptdiff.diagnosis.adapter import base_model, base_of
from ckptdiff.diagnosis.positions import PositionTable, position_tables
from ckptdiff.dtypes import Array
from ckptdiff.errors import CkptdiffError
from ckptdiff.expected import ExpectedModel, Unavailable
from ckptdiff.findings import Finding, Severity
from ckptdiff.names import brief, count, listing
from ckptdiff.preflight.bounds import bounds_of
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
    "Rows hold token ids that have no embedding row, or labels beyond the head.",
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
MALFORMED = Rule(
    "data-malformed",
    "error",
    "Rows lack their text or ids, or have labels of another length than their ids.",
    "The tokenizer, the collator or the loss fails on the first of them.",
    "Drop or correct the rows.",
)
RULES = (MALFORMED, TOO_LONG, REGROWS, TOO_SHORT, STRAY_IDS, OUTLIERS)

_LISTED_ROWS = 10_000
_LEAST_OUTLIER = 64


def check_data(case: Case, data: Data) -> list[Finding]:
    try:
        base = base_of(case) if case.is_adapter else case.reference
        model = base_model(case, base) if base and case.is_adapter else case.view.model
        tables = position_tables(model)
    except Unavailable as reason:
        raise CkptdiffError(f"--data needs the model, but {reason}") from reason
    findings: list[Finding] = []
    seen = []
    for columns in Survey(case, model, base, data, bounds_of(case, model.blueprint)).splits():
        for column in (*columns.values(), *_pair(model, columns)):
            judge = _Judge(case, model, column, np.array(column.lengths))
            rows = count(len(column.lengths), "row")
            if column.are_classes:
                findings += judge.strays()
                seen.append(f"{column.label} ({rows})")
            elif (longest := max(column.lengths)) != NO_TOKENS:
                findings += judge.findings(tables)
                seen.append(f"{column.label} ({rows}, the longest {count(longest, 'token')})")
            else:
                case.skip(
                    f"the column {column.label}", "it holds no tokens, and the model has no classes"
                )
        findings += _unequal_labels(case, model, columns)
    if not seen:
        raise CkptdiffError(f"{data.location.text} has no rows of text or token ids")
    case.checkpoint.notices.append(f"checked {listing(seen, 6)} in {data.location.text}")
    return [finding for finding in findings if finding.rule not in case.options.ignore]


def _pair(model: ExpectedModel, columns: dict[str, Column]) -> list[Column]:
    """A model with one input takes several texts, such as a premise and a hypothesis, in a row."""
    texts = [column for column in columns.values() if column.has_text]
    if len(texts) < 2 or model.blueprint.fields.get("is_encoder_decoder"):
        return []
    lengths = np.array([column.lengths for column in texts]).clip(0)
    # Each was counted with a start token, if the tokenizer adds one.
    together = (lengths.sum(axis=0) - (len(texts) - 1)).clip(1)
    label = " + ".join(column.label for column in texts)
    return [Column(label, False, None, lengths=array("i", together.tolist()))]


def _unequal_labels(
    case: Case, model: ExpectedModel, columns: dict[str, Column]
) -> Iterator[Finding]:
    by_token = re.search("CausalLM|LMHead|MaskedLM|TokenClass", model.blueprint.class_name)
    if by_token and {"input_ids", "labels"} <= columns.keys():
        ids, labels = (np.array(columns[name].lengths) for name in ("input_ids", "labels"))
        yield from _Judge(case, model, columns["labels"], labels).found(
            MALFORMED,
            np.flatnonzero((ids != labels) & (labels != NO_TOKENS)),
            "of another length than input_ids",
            "give each token a label, and -100 to those that are to be left out of the loss",
        )


@dataclass(frozen=True)
class _Judge:
    case: Case
    model: ExpectedModel
    column: Column
    lengths: Array

    def findings(self, tables: list[PositionTable]) -> Iterator[Finding]:
        column = self.column
        side = "decoder" if column.is_target else "encoder"
        own = [table for table in tables if table.side in (None, side)]
        fitting = self.lengths >= 0
        if own and (table := min(own, key=lambda each: each.longest)):
            fitting &= self.lengths <= table.longest
            yield from self._beyond(table)
        elif not tables:
            yield from self._beyond_context()
        yield from self.strays()
        yield from self.found(
            MALFORMED,
            np.flatnonzero(self.lengths == NO_TOKENS),
            "with no value, or a lone number, where the others have a sequence",
            "drop or fill them",
        )
        yield from self._short()
        yield from self._outliers(fitting)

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
        **more: Any,
    ) -> Iterator[Finding]:
        if not rows.size:
            return
        shown = [
            f"{row} ({count(int(n), 'token')})" if (n := self.lengths[row]) >= 0 else str(row)
            for row in rows[:5]
        ]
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
            return self.found(
                TOO_LONG, rows, f"{over}, too long for {table}", table.remedy, **facts
            )
        saved = (*self.model.blueprint.shapes, *self.case.checkpoint.part().tensors)
        return self.found(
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

    def _outliers(self, fitting: Array) -> Iterator[Finding]:
        if not (usual := self.lengths[self.lengths > 0]).size:
            return
        low, median, high = np.percentile(usual, (25, 50, 75), method="lower").tolist()
        fence = max(high * max(4, (high / low) ** 2), _LEAST_OUTLIER)
        rows = np.flatnonzero(fitting & (self.lengths > fence))
        yield from self.found(
            OUTLIERS,
            rows,
            f"far longer than the median of {count(median, 'token')}",
            "drop or cut them: a batch that holds one may run out of memory",
            median=median,
        )
