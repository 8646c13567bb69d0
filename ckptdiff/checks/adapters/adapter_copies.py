"""Other files that hold the adapter, beside the one that PEFT loads."""

from __future__ import annotations

from ckptdiff.core.checkpoint import Part
from ckptdiff.core.names import as_argument, brief, command_line, count, unwrapped
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Skipped, advice
from ckptdiff.diagnosis.damage import report
from ckptdiff.diagnosis.needs import MAIN_MODEL, OWN_FOLDER, needs
from ckptdiff.diagnosis.shared_rules import COMPETING
from ckptdiff.loaders.adapters import adapter_names, adapter_of, saved_spelling
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, FSDP_WEIGHTS, read_weight_set
from ckptdiff.stats.difference import equal_after_a_cast


@needs(OWN_FOLDER, MAIN_MODEL)
def check(case: Case) -> Effects:
    folder, own = case.checkpoint.folder, case.draft.source
    if not case.is_adapter:
        return
    loaded = own.files[0].path if own.files else ADAPTER_WEIGHTS[0]
    if loaded not in ADAPTER_WEIGHTS:
        if loaded != FSDP_WEIGHTS and FSDP_WEIGHTS in folder.files:
            yield Skipped(FSDP_WEIGHTS, "give that file itself to have it checked")
        return
    for name in (*ADAPTER_WEIGHTS, FSDP_WEIGHTS):
        if name != loaded and name in folder.files:
            yield from _compare_copy(case, loaded, name, read_weight_set(folder, name))


def _compare_copy(case: Case, loaded: str, name: str, copy: Part) -> Effects:
    own, resumed = case.draft.source, name == FSDP_WEIGHTS
    reader = " A resume under FSDP reads it." if resumed else f" PEFT loads {loaded} instead."
    extract = command_line("repair", as_argument(case.checkpoint.folder.path_of(name)), "-o", "OUT")
    if copy.damage:
        # Fetching only one of a repository's formats leaves pointers, and is no fault.
        if resumed or copy.damage[0].kind != "lfs-pointer":
            yield report(copy.damage[:1], reader, "error" if resumed else "warning")
    elif own.damage or not own.tensors or not all(t.numel for t in own.tensors.values()):
        if copy.tensors:
            message = f"{name} also holds the adapter; `{extract}` makes an adapter folder of it."
            yield COMPETING.found(message, severity="note")
    elif case.options.shapes_only:
        yield Skipped(f"whether {name} equals {loaded}", "--shapes-only")
    elif len(adapter_names(copy.tensors)) > 1:
        yield Skipped(f"whether {name} equals {loaded}", "it holds several adapters")
    elif differing := _differing(_spelled(own), _spelled(adapter_of(copy))):
        yield COMPETING.found(
            f"PEFT loads {loaded} and ignores {name}; the two differ in "
            f"{count(len(differing), 'tensor')}: {brief(differing)}."
            + (" A resume under FSDP reads the latter." if resumed else ""),
            advice(f"if {name} is the one you mean, {extract}"),
            severity="warning",
            about_files=[name],
            loaded=loaded,
            ignored=name,
        )


def _spelled(part: Part) -> dict[str, Tensor]:
    adapter = min(adapter_names(part.tensors), default="default")
    return {saved_spelling(unwrapped(name), adapter): t for name, t in part.tensors.items()}


def _differing(own: dict[str, Tensor], copy: dict[str, Tensor]) -> list[str]:
    """Either may have frozen tensors that the other lacks, and a wider dtype."""

    shared = own.keys() & copy.keys()
    lone = [name for name in own.keys() ^ copy.keys() if ".lora_" in name or not shared]
    return lone + [name for name in shared if not equal_after_a_cast(own[name], copy[name])]
