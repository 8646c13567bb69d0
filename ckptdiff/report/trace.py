"""The report of trace: the verdict, the tree of models, the causes, and the next command."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptdiff.core.findings import errors_in
from ckptdiff.core.grouping import grouped
from ckptdiff.core.names import command_line, count, listing, pattern_of_digits, step_or_epoch
from ckptdiff.report.page import Branch, Page
from ckptdiff.report.verdicts import findings, footer

if TYPE_CHECKING:
    from ckptdiff.core.run_results import Answer, Step, TracedModel, TraceResult

_KINDS = {"adapter": "adapter", "quantized": "quantized", "state-dict": "state dict"}
_MOST_STEPS, _MOST_CHARACTERS = 4, 300


def trace(page: Page, result: TraceResult) -> None:
    models = count(len(result.models), "model")
    models += " and checkpoints" if any(model.run for model in result.models[1:]) else ""
    undecided = sum(step.ok is None for step in result.steps)
    summary = f"{models}, with {count(undecided, 'step')} undecided" if undecided else models
    if errors_in(result.findings):
        page.heading(f"BROKEN at {result.first_broken}", style="error")
    elif result.error:
        page.heading("NOT FULLY CHECKED", summary, "warning")
    elif result.first_broken:
        word, style = (
            ("WARNING", "warning") if result.ok else ("FAILED: STRICT, WITH A WARNING", "error")
        )
        page.heading(f"{word} at {result.first_broken}", style=style)
    elif any(finding.rule == "adapter-base-setup" for finding in result.findings):
        page.heading("OK, BUT A PLAIN LOAD OF THE ADAPTER WILL NOT WORK", summary, "warning")
    else:
        page.heading("OK", summary, "good")
    page.tree(list(_Tree(result).branches()))
    findings(page, result)
    for answers in result.answers:
        page.heading("Asked", _cut(answers.prompt))
        page.table(("model", "answer"), [(each.path, _shown(each)) for each in answers.answers])
    page.gap()
    if result.next:
        page.labelled("Next", [command_line(*result.next)], wrap=False)
    open_steps = (step for step in result.steps if step.ok is None)
    page.labelled("Open", [f"{step.to}: {step.evidence}" for step in open_steps])
    footer(page, result)


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"...{text[-_MOST_CHARACTERS:]}"


def _shown(answer: Answer) -> str:
    """`>>` marks where it parts from the model before it."""
    if answer.after and answer.parts_at is None:
        return f"(as {answer.after})"
    text = answer.text
    if answer.parts_at is not None:
        text = f"{text[: answer.parts_at]}>>{text[answer.parts_at :]}"
    return f"{text.strip()} [end]" if answer.ended else f"{text.strip()} ..."


class _Tree:
    """A run takes one line, and what was made from any of its checkpoints hangs below that."""

    def __init__(self, result: TraceResult) -> None:
        self._steps = {step.to: step for step in result.steps}
        self._lines = grouped(result.models, lambda each: (each.run or each.path, bool(each.run)))
        line_of = {model.path: key for key, models in self._lines.items() for model in models}
        self._children: dict[tuple[str, bool] | None, list[tuple[str, bool]]] = {}
        for key, (first, *_) in self._lines.items():
            step = self._steps.get(first.path)
            above = line_of[step.from_[-1]] if step and step.from_ else None
            self._children.setdefault(above, []).append(key)

    def branches(self) -> Iterator[Branch]:
        waiting = [(key, "", "") for key in reversed(self._children.get(None, []))]
        while waiting:
            key, lead, below = waiting.pop()
            yield replace(self._branch(key), lead=lead)
            children = self._children.get(key, [])
            for child in reversed(children):
                is_last = child is children[-1]
                waiting.append(
                    (
                        child,
                        below + ("└─ " if is_last else "├─ "),
                        below + ("   " if is_last else "│  "),
                    )
                )

    def _branch(self, key: tuple[str, bool]) -> Branch:
        (name, is_run), models = key, self._lines[key]
        steps = [self._steps[model.path] for model in models if model.path in self._steps]
        what = _KINDS.get(models[0].kind, "")
        if is_run:
            what = f"{what or 'run'}, {_steps_in(models)}"
        elif steps and not (what and steps[0].kind == "trained"):
            what = steps[0].summary
        evidence = [step.evidence for step in steps if step is steps[0] or step.ok is not True]
        if is_run and (name, False) in self._lines:  # the folder also holds the final model
            name = f"{name}/{pattern_of_digits(models[0].path.rpartition('/')[2])}"
        return Branch("", name, what, *_status(models, steps), evidence)


def _steps_in(models: list[TracedModel]) -> str:
    numbers = [f"{model.step or 0:,}" for model in models]
    unit = step_or_epoch(models[0].path) + ("s" if numbers[1:] else "")
    if len(numbers) > _MOST_STEPS:
        return f"{len(numbers):,} {unit} from {numbers[0]} to {numbers[-1]}"
    return f"{unit} {listing(numbers, _MOST_STEPS)}"


def _status(models: list[TracedModel], steps: list[Step]) -> tuple[str, str]:
    for severity, word in (("error", "BROKEN"), ("warning", "warning")):
        if first := next((model for model in models if model.worst == severity), None):
            place = f" at {step_or_epoch(first.path)} {first.step or 0:,}" if models[1:] else ""
            if first is models[0] and models[1:] and all(each.inherits for each in models[1:]):
                place = " in every checkpoint"
            return word + place, severity
    if not all(model.checked for model in models):
        return ("not checked", "warning") if steps else ("", "faint")
    is_undecided = any(step.ok is None for step in steps)
    if any(model.inherits for model in models):
        return f"{'undecided, and ' if is_undecided else ''}has the same fault", "warning"
    return ("undecided", "warning") if is_undecided else ("ok", "good")
