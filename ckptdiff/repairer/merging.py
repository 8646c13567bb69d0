"""--merge-adapter: the merged model, as a case for an ordinary repair to write and verify."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.checks.settings.requested_changes import REQUESTED
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.dtypes import BY_NAME, FLOAT32, DType
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import count
from ckptdiff.core.tensors import Cast, Tensor
from ckptdiff.diagnosis import Case, Known, lossless
from ckptdiff.diagnosis.merging import Merge, merge_of, original_of
from ckptdiff.judges import Unavailable
from ckptdiff.loaders.harmless import has_tokenizer
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, MODEL_FILE
from ckptdiff.storage.memory import MemoryFolder
from ckptdiff.verifier import Examination

_OF_THE_TOKENIZER = ("tokenizer", "vocab", "merges", "added_tokens", "special_tokens", "chat_")


def merged(adapter: Examination, dtype: DType | None) -> Examination:
    """With a `dtype`, the sums are left in float32, to be rounded only once."""
    case = adapter.case
    try:
        merge = merge_of(case)
    except Unavailable as reason:
        raise CkptdiffError(f"{case.checkpoint.location} cannot be merged: {reason}") from reason
    original = original_of(case, merge)
    part = Part(merge.tensors if dtype else _as_the_base_is_stored(merge))
    files = {name: source.read() for name, source in _side_files(original.folders).items()}
    checkpoint = Checkpoint(
        case.checkpoint.location,
        formats.MEMORY,
        MemoryFolder(case.checkpoint.location, files),
        {"model": lambda: part},
    )
    options = replace(
        case.options, part=None, weights=None, config_edits={}, renames={}, source=original
    )
    whole = Case(checkpoint, merge.config, None, options, foreign_config=False)
    whole.skipped += [each for each in case.skipped if each.check != "values"]
    if merge.untied:
        whole.known |= Known(
            notices=[
                "the adapter trained the head apart from the embedding, so they are no longer tied"
            ]
        )
    said = f"It changes {count(len(merge.targets), 'tensor')} of {merge.base.name}"
    said += f", and replaces {len(merge.saved):,}." if merge.saved else "."
    fix = lossless(f"merge the adapter into {merge.base.name}", "you asked for it")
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
        if has_tokenizer(folder):
            files = {
                name: source
                for name, source in files.items()
                if not (name.startswith(_OF_THE_TOKENIZER) or name.endswith((".model", ".spm")))
            }
        files |= {
            name: source
            for name, source in folder.files.items()
            if MODEL_FILE.fullmatch(name) and name not in (CONFIG, ADAPTER_CONFIG)
        }
    return files
