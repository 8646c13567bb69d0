from __future__ import annotations

from ckptdiff.core.errors import Unsupported
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped
from ckptdiff.diagnosis.needs import PARTITIONS, needs

UNKNOWN = Rule(
    "part-unchecked",
    "warning",
    "A partitioned optimizer, or partitions beside the weights, are in a form that is not known.",
    "The files are intact as far as can be told, and their writer may well read them. If the "
    "weights themselves are in such a form, the command exits with 2.",
    "None is known to be needed. Try a resume before you rely on it.",
)


@needs(PARTITIONS)
def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    for name in checkpoint.parts:
        part = checkpoint.part(name)
        if part.unknown and name == case.part_name and not part.damage:
            raise Unsupported(part.unknown)
        if part.unknown:
            yield Skipped(f"the {name}", part.unknown)
            yield UNKNOWN.found(
                f"The part {name} was not checked: {part.unknown}.",
                about_files=[file.source.name for file in part.files] or [name],
            )
