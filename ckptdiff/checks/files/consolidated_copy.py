"""Mistral's or Meta's own files, checked against the transformers weights in the same folder."""

from __future__ import annotations

from ckptdiff.comparison import RowOptions, is_same, rows_of
from ckptdiff.convert.trainers import meta
from ckptdiff.core.errors import Unsupported
from ckptdiff.core.names import brief, count, listing
from ckptdiff.diagnosis import Case, Effects, Known, Skipped, advice
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, MAIN_MODEL, needs
from ckptdiff.diagnosis.shared_rules import COMPETING
from ckptdiff.loaders.partitions import consolidated
from ckptdiff.loaders.side_files import json_object

_SETTINGS = ("rope_theta", "rms_norm_eps")


@needs(MAIN_MODEL, INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    folder, config = case.checkpoint.folder, case.draft.config
    found = consolidated.find(folder) if case.checkpoint.keeps_layout and config else None
    if not (found and config):
        return
    if case.options.shapes_only or case.options.reads_once or folder.published:
        yield Skipped(found.where, "ckptdiff verify of a local copy compares it with the weights")
        return
    part, params = found.openers["model"](), json_object(folder.files.get(consolidated.PARAMS))
    yield Known(compared_copies=[part])
    try:
        if part.unknown:
            raise Unsupported(part.unknown)
        other = None if part.damage else meta.convert(part.tensors, params, config)
    except Unsupported as reason:
        yield Skipped(found.where, str(reason))
        return
    facts, unequal = [each.message for each in part.damage[:1]], []
    if other:
        rows = rows_of(case.comparison_of(case.draft.tensors, other.tensors), RowOptions())
        unequal = [row.name for row in rows if not is_same(row, ignore_dtype=True)]
        facts += (
            [f"{count(len(unequal), 'tensor')} differ ({brief(unequal, 2)})"] if unequal else []
        )
        own = meta.convert(part.tensors, {}, config).config
        facts += [
            f"{name} is {other.config[name]} in {consolidated.PARAMS}, and {own[name]} in the "
            "config"
            for name in _SETTINGS
            if name in own and other.config.get(name, own[name]) != own[name]
        ]
    if facts:
        yield COMPETING.found(
            f"{found.where} is not the model that from_pretrained loads: {listing(facts)}. vLLM "
            "prefers such a file, and would serve that.",
            advice(f"unless it is the newer one, move {found.where} out of the folder"),
            tensors=unequal,
            severity="warning",
            about_files=[file.path for file in part.files],
            ignored=found.where,
        )
