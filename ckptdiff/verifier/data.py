"""What --data adds to verify."""

from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import Case
from ckptdiff.diagnosis.endings import never_ends
from ckptdiff.diagnosis.running import runnable
from ckptdiff.model.prompts import answers_of
from ckptdiff.preflight import Data, check_data
from ckptdiff.preflight.prompts import prompts_in


def findings_in(case: Case, data: Data) -> list[Finding]:
    return [*check_data(case, data), *_of_its_answers(case, data)]


def _of_its_answers(case: Case, data: Data) -> list[Finding]:
    """With --run too: whether it ends the answers that it was trained on."""
    runner = case.options.runner
    if not (runner and case.known.behaviour and (prompts := prompts_in(data))):
        return []
    try:
        model = runnable(case)
        ours = answers_of(runner, model, prompts) if any(p.answer for p in prompts) else []
    except Unavailable:  # it writes no text
        return []
    return [each.finding for each in never_ends(model, ours, "", [], True)] if ours else []
