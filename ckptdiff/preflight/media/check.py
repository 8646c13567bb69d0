"""Has each column of sound or images judged, and says what of it was not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ckptdiff.backends import Unavailable
from ckptdiff.backends.intake import SAMPLES, Intake
from ckptdiff.core.dtypes import Array
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import count
from ckptdiff.diagnosis import Case
from ckptdiff.diagnosis.positions import PositionTable
from ckptdiff.loaders.datasets.headers import Unread, Unusable
from ckptdiff.preflight.causes import Judge
from ckptdiff.preflight.media import ctc, files, targets
from ckptdiff.preflight.media.inputs import Inputs
from ckptdiff.preflight.rules import MALFORMED, NON_FINITE
from ckptdiff.preflight.survey import Column, Split
from ckptdiff.preflight.tally import NO_ARRAY, RAGGED, Tally


@dataclass
class MediaCheck:
    case: Case
    split: Split
    tables: list[PositionTable]
    seen: list[str] = field(default_factory=list)
    _lengths: Array | None = None  # of the model's input, for each row that it takes

    def findings(self) -> Iterator[Finding]:
        tallies = self.split.media.tallies
        for name, tally in tallies.items():
            if tally.role != "mask":
                yield from self._column(name, tally)
        # The loss counts only what the mask leaves of a row that was saved padded.
        for mask in (tally for tally in tallies.values() if tally.role == "mask"):
            if self._lengths is not None:
                kept = mask.each(lambda form: form[0] if isinstance(form, tuple) else -1)
                self._lengths = np.where(kept < 0, self._lengths, kept.clip(None, self._lengths))
        columns = self.split.columns.values()
        written = [(c, c.transcripts) for c in columns if c.transcripts and max(c.lengths) > 0]
        # Beside ids, the text is only what they were made of.
        for column, labels in [each for each in written if not each[0].has_text] or written:
            judge = Judge(
                self.case, self.split.media.model, column, np.array(column.lengths), "label"
            )
            yield from ctc.blanks(judge, labels)
            yield from ctc.unalignable(judge, labels, self._lengths)

    def _column(self, name: str, tally: Tally) -> Iterator[Finding]:
        label, case = self.split.label(name), self.case
        column = Column(label, tally.role == "target", None)
        judge = Judge(case, self.split.media.model, column, np.full(len(tally.numbers), -1))
        if tally.forms.keys() <= {None, NO_ARRAY}:
            case.skip(f"the column {label}", "no row has a list of numbers, or a file, in it")
            return
        yield from judge.found(
            MALFORMED, tally.rows({None}), "with no value, where the others have one", "drop them"
        )
        for form in tally.forms:
            if isinstance(form, Unread):
                case.skip(f"{count(tally.rows({form}).size, 'row')} of {label}", form.reason)
            elif isinstance(form, Unusable) and form != RAGGED:
                yield from judge.found(MALFORMED, tally.rows({form}), form.problem, "drop them")
        yield from judge.found(
            NON_FINITE,
            np.array(tally.non_finite),
            "with NaN or infinity, which make the loss NaN",
            "drop them, or recompute them; silence and empty files are the usual cause",
        )
        if all(form is None or isinstance(form, Unread) for form in tally.forms):
            return
        self.seen.append(f"{label} ({count(len(tally.numbers), 'row')})")
        try:
            yield from self._by_role(judge, name.lower(), tally)
        except Unavailable as reason:
            what = {"audio": "sampling rates and lengths", "image": "modes and sizes"}
            case.skip(f"the {what.get(tally.role, 'shapes')} in {label}", str(reason))
        else:  # where the shapes are unknown, a row may hold several images
            yield from judge.found(MALFORMED, tally.rows({RAGGED}), RAGGED.problem, "drop them")

    def _by_role(self, judge: Judge, name: str, tally: Tally) -> Iterator[Finding]:
        if tally.role == "input":
            yield from self._inputs(judge, tally, name)
        elif tally.role == "target":
            judge = targets.measured(judge, tally)
            self._note_longest(judge)
            yield from targets.spectrograms(judge, tally, self.tables)
        elif tally.role == "audio":
            yield from self._sounds(judge, tally)
        else:
            yield from self._pictures(judge, tally)

    def _intake(self, name: str) -> Intake:
        return self.split.media.model.intake(name)

    def _inputs(self, judge: Judge, tally: Tally, name: str) -> Iterator[Finding]:
        inputs = Inputs(judge, tally, name, self._intake(name))
        yield from inputs.findings(self.tables)
        if name != "pixel_values":
            self._lengths = np.where(inputs.fitting, inputs.judge.lengths, -1)
            self._note_longest(inputs.judge)

    def _note_longest(self, judge: Judge) -> None:
        if (longest := int(judge.lengths.max())) >= 0:
            self.seen[-1] = f"{self.seen[-1][:-1]}, the longest {count(longest, judge.unit)})"

    def _sounds(self, judge: Judge, tally: Tally) -> Iterator[Finding]:
        processor = files.processor_of(self.case).processor
        if type(rate := processor.get("sampling_rate")) is not int or rate < 1:
            raise Unavailable("the processor names no sampling rate")
        yield from files.rates(judge, tally, rate)
        shapes = files.samples(tally, rate)
        self._skip_decoding(judge)
        waveform = "input_values"
        if waveform in self.split.media.taken and self._intake(waveform).axes == [SAMPLES]:
            yield from self._inputs(judge, shapes, waveform)
        else:
            lengths = shapes.each(lambda form: form[0] if form else -1)
            judge = replace(judge, lengths=lengths, unit="sample")
            self._note_longest(judge)
            yield from files.durations(judge, processor)

    def _pictures(self, judge: Judge, tally: Tally) -> Iterator[Finding]:
        reading, intake = files.processor_of(self.case), self._intake("pixel_values")
        yield from files.modes(judge, tally, reading, intake)
        self._skip_decoding(judge)
        if not any(
            reading.processor.get(f"do_{step}") for step in ("resize", "center_crop", "pad")
        ):
            yield from self._inputs(judge, files.unresized(tally, intake), "pixel_values")

    def _skip_decoding(self, judge: Judge) -> None:
        self.case.skip(
            f"what the processor makes of each row of {judge.column.label}",
            "no file is decoded; save the processed data and check that",
        )
