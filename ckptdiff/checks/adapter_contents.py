from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckptdiff.diagnosis import Case, Diagnosis, Rule, advice, lossless
from ckptdiff.diagnosis.adapter import adapter_config, layers_of, mistyped_fields
from ckptdiff.errors import CkptdiffError
from ckptdiff.loaders.adapters import PREFIX, adapter_names, saved_spelling
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, read_json
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS
from ckptdiff.names import WRAPPERS, brief, count, listing, without_segments

ORDER = 195

EMPTY = Rule(
    "adapter-empty",
    "error",
    "The adapter file holds no tensors.",
    "A script filtered the state dict before PEFT filtered it again, or the model was compiled. "
    "PEFT loads it without an error, and the model behaves like its base.",
    "repair recovers it from ZeRO or FSDP partitions beside it. Otherwise verify names a sound "
    "checkpoint of the same run.",
    loses_values=True,
)
NAMES = Rule(
    "adapter-names",
    "error",
    "The adapter's names are not those that PEFT looks for.",
    "They carry a wrapper such as `_orig_mod`, a doubled or absent `base_model.model.`, or the "
    "adapter's in-memory name. PEFT then loads nothing, and the model behaves like its base. In a "
    "file other than adapter_model, the in-memory spelling is normal, and a note.",
    "repair renames them.",
)
CONFIG = Rule(
    "adapter-config",
    "error",
    "adapter_config.json is absent, or disables or contradicts the tensors.",
    "With `lora_alpha` 0 the adapter has no effect. A rank other than the tensors' stops it from "
    "loading, and a module that `target_modules` does not name is dropped.",
    "repair corrects the rank and the targets. The weights cannot show alpha, and a guess would "
    "rescale the fine-tune: give it with `--set lora_alpha=VALUE`, which also writes an absent "
    "config.",
)


def check(case: Case) -> Iterator[Diagnosis]:
    if not case.is_adapter or case.incomplete:
        return
    if not case.draft.tensors:
        yield EMPTY.found(
            "The adapter holds no tensors. PEFT loads it without an error, and the model then "
            "behaves exactly like its base.",
            advice(
                "use another checkpoint of the run; switching to .bin would only hide the emptiness"
            ),
        )
        return
    yield from _names(case)
    if layers_of(case.draft.tensors) and case.settled.isdisjoint(case.draft.tensors):
        yield from _config(case)


def _in_adapter_file(case: Case) -> bool:
    return any(file.source.name in ADAPTER_WEIGHTS for file in case.draft.source.files)


def _names(case: Case) -> Iterator[Diagnosis]:
    if len(names := adapter_names(case.draft.source)) > 1:
        case.skip("adapter checks", f"the file holds several adapters: {', '.join(sorted(names))}")
        case.settled.update(case.draft.tensors)
        return
    if not layers_of({saved_spelling(name): t for name, t in case.draft.tensors.items()}):
        return
    new_names = {}
    for name in case.draft.tensors:
        plain = saved_spelling(without_segments(name, WRAPPERS))
        new_names[name] = PREFIX + re.sub(
            r"^(module\.)*(.*base_model\.(module\.)?model\.(module\.)*)?", "", plain
        )
    free = case.draft.free_renames(new_names)
    if free:
        old, new = next(iter(free.items()))
        fatal = _in_adapter_file(case)
        effect = " PEFT would skip them, and the model would behave like its base." * fatal
        yield NAMES.found(
            f"{count(len(free), 'name')} differ from those of a saved adapter, such as {old} for "
            f"{new}.{effect}",
            lossless(f"rename {count(len(free), 'tensor')}"),
            tensors=free,
            severity="error" if fatal else "note",
            mended=case.draft.renamed(free),
        )


def _config(case: Case) -> Iterator[Diagnosis]:
    config, tensors = adapter_config(case), case.draft.tensors
    layers = layers_of(tensors)
    ranks = {
        m: tensors[layer.a].shape[0]
        for m, layer in layers.items()
        if layer.a and tensors[layer.a].shape
    }
    on_disk, damage = read_json(case.checkpoint.folder.files.get(ADAPTER_CONFIG))
    if on_disk is None and damage:
        return  # that finding has said it all
    if "peft_type" not in config and not on_disk:
        yield from _absent_config(case, config, ranks)
        return

    def corrected(message: str, **edits: Any) -> Diagnosis:
        files = {ADAPTER_CONFIG: adapter_config(case) | edits}
        fix = lossless(f"correct {' and '.join(edits)} in {ADAPTER_CONFIG}")
        return CONFIG.found(message, fix, mended=case.draft.with_files(files), edits=edits)

    if not isinstance(config.get("peft_type"), str):
        message = f"{ADAPTER_CONFIG} has no peft_type, and PEFT cannot load the adapter without it."
        yield CONFIG.found(message, advice("if it is a LoRA, repair with --set peft_type=LORA"))
        return
    for field in ("peft_type", "task_type"):
        if isinstance(value := config.get(field), str) and value != value.upper():
            message = f"PEFT refuses the {field} {value}; it knows only names in capitals."
            yield corrected(message, **{field: value.upper()})
    if config["peft_type"].upper() != "LORA":
        return
    if mistyped := mistyped_fields(config):
        message = f"{ADAPTER_CONFIG} holds the wrong kind of value in {listing(mistyped)}."
        yield CONFIG.found(message, advice("correct it with repair --set FIELD=VALUE"))
        return
    if config.get("lora_alpha") == 0 and not any((config.get("alpha_pattern") or {}).values()):
        yield CONFIG.found(
            "lora_alpha is 0, so the adapter is multiplied by zero and has no effect.",
            advice(
                "look up the alpha that it was trained with, and repair with --set lora_alpha=VALUE"
            ),
        )
    found = set(ranks.values())
    plain = not config.get("rank_pattern") and not config.get("target_parameters")
    if plain and len(found) == 1 and config.get("r", 8) not in found:
        (rank,) = found
        yield corrected(
            f"The tensors have rank {rank}; {ADAPTER_CONFIG} says r {config.get('r')}.", r=rank
        )
    targets = config.get("target_modules")
    dropped = [module for module in layers if _is_not_targeted(module, targets)]
    if dropped and not config.get("target_parameters"):
        message = f"target_modules does not name {brief(dropped)}, so PEFT drops what they learned."
        if isinstance(targets, str):
            message = (
                f"target_modules is a string, which PEFT holds against whole names: {targets}."
            )
        yield corrected(message, target_modules=sorted(layers))


def _is_not_targeted(module: str, targets: Any) -> bool:
    if isinstance(targets, list):
        return not any(module == target or module.endswith(f".{target}") for target in targets)
    # A string is a pattern for the whole name. Only a bare word is judged: none is ever run.
    return isinstance(targets, str) and targets.isidentifier() and module != targets


def _absent_config(case: Case, given: dict[str, Any], ranks: dict[str, int]) -> Iterator[Diagnosis]:
    if "lora_alpha" not in given or not ranks:
        if _in_adapter_file(case) and case.checkpoint.owns_folder:
            yield CONFIG.found(
                f"There is no {ADAPTER_CONFIG}, and PEFT cannot load the adapter without one.",
                advice("repair with --set lora_alpha=VALUE, and the rest is read from the tensors"),
            )
        return
    if not isinstance(given["lora_alpha"], (int, float)):
        raise CkptdiffError("lora_alpha must be a number")
    tensors = case.draft.tensors
    usual = max(set(ranks.values()), key=list(ranks.values()).count)
    whole = {
        n.removeprefix(PREFIX).rpartition(".")[0]
        for n in tensors
        if "lora_" not in n and "base_layer" not in n
    }
    derived = {
        "peft_type": "LORA",
        "base_model_name_or_path": case.reference.name if case.reference else None,
        "r": usual,
        "rank_pattern": {module: rank for module, rank in ranks.items() if rank != usual},
        "target_modules": sorted(ranks),
        "modules_to_save": sorted(whole) or None,
        "use_dora": any("lora_magnitude_vector" in name for name in tensors),
    }
    yield CONFIG.found(
        f"There is no {ADAPTER_CONFIG}. The tensors cannot show use_rslora; --set it if it was on.",
        lossless(f"write {ADAPTER_CONFIG} from the tensors and the given alpha"),
        severity="note",
        mended=case.draft.with_files({ADAPTER_CONFIG: derived | given}),
    )
