from __future__ import annotations

import re

from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.training import Training
from ckptdiff.loaders.runs import numbered_folders
from ckptdiff.loaders.side_files import TRAINER_STATE

MISSING = Rule(
    "best-checkpoint-missing",
    "warning",
    "The checkpoint that trainer_state.json calls the best is gone.",
    "With `load_best_model_at_end`, a resumed run ends without the model that it was meant to "
    "keep. Without that setting it is a note. Only a run's newest checkpoint is asked, as older "
    "ones rightly name folders that have since been rotated away.",
    "None. The finding names the best of those that survive.",
)


def check(case: Case) -> Effects:
    training, folder = case.training, case.checkpoint.folder
    best = training.state.get("best_model_checkpoint")
    if not isinstance(best, str) or folder.parent is None:
        return
    *above, name = re.split(r"[/\\]", best.rstrip("/\\"))
    siblings = [sibling.name for sibling in numbered_folders(folder.parent)]
    in_its_run = len(siblings) > 1 or above[-1:] == [folder.parent.name]
    if name in siblings or siblings[-1:] != [folder.name] or not in_its_run:
        return
    survivor = _best_survivor(training, siblings)
    yield MISSING.found(
        f"{TRAINER_STATE} names {name} as the best checkpoint, and the run no longer has it.",
        advice(f"the best of those that survive is {survivor}" if survivor else "restore it"),
        severity="warning" if training.arguments.get("load_best_model_at_end", True) else "note",
        about_files=[TRAINER_STATE],
        best_surviving=survivor,
    )


def _best_survivor(training: Training, names: list[str]) -> str | None:
    metric = training.arguments.get("metric_for_best_model")
    metric = metric.removeprefix("eval_") if isinstance(metric, str) else "loss"
    scores = {
        name: entry[f"eval_{metric}"]
        for entry in training.history
        if (name := f"checkpoint-{entry['step']}") in names
        and isinstance(entry.get(f"eval_{metric}"), (int, float))
    }
    choose = max if training.arguments.get("greater_is_better") else min
    return choose(scores, key=scores.__getitem__, default=None)
