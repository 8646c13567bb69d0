"""The results of timeline, trace, watch and explain. Every command imports `results`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from ckptdiff.core.findings import Finding, Severity
from ckptdiff.core.results import Result, Resume, VerifyResult


@dataclass(frozen=True)
class TimelineRow:
    name: str
    step: int | None
    ok: bool
    path: str
    loss: float | None = None
    learning_rate: float | None = None
    distance: float | None = None
    """Relative L2 distance from the readable checkpoint before it."""
    rules: list[str] = field(default_factory=list)
    """Its errors and warnings."""


@dataclass(frozen=True)
class Restart:
    after_step: int
    back_to: int


@dataclass(frozen=True, kw_only=True, repr=False)
class TimelineResult(Result):
    command: ClassVar[str] = "timeline"
    run: str
    layout: str
    checkpoints: list[TimelineRow]
    last_good: str | None
    resume_with: str | None
    """The Python call that goes on from `last_good`."""
    resume: Resume | None
    """What verify says of `last_good`. For "no" there is no such call."""
    losses: list[tuple[int, float]]
    """Steps and losses in the order in which they were logged, thinned if there are many."""
    learning_rates: list[tuple[int, float]] = field(default_factory=list)
    restarts: list[Restart]
    moved: dict[str, float]
    """For each tensor, its relative distances from checkpoint to checkpoint, added up."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ExplainResult(Result):
    command: ClassVar[str] = "explain"
    against: str | None
    observed: list[str]
    """What the text says, and what the model did when it was tried."""
    inferred: list[str]
    """What follows from that, or is likely, but was not seen."""
    checkpoint: str | None = None
    """The one that was verified, with `--checkpoint`."""
    verified: VerifyResult | None = None


StepKind = Literal["trained", "merged", "quantized", "converted", "copied", "served"]


@dataclass(frozen=True, kw_only=True)
class ModelFinding(Finding):
    path: str
    """Of the model that it is about."""


@dataclass(frozen=True)
class TracedModel:
    path: str
    kind: str
    checked: bool
    """False for a base outside the paths, and where a check failed to run."""
    worst: Severity | None
    """Among its own findings, notes aside."""
    inherits: bool
    """Whether it has a fault that is listed for an earlier model."""
    run: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class Step:
    from_: list[str]
    """`from` in JSON. A merge has its base, then its adapter. Empty if the parent is unknown."""
    to: str
    kind: StepKind
    ok: bool | None
    """False if it brought in an error or a warning; None if it is undecided."""
    evidence: str
    summary: str
    candidates: list[str]
    """The models that it may have come from, where the weights cannot decide."""


@dataclass(frozen=True)
class Answer:
    path: str
    text: str
    ended: bool
    after: str | None
    """The earlier model that it is checked against."""
    parts_at: int | None
    """Where in `text` it first differs from that one's answer."""


@dataclass(frozen=True)
class Answers:
    prompt: str
    answers: list[Answer]


@dataclass(frozen=True, kw_only=True, repr=False)
class TraceResult(Result):
    command: ClassVar[str] = "trace"
    paths: list[str]
    models: list[TracedModel]
    steps: list[Step]
    first_broken: str | None
    next: list[str]
    """The arguments of the command to run next."""
    answers: list[Answers]


@dataclass(frozen=True, kw_only=True)
class ScriptFinding(Finding):
    where: str
    """The user's file and line, such as `train.py:12`."""


@dataclass(frozen=True)
class Access:
    path: str
    where: str


@dataclass(frozen=True, kw_only=True, repr=False)
class WatchResult(Result):
    command: ClassVar[str] = "watch"
    saves: list[Access] = field(default_factory=list)
    loads: list[Access] = field(default_factory=list)
    command_exit_code: int | None = None
    """None for a `with` block."""
    next: list[str] = field(default_factory=list)
    """If nothing was found: the arguments of a command that looks at the files instead."""
