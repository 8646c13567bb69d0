from __future__ import annotations

import re

from ckptdiff.adapters.adapter import layers_of
from ckptdiff.adapters.fit import fit_of
from ckptdiff.core.findings import Severity
from ckptdiff.core.names import count, unwrapped
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice, lossless
from ckptdiff.diagnosis.needs import EVERY_NAME, needs
from ckptdiff.diagnosis.shared_rules import UNEXPORTED, UNGATHERED
from ckptdiff.loaders.adapters import (
    PREFIX,
    adapter_names,
    in_adapter_file,
    is_diffusion_lora,
    saved_spelling,
)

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
    "adapter's in-memory name. PEFT then loads nothing, and the model behaves like its base. It is "
    "a warning if the installed PEFT loads them all the same, as older releases do not.",
    "repair renames them, except in a diffusion LoRA, whose loaders go by its own spelling.",
)

_WRAPPED = re.compile(r"^.*base_model\.(module\.)?model\.(module\.)*")


@needs(EVERY_NAME)
def check(case: Case) -> Effects:
    if not case.is_adapter:
        return
    tensors = case.draft.tensors
    if not tensors:
        if case.has_found(UNGATHERED):
            return
        yield EMPTY.found(
            "The adapter holds no tensors. PEFT loads it without an error, and the model then "
            "behaves exactly like its base.",
            advice(
                "use another checkpoint of the run; switching to .bin would only hide the emptiness"
            ),
        )
    elif is_diffusion_lora(case.draft.source) and not _saved_by_peft(case):
        yield Skipped("the LoRA's names and shapes", "it is for a diffusion model")
        yield Known(settled=tensors)
    elif len(names := adapter_names(tensors)) > 1:
        yield Skipped(
            "adapter checks", f"the file holds several adapters: {', '.join(sorted(names))}"
        )
        yield Known(settled=tensors)
    elif not is_diffusion_lora(case.draft.source):
        yield from _names(case, min(names, default="default"))


def _saved_by_peft(case: Case) -> bool:
    prefixed = all(name.startswith(PREFIX) for name in case.draft.tensors)
    return prefixed and in_adapter_file(case.draft.source)


def _names(case: Case, adapter: str) -> Effects:
    tensors = case.draft.tensors
    plain = {name: saved_spelling(unwrapped(name), adapter) for name in tensors}
    # Other methods keep some of their tensors outside the base model, and so without its prefix.
    is_lora = bool(layers_of({plain[name]: tensor for name, tensor in tensors.items()}))
    free = case.draft.free_renames(
        {
            old: PREFIX + _WRAPPED.sub("", name) if is_lora or _WRAPPED.match(name) else name
            for old, name in plain.items()
        }
    )
    if not free:
        return
    fixed, config = case.draft.renamed(free), case.adapter.settings
    before, after = fit_of(case.adapter, config), fit_of(case.adapter, config, fixed.tensors)
    severity: Severity = "error"
    effect = " PEFT would skip them, and the model would behave like its base."
    witness = "only what PEFT and other wrappers add to a name is changed, and no value"
    if not after.unasked and after.load.fits:
        witness = "PEFT loads every tensor under the new names"
    if not in_adapter_file(case.draft.source):
        severity = "note"
        effect = " load_state_dict takes them; loaders of LoRA files skip them."
    elif not before.unasked and before.load.fits:
        if not after.load.fits:
            return  # the names only look wrapped
        severity, effect = "warning", " The installed PEFT loads them; older releases skip them."
    old, new = next(iter(free.items()))
    caveat = None
    if plain[old].startswith(2 * PREFIX) and severity != "note":
        effect += (
            " A doubled prefix usually means that get_peft_model was called on a PeftModel, which "
            "also resets an adapter that was loaded before."
        )
        caveat = (
            "renaming recovers only this run's training. If it was meant to continue an earlier "
            "adapter, go back to that one, and load it with PeftModel.from_pretrained(..., "
            "is_trainable=True) alone"
        )
    yield (UNEXPORTED if severity == "note" else NAMES).found(
        f"{count(len(free), 'tensor name is', 'tensor names are')} not what PEFT expects: {old} "
        f"should be {new}.{effect}",
        lossless(f"rename {count(len(free), 'tensor')}", witness, caveat),
        tensors=free,
        severity=severity,
        fixed=fixed,
    )
