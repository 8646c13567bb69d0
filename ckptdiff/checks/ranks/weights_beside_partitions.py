"""Whole weights, checked against the ZeRO or FSDP partitions in the same folder."""

from __future__ import annotations

import numpy as np

from ckptdiff.comparison import RowOptions, is_same, rows_of
from ckptdiff.comparison.gaps import went_through_16_bits
from ckptdiff.core.checkpoint import Part
from ckptdiff.core.dtypes import FLOAT32, HALF_PRECISION, Array
from ckptdiff.core.names import brief, count
from ckptdiff.core.tensors import Cast, Tensor
from ckptdiff.diagnosis import Case, Effects, Skipped, lossless, undecided
from ckptdiff.diagnosis.shared_rules import COMPETING
from ckptdiff.loaders.partitions import find_partitions
from ckptdiff.loaders.training_files import TRAINER_FOLDER

Pairs = dict[str, tuple[Tensor, Tensor]]  # the whole file's tensor, and the partitions'

_PLAIN = (*HALF_PRECISION, FLOAT32)
_PROBES = 8
_PROBE_VALUES = 16
_CHUNK_VALUES = 1 << 20


def check(case: Case) -> Effects:
    checkpoint, options = case.checkpoint, case.options
    if not {"exported", "partitions"}.intersection(checkpoint.parts):
        return
    whole_name = "exported" if "exported" in checkpoint.parts else "model"
    shards_name = "model" if whole_name == "exported" else "partitions"
    whole, shards = checkpoint.part(whole_name), checkpoint.part(shards_name)
    chosen = options.repairing and (options.part or options.weights)
    # An earlier rule has replaced the weights, or found them ungathered.
    dealt_with = case.draft.source is not checkpoint.part(case.part_name) or case.known.settled
    if chosen or dealt_with or whole.damage or not (whole.tensors and shards.tensors):
        return
    file = whole.index_name or whole.files[0].source.name
    question = f"whether {file} equals the partitions"
    if options.shapes_only or options.reads_once:
        yield Skipped(
            question, "--shapes-only" if options.shapes_only else "ckptdiff verify checks it"
        )
        return
    compared, unequal = _compare(case, whole, shards)
    if not compared:
        yield Skipped(question, "they have no tensor of the same name and shape")
    partitions = find_partitions(checkpoint.folder) if unequal else None
    if partitions is None:
        return
    where = partitions.where
    differ = (
        f"{file} does not match the partitions in {where}: {len(unequal):,} of "
        f"{count(compared, 'tensor')} differ ({brief(unequal, 2)})."
    )
    if not partitions.read_with_weights and case.part_name == "model" and _misplaced(unequal):
        yield COMPETING.found(
            f"{differ} It holds their values in the wrong tensors, and from_pretrained loads it "
            "without a warning.",
            lossless(
                f"consolidate the weights again from {where}",
                f"runs of values in {file} recur exactly at other places in the partitions, so it "
                "was extracted from this very save",
            ),
            tensors=unequal,
            fixed=case.draft.with_weights_of(shards, instead_of=whole),
            loaded=file,
            ignored=where,
        )
        return
    effect = f"from_pretrained loads {file}, and a resume the partitions."
    if partitions.read_with_weights:
        effect = (
            "from_pretrained reads every .safetensors file beside such slices, and mixes the two; "
            f"versions that do not know slices load {file}."
            if ".safetensors" in file
            else f"from_pretrained loads the slices; versions that do not know them load {file}."
        )
    # Trainer writes both at once. Elsewhere, a final export may well follow the last full save.
    one_save = case.training.writer and TRAINER_FOLDER.fullmatch(checkpoint.folder.name)
    possibilities = {
        "the partitions are the save that you mean": f"repair with --part {shards_name}",
        f"{file} is": f"repair with --part {whole_name}",
    }
    yield COMPETING.found(
        f"{differ} {effect}",
        undecided(possibilities),
        tensors=unequal,
        severity="error" if one_save or partitions.read_with_weights else "warning",
        blocks_repair=True,
        loaded=file,
        ignored=where,
    )


def _compare(case: Case, whole: Part, shards: Part) -> tuple[int, Pairs]:
    """How many tensors both hold, and those that differ by more than rounding."""
    comparison = case.comparison_of(whole.tensors, shards.tensors)
    rows, pairing = rows_of(comparison, RowOptions()), comparison.pairing
    compared, unequal = 0, {}
    for row in rows:
        if row.name not in pairing.pairs:
            continue
        exported, master = whole.tensors[row.name], pairing.pairs[row.name][1]
        plain = exported.dtype in _PLAIN and master.dtype in _PLAIN
        if exported.shape != master.shape or not (plain or exported.dtype == master.dtype):
            continue  # resized or quantized on the way out
        compared += 1
        if not (
            is_same(row, ignore_dtype=True) or (plain and went_through_16_bits(exported, master))
        ):
            unequal[row.name] = (exported, master)
    return compared, unequal


def _misplaced(unequal: Pairs) -> bool:
    """Another step has other values; only an extraction of this one has the same elsewhere."""
    pairs = [
        (exported, master)
        for exported, master in unequal.values()
        if exported.dtype in _PLAIN and exported.numel >= _PROBE_VALUES
    ]
    probes: list[Array] = []
    for exported, master in pairs[:: max(len(pairs) // _PROBES, 1)]:
        start = (exported.numel - _PROBE_VALUES) // 2
        run, own = (
            t.values(start, start + _PROBE_VALUES) for t in (exported, Cast(master, exported.dtype))
        )
        if 2 * len(set(run.tolist())) > _PROBE_VALUES and (run != own).any():
            probes.append(run)
    left = probes
    for exported, master in pairs if probes else ():
        for start in range(0, master.numel, _CHUNK_VALUES):
            values = Cast(master, exported.dtype).values(start, start + _CHUNK_VALUES)
            left = [run for run in left if not _occurs(run, values)]
            if 2 * len(left) < len(probes):
                return True
    return False


def _occurs(run: Array, values: Array) -> bool:
    starts = np.flatnonzero(values[: max(values.size - run.size + 1, 0)] == run[0])
    for offset, value in enumerate(run):
        starts = starts[values[starts + offset] == value]
    return bool(starts.size)
