"""How the weights moved between checkpoints. It remembers a few numbers for each tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import brief, count, parent, unwrapped
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Rule, advice
from ckptdiff.diagnosis.optimizers import Entries
from ckptdiff.stats import Difference, equal_values
from ckptdiff.stats.compare_and_scan import differences_and_scans

RESHAPED = Rule(
    "shape-changed",
    "warning",
    "Tensors changed shape, appeared or vanished from one checkpoint to the next.",
    "The model was resized or replaced in the middle of the run, or two runs share the folder.",
    "Resume only with a model of the shapes that the chosen checkpoint has.",
)
JUMPED = Rule(
    "weights-jumped",
    "warning",
    "Weights moved far more between two checkpoints than before.",
    "A tensor moved by over a quarter of its norm, and ten times as far as in any earlier interval "
    "of that length. In the first interval, later ones are the measure, and the whole model must "
    "have jumped. The cause is divergence, or a resume that did not restore the weights.",
    "If the loss jumped too, resume from the checkpoint before.",
)
STILL = Rule(
    "never-moved",
    "note",
    "Modules are the same in every checkpoint of the run.",
    "Frozen layers are. It is a warning if nothing moved at all, or if the optimizer had "
    "gradients for them: in bfloat16, small updates are rounded away.",
    "Train with float32 master weights, or with a higher learning rate.",
)
EQUAL = Rule(
    "weights-repeated",
    "warning",
    "Two sets of weights that should differ are equal.",
    "A checkpoint equals the one before it, though the others move: an old state dict was saved "
    "again, or training had stopped. Or an EMA equals its model in every checkpoint: it is the "
    "same object, or is copied and never averaged.",
    "Check what the script passes to the call that saves.",
)
RULES = (RESHAPED, JUMPED, STILL, EQUAL)

_JUMP_FACTOR = 10
_LEAST_JUMP = 0.25  # of the norm


@dataclass(frozen=True)
class _Interval:
    before: str
    name: str
    steps: int
    distance: float | None
    is_idle: bool  # whether no step was taken, or none with a learning rate


@dataclass
class Movement:
    findings: list[Finding] = field(default_factory=list)
    moved: dict[str, float] = field(default_factory=dict)
    _last: tuple[str, int | None, dict[str, Tensor]] | None = None
    _intervals: list[_Interval] = field(default_factory=list)
    _farthest: dict[str, tuple[float, int]] = field(default_factory=dict)  # distance, in steps
    _still: set[str] | None = None
    _first_movers: list[str] = field(default_factory=list)
    _rate: float | None = None
    _like_the_model: set[str] | None = None  # averaged copies, in every checkpoint so far

    def advance(self, name: str, step: int | None, case: Case) -> float | None:
        """The distance from the last checkpoint. The case is handed the scans of the same read."""
        part = case.checkpoint.part(case.part_name)
        if part.damage or not part.tensors:
            return None
        stored = {unwrapped(key): key for key in part.tensors}
        tensors = {plain: part.tensors[key] for plain, key in stored.items()}
        last, self._last = self._last, (name, step, tensors)
        rate, self._rate = self._rate, next((g.get("lr") for g in case.training.groups), None)
        if not case.options.shapes_only and self._like_the_model != set():
            equal = set(_averages_that_equal(tensors, case.checkpoint, case.part_name))
            self._like_the_model = equal & (self._like_the_model or equal)
        if last is None:
            return None
        before, earlier_step, earlier = last
        alike = {n for n, t in tensors.items() if n in earlier and t.shape == earlier[n].shape}
        if changed := (tensors.keys() | earlier.keys()) - alike:
            self._reshaped(before, name, changed, earlier, tensors)
        if case.options.shapes_only:
            return None
        # A tensor that is stored under two names is read under one.
        floats = {
            t.identity(): n
            for n, t in tensors.items()
            if n in alike and t.dtype.kind == earlier[n].dtype.kind == "float" and t.numel
        }
        names = list(floats.values())
        results = differences_and_scans(
            [(tensors[n], earlier[n]) for n in names], case.options.workers
        )
        scans = {tensors[n].identity(): scan for n, (_, scan) in zip(names, results, strict=True)}
        case.values.take_over(
            {t: scans[t.identity()] for t in tensors.values() if t.identity() in scans}
        )
        moves = {n: move for n, (move, _) in zip(names, results, strict=True)}

        for key, move in moves.items():
            if move.measured and not move.non_finite_a:
                self.moved[key] = self.moved.get(key, 0.0) + move.l2 / (move.norm_b or move.l2 or 1)
        norm = math.hypot(*(move.norm_b for move in moves.values()))
        measured = norm and all(move.measured for move in moves.values())
        distance = math.hypot(*(move.l2 for move in moves.values())) / norm if measured else None
        steps = max((step or 0) - (earlier_step or 0), 1)
        self._intervals.append(
            _Interval(before, name, steps, distance, step == earlier_step or rate == 0)
        )
        still = {n for n, move in moves.items() if not move.changed}
        self._still = still if self._still is None else self._still & still
        if measured:
            self._look_for_jumps(self._intervals[-1], moves, tensors)
        return distance

    @property
    def last_name(self) -> str | None:
        return self._last[0] if self._last else None

    def forget_last(self) -> None:
        """Its files are gone, so the next checkpoint has nothing to be compared with."""
        self._last = None

    def _reshaped(
        self,
        before: str,
        name: str,
        changed: set[str],
        old: dict[str, Tensor],
        new: dict[str, Tensor],
    ) -> None:
        example = min(changed)
        was, now = (list(s[example].shape) if example in s else "absent" for s in (old, new))
        message = (
            f"From {before} to {name}, {count(len(changed), 'tensor')} changed shape, came or "
            f"went: {brief(changed)}. {example} was {was}, and is {now}."
        )
        self.findings.append(RESHAPED.found(message, tensors=changed, checkpoint=name).finding)

    def _look_for_jumps(
        self, interval: _Interval, moves: dict[str, Difference], tensors: dict[str, Tensor]
    ) -> None:
        far = {n: m.l2 / m.norm_b for n, m in moves.items() if m.l2 > _LEAST_JUMP * m.norm_b > 0}
        if len(self._intervals) == 1:
            self._first_movers = list(far)
        jumped = {}
        for name, move in moves.items():
            farthest, steps = self._farthest.get(name, (math.inf, 1))
            usual = farthest * max(interval.steps / steps, 1)
            # A bias that was frozen near zero soon outgrows its norm.
            comparable = farthest > 0 or len(tensors[name].shape) > 1
            if name in far and comparable and move.l2 > _JUMP_FACTOR * usual:
                jumped[name] = far[name]
            elif name not in self._farthest or move.l2 > farthest:
                self._farthest[name] = (move.l2, interval.steps)
        if jumped:
            self._jumped(interval, list(jumped), max(jumped.values()))

    def _jumped(self, interval: _Interval, names: list[str], size: float) -> None:
        found = JUMPED.found(
            f"From {interval.before} to {interval.name}, {count(len(names), 'tensor')} jumped, by "
            f"up to {size:.2g} times their norm: {brief(names)}.",
            advice(f"if the loss jumped too, go back to {interval.before}"),
            tensors=names,
            checkpoint=interval.name,
            before=interval.before,
        )
        self.findings.append(found.finding)

    def finish(self, case: Case | None) -> None:
        """`case` is of the newest sound checkpoint, whose optimizer knows what was trained."""
        paces = [each.distance / each.steps for each in self._intervals[1:] if each.distance]
        for first in self._intervals[:1] if paces else ():
            distance = first.distance or 0.0
            if distance > max(_LEAST_JUMP, _JUMP_FACTOR * max(paces) * first.steps):
                self._jumped(first, self._first_movers, distance)
        if any(each.distance for each in self._intervals):
            self.findings += self._repeated()
        if self._still and case:
            self.findings += self._never_moved(case, self._still)

    def _repeated(self) -> Iterator[Finding]:
        remedy = advice("check what the script passes to the call that saves")
        if equal := [each for each in self._intervals if each.distance == 0 and not each.is_idle]:
            first, more = equal[0], f" So have {len(equal) - 1:,} more." if equal[1:] else ""
            message = f"{first.name} has exactly the weights of {first.before}.{more}"
            yield EQUAL.found(message, remedy, checkpoint=first.name, before=first.before).finding
        for part in sorted(self._like_the_model or ()):
            message = f"In every checkpoint, {part} equals the model: nothing is being averaged."
            yield EQUAL.found(message, remedy, part=part).finding

    def _never_moved(self, case: Case, still: set[str]) -> Iterator[Finding]:
        span = f"in all {len(self._intervals) + 1:,} checkpoints"
        if not any(interval.distance != 0 for interval in self._intervals):
            message = f"The weights are the same {span}: nothing was trained."
            remedy = advice("check the learning rate, and that the optimizer holds this model")
            yield STILL.found(message, remedy, tensors=still, severity="warning").finding
            return
        own = dict(zip(case.model_names(still), still, strict=True))
        if case.has_model:
            own = {name: own[name] for name in own.keys() - set(case.blueprint.buffers)}
        state = case.training.optimizer.state
        trained = Entries(case, state).names(list(state["state"])) if state else []
        stuck = [
            name
            for name in trained
            if own.get(name) in case.draft.tensors
            and case.draft.tensors[own[name]].dtype.bits == 16
        ]
        if stuck:
            yield STILL.found(
                f"{brief(stuck)} got gradients, yet are the same {span}. They are stored in 16 "
                "bits, where an update below the rounding step is lost.",
                advice("keep the weights in float32, and let mixed precision do the casting"),
                tensors=stuck,
                severity="warning",
            ).finding
        if frozen := [stored for name, stored in own.items() if name not in stuck]:
            moving = {parent(name) for name in self._farthest.keys() - still}
            modules = {name if parent(name) in moving else parent(name) or name for name in frozen}
            message = f"The same {span}, as frozen layers are: {brief(modules, 6)}."
            yield STILL.found(message, tensors=frozen).finding


def _averages_that_equal(
    tensors: dict[str, Tensor], checkpoint: Checkpoint, own: str
) -> Iterator[str]:
    for name in (name for name in checkpoint.parts if "ema" in name.lower() and name != own):
        average = {unwrapped(key): tensor for key, tensor in checkpoint.part(name).tensors.items()}
        shared = average.keys() & tensors.keys()
        if shared and all(equal_values(average[key], tensors[key]) for key in shared):
            yield name
