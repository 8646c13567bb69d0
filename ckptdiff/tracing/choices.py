"""Steps that were done soundly, but on the wrong model: an earlier checkpoint, or the base."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

from ckptdiff.checks.exports.merged_adapter import OTHER_BASE
from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import advice
from ckptdiff.diagnosis.training import Training
from ckptdiff.history.logs import number_in
from ckptdiff.loaders.side_files import CONFIG
from ckptdiff.tracing.graph import Node
from ckptdiff.tracing.rules import EARLIER_STEP, OF_BASE

_VERBS = {"merged": "merged", "copied": "copied"}


def wrong_choices(
    node: Node, nodes: list[Node], unsound: set[Node], prefixed: set[Node]
) -> Iterator[Finding]:
    """`prefixed` has the models whose tensor names carry a wrapper's prefix."""
    link = node.link
    if link and link.kind == "copied" and not link.parents and link.among:
        yield from _of_base(node, link.among[0].origin, link.among[0], nodes, prefixed)
    if not (link and link.parents) or _is_tuned(node):
        return
    source = link.parents[-1]
    if source.run:
        run = [each for each in nodes if each.run is source.run and each not in unsound]
        yield from earlier_step(node.path, _VERBS.get(link.kind, "exported"), source, run)
    if source.base and link.parents[1:] and link.parents[0].origin is not source.base.origin:
        yield _other_base(node, link.parents[0], source, source.base)
    if link.same_weights and not any(
        each.descends_from(node) for each in nodes if each is not node and _is_tuned(each)
    ):
        yield from _of_base(node, node.origin, source, nodes, prefixed)


def earlier_step(path: str, verb: str, source: Node, run: list[Node]) -> Iterator[Finding]:
    """`run` has the sound checkpoints of the source's run."""
    later = (each for each in reversed(run) if (each.step or 0) > (source.step or 0))
    last = next((each for each in later if _continues(each, source)), None)
    if not (last and last.checkpoint) or "best" in os.path.basename(path).lower():
        return
    ours, theirs = (_name(each) for each in (source, last))
    if not _is_best(source, ours, Training(last.checkpoint)):
        yield EARLIER_STEP.found(
            f"{path} was {verb} from {ours}, but the run went on to {theirs}.",
            advice(f"unless that step was meant, use {last.path}"),
            # A loop of the user's own keeps no record of which epoch was the best.
            severity="warning" if last.checkpoint.owns_folder else "note",
            used=source.path,
            last=last.path,
        ).finding


def _continues(later: Node, earlier: Node) -> bool:
    """A second run into the same folder leaves the first one's later checkpoints behind."""
    logs = [
        Training(each.checkpoint).history if each.checkpoint else [] for each in (earlier, later)
    ]
    losses = [[repr((e["step"], e["loss"])) for e in log if "loss" in e] for log in logs]
    return losses[1][: len(losses[0])] == losses[0][: len(losses[1])]


def _name(node: Node) -> str:
    return node.found.member.name if node.found and node.found.member else node.path


def _is_best(source: Node, name: str, training: Training) -> bool:
    best = training.state.get("best_model_checkpoint")
    if isinstance(best, str):
        return re.split(r"[/\\]", best.rstrip("/\\"))[-1] == name
    losses = {e["step"]: loss for e in training.history if (loss := number_in(e, "eval_loss"))}
    finite = [loss for loss in losses.values() if math.isfinite(loss)]
    return bool(finite) and losses.get(source.step) == min(finite)


def _other_base(node: Node, used: Node, adapter: Node, named: Node) -> Finding:
    # Adapters are stacked on purpose too.
    stacked = used.link and used.link.kind == "merged" and used.descends_from(named)
    return OTHER_BASE.found(
        f"{node.path} is {used.path} plus {adapter.path}, but that was trained on {named.path}.",
        advice(f"merge it into {named.path}"),
        severity="note" if stacked else "error",
    ).finding


def _is_tuned(node: Node) -> bool:
    link = node.link
    return bool(link and link.kind == "trained" and link.parents and not link.same_weights)


def _of_base(
    node: Node, base: Node, parent: Node, nodes: list[Node], prefixed: set[Node]
) -> Iterator[Finding]:
    """The base is a model that was trained further, and is not itself a result of this project."""
    tuned = [each for each in nodes if _is_tuned(each) and each.parents[0].origin is base]
    if not tuned or base.parents or base.run or base.is_adapter or _is_a_download(node, base):
        return
    # A copy on the way to this one has the finding already.
    if parent is not base and not any(each.parents[0] is parent for each in tuned):
        return
    results = [each for each in nodes if any(map(each.descends_from, tuned))]
    is_baseline = any(_have_one_form(node, e) for e in results if not (e.is_adapter or e.run))
    usable = [each for each in results if not each.is_export]
    best = max(usable, key=lambda each: (not each.is_adapter, not each.run, each.step or 0))
    # A run's fault is listed for its first checkpoint alone.
    is_prefixed = any(each is best or (each.run and each.run is best.run) for each in prefixed)
    cause, remedy = _why_the_base(best, is_prefixed)
    yield OF_BASE.found(
        f"{node.path} has the base model's weights ({base.path}). None of the training in "
        f"{best.path} is in it.{cause}",
        advice(remedy),
        severity="note" if is_baseline else "warning",
        base=base.path,
        last=best.path,
    ).finding


def _why_the_base(trained: Node, is_prefixed: bool) -> tuple[str, str]:
    """The likely cause, if the files show one, and what to do."""
    if is_prefixed:
        cause = (
            " The likely cause: the tensor names in that checkpoint carry a wrapper's prefix, so "
            "a load with strict=False matched none of them."
        )
        return cause, f"repair {trained.path}, which removes the prefix, and export that"
    if trained.is_adapter:
        return "", (
            f"load {trained.path} with PeftModel.from_pretrained and merge that; "
            "get_peft_model makes a new, untrained adapter"
        )
    return "", (
        f"export {trained.path}. If your script does load it, run the script under ckptdiff watch "
        "to see why the weights were not loaded"
    )


def _is_a_download(node: Node, base: Node) -> bool:
    if base.found or node.is_export or not (node.model and base.model):
        return False
    ours, theirs = (each.folder.files.get(CONFIG) for each in (node.model, base.model))
    return bool(ours and theirs and ours.read() == theirs.read())


def _have_one_form(a: Node, b: Node) -> bool:
    same_kind = (a.is_converted, a.is_quantized) == (b.is_converted, b.is_quantized)
    tensors = (each.model.tensors.values() for each in (a, b) if each.model)
    dtypes = {max(each, key=lambda tensor: tensor.numel).dtype for each in tensors}
    return same_kind and (a.is_export or len(dtypes) == 1)
