"""What a check reports."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# Checks that one step may skip, and a later step make up for.
BEHAVIOUR_CHECK, VALUES_CHECK = "behaviour", "values"


@dataclass(frozen=True)
class Fix:
    """What can be done about a finding. `flags` are what `repair` needs to do it."""

    kind: Literal["lossless", "lossy", "advice"]
    summary: str
    flags: tuple[str, ...] = ()
    witness: str | None = None
    """What rules out every other history that leaves the same files; None for a mere choice."""
    caveat: str | None = None
    """What the fix leaves unchecked. With one, it may still lose something."""
    edits_config: bool = False
    """Whether it makes the config fit the weights."""


@dataclass(frozen=True)
class Finding:
    """One cause, with the tensors that it affects."""

    rule: str
    severity: Severity
    message: str
    tensors: tuple[str, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: Fix | None = None
    part: str | None = None
    """The model that it concerns, in a folder or a file of several."""


@dataclass(frozen=True)
class Skipped:
    """A check that did not run."""

    check: str
    reason: str
    failed: bool = False
    """Whether it was due to run and could not, which leaves the command without an answer."""


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def serious_in(findings: Iterable[Finding]) -> list[Finding]:
    """The errors and the warnings."""
    return [finding for finding in findings if finding.severity != "note"]


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def evidence_in(findings: Iterable[Finding], key: str) -> object:
    """The first value under this key that is not empty or false."""
    return next(filter(None, (finding.evidence.get(key) for finding in findings)), None)


def settings_to_keep(findings: Iterable[Finding]) -> list[str]:
    """The arguments by which a new merge gets the settings that only the old one has."""
    kept = (item for finding in findings for item in finding.evidence.get("keep", {}).items())
    return [word for field, value in kept for word in ("--set", f"{field}={json.dumps(value)}")]


def failures_in(skipped: Iterable[Skipped]) -> list[Skipped]:
    return [each for each in skipped if each.failed]


def passes(findings: Iterable[Finding], strict: bool) -> bool:
    failing = ("error", "warning") if strict else ("error",)
    return not any(finding.severity in failing for finding in findings)
