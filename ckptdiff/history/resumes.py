"""What changed where a run was resumed: its arguments, its rate, its loss, or all of its state."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ckptdiff.comparison.samples import Frame, Sample, share_of_change
from ckptdiff.convert import AS_STORED
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Rule, advice
from ckptdiff.diagnosis.training import Training
from ckptdiff.history.logs import Entry, number_in
from ckptdiff.loaders.training_arguments import EFFECTS, arguments_of, changed_between

ARGUMENTS_CHANGED = Rule(
    "arguments-changed",
    "warning",
    "A training argument has another value than in the checkpoint before.",
    "The run was resumed with other arguments. Trainer restores the step, and recomputes the "
    "schedule and its place in the data from them. A change with no such effect is a note.",
    "Resume from the checkpoint before with its own arguments, unless the change was meant.",
)
RATE_JUMPED = Rule(
    "learning-rate-jumped",
    "warning",
    "The learning rate had been falling, and rose again after a checkpoint.",
    "The scheduler was not saved or not restored, so it began again at a resume; or the run was "
    "made longer at a checkpoint that is no longer there. A rise that a "
    "saved scheduler accounts for, as with warm restarts, is not reported.",
    "Save the scheduler with the rest: under Accelerate, prepare it or register it.",
)
LOSS_JUMPED = Rule(
    "loss-jumped",
    "warning",
    "The loss rose sharply right after a checkpoint.",
    "A resume did not restore all of the weights, or went on with other data. The entries after "
    "the checkpoint must lie above those before it by far more than the log's usual noise.",
    "Resume from that checkpoint again, and read the loader's warnings about missing keys.",
)
NOT_RESTORED = Rule(
    "resume-restored-nothing",
    "error",
    "The step count went on after a resume, but training began again.",
    "The weights are back near those of the run's first checkpoint. Accelerate's `load_state` "
    "restores nothing before `prepare`, and Trainer skips names that it does not know. If only "
    "the optimizer began again, it is a warning.",
    "Fix the resume, and restart from the checkpoint before it.",
)
RULES = (ARGUMENTS_CHANGED, RATE_JUMPED, LOSS_JUMPED, NOT_RESTORED)

_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "processes")
_NEVER_RISING = ("linear", "cosine", "polynomial", "inverse_sqrt", "cosine_with_min_lr")
_SAMPLED_VALUES = 1024
_BEFORE, _AFTER = 10, 3  # log entries
_WENT_BACK = 0.3  # of the way so far. Noise around one optimum leaves half.


@dataclass(frozen=True)
class Save:
    """What is remembered of one checkpoint."""

    name: str
    number: int  # by its name or by Trainer, which go on even if nothing was restored
    arguments: Config
    writer: str | None
    optimizer_steps: int | None
    scheduler_steps: int | None
    rate: float | None
    sample: Sample | None


@dataclass
class Resumes:
    findings: list[Finding] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    _frame: Frame | None = None
    _restart: tuple[int, Finding] | None = None

    def advance(
        self, name: str, number: int | None, case: Case, training: Training
    ) -> list[Finding]:
        """The findings that make this checkpoint a bad one to go on from."""
        rates = (number_in(group, "lr") for group in training.groups)
        new = Save(
            name,
            number or 0,
            arguments_of(training.checkpoint),
            training.writer,
            training.optimizer_steps,
            training.scheduler_steps,
            next(rates, None),
            self._sample_of(case),
        )
        if self.saves and (found := self._not_restored(self.saves[-1], new)):
            if found.severity == "error":
                self._restart = self.saves[-1].number, found
            else:
                self.findings.append(found)
        if self.saves[1:]:  # only the first and the last sample are needed again
            self.saves[-1] = replace(self.saves[-1], sample=None)
        self.saves.append(new)
        # Once it has trained for as long again, it has made up for the loss.
        return [self._restart[1]] if self._restart and new.number < 2 * self._restart[0] else []

    def start_anew(self) -> None:
        self.saves, self._restart = [], None

    def is_rebatched(self, training: Training) -> bool:
        """Whether this next checkpoint has another batch size than the last."""
        before = self.saves[-1].arguments if self.saves else {}
        return (
            not changed_between(before, arguments_of(training.checkpoint)).keys().isdisjoint(_BATCH)
        )

    def _sample_of(self, case: Case) -> Sample | None:
        if case.options.shapes_only or case.draft.source.damage or not case.draft.tensors:
            return None
        model = replace(case.stored, converter=AS_STORED, config={})
        self._frame = self._frame or Frame(model, case.options.workers, _SAMPLED_VALUES)
        return self._frame.take(model)

    def _not_restored(self, old: Save, new: Save) -> Finding | None:
        before, now = old.optimizer_steps, new.optimizer_steps
        is_afresh = before is not None and now is not None and now <= before and now < new.number
        first = self.saves[0].sample if self.saves[1:] else None
        went_back = bool(
            first and old.sample and new.sample and not new.sample.spoiled.any()
            and share_of_change(new.sample, first, old.sample) < _WENT_BACK
        )  # fmt: skip
        # Trainer's counters have a rule of their own, and an equal file another.
        if not went_back and (
            new.writer == "trainer" or not is_afresh or now == before != new.number - old.number
        ):
            return None
        facts = [f"its weights are back near those of {self.saves[0].name}"] if went_back else []
        facts += [f"its optimizer has taken {now:,} steps, after {before:,}"] if is_afresh else []
        effect = "did not restore the optimizer"
        if went_back:
            effect = "restored neither weights nor optimizer" if is_afresh else "lost the weights"
        cause = "load the state after accelerator.prepare, into the objects that are trained"
        cause = "read the warnings about missing keys" if new.writer == "trainer" else cause
        return NOT_RESTORED.found(
            f"The resume from {old.name} {effect}: in {new.name} {', and '.join(facts)}.",
            advice(f"resume from {old.name} again, and {cause}"),
            severity="error" if went_back else "warning",
            checkpoint=new.name,
            before=old.name,
        ).finding

    @property
    def new_batches(self) -> list[tuple[int, int]]:
        """The spans of steps in which the epoch was counted anew, without any restart."""
        return [
            (old.number, new.number)
            for old, new in pairwise(self.saves)
            if not changed_between(old.arguments, new.arguments).keys().isdisjoint(_BATCH)
        ]

    def finish(self, log: list[Entry]) -> None:
        """One finding for each resume: the cause, if it shows, and otherwise its effect."""
        rates = [(e["step"], r) for e in log if (r := number_in(e, "learning_rate")) is not None]
        rates = rates or [(save.number, save.rate) for save in self.saves if save.rate is not None]
        losses = [(e["step"], loss) for e in log if (loss := number_in(e, "loss")) is not None]
        explained = {f.evidence["checkpoint"] for f in self.findings}
        explained |= {self._restart[1].evidence["checkpoint"]} if self._restart else set()
        if self.saves:
            self.findings += _before_the_first(rates, self.saves[0])
        for old, new in pairwise(self.saves):
            if new.name not in explained:
                self.findings += _at_a_resume(old, new, _rise(rates, old, new), _jump(losses, old))


def _before_the_first(rates: list[tuple[int, float]], first: Save) -> Iterator[Finding]:
    """The checkpoint that was resumed from may be gone, or in another folder. Its log remains."""
    top = max(range(len(rates)), key=lambda place: rates[place][1], default=0)
    rises = [(a, b) for a, b in pairwise(rates[top:]) if b[1] > 1.05 * a[1]]
    # A schedule of the user's own may restart, but then again and again, or from its peak.
    if first.arguments.get("lr_scheduler_type") not in _NEVER_RISING or len(rises) != 1:
        return
    (step, low), (next_step, high) = rises[0]
    if next_step <= first.number and high < 0.9 * rates[top][1]:
        yield RATE_JUMPED.found(
            f"The learning rate went from {low:.3g} up to {high:.3g} after step {step:,}: the run "
            "was resumed there with more steps or epochs, so the schedule was recomputed.",
            advice("unless that was meant, resume from that step with the run's own arguments"),
            step=step,
            checkpoint=first.name,
        ).finding


def _at_a_resume(
    old: Save, new: Save, rise: tuple[float, float] | None, jump: tuple[float, float] | None
) -> Iterator[Finding]:
    where: Config = {"checkpoint": new.name, "before": old.name}
    rose = f"The learning rate went from {rise[0]:.3g} up to {rise[1]:.3g}" if rise else ""
    jumped = f"The loss went from {jump[0]:.3g} up to {jump[1]:.3g}" if jump else ""
    changed = changed_between(old.arguments, new.arguments)
    effects = list(dict.fromkeys(EFFECTS[name] for name in changed))
    if changed:
        facts = [f"{name} went from {a} to {b}" for name, (a, b) in changed.items()]
        is_harmless = not (rise or jump) and _is_harmless(old, new, changed)
        yield ARGUMENTS_CHANGED.found(
            f"At the resume from {old.name}, {listing(facts, 6)}"
            + ("." if is_harmless else f": {'; '.join(effects)}.")
            + "".join(f" {each}." for each in (rose, jumped) if each),
            advice(f"unless that was meant, resume from {old.name} with its own arguments"),
            severity="note" if is_harmless else "warning",
            arguments={name: list(values) for name, values in changed.items()},
            **where,
        ).finding
    elif rise and not _is_scheduled(old, new):
        yield RATE_JUMPED.found(
            f"{rose} after step {old.number:,}: the schedule began again at a resume from "
            f"{old.name}.",
            advice("save the scheduler too; under Accelerate, prepare it or register it"),
            step=old.number,
            **where,
        ).finding
    elif jump:
        yield LOSS_JUMPED.found(
            f"{jumped} right after {old.name}, as when a resume does not restore every weight.",
            advice(f"if the run was resumed there, compare {old.name} with {new.name}"),
            step=old.number,
            **where,
        ).finding


def _is_harmless(old: Save, new: Save, changed: dict[str, tuple[object, object]]) -> bool:
    """A smaller batch with more accumulation, or more steps at a constant rate."""

    def samples_in_a_step(save: Save) -> float:
        sizes = (save.arguments.get(name, 1) for name in _BATCH)
        return statistics.geometric_mean(n if type(n) is int and n > 0 else 1 for n in sizes)

    harmless = set(_BATCH) if abs(samples_in_a_step(old) - samples_in_a_step(new)) < 1e-9 else set()
    if str(new.arguments.get("lr_scheduler_type")).startswith("constant"):
        harmless |= {"max_steps", "num_train_epochs"}
    return changed.keys() <= harmless


def _is_scheduled(old: Save, new: Save) -> bool:
    """Whether a saved scheduler went on counting, so that the rise is its own doing."""
    if old.scheduler_steps is None or new.scheduler_steps is None:
        # Only these two libraries show, by a file's absence, that no scheduler was saved.
        return new.writer is None or new.optimizer_steps is None
    return new.scheduler_steps > old.scheduler_steps


def _rise(rates: list[tuple[int, float]], old: Save, new: Save) -> tuple[float, float] | None:
    before = [rate for step, rate in rates if step <= old.number]
    after = [rate for step, rate in rates if old.number < step <= new.number]
    if not (before and after) or before[-1] >= max(before) or max(after) <= 1.05 * before[-1]:
        return None
    return before[-1], max(after)


def _jump(losses: list[tuple[int, float]], old: Save) -> tuple[float, float] | None:
    before = [loss for step, loss in losses if step <= old.number][-_BEFORE:]
    after = [loss for step, loss in losses if step > old.number][:_AFTER]
    if len(before) < _AFTER or not after:
        return None
    usual, now = statistics.median(before[-_AFTER:]), min(after[0], statistics.median(after))
    noise = statistics.median(abs(a - b) for a, b in pairwise(before))
    is_clear = now - usual > max(6 * noise, 0.3 * abs(usual), 0.1 * abs(losses[0][1]))
    return (usual, now) if is_clear and now > max(before[-_AFTER:]) else None
