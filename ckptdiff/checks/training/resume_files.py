from __future__ import annotations

import re

from ckptdiff.core.checkpoint import MAX_RANKS, is_optimizer
from ckptdiff.core.names import brief, count, listing, pattern_of_digits
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.damage import FILE_MISSING
from ckptdiff.diagnosis.shared_rules import PARTIAL
from ckptdiff.loaders.partitions.zero import LATEST
from ckptdiff.loaders.side_files import TRAINER_STATE
from ckptdiff.loaders.state_dicts import parts_of
from ckptdiff.loaders.training_files import TRAINER_FOLDER, state_file, writer_of
from ckptdiff.loaders.weight_sets import FSDP_WEIGHTS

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

_FSDP_FOLDER = "pytorch_model_fsdp_0"
_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_SCHEDULER = re.compile(r"sched", re.IGNORECASE)
_OPTIMIZER = re.compile(r"opt", re.IGNORECASE)


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    folder = checkpoint.folder
    # Accelerate's FSDP savers can be called on their own, and then write no random state.
    saved_whole = FSDP_WEIGHTS not in folder.files or case.training.processes
    by_accelerate = (
        case.training.writer == "accelerate" and checkpoint.format.resumed_by == "accelerate"
    )
    if by_accelerate and saved_whole and (absent := _absent_ranks(case, "random_states", ".pkl")):
        yield PARTIAL.found(
            f"The folder lacks {listing(absent)}, which Accelerate writes last: the save may have "
            "been interrupted. load_state goes on without the random state.",
            about_files=absent,
        )
    if case.training.writer != "trainer":
        yield from _own_loop(case)
        yield from _schedule(case)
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
    only_model = case.training.arguments.get("save_only_model") is True
    if not only_model and (needed := _needed_by_deepspeed(case)):
        yield FILE_MISSING.found(
            f"The folder lacks {listing(needed)}. Under DeepSpeed, Trainer's resume stops with an "
            "error; the weights can still be loaded.",
            advice("fetch what is missing from where the checkpoint was saved"),
            about_files=needed,
        )
        return
    absent = []
    if not has_optimizer and not checkpoint.format.has_engine:
        absent.append(_optimizer_file(case))
    if "scheduler.pt" not in folder.files and not checkpoint.format.has_engine:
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
    if lost and meant_to_resume and not only_model:
        yield PARTIAL.found(
            f"The folder lacks {listing(list(lost))}. Trainer resumes all the same, and starts "
            f"{', and '.join(dict.fromkeys(lost.values()))} from scratch.",
            about_files=list(lost),
        )
    if has_optimizer and checkpoint.format.resumed_by == "trainer" and case.has_model:
        view = case.view
        skipped = [
            n for n in view.tensors if n not in view.not_loaded and n not in view.blueprint.shapes
        ]
        if skipped := [name for name in skipped if name not in view.unpacked.pieces]:
            yield PARTIAL.found(
                f"{count(len(skipped), 'tensor')} are stored under names that from_pretrained "
                f"translates and Trainer's resume does not: {brief(skipped, 2)}. A resume would "
                "skip them, and lose their training.",
                advice(
                    "give Trainer the model from from_pretrained on this checkpoint, then resume"
                ),
                tensors=skipped,
            )


def _optimizer_file(case: Case) -> str:
    checkpoint = case.checkpoint
    if checkpoint.format.optimizer_files:
        return checkpoint.format.optimizer_files
    if _FSDP_FOLDER in checkpoint.folder.folders:
        return "optimizer_0/"
    by_accelerate = FSDP_WEIGHTS in checkpoint.folder.files or case.training.writer == "accelerate"
    return "optimizer.bin" if by_accelerate else "optimizer.pt"


def _needed_by_deepspeed(case: Case) -> list[str]:
    checkpoint, engine = case.checkpoint, case.training.engine
    files = checkpoint.folder.files
    if not checkpoint.format.has_engine:
        return [f"the folder that {LATEST} names"] if LATEST in files else []
    needed = [] if LATEST in files else [LATEST]
    # Trainer saves the scheduler itself, unless DeepSpeed's config made it.
    if engine and engine.get("lr_scheduler") is None and "scheduler.pt" not in files:
        needed.append("scheduler.pt")
    # Under stage 3 those files are the weights, and their loss has been reported.
    damaged = any(checkpoint.part(name).damage for name in checkpoint.parts)
    if engine.get("param_shapes") and "optimizer" not in checkpoint.parts and not damaged:
        needed.append(_optimizer_file(case))
    return needed


def _own_loop(case: Case) -> Effects:
    """The user's code saves what it likes, but some state is of use only with an optimizer."""
    checkpoint = case.checkpoint
    folder, model = checkpoint.folder, checkpoint.part(case.part_name)
    if folder.published or model.damage or any(map(is_optimizer, checkpoint.parts)):
        return
    if not checkpoint.owns_folder and writer_of(folder):
        return  # one file was picked out of a checkpoint
    sharded = checkpoint.format.partitioned or FSDP_WEIGHTS in folder.files
    root = model.files[0].root if model.files else None
    beside = (name for name in folder.files if _SCHEDULER.search(name) and name.endswith(_PICKLES))
    if case.training.engine.get("param_shapes") or (sharded and case.training.processes):
        traces = [_optimizer_file(case)]
        state = f"the rest of the training state was saved: there is no {_optimizer_file(case)}"
    elif isinstance(root, dict) and any(map(_is_scheduler, root.values())):
        traces = [model.files[0].source.name]
        if any(_OPTIMIZER.search(str(key)) and value for key, value in root.items()):
            return
        state = f"{traces[0]} holds a learning-rate schedule"
    elif traces := [name for name in beside if _is_scheduler(_root_of(case, name))]:
        state = f"{traces[0]} holds a learning-rate schedule"
    else:
        return
    if sharded or not _optimizer_beside(case):
        yield PARTIAL.found(
            f"The optimizer state is absent, though {state}. A resume would start it from scratch, "
            "or fail where it loads it.",
            advice("fetch the optimizer's file if it was saved; if not, save it from now on"),
            about_files=traces,
        )


def _schedule(case: Case) -> Effects:
    """A scheduler leaves initial_lr in the optimizer's groups."""
    checkpoint, groups = case.checkpoint, case.training.groups
    files = checkpoint.part().files if not (checkpoint.owns_folder or case.training.writer) else []
    if len(files) != 1 or any(map(_SCHEDULER.search, checkpoint.folder.files)):
        return
    rates = [(group.get("initial_lr"), group.get("lr")) for group in groups]
    scheduled = any(type(first) is type(now) is float and first != now for first, now in rates)
    root = files[0].root
    by_timm = isinstance(root, dict) and root.keys() >= {"arch", "epoch"}  # it winds its own on
    if scheduled and not (by_timm or _holds_a_schedule(root, 3)):
        yield PARTIAL.found(
            "A scheduler has changed the optimizer's learning rate, but its own state is not "
            "saved. Unless your script advances it to the saved step, the schedule restarts.",
            advice("save the scheduler's state_dict too; for now, step it to the saved step"),
        )


def _holds_a_schedule(saved: object, depth: int) -> bool:
    entries = saved.items() if isinstance(saved, dict) and depth else ()
    return _is_scheduler(saved) or any(
        (value and _SCHEDULER.search(str(key))) or _holds_a_schedule(value, depth - 1)
        for key, value in entries
        if not isinstance(value, Tensor)
    )


def _root_of(case: Case, name: str) -> object:
    file = state_file(case.checkpoint, name)
    return file and file.root


def _is_scheduler(saved: object) -> bool:
    return isinstance(saved, dict) and "last_epoch" in saved


def _optimizer_beside(case: Case) -> bool:
    folder = case.checkpoint.folder
    own = {file.source.name for file in case.checkpoint.part(case.part_name).files}
    others = [name for name in folder.files if name.endswith(_PICKLES) and name not in own]
    if any("optim" in name.lower() for name in (*others, *folder.folders)):
        return True
    # Other saves of the same series have optimizers of their own steps, if any.
    series = set(map(pattern_of_digits, own))
    unrelated = (name for name in others if pattern_of_digits(name) not in series)
    files = (state_file(case.checkpoint, name) for name in unrelated)
    return any(file and "optimizer" in parts_of(file) for file in files)


def _absent_ranks(case: Case, stem: str, ending: str) -> list[str]:
    files = case.checkpoint.folder.files
    pattern = re.compile(rf"{stem}_(\d{{1,5}})\{ending}")
    ranks = {int(match[1]) for name in files if (match := pattern.fullmatch(name))}
    total = min(max(max(ranks, default=0) + 1, case.training.processes or 1), MAX_RANKS)
    return [f"{stem}_{rank}{ending}" for rank in range(total) if rank not in ranks]
