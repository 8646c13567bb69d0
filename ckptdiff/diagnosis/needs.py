"""What a check needs before it has anything to say. Without that it is passed over in silence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

from ckptdiff.core.formats import Format
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.effects import Effects
from ckptdiff.diagnosis.rule import Rule

Check = Callable[[Case], Effects]


@dataclass(frozen=True)
class Need:
    is_met: Callable[[Case], object]


# Its causes lie in a config, so a module of the user's own has none of them.
A_CONFIG = Need(lambda case: case.options.backend is None)
TRANSFORMERS = Need(lambda case: case.by_transformers)
# It would take another program's names, or its files' names, for faults.
KNOWN_FORMAT = Need(lambda case: case.foreign_format is None)
# Another model altogether differs in everything, and gets one finding.
RELATED_SOURCE = Need(lambda case: case.options.source and not case.known.another_model)
AN_ADAPTER = Need(lambda case: case.has_adapter_to_check)
# The small files beside a lone weight file may be anyone's.
OWN_FOLDER = Need(lambda case: case.checkpoint.owns_folder)
# As opposed to an optimizer, an EMA or a second model that was chosen with --part.
MAIN_MODEL = Need(lambda case: case.part_name == "model")
# Where a file's list of tensors is lost, absent names prove nothing.
EVERY_NAME = Need(lambda case: not case.incomplete)
INTACT_WEIGHTS = Need(lambda case: not case.draft.source.damage)
PARTITIONS = Need(lambda case: case.checkpoint.format.partitioned)
# A renaming leaves names over on both sides.
UNPAIRED_NAMES = Need(lambda case: case.missing and case.unexpected)
# Fine-tuning may well leave one part of a pipeline as it was.
ONE_MODEL = Need(lambda case: not case.options.one_of_several)


def stored_as(form: Format) -> Need:
    return Need(lambda case: case.checkpoint.format is form)


def needs(*conditions: Need, superseded_by: Rule | None = None) -> Callable[[Check], Check]:
    """A finding of the rule `superseded_by` explains whatever this check would report."""

    def declare(check: Check) -> Check:
        @wraps(check)
        def checked(case: Case) -> Effects:
            superseded = superseded_by and case.has_found(superseded_by)
            if not superseded and all(each.is_met(case) for each in conditions):
                yield from check(case)

        return checked

    return declare
