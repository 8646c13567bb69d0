from __future__ import annotations

import statistics

from ckptdiff.backends import Unavailable
from ckptdiff.core.config_edits import leaf
from ckptdiff.core.findings import BEHAVIOUR_CHECK
from ckptdiff.core.results import OwnBehaviour
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Rule, advice
from ckptdiff.diagnosis.config_fix import as_corrections, as_flags, config_fix
from ckptdiff.diagnosis.running import clearly_better, runnable
from ckptdiff.diagnosis.shared_rules import in_training_mode
from ckptdiff.model.runner import Runner, not_run

NON_FINITE = Rule(
    "output-non-finite",
    "error",
    "With `--run`: the model's output is NaN or infinite, even in float32.",
    "The finding names the first module that yields such values.",
    "None. Look at that module's weights and at the config fields that it reads.",
)
OVERFLOW = Rule(
    "activation-overflow",
    "error",
    "With `--run`: an activation is too large for float16, the dtype that the config names.",
    "Such a model works in bfloat16 and gives NaN in float16. If the config names another dtype it "
    "is a note, and if the model keeps some modules in float32 a warning.",
    "Load it in bfloat16 or float32; `repair --dtype` stores it so.",
)
NO_SIGNAL = Rule(
    "output-meaningless",
    "warning",
    "With `--run`: the output is constant, or predicts the text little better than chance.",
    "A constant output is an error. A high loss may only mean that the model knows no English, or "
    "has a head that is yet to be trained.",
    "Try a text that it should know, with `--text`. `compare --run` can find the place.",
)
WRONG_FIELD = Rule(
    "config-behaviour",
    "error",
    "With `--run`: another value of a config field that changes no shape makes the model work.",
    "The activation and the head counts are tried, for causal and masked language models. A value "
    "is blamed only if the loss falls by 0.05 and four standard errors, to a healthy level. "
    "Variants of GELU, epsilons and rope_theta cannot be told apart so; `--against` shows them.",
    "`repair --run` sets the field.",
)

_MOST_WRONG_FIELDS = 2
_GOOD_LOSS = 2.2  # below it a second search is not worth its time
_NEAR_CHANCE = 0.75


def check_mode(case: Case) -> Effects:
    yield from in_training_mode(case.checkpoint)


def check(case: Case) -> Effects:
    runner = case.options.runner
    assert runner
    try:
        yield from _examined(case, runner)
    except Unavailable as reason:
        yield Known(run_refused=True)
        yield not_run(BEHAVIOUR_CHECK, reason, "the model could not be run: ")


def _examined(case: Case, runner: Runner) -> Effects:
    seen = runner.run(runnable(case))
    sample = seen.sample
    yield Known(behaviour=OwnBehaviour(sample.described, seen.loss), notices=runner.notices(sample))
    yield from sample.untried
    if seen.non_finite_from is not None:
        yield NON_FINITE.found(
            f"The output is NaN or infinite, even in float32; first in {seen.non_finite_from}.",
            advice("compare --run with a sound checkpoint names the cause"),
            module=seen.non_finite_from,
        )
        return
    if not case.is_adapter:
        yield from (_overflow(case, *each) for each in seen.beyond_float16.items())
    if seen.constant:
        message = "The output is the same at every position, whatever the input."
        yield NO_SIGNAL.found(message, advice("use another checkpoint"), severity="error")
    elif seen.loss is not None and seen.chance:
        yield from _wrong_fields(case, runner)
        if seen.loss > _NEAR_CHANCE * seen.chance and not case.has_found(WRONG_FIELD):
            yield NO_SIGNAL.found(
                f"The loss on {sample.described} is {seen.loss:.2f}; guessing gives "
                f"{seen.chance:.2f}.",
                advice("if it is not meant for such text, give a sample of your own with --text"),
                loss=seen.loss,
            )


def _overflow(case: Case, module: str, largest: float) -> Diagnosis:
    fields = case.blueprint.fields
    declared = "float16" in (v for f, v in fields.items() if leaf(f) in ("dtype", "torch_dtype"))
    message = f"{module} yields {largest:,.0f}, beyond float16's 65,504"
    if not declared:
        return OVERFLOW.found(
            f"{message}, so do not run it in float16.", severity="note", module=module
        )
    return OVERFLOW.found(
        f"{message}, and the config names float16. Loaded so, the model gives NaN or wrong values.",
        advice("load it in bfloat16, or store it so with repair --dtype bfloat16"),
        severity="warning" if case.blueprint.kept_in_float32 else "error",
        module=module,
    )


def _wrong_fields(case: Case, runner: Runner) -> Effects:
    if case.is_adapter or WRONG_FIELD.name in case.options.ignore:
        return
    for _ in range(_MOST_WRONG_FIELDS):
        scores = runner.search(runnable(case))
        better = [s for s in scores[1:] if clearly_better(case, s.losses, scores[0].losses)]
        if not better:
            return
        best, *rivals = sorted(better, key=lambda each: sum(each.losses or ()))
        edits = best.edits
        before, after = (statistics.fmean(each.losses or ()) for each in (scores[0], best))
        gain = f"the loss then falls from {before:.2f} to {after:.2f}"
        message = f"{as_corrections(case, edits)}: {gain}."
        level = [
            r.edits
            for r in rivals
            if r.edits.keys() == edits.keys() and not clearly_better(case, best.losses, r.losses)
        ]
        if level:
            choices = " or with ".join(map(as_flags, (edits, *level)))
            yield WRONG_FIELD.found(
                message, advice(f"another value does as well; repair with {choices}")
            )
            return
        fix, fixed = config_fix(case, edits, "no other value that was tried comes near that loss")
        draft = case.draft
        yield WRONG_FIELD.found(
            message, fix, fixed=fixed, edits=edits, loss=before, loss_after=after
        )
        # An unchanged draft means that the fix would have undone a --set.
        if case.draft is draft or after < _GOOD_LOSS:
            return
