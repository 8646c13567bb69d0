"""The one command that trace suggests for the first model that is broken."""

from __future__ import annotations

import os

from ckptdiff.checks.exports.merged_adapter import OTHER_BASE, SWALLOWED
from ckptdiff.core.config_edits import Edits
from ckptdiff.core.files import free_name
from ckptdiff.core.findings import Finding, errors_in
from ckptdiff.diagnosis.config_fix import shown
from ckptdiff.diagnosis.shared_rules import SOURCE_SETTINGS
from ckptdiff.tracing.checking import Outcome
from ckptdiff.tracing.graph import Node


def next_command(node: Node, outcomes: dict[Node, Outcome]) -> list[str]:
    """A repair where one is sure to help, else a command that shows more, else none."""
    outcome = outcomes[node]
    serious = [finding for finding in outcome.findings if finding.severity != "note"]
    by_path = {each.path: each for each in outcomes}
    meant = next((by_path[f.evidence["last"]] for f in serious if "last" in f.evidence), None)
    is_merge = bool(node.link and node.link.kind == "merged" and node.parents)
    adapter = meant or (node.parents[-1] if is_merge else None)
    if adapter and adapter.base and not (node.is_adapter or errors_in(outcomes[adapter].findings)):
        # An adapter may have been stacked on an earlier merge on purpose.
        is_meant = is_merge and all(finding.rule != OTHER_BASE.name for finding in serious)
        base = node.parents[0] if is_meant else adapter.base
        wider = ["--dtype", "float32"] if any(f.rule == SWALLOWED.name for f in serious) else []
        return [*_merge(adapter, base), *wider, *_output(node)]
    if meant and not (meant.is_adapter or node.is_adapter):
        return _from_the_right_model(node, meant, serious)
    run = [each for each in outcomes if node.run and each.run is node.run]
    if node.base and all(finding.evidence.get("merge_sets_up") for finding in serious):
        last = max(run, key=lambda each: each.step or 0, default=node)
        name = node.run.location.text if node.run else node.path
        return [*_merge(last, node.base), "-o", free_name(f"{name}-merged")]
    if repair := [] if node.is_converted or is_merge else _like_its_parent(node, serious):
        return repair
    # timeline names the last good checkpoint, and verify the repair or the run that decides.
    has_a_good_one = any(not (errors_in(outcomes[n].findings) or outcomes[n].inherits) for n in run)
    has_a_fix = any(finding.fix and finding.fix.witness for finding in serious)
    if node.run and has_a_fix and not has_a_good_one:
        return ["verify", node.run.location.text]
    return outcome.checked_with if has_a_fix or has_a_good_one else []


def _output(node: Node) -> list[str]:
    name = os.path.splitext(node.path)[0] if node.is_converted else node.path
    return ["-o", free_name(f"{name}-fixed")]


def _merge(adapter: Node, base: Node) -> list[str]:
    settings = adapter.model.adapter_settings if adapter.model else None
    is_named = (settings or {}).get("base_model_name_or_path") == base.path
    against = [] if is_named else ["--against", base.path]
    return ["repair", adapter.path, *against, "--merge-adapter"]


def _like_its_parent(node: Node, serious: list[Finding]) -> list[str]:
    """A copy has its parent's weights, which were trained with that one's tokenizer and config."""
    if source := next(filter(None, (f.evidence.get("tokenizer_from") for f in serious)), None):
        return ["repair", node.path, "--against", source, *_output(node)]
    edits: list[Edits] = [
        f.evidence["edits"] if f.rule == SOURCE_SETTINGS.name else {} for f in errors_in(serious)
    ]
    if not (edits and all(edits)):
        return []
    fields = (f"{field}={shown(value)}" for each in edits for field, value in each.items())
    return ["repair", node.path, *(word for f in fields for word in ("--set", f)), *_output(node)]


def _from_the_right_model(node: Node, meant: Node, serious: list[Finding]) -> list[str]:
    """The model is a sound copy of the wrong one, so its own check would find nothing."""
    base = next(filter(None, (finding.evidence.get("base") for finding in serious)), None)
    has_config = meant.checkpoint and meant.checkpoint.config
    if node.is_export or not (has_config or base):
        return ["verify", node.path, "--source", meant.path]
    return ["repair", meant.path, *([] if has_config else ["--against", str(base)]), *_output(node)]
