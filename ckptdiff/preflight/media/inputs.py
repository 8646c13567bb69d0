"""Holds the arrays that go into a model against the shapes that it takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ckptdiff.backends import TransformersBackend, Unavailable
from ckptdiff.backends.intake import Intake
from ckptdiff.core.dtypes import Array
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import count
from ckptdiff.core.tensors import Shape
from ckptdiff.diagnosis.positions import PositionTable
from ckptdiff.preflight.causes import Judge
from ckptdiff.preflight.media.trials import Trials, described
from ckptdiff.preflight.rules import TOO_LONG, TOO_SHORT, WRONG_SHAPE
from ckptdiff.preflight.tally import Tally


def without_batch(tally: Tally, axes: int) -> Tally:
    """A processor returns a batch of one, and many a script saves that."""
    return tally.mapped(
        lambda form: form[1:] if isinstance(form, tuple) and form[:-axes] == (1,) else form
    )


def encoder_frames(model: TransformersBackend, lengths: Array) -> Array:
    """For each row; -1 where it has no length."""
    distinct, places = np.unique(lengths.clip(0), return_inverse=True)
    frames = np.array(model.frames(distinct.tolist()))
    return np.where(lengths < 0, -1, frames[places])


class Inputs:
    def __init__(self, judge: Judge, tally: Tally, name: str, intake: Intake) -> None:
        self._intake, self._tally = intake, without_batch(tally, len(intake.axes))
        self._trials = trials = Trials(judge.model, name, intake)
        along = [axis for axis, extends in zip(intake.axes, intake.extends, strict=True) if extends]
        self._in_time = len(along) == 1
        unit = along[0].removesuffix("s") if self._in_time else "pixel"
        sizes = self._tally.each(lambda form: trials.size(form) if isinstance(form, tuple) else -1)
        self.judge = replace(judge, lengths=sizes, unit=unit)
        self.fitting = sizes >= 0  # until findings() has run

    def findings(self, tables: list[PositionTable]) -> Iterator[Finding]:
        intake, trials, judge = self._intake, self._trials, self.judge
        shapes = {form for form in self._tally.forms if isinstance(form, tuple)}
        trials.run(shapes)
        self.fitting[self._tally.rows(trials.wrong)] = False
        yield from self._wrong(trials.wrong & shapes)
        if intake.any_size and self._in_time:
            yield from self._beyond([table for table in tables if table.side != "decoder"])
        if (rows := self._open(trials.long)).size:
            problem = f"too long for the model{self._raised(rows)}"
            yield from judge.found(TOO_LONG, rows, problem, "drop or cut them")
            self.fitting[rows] = False
        if (rows := self._open(trials.short)).size:
            problem = "too short for the model" if self._in_time else "of a size that does not run"
            yield from replace(judge, note=self._whole).found(
                TOO_SHORT,
                rows,
                problem + self._raised(rows),
                "drop or pad them; a batch fails unless a larger row has it padded",
            )
        if (rows := self._open(trials.untried)).size:
            judge.case.skip(
                f"the size of {count(rows.size, 'row')} of {judge.column.label}",
                "too large, or too many different ones, to try each on the model",
            )
        if intake.any_size:
            yield from judge.outliers(self.fitting)

    def _open(self, shapes: set[Shape]) -> Array:
        rows = self._tally.rows(shapes)
        return np.asarray(rows[self.fitting[rows]])

    def _whole(self, row: int) -> str:
        return described(self._tally.form_of(row), self._intake.axes)

    def _raised(self, rows: Array) -> str:
        errors = (self._trials.errors.get(self._tally.form_of(row)) for row in rows[:5])
        error = next(filter(None, errors), "")
        return f" ({error.rstrip('.')})" if error else ""

    def _wrong(self, shapes: set[Shape]) -> Iterator[Finding]:
        intake, rows = self._intake, self._tally.rows(shapes)
        usual = tuple(intake.shape)
        bound = [not (extends and intake.any_size) for extends in intake.extends]
        takes = described(usual, intake.axes, bound) or f"one list of {intake.axes[0]}"

        def fault(row: int) -> str:
            shape = self._tally.form_of(row)
            differ = [b and own != n for b, own, n in zip(bound, shape, usual, strict=False)]
            return described(shape, intake.axes, differ if any(differ) else None)

        order = f", in the order {', '.join(intake.axes)}" if (len(usual) > 1) else ""
        remedy = f"recompute them with the model's own processor{order}"
        if intake.interpolates:
            remedy += "; for another size alone, pass interpolate_pos_encoding=True in every call"
        sizes = [n if b else None for n, b in zip(usual, bound, strict=True)]
        yield from replace(self.judge, note=fault).found(
            WRONG_SHAPE, rows, f"that the model refuses, as it takes {takes}", remedy, takes=sizes
        )

    def _beyond(self, tables: list[PositionTable]) -> Iterator[Finding]:
        """A table that grows raises nothing, and a long one is beyond the trials."""
        if tables := [table for table in tables if table.unit != "token"]:
            table = min(tables, key=lambda each: each.longest)
            with suppress(Unavailable):
                frames = encoder_frames(self.judge.model, self.judge.lengths)
                over = self.fitting & (frames > table.longest)
                yield from self.judge.beyond(table, np.flatnonzero(over))
                self.fitting &= ~over | (table.kind == "growing")
