from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Rule, advice
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, needs
from ckptdiff.loaders.records import Records

NOT_SAVED = Rule(
    "layers-not-saved",
    "error",
    "The model held layers or parameters that its state_dict left out.",
    "They were kept in a plain list or dict, so neither `parameters()` nor a save has them, and a "
    "strict load succeeds. Only `watch` can see that; verify knows it from the save's record. "
    "Layers that are frozen, or that were loaded from a file of their own, are not reported.",
    "None for this file. Keep them in nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
)


@needs(INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    if case.stored.live:
        return
    records = Records.near(case.checkpoint.location)
    record = records.of(case.checkpoint)
    yield Known(notices=records.remarks)
    held = record.unregistered if record else ()
    for finding in unsaved_layers(held, "the file, going by the record that watch left"):
        yield Diagnosis(finding, None, (), (), False)


def unsaved_layers(unregistered: Iterable[Config], file: str) -> Iterator[Finding]:
    for each in unregistered:
        attribute = each["name"].rpartition(".")[2]
        yield NOT_SAVED.found(
            f"{each['owner']}.{attribute} is not registered with its module, so its "
            f"{each['values']:,} weights are not in {file}. After a load they are random again.",
            advice(f"in {each['owner']}, write self.{attribute} = nn.{each['container']}(...)"),
            tensors=[attribute],
        ).finding
