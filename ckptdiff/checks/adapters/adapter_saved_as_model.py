from __future__ import annotations

from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.base_weights import frozen_caveat
from ckptdiff.diagnosis.needs import MAIN_MODEL, OWN_FOLDER, needs
from ckptdiff.loaders.adapters import PREFIX
from ckptdiff.loaders.weight_sets import WEIGHT_NAMES

WRAPPED = Rule(
    "adapter-saved-as-model",
    "error",
    "A PEFT wrapper's state dict was saved as if it were the model's.",
    "The folder has the base model's config.json, but the names are the wrapper's and the adapter "
    "is not merged. from_pretrained matches none of them, or none of the adapted layers, and "
    "leaves those random.",
    "For a LoRA, repair writes the adapter as an adapter folder once `--set lora_alpha=VALUE` "
    "gives its scale; `--part base` writes the frozen weights.",
)


@needs(OWN_FOLDER, MAIN_MODEL)
def check(case: Case) -> Effects:
    checkpoint = case.checkpoint

    split = case.is_adapter and "base" in checkpoint.parts
    part = checkpoint.part()
    read_as = part.main_file
    if not (checkpoint.config and read_as in WEIGHT_NAMES):
        return
    wrapped = [n for n in part.tensors if n.startswith(PREFIX) and ".base_layer." in n]
    prefixed = any(PREFIX in name for name in part.tensors)
    if not (wrapped or (split and (prefixed or "auto_map" not in checkpoint.config))):
        return
    message = (
        f"{read_as} is the state dict of a PEFT-wrapped model, with its "
        f"{'LoRA' if split else 'adapter'} layers, beside the base model's config.json. "
        f"from_pretrained matches {'none of its names' if prefixed else 'no adapted layer'}, and "
        "leaves those weights random."
    )
    if not split:
        remedy = "load it into the same PEFT model with load_state_dict, and call save_pretrained"
        names = [*part.tensors, *(case.view.load.missing if case.has_model else ())]
        yield WRAPPED.found(message, advice(remedy), settles=names, blocks_repair=True)
    elif "peft_type" in case.adapter.settings:
        witness = "the names tell the adapter's tensors from the frozen ones"
        fix = lossless(
            "write the adapter as an adapter folder, to load onto its base",
            witness,
            frozen_caveat(case),
        )
        yield WRAPPED.found(message, fix, fixed=case.draft)
    else:
        remedy = (
            "repair with --against BASE --set lora_alpha=VALUE, which writes the adapter as an "
            "adapter folder"
        )
        yield WRAPPED.found(message, advice(remedy), blocks_repair=True)
