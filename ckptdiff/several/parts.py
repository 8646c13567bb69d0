"""Choosing a folder's part, and saying which part a result concerns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding, Skipped, by_severity
from ckptdiff.core.results import Result

_Result = TypeVar("_Result", bound=Result)


def chosen(checkpoint: Checkpoint, part: str | None) -> tuple[Checkpoint, str | None]:
    """A part that is a model of its own stands for the folder; any other leaves those out."""
    if part in checkpoint.members:
        return checkpoint.members[part](), None
    if part is not None and checkpoint.members:
        if part not in checkpoint.every_part:
            have = ", ".join(checkpoint.every_part)
            raise CkptdiffError(f"{checkpoint.location} has no part named {part}; it has: {have}")
        return replace(checkpoint, members={}), part
    return checkpoint, part


def one_part(checkpoint: Checkpoint, part: str | None) -> tuple[Checkpoint, str]:
    """By default the first."""
    checkpoint, part = chosen(checkpoint, part or checkpoint.every_part[0])
    return checkpoint, part or checkpoint.parts[0]


def in_part(findings: list[Finding], part: str) -> list[Finding]:
    return [replace(finding, part=finding.part or part) for finding in findings]


def joined(names: Iterable[str | None]) -> str | None:
    """Such as the classes that the parts were checked as, each once."""
    return ", ".join(dict.fromkeys(filter(None, names))) or None


def summed_up(whole: _Result, parts: Mapping[str, Result], own_part: str | None) -> _Result:
    """`own_part` is the name of the folder's own model, if it has one."""
    findings = in_part(whole.findings, own_part) if own_part else list(whole.findings)
    skipped, notices, ignored = list(whole.skipped), list(whole.notices), list(whole.ignored)
    shared: dict[Skipped, list[str]] = {}
    for name, result in parts.items():
        findings += [replace(finding, part=name) for finding in result.findings]
        ignored += [replace(finding, part=name) for finding in result.ignored]
        notices += [f"{name}: {notice}" for notice in result.notices]
        for each in result.skipped:
            shared.setdefault(each, []).append(name)
    skipped += [
        replace(each, check=f"{each.check} ({', '.join(names)})")
        for each, names in shared.items()
        if each.failed or each.check not in {own.check for own in whole.skipped}
    ]
    return replace(
        whole,
        ok=whole.ok and all(result.ok for result in parts.values()),
        findings=by_severity(findings),
        skipped=skipped,
        notices=notices,
        ignored=ignored,
    )
