"""A file's further models, such as an EMA, are someone's weights too."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.checkpoint import PARTITIONED, is_optimizer
from ckptdiff.checks.non_finite import NON_FINITE
from ckptdiff.diagnosis import Case, Diagnosis, advice
from ckptdiff.names import brief, count
from ckptdiff.stats import scans

__all__ = ["NON_FINITE"]
ORDER = 970


def check(case: Case) -> Iterator[Diagnosis]:
    checkpoint = case.checkpoint
    if case.options.part or checkpoint.layout in PARTITIONED or not case.minds_optimizer:
        return
    for name in checkpoint.parts[1:]:
        if is_optimizer(name) or (part := checkpoint.part(name)).damage:
            continue
        floats = {n: t for n, t in part.tensors.items() if t.dtype.kind in ("float", "complex")}
        part.fetch()
        found = zip(floats, scans(list(floats.values()), case.options.workers), strict=True)
        case.scanned_parts.add(name)
        # A logged loss or a best score may rightly be NaN or infinite.
        is_model = any(n.endswith("weight") for n in floats) or "ema" in name.lower()
        bad = [
            n
            for n, scan in found
            if floats[n].shape and is_model
            if scan.non_finite.nan or (scan.non_finite and n.endswith("weight"))
        ]
        if bad:
            yield NON_FINITE.found(
                f"The part {name} holds NaN or infinity in {count(len(bad), 'tensor')}: "
                f"{brief(bad)}.",
                advice(f"do not use {name}, or go back to a checkpoint from before they appeared"),
                about_files=[file.source.name for file in part.files],
                part=name,
            )
