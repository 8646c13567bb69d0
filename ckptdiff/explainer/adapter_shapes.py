"""What the mismatched shapes of a LoRA adapter say about its config and its base."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.checks.adapters.adapter_contents import CONFIG
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import brief, listing
from ckptdiff.diagnosis import advice, undecided
from ckptdiff.explainer.load_report import PrintedReport
from ckptdiff.loaders.adapters import LORA


def adapter_misfits(report: PrintedReport) -> Iterator[Finding]:
    ranks: dict[str, tuple[int, int]] = {}
    widths: dict[str, str] = {}
    for name, (stored, expected) in report.mismatched.items():
        match = LORA.fullmatch(name)
        if not match or match["piece"][-1] not in "AB" or min(len(stored), len(expected)) < 2:
            continue
        rank, width, side = (0, 1, "inputs") if match["piece"][-1] == "A" else (1, 0, "outputs")
        if stored[width] != expected[width]:
            widths[name] = f"{stored[width]:,} {side}; this base has {expected[width]:,}"
        if stored[rank] != expected[rank]:
            ranks[name] = (stored[rank], expected[rank])
    if widths:  # no rank makes it fit this base
        name, sizes = next(iter(widths.items()))
        own = ", with the adapter_config.json that was saved with it" if ranks else ""
        yield CONFIG.found(
            f"The adapter was trained on a layer of {sizes}.",
            advice(f"load it onto the base that it names{own}"),
            tensors=[name],
        ).finding
    elif ranks:
        found, given = (
            listing([str(r) for r in sorted({*s})]) for s in zip(*ranks.values(), strict=True)
        )
        # The update is scaled by lora_alpha / r, and no shape shows lora_alpha.
        possibilities = {
            "you have the adapter_config.json that was saved with it": "load it with that"
        }
        if found.isdigit():
            possibilities["not, and the error lists every adapted module"] = (
                f"set r to {found}, and lora_alpha to what it was in training"
            )
        possibilities["its modules differ in rank"] = (
            "give each its stored rank in rank_pattern, and its alpha from training"
        )
        yield CONFIG.found(
            f"The adapter has rank {found} in {brief(ranks, 2)}; the config that loads it gives r "
            f"{given}.",
            undecided(possibilities),
            tensors=ranks,
        ).finding
