from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.checkpoint import MAX_RANKS, PARTITIONED
from ckptdiff.diagnosis import Case, Diagnosis, Rule, advice
from ckptdiff.loaders.side_files import TRAINER_STATE
from ckptdiff.loaders.training_files import TRAINER_FOLDER
from ckptdiff.loaders.weight_sets import FSDP_WEIGHTS
from ckptdiff.names import brief, count, listing

ORDER = 700

UNFINISHED = Rule(
    "save-unfinished",
    "error",
    "A Trainer checkpoint has no trainer_state.json.",
    "Trainer writes that file last, so the save was interrupted. `resume_from_checkpoint=True` "
    "still picks the folder, and fails.",
    "None: another step's state file would misdescribe these weights. verify names the newest "
    "sound checkpoint of the run.",
    loses_values=True,
)
PARTIAL = Rule(
    "resume-loses-state",
    "warning",
    "A resume would run, and silently lose something.",
    "Without the optimizer or the scheduler, Trainer starts both afresh; without the RNG file the "
    "randomness differs. And Trainer resumes with load_state_dict, which skips tensors that are "
    "stored under names that only from_pretrained translates. `save_only_model` is not reported.",
    "None. For names, build the model with from_pretrained on the checkpoint itself before "
    "resuming.",
)


def check(case: Case) -> Iterator[Diagnosis]:
    checkpoint = case.checkpoint
    folder = checkpoint.folder
    # Accelerate's FSDP savers can be called on their own, and then write no random state.
    saved_whole = FSDP_WEIGHTS not in folder.files or case.training.processes
    by_accelerate = case.training.writer == "accelerate" and checkpoint.layout == "accelerate"
    if by_accelerate and saved_whole and (absent := _absent_ranks(case, "random_states", ".pkl")):
        yield PARTIAL.found(
            f"The folder lacks {listing(absent)}, which Accelerate writes last: the save may have "
            "been interrupted. load_state goes on without the random state.",
            about_files=absent,
        )
    if case.training.writer != "trainer":
        return
    has_optimizer = "optimizer" in checkpoint.parts
    if TRAINER_STATE not in folder.files:
        yield UNFINISHED.found(
            f"There is no {TRAINER_STATE}, which Trainer writes last: the save was interrupted, "
            "and a resume from this folder fails.",
            advice("resume from an earlier checkpoint; the weights here can still be loaded"),
            about_files=[TRAINER_STATE],
        )
        return
    absent = []
    if not has_optimizer and checkpoint.layout not in PARTITIONED:
        absent.append("optimizer.pt")
    if "scheduler.pt" not in folder.files and checkpoint.layout != "zero":
        absent.append("scheduler.pt")
    # Trainer loads the two only if it finds both.
    lost = dict.fromkeys(absent, "the optimizer and the learning-rate schedule")
    if not any(name.startswith("rng_state") for name in folder.files):
        lost["rng_state.pth"] = "the random state"
    elif "rng_state.pth" not in folder.files and (
        absent := _absent_ranks(case, "rng_state", ".pth")
    ):
        lost[listing(absent)] = "the random state of those ranks"
    # A run's final folder has the state file alone, by design.
    meant_to_resume = len(lost) < 3 or TRAINER_FOLDER.fullmatch(folder.name)
    if lost and meant_to_resume and case.training.arguments.get("save_only_model") is not True:
        yield PARTIAL.found(
            f"The folder lacks {listing(list(lost))}. Trainer resumes all the same, and starts "
            f"{', and '.join(dict.fromkeys(lost.values()))} afresh.",
            about_files=list(lost),
        )
    if has_optimizer and checkpoint.layout == "trainer" and case.has_model:
        view = case.view
        skipped = [
            n for n in view.tensors if n not in view.not_loaded and n not in view.blueprint.shapes
        ]
        if skipped := [name for name in skipped if name not in view.unpacked.pieces]:
            yield PARTIAL.found(
                f"{count(len(skipped), 'tensor')} are stored under names that from_pretrained "
                f"translates and Trainer's resume does not: {brief(skipped, 2)}. Resuming would "
                "leave them as they are in the model that Trainer is given.",
                advice(
                    "give Trainer the model from from_pretrained on this checkpoint, then resume"
                ),
                tensors=skipped,
            )


def _absent_ranks(case: Case, stem: str, ending: str) -> list[str]:
    files = case.checkpoint.folder.files
    pattern = re.compile(rf"{stem}_(\d{{1,5}})\{ending}")
    ranks = {int(match[1]) for name in files if (match := pattern.fullmatch(name))}
    total = min(max(max(ranks, default=0) + 1, case.training.processes or 1), MAX_RANKS)
    return [f"{stem}_{rank}{ending}" for rank in range(total) if rank not in ranks]
