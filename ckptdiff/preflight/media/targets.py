"""Holds the spectrograms that a model is to produce against its decoder."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ckptdiff.backends.intake import BINS, FRAMES
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import count
from ckptdiff.diagnosis.positions import PositionTable
from ckptdiff.preflight.causes import Judge
from ckptdiff.preflight.media.inputs import without_batch
from ckptdiff.preflight.media.trials import described
from ckptdiff.preflight.rules import TOO_SHORT, WRONG_SHAPE
from ckptdiff.preflight.tally import Tally


def measured(judge: Judge, tally: Tally) -> Judge:
    def frames(form: object) -> int:
        return form[0] if isinstance(form, tuple) and (len(form) == 2 or form == (0,)) else -1

    return replace(judge, lengths=without_batch(tally, 2).each(frames), unit="frame")


def spectrograms(judge: Judge, tally: Tally, tables: list[PositionTable]) -> Iterator[Finding]:
    fields, tally = judge.model.blueprint.fields, without_batch(tally, 2)
    bins, step = fields["num_mel_bins"], max(fields["reduction_factor"], 1)
    wrong = tally.each(lambda form: isinstance(form, tuple) and form[0] and form[1:] != (bins,)) > 0
    yield from replace(judge, note=lambda row: described(tally.form_of(row), [FRAMES, BINS])).found(
        WRONG_SHAPE,
        np.flatnonzero(wrong),
        f"that the model refuses, as it takes {bins:,} {BINS}",
        f"recompute them with the model's own processor, in the order {FRAMES}, {BINS}",
        takes=[None, bins],
    )
    fitting = (judge.lengths >= 0) & ~wrong
    yield from judge.found(
        TOO_SHORT,
        np.flatnonzero(fitting & (judge.lengths < step)),
        f"of fewer than {count(step, 'frame')}, which leave the decoder nothing to predict",
        "drop them; a batch fails unless a longer row has it padded",
    )
    if own := [table for table in tables if table.side == "decoder"]:
        table = min(own, key=lambda each: each.longest)
        # Collators cut a target to a multiple of the reduction factor.
        over = fitting & (judge.lengths // step > table.longest)
        yield from judge.beyond(table, np.flatnonzero(over))
        fitting &= ~over
    yield from judge.outliers(fitting)
