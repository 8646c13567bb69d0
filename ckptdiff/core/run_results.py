"""What timeline and explain return; apart from `results`, which every command has to import."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from ckptdiff.core.results import Result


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
    losses: list[tuple[int, float]]
    """Steps and losses in the order in which they were logged, thinned if there are many."""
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
