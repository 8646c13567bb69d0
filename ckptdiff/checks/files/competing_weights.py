from __future__ import annotations

from ckptdiff.comparison import RowOptions, is_same, rows_of
from ckptdiff.core.checkpoint import Part
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case, Draft, Effects, Known, Skipped, advice, lossless, lossy
from ckptdiff.diagnosis.damage import report
from ckptdiff.diagnosis.shared_rules import COMPETING
from ckptdiff.loaders.shards import INDEX, SHARD
from ckptdiff.loaders.weight_sets import (
    FSDP_WEIGHTS,
    VARIANT,
    read_weight_set,
    unlisted_saves,
    weight_sets,
)
from ckptdiff.stats import equal_values


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    plain = checkpoint.keeps_layout or "partitions" in checkpoint.parts
    sets = weight_sets(checkpoint.folder, checkpoint.config) if plain else []
    if sets and (variant := VARIANT.fullmatch(sets[0])):
        checkpoint.notices.append(
            f"took {sets[0]}, which from_pretrained loads with variant={variant[1] or variant[2]!r}"
        )
    sets += [FSDP_WEIGHTS] if sets and FSDP_WEIGHTS in checkpoint.folder.files else []
    index_name = case.draft.source.index_name
    if sets and index_name:
        sets += unlisted_saves(checkpoint.folder, index_name, case.draft.source)
    chosen = case.options.weights
    if sets and chosen in [file.path for file in case.draft.source.files]:
        chosen = sets[0]
    if chosen and chosen not in sets:
        have = f"; it has {listing(sets, 5)}" if sets else ""
        raise CkptdiffError(f"--weights: {checkpoint.location} has no weight set {chosen}{have}")
    if case.part_name != "model" or len(sets) < 2:
        return
    parts = {name: read_weight_set(checkpoint.folder, name) for name in sets[1:]}
    if not case.options.shapes_only:
        yield Known(compared_copies=list(parts.values()))
    parts = {sets[0]: case.draft.source} | {name: p for name, p in parts.items() if p.files}
    winner, *rivals = parts
    sound = [name for name in rivals if _sound(parts[name])]
    if chosen and rivals:
        message = f"The folder holds {listing(list(parts), 5)}; from_pretrained loads {winner}."
        fix = lossy(f"keep {chosen} and leave out the other weights", "--weights", chosen)
        yield COMPETING.found(message, fix, fixed=_keeping(case, parts, chosen))
    elif sound and not _sound(parts[winner]):
        problem = parts[winner].damage[0].message if parts[winner].damage else "holds empty tensors"
        message = (
            f"from_pretrained loads {winner}, which is unusable ({problem}). It hides {sound[0]}"
        )
        if proof := _same_save(case, parts, winner, sound[0]):
            fix = lossless(f"keep {sound[0]} and leave out {winner}", proof)
            yield COMPETING.found(f"{message}.", fix, fixed=_keeping(case, parts, sound[0]))
        else:
            yield COMPETING.found(
                f"{message}, which is sound but may be from another save.",
                lossy(f"keep {sound[0]}, if it is the model you mean", "--weights", sound[0]),
                severity="warning",
            )
    elif _sound(parts[winner]):
        for rival in sound:
            yield from _compare(case, winner, rival, parts[rival])
        for rival in rivals:
            # Fetching only one of a repository's formats leaves pointers, and is no fault.
            if damage := [d for d in parts[rival].damage if d.kind in ("truncated", "unreadable")]:
                yield report(damage[:1], f" from_pretrained loads {winner} instead.", "warning")


def _sound(part: Part) -> bool:
    empty = sum(not tensor.numel for tensor in part.tensors.values())
    return not part.damage and 4 * empty < len(part.tensors)


def _same_save(case: Case, parts: dict[str, Part], winner: str, rival: str) -> str | None:
    """The evidence that the sound set is the model meant."""
    broken, sound = parts[winner], parts[rival].tensors
    lost = {name for damage in broken.damage for name in damage.lost}
    left = {n: t for n, t in broken.tensors.items() if n not in lost and t.numel}
    if case.options.shapes_only or not all(
        name in sound and equal_values(tensor, sound[name]) for name, tensor in left.items()
    ):
        return None
    if rival == winner + INDEX and not broken.damage:
        return "saving one file deletes a folder's shards, so these came after it"
    if not any(len(tensor.shape) > 1 for tensor in left.values()):
        return None
    # Frozen layers are equal in every save, and it may be just the trained ones that were lost.
    doubt = [name for name in lost if name in sound and len(sound[name].shape) > 1]
    if not doubt:
        return "every matrix survives, and is equal in both"
    base = case.reference.weights(values=True) if case.reference else None
    for name, tensor in left.items() if base else ():
        theirs = base.tensors.get(name) if base else None
        if (
            theirs
            and theirs.shape == tensor.shape
            and not equal_values(tensor, theirs, rounded=True)
        ):
            return f"{name} was trained, and is equal in both, like every tensor that survives"
    return None


def _files(part: Part) -> list[str]:
    return [*(file.path for file in part.files), *filter(None, [part.index_name])]


def _keeping(case: Case, parts: dict[str, Part], chosen: str) -> Draft:
    others = {file for name, part in parts.items() if name != chosen for file in _files(part)}
    others -= set(_files(parts[chosen]))
    return Draft.of(parts[chosen], case.draft.config).with_files(dict.fromkeys(others))


def _compare(case: Case, winner: str, rival: str, part: Part) -> Effects:
    # Saving one file over shards deletes them, so shards beside that file came after it.
    shadows_shards = rival == winner + INDEX
    # With the index gone, nothing says which series of shards is meant.
    unindexed = SHARD.fullmatch(rival) is not None and case.draft.source.index is None
    if case.options.shapes_only and not shadows_shards:
        yield Skipped(f"whether {rival} equals {winner}", "--shapes-only")
        return
    differ = "were not compared"
    if not case.options.shapes_only:
        rows = rows_of(case.comparison_of(case.draft.tensors, part.tensors), RowOptions())
        # Conversions to safetensors often drop old buffers; only what both hold can disagree.
        shared = [row for row in rows if row.status not in ("only_a", "only_b")]
        changed = sum(not is_same(row, ignore_dtype=True) for row in shared)
        if shared and not changed:
            # A copy in another dtype, or with more in it, is never ours to drop.
            if all(row.status in ("identical", "tied", "only_a") for row in rows):
                yield Known(equal_copies=_files(part))
            return
        differ = f"differ in {count(changed or len(rows), 'tensor')}"
    story = (
        " Shards were saved after that file, so it is probably the older one."
        if shadows_shards
        else ""
    )
    reader = " A resume under FSDP reads the latter." if rival == FSDP_WEIGHTS else ""
    choice = f"from_pretrained loads {winner} and ignores {rival}"
    if unindexed:
        winner = case.draft.source.files[0].path
        choice = f"The folder has no index, and the shards of two saves: {winner} and {rival}"
    yield COMPETING.found(
        f"{choice}; the two {differ}.{story}{reader}",
        advice(f"choose one: repair with --weights {rival} or with --weights {winner}"),
        severity="error"
        if unindexed or (shadows_shards and not case.options.shapes_only)
        else "warning",
        blocks_repair=True,  # either may be the trained model, and a copy would settle which
        loaded=winner,
        ignored=rival,
    )
