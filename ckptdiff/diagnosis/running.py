"""A case as a model that can be run, and what a difference in loss proves."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

from ckptdiff.comparator import Side
from ckptdiff.comparator.decoding import as_real_values, decoded, left_out
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.core.names import unwrapped
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis.adapter import adapter_config, base_model, base_of, whole_tensors
from ckptdiff.diagnosis.adapter_fit import fit_of
from ckptdiff.diagnosis.base_weights import weights_of
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.original import side_of
from ckptdiff.diagnosis.tokens import vocabulary_fields
from ckptdiff.judges import Environment, Unavailable
from ckptdiff.judges.runner import Adapter, Runnable
from ckptdiff.loaders.harmless import harmless_copies, has_tokenizer
from ckptdiff.loaders.reference import Reference
from ckptdiff.loaders.side_files import with_changes

# On plain English healthy models score 1 to 4 nats, and broken ones above 8.
_HEALTHY_LOSS, _HEALTHY_SHARE_OF_CHANCE = 6.0, 0.6
_LEAST_GAIN, _LEAST_Z = 0.05, 4.0
_UNUSED = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked|pooler")
_READS_POOLER = re.compile(r"(Sequence|Image|Video)Classification|MultipleChoice|NextSentence")


def runnable(case: Case, draft: Draft | None = None) -> Runnable:
    """Raises Unavailable if there is no whole model."""
    draft, name = draft or case.draft, case.checkpoint.location
    if draft.source.damage or any(t in case.known.unreadable for t in draft.tensors.values()):
        raise Unavailable("some of its weights cannot be read")
    draft.source.fetch()
    own = (
        with_changes(case.checkpoint.folder, draft.side_files) if case.side_files.present else None
    )
    if case.is_adapter:
        return _on_its_base(case, draft, own)
    environment = case.options.environment
    folders = [own, case.reference.folder if case.reference else None]
    folders += case.beside.original.folders if case.beside else []
    if case.checkpoint.format.converted:
        return runnable_gguf(name, side_of(case), _model_of_gguf(case), folders, environment)
    model = case.view_of(draft).model
    return _plain(name, model.config, model.class_name, draft.tensors, folders, environment)


def _model_of_gguf(case: Case) -> Side:
    if case.beside:
        return case.beside.original.side
    if case.reference and (weights := weights_of(case.reference, values=False)):
        return Side(weights.tensors, case.reference.config)
    raise Unavailable("a GGUF needs the model that it came from; give that with --source")


def runnable_gguf(
    name: str, side: Side, like: Side, folders: Sequence[Folder | None], environment: Environment
) -> Runnable:
    """As the transformers model `like`, with the GGUF's weights and settings."""
    ours, _ = as_real_values(side, like)
    if ours.as_converted or ours.config is None:
        why = (
            "its architecture's conversion is not known" if ours.config else "neither has a config"
        )
        raise Unavailable(f"{name} is a GGUF, and {why}")
    # What no GGUF holds, such as a vision tower, is listed as not compared.
    rest = {n: tensor for n, tensor in like.tensors.items() if n in ours.left_out}
    headless = "lm_head.weight" in like.tensors.keys() - ours.tensors.keys()
    if headless and (table := side.tensors.get("token_embd.weight")):  # as llama.cpp does
        rest["lm_head.weight"] = table
    return _plain(name, ours.config, None, ours.tensors | rest, folders, environment)


def runnable_original(case: Case) -> Runnable:
    assert case.beside
    original, theirs = case.beside.original, case.beside.original.side
    folders = [*original.folders, case.checkpoint.folder if case.side_files.present else None]
    if theirs.gguf is not None:
        return runnable_gguf(
            original.name, theirs, side_of(case), folders, case.options.environment
        )
    if (config := theirs.config or decoded(side_of(case)).config) is None:
        raise Unavailable(f"{original.name} has no config")
    tensors = {unwrapped(name): tensor for name, tensor in theirs.tensors.items()}
    chosen = case.options.model_class
    return _plain(original.name, config, chosen, tensors, folders, case.options.environment)


def runnable_reference(case: Case, model: Reference, class_name: str | None = None) -> Runnable:
    weights = weights_of(model, values=False)
    if weights is None:
        raise Unavailable(f"{model.name} has no sound weights")
    weights.fetch()
    return _plain(
        model.name,
        model.config,
        class_name,
        weights.tensors,
        [model.folder],
        case.options.environment,
    )


def _plain(
    name: str,
    config: Config,
    class_name: str | None,
    tensors: dict[str, Tensor],
    folders: Sequence[Folder | None],
    environment: Environment,
) -> Runnable:
    plain = decoded(Side(tensors, config))
    for names, reason in left_out(plain):
        raise Unavailable(f"{name} has {names}: {reason}")
    config, tensors = plain.config or {}, plain.tensors
    blueprint = environment.judge(config, class_name).blueprint
    unneeded = [n for n in blueprint.shapes if _UNUSED.search(n)]
    if _READS_POOLER.search(blueprint.class_name):
        unneeded = [n for n in unneeded if "pooler" not in n]
    return _with_files(Runnable(name, config, class_name, tensors, unneeded=unneeded), folders)


def _with_files(model: Runnable, folders: Sequence[Folder | None]) -> Runnable:
    present = [folder for folder in folders if folder]
    speaker = next(filter(has_tokenizer, present), None)
    files = {
        n: content
        for f in present[::-1]
        for n, content in harmless_copies(f).items()
        if "processor" in n
    }
    files |= {n: c for n, c in harmless_copies(speaker).items() if "/" not in n} if speaker else {}
    return replace(model, files=files, has_tokenizer=speaker is not None)


def _on_its_base(case: Case, draft: Draft, own: Folder | None) -> Runnable:
    base, settings = base_of(case), adapter_config(case)
    fit = fit_of(case, settings, draft.tensors)
    if fit.unasked or not fit.load.fits:
        raise Unavailable(fit.unasked or f"{case.checkpoint.location} does not fit its base")
    model = base_model(case, base).with_edits(
        {f: n for f, n in fit.sizes.items() if f == "num_labels"}
    )
    whole = runnable_reference(case, replace(base, config=model.config), model.class_name)
    rows = next((size for field, size in fit.sizes.items() if field != "num_labels"), None)
    adapter = Adapter(settings, draft.tensors, whole_tensors(draft.tensors), rows)
    return _with_files(
        replace(whole, name=case.checkpoint.location, adapter=adapter), [own, base.folder]
    )


def healthy_loss(case: Case) -> float:
    tokens = max([2, *vocabulary_fields(case.blueprint).values()])
    return min(_HEALTHY_LOSS, _HEALTHY_SHARE_OF_CHANCE * math.log(tokens))


def clearly_better(case: Case, losses: list[float] | None, rival: list[float] | None) -> bool:
    """By a paired test over the positions, and only if the model then works."""
    if not (losses and rival and len(losses) == len(rival) > 2) or not math.isfinite(sum(losses)):
        return False
    if statistics.fmean(losses) > healthy_loss(case) or not math.isfinite(sum(rival)):
        return statistics.fmean(losses) <= healthy_loss(case)
    gains = [theirs - ours for ours, theirs in zip(losses, rival, strict=True)]
    error = statistics.stdev(gains) / math.sqrt(len(gains))
    return statistics.fmean(gains) >= max(_LEAST_GAIN, _LEAST_Z * error)
