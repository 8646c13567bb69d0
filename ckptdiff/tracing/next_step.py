"""The one command that trace suggests for the first model that is broken."""

from __future__ import annotations

import os

from ckptdiff.checks.exports.merged_adapter import OTHER_BASE, SWALLOWED
from ckptdiff.core.files import free_name
from ckptdiff.core.findings import Finding, errors_in, evidence_in, serious_in
from ckptdiff.core.names import as_argument, option
from ckptdiff.tracing.checking import Outcome
from ckptdiff.tracing.graph import Node


def next_command(node: Node, outcomes: dict[Node, Outcome]) -> list[str]:
    """A repair where one is sure to help, else a command that shows more, else none."""
    outcome = outcomes[node]
    serious = serious_in(outcome.findings)
    by_path = {each.path: each for each in outcomes}
    meant = next((by_path[f.evidence["last"]] for f in serious if "last" in f.evidence), None)
    is_merge = bool(node.link and node.link.kind == "merged" and node.parents)
    adapter = meant or (node.parents[-1] if is_merge else None)
    # A new merge would have the same settings from training, or lose them.
    only_settings = all(finding.evidence.get("keep") for finding in serious)
    if only_settings or evidence_in(serious, "cannot_be_merged"):
        return []
    if adapter and adapter.base and not (node.is_adapter or errors_in(outcomes[adapter].findings)):
        # An adapter may have been stacked on an earlier merge on purpose.
        is_meant = is_merge and all(finding.rule != OTHER_BASE.name for finding in serious)
        base = node.parents[0] if is_meant else adapter.base
        wider = ["--dtype", "float32"] if any(f.rule == SWALLOWED.name for f in serious) else []
        name = os.path.splitext(node.path)[0] if node.is_converted else node.path
        return [*_merge(adapter, base), *wider, *outcome.settings_to_keep, *_output(name)]
    if meant and not (meant.is_adapter or node.is_adapter):
        return _from_the_right_model(node, meant, serious)
    if source := evidence_in(serious, "tokenizer_from"):
        return ["repair", node.argument, *option("--against", str(source)), *_output(node.path)]
    # timeline names the last good checkpoint, and verify the repair or the run that decides.
    run = [each for each in outcomes if node.run and each.run is node.run]
    has_a_good_one = any(not (errors_in(outcomes[n].findings) or outcomes[n].inherits) for n in run)
    has_a_fix = any(finding.fix and finding.fix.witness for finding in serious)
    if node.run and not has_a_good_one:
        # The model that was saved from the run is the one that its user loads.
        saved = (n for n in outcomes if not n.run and n.origin.run is node.run)
        if heir := next((each for each in saved if outcomes[each].is_repairable), None):
            return ["verify", heir.argument]
        return ["verify", as_argument(node.run.location.text)] if has_a_fix else []
    return outcome.checked_with if has_a_fix or has_a_good_one else []


def _output(path: str) -> list[str]:
    """Beside the model, also where that was given as `.`."""
    path = os.path.normpath(path)
    if os.path.basename(path) in (os.curdir, os.pardir):
        path = os.path.abspath(path)
    return option("-o", free_name(f"{path}-fixed"))


def _merge(adapter: Node, base: Node) -> list[str]:
    is_named = adapter.model and adapter.model.adapter_base == base.path
    against = [] if is_named else ["--against", base.argument]
    return ["repair", adapter.argument, *against, "--merge-adapter"]


def _from_the_right_model(node: Node, meant: Node, serious: list[Finding]) -> list[str]:
    """The model is a sound copy of the wrong one, so its own check would find nothing."""
    base = evidence_in(serious, "base")
    has_config = meant.checkpoint and meant.checkpoint.config
    if node.is_export or not (has_config or base):
        return ["verify", node.argument, "--source", meant.argument]
    against = [] if has_config else option("--against", str(base))
    return ["repair", meant.argument, *against, *_output(node.path)]
