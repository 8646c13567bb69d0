"""Ranks of different saves, where no counter in their files gives them away."""

from __future__ import annotations

from ckptdiff.core.checkpoint import Part, Replica
from ckptdiff.core.names import brief, count, listing
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Skipped, advice, undecided
from ckptdiff.diagnosis.damage import RANKS_DISAGREE
from ckptdiff.diagnosis.needs import PARTITIONS, needs
from ckptdiff.stats import Tolerance, differences

_ONE_SAVE = "collect the files of one save, or use another checkpoint"


@needs(PARTITIONS)
def check(case: Case) -> Effects:
    checkpoint = case.checkpoint

    shards = "partitions" if "partitions" in checkpoint.parts else "model"
    name = shards if case.part_name == "model" else case.part_name
    # Beside weights that are whole, the ranks' files matter only to a resume.
    in_use = checkpoint.part(name).files == case.draft.source.files
    if stale := _stale_files(case):
        yield stale
    else:
        yield from _differing_replicas(case, checkpoint.part(name), in_use)


def _differing_replicas(case: Case, part: Part, in_use: bool) -> Effects:
    replicas = [each for each in part.replicas if part.tensors and not case.known.unreadable]
    if replicas and case.options.reads_once:
        yield Skipped("whether the ranks' replicas agree", "ckptdiff verify checks that")
        return
    pairs = [(each.taken, each.other) for each in replicas]
    found = differences(pairs, Tolerance(), case.options.workers)
    unequal: list[Replica] = [
        each
        for each, gap in zip(replicas, found, strict=True)
        if gap.changed and not (gap.cast and each.taken.dtype != each.other.dtype)
    ]
    if not unequal:
        return
    names = {each.name for each in unequal}
    files = sorted({_file_of(unequal[0].taken), _file_of(unequal[0].other)})
    # Training moves nearly every tensor; a buffer of each rank's own, or a clamp, only a few.
    certain = unequal[0].binding or 2 * len(names) > len(part.trained or part.tensors)
    possibilities = {
        "the files are of two saves": _ONE_SAVE,
        "they are meant to differ": f"repair with --ignore {RANKS_DISAGREE.name}",
    }
    yield RANKS_DISAGREE.found(
        f"The save holds {count(len(names), 'tensor')} twice, with different values: "
        f"{brief(names)}, first in {listing(files)}."
        + (" The files are of different saves, or the ranks drifted apart." if certain else ""),
        advice(_ONE_SAVE) if certain else undecided(possibilities),
        tensors=names,
        severity="error" if certain else "warning",
        about_files=() if in_use else files,
        blocks_repair=in_use,
    )


def _stale_files(case: Case) -> Diagnosis | None:
    """DCP gives each parameter's step to one rank, so a file of another save stands out."""
    training = case.training
    if not case.checkpoint.format.in_pieces or len(set(training.parameter_steps.values())) < 2:
        return None
    steps: dict[str, list[int]] = {}
    for key, step in training.parameter_steps.items():
        stored = (training.optimizer.state or {})["state"][key]["step"]
        if isinstance(stored, Tensor):
            steps.setdefault(_file_of(stored), []).append(step)
    # One parameter that lags is more likely one that some batches do not use.
    if len(steps) < 2 or any(len(each) < 2 or len(set(each)) > 1 for each in steps.values()):
        return None
    claims = [f"{each[0]:,} in {file}" for file, each in sorted(steps.items())]
    together = training.optimizer.files == case.draft.source.files
    return RANKS_DISAGREE.found(
        f"The files are of different saves: the optimizer's step is {listing(claims)}.",
        advice(_ONE_SAVE),
        about_files=() if together else list(steps),
        blocks_repair=together,
    )


def _file_of(tensor: Tensor) -> str:
    return next(tensor.sources()).name
