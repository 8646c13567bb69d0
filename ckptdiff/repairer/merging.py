"""--merge-adapter: the merged model, as a case for an ordinary repair to write and verify."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckptdiff.checks.settings.requested_changes import REQUESTED
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.dtypes import BY_NAME, FLOAT32, DType
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import count, listing
from ckptdiff.core.tensors import Cast, Tensor
from ckptdiff.diagnosis import Case, Known, Options, lossless
from ckptdiff.diagnosis.merging import Merge, merge_of, original_of
from ckptdiff.judges import Unavailable
from ckptdiff.loaders.harmless import has_tokenizer
from ckptdiff.loaders.members import companions
from ckptdiff.loaders.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    MODEL_FILE,
    TOKENIZER_FILE,
    json_object,
    model_files,
)
from ckptdiff.storage.memory import MemoryFolder
from ckptdiff.verifier import Examination


def split_edits(adapter: Checkpoint, options: Options) -> tuple[Options, dict[str, Any]]:
    """--set edits the adapter's config in the fields that are PEFT's, and else the model's."""
    own = json_object(adapter.folder.files.get(ADAPTER_CONFIG))
    edits = options.config_edits
    of_peft = {f: v for f, v in edits.items() if f in own or "lora" in f or f == "r"}
    for_model = {field: value for field, value in edits.items() if field not in of_peft}
    return replace(options, config_edits=of_peft), for_model


def merged(adapter: Examination, dtype: DType | None, edits: dict[str, Any]) -> Examination:
    """With a `dtype`, the sums are left in float32, to be rounded only once."""
    case = adapter.case
    try:
        merge = merge_of(case, edits)
    except Unavailable as reason:
        raise CkptdiffError(f"{case.checkpoint.location} cannot be merged: {reason}") from reason
    original = original_of(case, merge)
    part = Part(merge.tensors if dtype else _as_the_base_is_stored(merge))
    taken = _side_files(original.folders)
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
    whole = Case(checkpoint, merge.config, None, options, foreign_config=False)
    whole.draft = whole.draft.with_files({n: source for n, source in taken.items() if "/" in n})
    if behind := _left_behind(merge.base.folder, taken):
        whole.known |= Known(notices=[f"not copied from {merge.base.name}: {listing(behind, 8)}"])
    whole.skipped += [each for each in case.skipped if each.check != "values"]
    if merge.untied:
        whole.known |= Known(
            notices=[
                "the adapter trained the head apart from the embedding, so they are no longer tied"
            ]
        )
    said = f"It changes {count(len(merge.targets), 'tensor')} of {merge.base.name}"
    said += f", and replaces {len(merge.saved):,}." if merge.saved else "."
    caveat = merge.named_base and (
        f"the adapter names {merge.named_base} as its base, and that has other weights; if "
        f"{merge.base.name} is the merged model already, the adapter is now in it twice"
    )
    fix = lossless(f"merge the adapter into {merge.base.name}", "you asked for it", caveat)
    result = Examination(whole, [found for found in adapter.found if found.mended])
    result.apply(iter([REQUESTED.found(said, fix, mended=whole.draft, merged=True)]))
    return result


def _as_the_base_is_stored(merge: Merge) -> dict[str, Tensor]:
    """A quantized base's weights take the dtype that it computes in."""
    stated = BY_NAME.get(str(merge.config.get("dtype") or merge.config.get("torch_dtype")))
    usual = stated if stated and stated.kind == "float" and stated.bits > 8 else FLOAT32
    tensors = {}
    for name, tensor in merge.tensors.items():
        base = merge.stored.get(name)
        dtype = usual if base is None or base.rounding else base.dtype
        kept = tensor.dtype == dtype or tensor.dtype.kind != "float"
        tensors[name] = tensor if kept else Cast(tensor, dtype)
    return tensors


def _side_files(folders: list[Folder]) -> dict[str, Source]:
    """The adapter's over the base's; but never two tokenizers mixed."""
    files: dict[str, Source] = {}
    for folder in reversed(folders):
        own = {n: s for n, s in model_files(folder).items() if n not in (CONFIG, ADAPTER_CONFIG)}
        stale = [name for name in files if TOKENIZER_FILE.match(name)] * has_tokenizer(folder)
        stale += ["chat_template.json"] * any("processor" in name for name in own)
        files = {name: source for name, source in files.items() if name not in stale} | own
    return files | next(filter(None, map(companions, folders)), {})


def _left_behind(base: Folder | None, taken: dict[str, Source]) -> list[str]:
    """Such as code of the model's own."""
    settings = (name for name in (base.files if base else ()) if name.endswith((".json", ".py")))
    return [
        name
        for name in settings
        if not (name in taken or MODEL_FILE.fullmatch(name) or name.endswith(".index.json"))
    ]
