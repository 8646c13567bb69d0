"""The class names that a data set records, beside the model's."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.core.config_edits import label_names
from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import Case, undecided
from ckptdiff.diagnosis.labels import naming, reordered
from ckptdiff.preflight.rules import LABEL_ORDER
from ckptdiff.preflight.survey import Split


def misordered_labels(case: Case, split: Split) -> Iterator[Finding]:
    own = label_names(case.draft.config or {})
    named = {c: names for each in split.remarks.values() for c, names in each.class_names.items()}
    for column, names in named.items():
        if swapped := reordered(own, names):
            possibilities = {
                "it was trained on this data": naming(names),
                "not": "renumber the data, as align_labels_with_mapping does",
            }
            yield LABEL_ORDER.found(
                f"{split.label(column)} numbers the same classes in another order than the model: "
                f"{swapped} in the data. Predictions get the wrong names, and nothing fails.",
                undecided(possibilities),
                column=split.label(column),
                names=names,
            ).finding
