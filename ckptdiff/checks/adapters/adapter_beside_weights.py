from __future__ import annotations

from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.needs import OWN_FOLDER, needs
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, LOAD_ORDER

BESIDE = Rule(
    "adapter-beside-weights",
    "warning",
    "A PEFT adapter lies in the same folder as full weights.",
    "With peft installed, from_pretrained attaches the adapter on top. If the weights are already "
    "merged, it is applied twice. Without its config it is not applied at all.",
    "None by default, as the files do not show whether the merge was made. Compare the weights "
    "with the base model: if the adapter's layers differ, move the adapter's files elsewhere.",
)


@needs(OWN_FOLDER)
def check(case: Case) -> Effects:
    files = case.checkpoint.folder.files
    if files.keys().isdisjoint(LOAD_ORDER):
        return
    weights = [name for name in ADAPTER_WEIGHTS if name in files]
    if ADAPTER_CONFIG in files:
        adapter = [ADAPTER_CONFIG, *weights]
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
    elif weights:
        yield BESIDE.found(
            f"{weights[0]} lies beside full weights, without {ADAPTER_CONFIG}. from_pretrained "
            "ignores it: unless it is merged, you get the model without its training.",
            advice(f"if it is not merged, give it a folder of its own, with {ADAPTER_CONFIG}"),
            about_files=weights,
        )
