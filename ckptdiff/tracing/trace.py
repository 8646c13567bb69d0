"""Find the models, link them, check each step, and say where the first fault came in."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ckptdiff.checks import source_rules
from ckptdiff.checks.names.wrapper_prefix import WRAPPER
from ckptdiff.core.errors import NotACheckpoint
from ckptdiff.core.findings import (
    BEHAVIOUR_CHECK,
    SEVERITIES,
    Finding,
    Skipped,
    by_severity,
    errors_in,
    passes,
    serious_in,
)
from ckptdiff.core.names import count, listing
from ckptdiff.core.progress import Progress
from ckptdiff.core.run_results import ModelFinding, Step, TracedModel, TraceResult
from ckptdiff.diagnosis import Options
from ckptdiff.diagnosis.shared_rules import SOURCE_SETTINGS
from ckptdiff.model.prompts import Prompt
from ckptdiff.storage import Location
from ckptdiff.tracing.answering import side_by_side
from ckptdiff.tracing.checking import Outcome, check_model, check_run
from ckptdiff.tracing.choices import wrong_choices
from ckptdiff.tracing.graph import Node, by_run
from ckptdiff.tracing.lineage import link_models
from ckptdiff.tracing.next_step import next_command
from ckptdiff.tracing.opening import Bases, nodes_of
from ckptdiff.tracing.rules import COPIES_DIFFER
from ckptdiff.tracing.search import Search
from ckptdiff.tracing.served import served_step

Outcomes = dict[Node, Outcome]


def find_lineage(places: list[Location], options: Options) -> tuple[list[Node], list[Skipped]]:
    """The models with their links, each after its parents."""
    search = Search().under(places)
    if not search.models:
        why = "".join(f"; {each.reason}" for each in search.skipped[:1])
        raise NotACheckpoint(f"no model was found under {listing([p.text for p in places])}{why}")
    nodes = nodes_of(search.models, options.environment)
    bases = Bases(nodes, options.environment)
    for node in nodes:
        bases.name_bases_of(node)
    nodes = [*bases.added, *nodes]
    skipped = link_models(nodes, options.workers, options.shapes_only)
    used = {parent for node in nodes for parent in node.parents}
    nodes = [node for node in nodes if node.found or node in used]
    nodes.sort(key=_place)
    _mark_final_adapters(nodes)
    return nodes, [*search.skipped, *bases.skipped, *skipped]


def _mark_final_adapters(nodes: list[Node]) -> None:
    merged_into = {node.parents[-1].base for node in nodes if node.parents[1:]}
    sources = {parent for node in nodes if not node.run for parent in node.parents}
    runs = {each.run.location.text for each in sources if each.run}
    for node in nodes:
        is_source = node.run.location.text in runs if node.run else node in sources
        is_used = is_source or node.base in merged_into
        node.is_final = node.is_adapter and not is_used


def _place(node: Node) -> tuple[bool, int, float]:
    """Nothing shows where an unreadable model belongs, so it does not count as the earliest."""
    return (
        not (node.model or node.run or node.link),
        sum(1 for _ in node.ancestors()),
        node.coarseness,
    )


def trace(
    places: list[Location], options: Options, strict: bool, prompts: list[Prompt]
) -> TraceResult:
    nodes, skipped = find_lineage(places, options)
    outcomes = _checked(nodes, replace(options, server=None, traced=True))
    answers = []
    if options.runner:
        answers = side_by_side(nodes, outcomes, prompts, options)
    else:
        skipped.append(
            Skipped(BEHAVIOUR_CHECK, "no model was run; --run shows a language model's answers")
        )
    if options.server:
        served, outcomes[served] = served_step(nodes, options.server)
        nodes.append(served)
    # Of two copies with one parent, the one with fewer faults may have handed them to the other.
    nodes.sort(key=lambda node: (*_place(node), len(outcomes[node].findings)))
    listed: set[object] = set()
    for node in nodes:
        _list_once(node, outcomes, listed, options)
    located = by_severity(
        ModelFinding(**vars(finding), path=node.path)
        for node in nodes
        for finding in outcomes[node].findings
    )
    broken = (n for worst in SEVERITIES[:2] for n in nodes if outcomes[n].worst == worst)
    first = next(broken, None)
    return TraceResult(
        ok=passes(located, strict),
        findings=located,
        skipped=[*skipped, *_skipped(outcomes)],
        ignored=[
            ModelFinding(**vars(f), path=node.path)
            for node in nodes
            for f in outcomes[node].ignored
        ],
        paths=[place.text for place in places],
        models=[_described(node, outcomes[node]) for node in nodes],
        steps=[_step(node, outcomes[node]) for node in nodes if node.link],
        first_broken=first.path if first else None,
        next=next_command(first, outcomes) if first else [],
        answers=answers,
    )


def _checked(nodes: list[Node], options: Options) -> Outcomes:
    runner, options = options.runner, replace(options, runner=None)
    runs, outcomes = by_run(nodes), {node: Outcome() for node in nodes if not node.found}
    sizes = {n: sum(t.stored_bytes for t in n.model.tensors.values()) for n in nodes if n.model}
    progress = Progress("checking the models", sum(size for n, size in sizes.items() if n.found))
    for node in nodes:
        if node not in outcomes:
            if node.run:
                checked = check_run(runs[node.run.location.text], options)
            else:
                checked = {node: check_model(node, options, runner)}
            outcomes |= checked
            progress.advance(sum(sizes.get(each, 0) for each in checked))
    unsound = {n for n in nodes if errors_in(outcomes[n].findings) or outcomes[n].inherits}
    prefixed = {n for n in nodes if any(f.rule == WRAPPER.name for f in outcomes[n].findings)}
    for node in nodes:
        outcomes[node].findings += wrong_choices(node, nodes, unsound, prefixed)
    return outcomes


def _list_once(node: Node, outcomes: Outcomes, listed: set[object], options: Options) -> None:
    """Drops what the model has from an earlier one, or in common with a twin that is `listed`."""
    outcome = outcomes[node]
    hidden = {*options.ignore, *options.ignore_in(node.path)}
    outcome.ignored += [f for f in outcome.findings if f.rule in hidden]
    own = [f for f in outcome.findings if f.rule not in hidden]
    earlier = {
        (finding.rule, severity)
        for each in node.ancestors()
        if not (each.run and each.run is node.run)  # timeline lists each fault of a run once
        for finding in outcomes[each].findings
        for severity in SEVERITIES[SEVERITIES.index(finding.severity) :]
    }
    new = [f for f in own if _is_of_the_step(f) or (f.rule, f.severity) not in earlier]
    is_a_copy = bool(node.link and node.link.kind != "trained")
    keys = [(*node.parents, f.rule, f.message.replace(node.path, "")) for f in new]
    pairs = zip(new, keys, strict=True)
    outcome.findings = [f for f, key in pairs if not (is_a_copy and key in listed)]
    listed.update(keys if is_a_copy else ())
    outcome.inherits |= len(serious_in(outcome.findings)) < len(serious_in(own))
    if node.link and node.link.kind != "trained":
        # What is wrong with a checkpoint may lie in its optimizer, which no copy takes along.
        sources = (outcomes[each] for each in node.parents if not each.run)
        outcome.inherits |= any(each.inherits or each.worst for each in sources)


def _is_of_the_step(finding: Finding) -> bool:
    """Whether it compares a model with its parent, which therefore cannot have handed it down."""
    of_steps = {*source_rules(), SOURCE_SETTINGS.name, COPIES_DIFFER.name}
    return finding.rule in of_steps or finding.evidence.keys() >= {"fields", "only_additions"}


def _described(node: Node, outcome: Outcome) -> TracedModel:
    checkpoint = node.checkpoint
    kinds = {
        "server": bool(node.link and node.link.kind == "served"),
        "adapter": node.is_adapter,
        "unreadable": node.model is None,
        checkpoint.format.name if checkpoint else "": node.is_converted,
        "quantized": node.is_quantized,
        "checkpoint": node.run is not None,
        "state-dict": bool(checkpoint and not checkpoint.owns_folder),
    }

    return TracedModel(
        node.path,
        next((kind for kind, holds in kinds.items() if holds), "model"),
        checked=bool(node.found or node.link) and not any(each.failed for each in outcome.skipped),
        worst=outcome.worst,
        inherits=outcome.inherits,
        run=node.run.location.text if node.run else None,
        step=node.step,
    )


def _step(node: Node, outcome: Outcome) -> Step:
    link = node.link
    assert link
    is_open = outcome.is_undecided or not link.parents or any(s.failed for s in outcome.skipped)
    return Step(
        [each.path for each in link.parents],
        node.path,
        link.kind,
        False if outcome.worst else None if is_open else True,
        " ".join([link.evidence, *outcome.evidence]),
        link.summary,
        [each.path for each in link.among],
    )


def _skipped(outcomes: Outcomes) -> list[Skipped]:
    """What several models have in common is said once."""
    places: dict[Skipped, list[str]] = {}
    for node, outcome in outcomes.items():
        for each in outcome.skipped:
            if each.failed or each.check != BEHAVIOUR_CHECK:  # trace says that once, for all
                places.setdefault(each, []).append(
                    node.run.location.text if node.run else node.path
                )
    found = []
    for each, paths in places.items():
        first, *others = Counter(paths)
        where = count(len(others) + 1, "model") if others else first
        found.append(replace(each, check=f"{each.check}, in {where}"))
    return found
