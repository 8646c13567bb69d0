from __future__ import annotations

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.names import count
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, advice
from ckptdiff.diagnosis.training import Training, whole_number
from ckptdiff.loaders.training_files import TRAINER_FOLDER

RESTARTED = Rule(
    "training-restarted",
    "warning",
    "The step count began again, while the weights and the optimizer carried on.",
    "`auto_find_batch_size` answers each out-of-memory error by starting over with a smaller "
    "batch. The step, the log and the schedule go back to zero and earlier checkpoints are "
    "overwritten, so the optimizer has taken more steps than Trainer shows. If no step was taken "
    "before the batch size fell, it is a note.",
    "None is needed to load it. Find the longest samples with `verify --data`, and train with a "
    "fixed batch size.",
)
SKIPPED = Rule(
    "steps-skipped",
    "note",
    "The optimizer has taken fewer steps than Trainer, in a float16 run.",
    "The gradient scaler skips a step whose gradients overflow. A few are normal; it is a warning "
    "beyond twenty, if that is also more than a tenth of the run.",
    "If there are many, lower the learning rate or train in bfloat16.",
)
DIFFER = Rule(
    "step-counters-differ",
    "warning",
    "The folder's name, the trainer state, the optimizer and the scheduler disagree on the step.",
    "The run was resumed without its optimizer, or the files are of different saves, as when a "
    "folder was being overwritten. Accelerate steps a scheduler once for each process, which is "
    "only a note.",
    "None: editing a counter would not bring back the state that belongs to it.",
)

Counters = Config
_USUAL_SKIPS = 20  # the scaler starts at 2**16 and halves until the gradients fit


def check(case: Case) -> Effects:
    training = case.training
    if training.writer == "accelerate":
        yield from _accelerate(training)
    if case.checkpoint.format.has_engine and case.checks_optimizer:
        yield from _zero(case)
    step = whole_number(training.state.get("global_step"))
    if step is None:
        return
    taken, scheduled = training.optimizer_steps, training.scheduler_steps
    named = TRAINER_FOLDER.fullmatch(case.checkpoint.folder.name)
    # The scheduler sits out the steps that the scaler skips, where Trainer can see that.
    lag = max(step - scheduled, 0) if training.scales_gradients and scheduled is not None else 0
    skipped = max(lag, training.logged_overflows)
    ahead = 0 if taken is None else taken - (step - skipped)
    counters: Counters = {
        "global_step": step,
        "optimizer_steps": taken,
        "scheduler_steps": scheduled,
    }

    if (named and int(named[1]) != step) or scheduled not in (None, step - lag):
        yield _mixed(case.checkpoint.folder.name, counters)
    elif ahead > 0 or training.batch_sizes:
        yield _restarted(training, max(ahead, 0), counters)
    elif ahead < 0 and not training.scales_gradients:
        yield DIFFER.found(
            f"Trainer is at step {step:,}, but the optimizer has taken {taken:,}. It restarted "
            f"from scratch at step {-ahead:,}, or its file is from an earlier save.",
            advice(
                "it loads and resumes; the optimizer's moments cover only the steps that it took"
            ),
            about_files=["optimizer.pt"],
            **counters,
        )
    elif skipped := skipped - ahead:
        many = skipped > max(_USUAL_SKIPS, step / 10)
        yield SKIPPED.found(
            f"The float16 gradient scaler skipped {skipped:,} of {count(step, 'step')}.",
            advice("lower the learning rate, or train in bfloat16") if many else None,
            severity="warning" if many else "note",
            about_files=["optimizer.pt"],
            skipped_steps=skipped,
            **counters,
        )


def _mixed(folder: str, counters: Counters) -> Diagnosis:
    step, taken, scheduled = counters.values()
    others = (("the optimizer", taken), ("the scheduler", scheduled))
    said = "".join(f", {who} {number:,}" for who, number in others if number is not None)
    restarted = taken == scheduled and (taken or 0) < (step or 0)
    cause = (
        "Both restarted from scratch at a resume that did not find their files"
        if restarted
        else "The files are not of one save, or the folder was renamed"
    )
    return DIFFER.found(
        f"In {folder}, trainer_state.json says step {step:,}{said}. {cause}.",
        advice("prefer a checkpoint whose counters agree; ckptdiff timeline lists them"),
        about_files=["trainer_state.json"],
        **counters,
    )


def _restarted(training: Training, hidden: int, counters: Counters) -> Diagnosis:
    sizes = training.batch_sizes
    searching = training.arguments.get("auto_find_batch_size") is True
    cause = "Training was started again with the same optimizer, or its file is of a later save."
    if sizes:
        cause = (
            f"Running out of memory made auto_find_batch_size start over "
            f"{count(len(sizes) - 1, 'time')}: batch size {', then '.join(map(str, sizes))}."
        )
    elif searching:
        cause = "auto_find_batch_size most likely started over after running out of memory."
    skips = training.logged_overflows
    effect = (
        f" The optimizer has taken {counters['optimizer_steps'] or 0:,} steps"
        f"{f' and skipped {skips:,} in float16' if skips else ''}, but Trainer shows "
        f"{counters['global_step']:,}: {hidden:,} are hidden. The step, the log and the schedule "
        "began again; the weights and the optimizer were kept."
    )
    remedy = "look for very long samples with verify --data, and fix the batch size"
    remedy += f" at {sizes[-1]} to resume" if sizes else ""
    return RESTARTED.found(
        cause + effect if hidden else cause,
        advice(remedy) if searching else None,
        severity="warning" if hidden else "note",
        about_files=["optimizer.pt"],
        hidden_steps=hidden,
        batch_sizes=sizes,
        **counters,
    )


def _zero(case: Case) -> Effects:
    """Under stage 3 the model's files hold no trained values to compare with the optimizer's."""
    optimizer = case.training.optimizer
    expected, taken = (optimizer.state or {}).get("steps", (None, None))
    compared = any(case.checkpoint.part(name).replicas for name in case.checkpoint.parts)
    if None not in (expected, taken) and expected != taken and not compared:
        yield DIFFER.found(
            f"DeepSpeed's model files count {count(expected, 'step')}, and its optimizer files, "
            f"which hold the weights, {taken:,}. The run was resumed without its optimizer, or a "
            "save was killed between the two and the weights are those of the other save.",
            global_step=expected,
            optimizer_steps=taken,
        )


def _accelerate(training: Training) -> Effects:
    """The user's own loop may step a scheduler as it likes, so no other ratio is a fault."""
    taken = training.optimizer_steps
    scheduled = training.scheduler_steps
    processes = training.processes or 1
    if taken and processes > 1 and scheduled == taken * processes:
        yield DIFFER.found(
            f"The scheduler counts {scheduled:,} for {count(taken, 'optimizer step')}: Accelerate "
            f"steps it once for each of the {processes} processes.",
            severity="note",
            optimizer_steps=taken,
            scheduler_steps=scheduled,
        )
