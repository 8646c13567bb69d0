"""--merge-adapter: the merged model, as a case for an ordinary repair to write and verify."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.adapters import whole as with_base
from ckptdiff.adapters.options import is_peft_field
from ckptdiff.adapters.training import PAD_FIELDS, pad_id_in
from ckptdiff.backends import Unavailable
from ckptdiff.checks.adapters.adapter_incomplete import BATCH_NORM, INCOMPLETE
from ckptdiff.checks.adapters.dead_adapter import DEAD
from ckptdiff.checks.settings.requested_changes import REQUESTED
from ckptdiff.convert.lora import Merge
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Config, Part
from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.dtypes import BY_NAME, FLOAT32, DType
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.findings import VALUES_CHECK
from ckptdiff.core.names import count, flag, listing
from ckptdiff.core.tensors import Cast, Tensor
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Options, advice, lossless, undecided
from ckptdiff.diagnosis.shared_rules import UNCONFIRMED
from ckptdiff.loaders.adapters import config_path, is_adapter
from ckptdiff.loaders.harmless import has_tokenizer
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, MODEL_FILE, json_object
from ckptdiff.storage.memory import MemoryFolder
from ckptdiff.verifier import Examination

_FROZEN_REFERENCE = "ref"  # the adapter that DPO adds, and never trains


def split_edits(adapter: Checkpoint, options: Options) -> tuple[Options, Config]:
    """--set edits the adapter's config in the fields that are PEFT's, and else the model's."""
    own = json_object(adapter.folder.files.get(ADAPTER_CONFIG))
    edits = options.config_edits
    of_peft = {f: v for f, v in edits.items() if f in own or is_peft_field(f)}
    for_model = {field: value for field, value in edits.items() if field not in of_peft}
    return replace(options, config_edits=of_peft), for_model


def merged(adapter: Examination, dtype: DType | None, edits: Config) -> Examination:
    """With a `dtype`, the sums are left in float32, to be rounded only once."""
    case = adapter.case
    try:
        original = with_base.merged(case.adapter, edits)
        merge, base = original.conversion, case.adapter.base
        assert isinstance(merge, Merge)
        if merge.unwritable:
            raise Unavailable(merge.unwritable)
    except Unavailable as reason:
        raise CkptdiffError(f"{case.checkpoint.location} cannot be merged: {reason}") from reason
    part = Part(merge.tensors if dtype else _as_the_base_is_stored(merge))
    taken = with_base.small_files([*case.adapter.folders, base.folder])
    files = {name: source.read() for name, source in taken.items() if "/" not in name}
    checkpoint = Checkpoint(
        case.checkpoint.location,
        formats.MEMORY,
        MemoryFolder(case.checkpoint.location, files),
        {"model": lambda: part},
    )
    options = replace(
        case.options, part=None, weights=None, config_edits=edits, renames={}, source=original
    )
    # The base is no evidence for a fix here, as what a LoRA leaves frozen always equals it. The
    # adapter was checked against it, and the written files will be.
    whole = Case(checkpoint, merge.config, None, options, foreign_config=False)
    whole.draft = whole.draft.with_files({n: source for n, source in taken.items() if "/" in n})
    if behind := _left_behind(base.folder, taken):
        whole.known |= Known(notices=[f"not copied from {base.name}: {listing(behind, 8)}"])
    whole.skipped += [each for each in case.skipped if each.check != VALUES_CHECK]
    if merge.untied:
        whole.known |= Known(
            notices=[
                "the adapter trained the head apart from the embedding, so they are no longer tied"
            ]
        )
    said = f"In a copy of {base.name}, the adapter changes {count(len(merge.targets), 'tensor')}"
    said += f", and replaces {len(merge.saved):,}." if merge.saved else "."
    caveat = merge.named_base and (
        f"the adapter names {merge.named_base} as its base, and that has other weights; if "
        f"{base.name} is the merged model already, the adapter is now in it twice"
    )
    fix = lossless(f"merge the adapter into {base.name}", "you asked for it", caveat)
    kept = [found for found in adapter.found if found.fixed or _outlasts_merging(found)]
    result = Examination(whole, kept, list(adapter.ignored))
    result.apply(iter([REQUESTED.found(said, fix, fixed=whole.draft, merged=True)]))
    result.apply(_among_several(case))
    result.apply(_of_tokens(case, merge))
    result.apply(_of_classes(case, merge, edits))
    return result


def _outlasts_merging(found: Diagnosis) -> bool:
    """Whether the merged model has this fault too. Those of the training state stay behind."""
    of_weights = found.finding.rule in (INCOMPLETE.name, BATCH_NORM.name, DEAD.name)
    return found.finding.severity != "note" and (of_weights or bool(found.about_files))


def _among_several(case: Case) -> Effects:
    """PEFT saves all of a model's adapters, and does not record which one was active."""
    checkpoint = case.checkpoint
    names = {
        part: config_path(checkpoint, part).rpartition("/")[0] or "default"
        for part in checkpoint.parts
        if part != "partitions" and is_adapter(checkpoint, part)
    }
    own = names.get(case.part_name)
    others = {part: name for part, name in names.items() if name != own}
    if own is None or not others:
        return
    said = (
        f"{checkpoint.location} holds {count(len(others) + 1, 'adapter')}: "
        f"{listing([own, *others.values()], 8)}. Only {own} is merged"
    )
    if case.options.part or set(others.values()) == {_FROZEN_REFERENCE}:
        yield Known(notices=[said])
    else:
        steps = {
            f"you mean {name}": f"merge with {flag('--part', part)}"
            for part, name in others.items()
        }
        yield UNCONFIRMED.found(
            f"{said}, and the files do not show which was trained last.",
            undecided(steps | {f"you mean {own}": "nothing needs to be done"}),
            adapters=[own, *others.values()],
        )


def _of_tokens(case: Case, merge: Merge) -> Effects:
    base, folders = case.adapter.base, case.adapter.folders
    ours, theirs, pad = flat_fields(merge.config), flat_fields(base.config), pad_id_in(folders)
    if pad is not None and any(ours.get(f) == pad != theirs.get(f) for f in PAD_FIELDS):
        yield Known(notices=[f"pad_token_id is {pad}, as in the adapter's tokenizer"])
    grown = [f for f, n in ours.items() if f.endswith("vocab_size") and theirs.get(f, n) != n]
    if grown and not any(map(has_tokenizer, folders)):
        yield UNCONFIRMED.found(
            f"Training changed {grown[0]} to {ours[grown[0]]:,}, but the adapter has no tokenizer "
            "beside it. If tokens were added, the merged model lacks them.",
            advice("save the tokenizer that you trained with beside the adapter, and merge again"),
        )


def _of_classes(case: Case, merge: Merge, edits: Config) -> Effects:
    is_classifier = str(merge.config["architectures"][0]).endswith("SequenceClassification")
    is_known = case.stored.config or "problem_type" in edits or merge.config.get("problem_type")
    if is_classifier and not is_known:
        said = (
            "PEFT does not record problem_type; for a regression or multi-label head, give it with "
            "--set, or a pipeline turns the logits into the wrong scores"
        )
        yield Known(notices=[said])


def _as_the_base_is_stored(merge: Merge) -> dict[str, Tensor]:
    """A quantized base's weights take the dtype that it computes in."""
    stated = BY_NAME.get(str(merge.config.get("dtype") or merge.config.get("torch_dtype")))
    usual = stated if stated and stated.is_plain_float else FLOAT32
    tensors = {}
    for name, tensor in merge.tensors.items():
        base = merge.stored.get(name)
        dtype = usual if base is None or base.rounding else base.dtype
        kept = tensor.dtype == dtype or tensor.dtype.kind != "float"
        tensors[name] = tensor if kept else Cast(tensor, dtype)
    return tensors


def _left_behind(base: Folder, taken: dict[str, Source]) -> list[str]:
    """Such as code of the model's own."""
    settings = (name for name in base.files if name.endswith((".json", ".py")))
    return [
        name
        for name in settings
        if not (name in taken or MODEL_FILE.fullmatch(name) or name.endswith(".index.json"))
    ]
