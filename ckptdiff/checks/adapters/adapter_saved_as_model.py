from __future__ import annotations

from ckptdiff.core.names import brief
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice, lossless
from ckptdiff.diagnosis.adapter import adapter_config, base_of, whole_tensors
from ckptdiff.judges import Unavailable
from ckptdiff.loaders.adapters import PREFIX
from ckptdiff.loaders.weight_sets import LOAD_ORDER, read_weight_set, weight_sets
from ckptdiff.stats import equal_values

WRAPPED = Rule(
    "adapter-saved-as-model",
    "error",
    "A PEFT wrapper's state dict was saved as if it were the model's.",
    "The folder has the base model's config.json, but the names are the wrapper's and the adapter "
    "is not merged. from_pretrained matches none of them, or none of the adapted layers, and "
    "leaves those random.",
    "For a LoRA, repair writes the adapter as an adapter folder once `--set lora_alpha=VALUE` "
    "gives its scale; `--part base` writes the frozen weights. It does not go on if those differ "
    "from the base model's, as the adapter alone would then be another model.",
)


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    if case.part_name != "model":
        return
    split = case.is_adapter and "base" in checkpoint.parts
    if split and case.options.repairing and not case.draft.source.trained:
        yield from _changed_base(case)
    part = checkpoint.part()
    read_as = part.index_name or (part.files[0].path if part.files else None)
    if not (checkpoint.owns_folder and checkpoint.config and read_as in LOAD_ORDER):
        return
    wrapped = [n for n in part.tensors if n.startswith(PREFIX) and ".base_layer." in n]
    prefixed = any(PREFIX in name for name in part.tensors)
    if not (wrapped or (split and (prefixed or "auto_map" not in checkpoint.config))):
        return
    message = (
        f"{read_as} is the state dict of a PEFT-wrapped model, with unmerged "
        f"{'LoRA' if split else 'adapter'} tensors, beside the base model's config.json. "
        f"from_pretrained matches {'none of its names' if prefixed else 'no adapted layer'}, and "
        "leaves those weights random."
    )
    if not split:
        remedy = "load it into the same PEFT model with load_state_dict, and call save_pretrained"
        names = [*part.tensors, *(case.view.load.missing if case.has_model else ())]
        yield WRAPPED.found(message, advice(remedy), settles=names, blocks_repair=True)
    elif "peft_type" in adapter_config(case):
        witness = "the names tell the adapter's tensors from the frozen ones"
        fix = lossless("write the adapter as an adapter folder, to load onto its base", witness)
        yield WRAPPED.found(message, fix, mended=case.draft)
    else:
        remedy = "repair with --set lora_alpha=VALUE, which writes the adapter as an adapter folder"
        yield WRAPPED.found(message, advice(remedy), blocks_repair=True)


def _changed_base(case: Case) -> Effects:
    """Biases or embeddings may have been trained too, and the names do not show it."""
    try:
        base = base_of(case)
    except Unavailable:
        base = None
    local = base.folder if base and base.folder and not base.folder.published else None
    sets = weight_sets(local, None) if local else []
    original = read_weight_set(local, sets[0]) if local and sets else None
    if not (base and original) or original.damage or case.options.shapes_only:
        reason = "give a local copy of the base model with --against"
        yield Skipped("whether the weights that stay behind are the base model's", reason)
        return
    kept = whole_tensors(case.draft.tensors)
    changed = [
        name
        for name, tensor in case.checkpoint.part("base").tensors.items()
        if name not in kept and name in original.tensors
        if tensor.dtype.kind == "float" and _differs(tensor, original.tensors[name])
    ]
    if changed and not case.draft.source.damage:
        yield WRAPPED.found(
            f"The weights saved around the adapter differ from those of {base.name} in "
            f"{brief(changed)}, so the adapter alone would not be the trained model.",
            advice("write them out with repair --part base, and give that folder as --against"),
            tensors=changed,
            blocks_repair=True,
        )


def _differs(saved: Tensor, original: Tensor) -> bool:
    packed = saved.shape[1:] != original.shape[1:] or original.dtype.kind != "float"
    return not (
        packed or equal_values(original, saved, True) or equal_values(saved, original, True)
    )
