"""With --run: what each model answers to the same prompts."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from ckptdiff.adapters.adapter import Adapter
from ckptdiff.adapters.whole import applied
from ckptdiff.backends import Unavailable
from ckptdiff.backends.outputs import Answered
from ckptdiff.core.findings import Skipped
from ckptdiff.core.run_results import Answer, Answers
from ckptdiff.diagnosis import Options
from ckptdiff.diagnosis.endings import never_ends
from ckptdiff.model import Model
from ckptdiff.model.prompts import Prompt, answers_of
from ckptdiff.model.runner import not_run
from ckptdiff.tracing.checking import Outcome
from ckptdiff.tracing.graph import Node, by_run

_MOST_MODELS = 16


def side_by_side(
    nodes: list[Node], outcomes: dict[Node, Outcome], prompts: list[Prompt], options: Options
) -> list[Answers]:
    """Adds what it finds to the outcomes."""
    assert options.runner
    last = {run[-1] for run in by_run(nodes).values()}
    used = {each for node in nodes if not node.run for each in node.parents}
    chosen = [node for node in nodes if node.model and (not node.run or node in last | used)]
    for node in chosen[_MOST_MODELS:]:
        why = f"at most {_MOST_MODELS} models are run; name fewer paths"
        outcomes[node].skipped.append(Skipped("answers", why))
    ran: dict[Node, list[Answered]] = {}
    for node in chosen[:_MOST_MODELS]:
        try:
            model = runnable(node)
            ran[node] = answers_of(options.runner, model, prompts)
        except Unavailable as reason:
            # One that has an error, or is no language model, leaves the others' answers standing.
            outcomes[node].skipped.append(replace(not_run("answers", reason), failed=False))
            continue
        earlier = _last_that_ran(node, ran)
        if node.link and earlier:
            was_trained = node.link.kind == "trained"
            found = never_ends(model, ran[node], earlier.path, ran[earlier], was_trained)
            outcomes[node].findings += (each.finding for each in found)
    if not ran:
        outcomes[nodes[0]].skipped.append(Skipped("the answers", "no model could be run", True))
    return [
        Answers(prompt.shown, [_answer(node, place, ran) for node in ran])
        for place, prompt in enumerate(prompts if ran else ())
    ]


def runnable(node: Node) -> Model:
    model, relatives = node.model, [*node.ancestors(), *(node.link.among if node.link else ())]
    assert model
    lenders = tuple(each.model.folder for each in relatives if each.model)
    if node.is_adapter:
        assert node.checkpoint
        base = node.base.model if node.base else None
        return applied(Adapter(model, node.checkpoint.folder, base))
    like = next(
        (e.model for e in relatives if e.model and e.model.config and not e.is_adapter), None
    )
    if not (model.config or like):
        raise Unavailable("no model here has a config for it")
    if like and node.is_converted:
        return replace(model.standard(like), lenders=lenders)
    return replace(model, config=model.config or (like.config if like else {}), lenders=lenders)


def _last_that_ran(node: Node, ran: dict[Node, list[Answered]]) -> Node | None:
    """Of its own line; a run's checkpoints are checked against what the run began with."""
    earlier = node
    while earlier.parents:
        earlier = earlier.parents[-1]
        if earlier in ran and not (node.run and earlier.run is node.run):
            return earlier
    return None


def _answer(node: Node, place: int, ran: dict[Node, list[Answered]]) -> Answer:
    ours, earlier = ran[node][place], _last_that_ran(node, ran)
    theirs = ran[earlier][place] if earlier else ours
    shared = sum(takewhile(bool, map(str.__eq__, ours.text, theirs.text)))
    if shared < min(len(ours.text), len(theirs.text)):  # back to the start of that word
        shared = ours.text.rfind(" ", 0, shared + 1) + 1
    is_same = (ours.text, ours.ended) == (theirs.text, theirs.ended)
    parts_at = None if is_same else shared
    return Answer(node.path, ours.text, ours.ended, earlier.path if earlier else None, parts_at)
