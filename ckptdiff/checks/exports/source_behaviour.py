from __future__ import annotations

from ckptdiff.comparator.behaviour import behaviour_of
from ckptdiff.core.results import BehaviourBesideSource
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice
from ckptdiff.diagnosis.running import runnable, runnable_original
from ckptdiff.diagnosis.shared_rules import SOURCE_DIFFERS, export_again
from ckptdiff.judges import Unavailable

UNDECIDED = Rule(
    "source-undecided",
    "warning",
    "With `--source`: the weights cannot show whether the checkpoint is faithful.",
    "GPTQ, AWQ, smoothing, rotations and importance matrices move weights on purpose, and "
    "llama.cpp's converter changes some architectures in ways that ckptdiff does not undo. "
    "That is no fault.",
    "`--run` decides: a KL above 1 is an error. It cannot run a GGUF of such an architecture, or "
    "tell how much of an adapter is in a smoothed model.",
)

_MOST_KL = 1.0  # nats. Healthy 4-bit models of any size stay below half of it
_MOST_OUTPUT_ERROR = 0.8  # relative L2, where unrelated outputs have 1.4


def check(case: Case) -> Effects:
    assert case.beside
    runner, name = case.options.runner, case.beside.original.name
    reasons = sorted(case.known.undecided)
    if runner and case.known.held_against_source and not case.known.another_model:
        try:
            measured = runner.compare(runnable_original(case), runnable(case))
        except Unavailable as reason:
            if not any(str(reason) in each.reason for each in case.skipped):
                yield Skipped(f"behaviour beside {name}", str(reason))
        else:
            found = behaviour_of(measured, (name, "the checkpoint"))
            own = case.known.behaviour
            against = own.against if own else None
            loss = own.loss if own else found.loss_b
            yield Known(behaviour=BehaviourBesideSource(**vars(found), loss=loss, against=against))
            yield from (Skipped(*each) for each in measured["untried"])
            for cause in found.causes if "source-settings-differ" not in case.known.rules else ():
                if cause.cause.startswith(("The tokenizers", "The processors", "id2label")):
                    yield SOURCE_DIFFERS.found(cause.cause, export_again(case))
            if reasons and found.output_error is not None:
                yield Known(decided_by_running=True)
                if not (found.output_error < _MOST_OUTPUT_ERROR and (found.kl or 0) < _MOST_KL):
                    yield SOURCE_DIFFERS.found(
                        f"It behaves unlike {name}, beyond what a quantizer does on purpose. "
                        f"The weights could not show that. {'. '.join(reasons)}.",
                        export_again(case),
                    )
                reasons = []
    for text in (*reasons, *sorted(case.known.undecidable)):
        can_run = text in reasons and not runner
        step = "add --run, to compare their behaviour"
        yield UNDECIDED.found(
            f"{text}.",
            advice(step if can_run else "compare their outputs on prompts of your own task"),
            can_run=can_run,
        )
