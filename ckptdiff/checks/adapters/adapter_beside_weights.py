from __future__ import annotations

from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, LOAD_ORDER

BESIDE = Rule(
    "adapter-beside-weights",
    "warning",
    "A PEFT adapter lies in the same folder as full weights.",
    "With peft installed, from_pretrained attaches the adapter on top. If the weights are already "
    "merged, it is applied twice.",
    "None by default, as the files do not show whether the merge was made. Compare the weights "
    "with the base model: if the adapter's layers differ, move the adapter's files elsewhere.",
)


def check(case: Case) -> Effects:
    files = case.checkpoint.folder.files
    if case.checkpoint.owns_folder and ADAPTER_CONFIG in files and files.keys() & set(LOAD_ORDER):
        adapter = [ADAPTER_CONFIG, *(name for name in ADAPTER_WEIGHTS if name in files)]
        effect = (
            "attaches the adapter on top of them; if they are already merged, it is applied twice"
            if adapter[1:]
            else "looks for the adapter's weights, which are not there"
        )
        yield BESIDE.found(
            f"{ADAPTER_CONFIG} lies beside full weights. With peft installed, from_pretrained "
            f"{effect}.",
            advice(f"if the weights are merged, move {' and '.join(adapter)} to another folder"),
            about_files=adapter,
        )
