"""Which files the output has, and what each is made of. Nothing here writes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ckptdiff.containers.safetensors import lay_out
from ckptdiff.containers.torch_zip import Member
from ckptdiff.containers.walk import flatten
from ckptdiff.core.checkpoint import Checkpoint, Config, WeightFile
from ckptdiff.core.dtypes import DType
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.tensors import InMemory, Stored, Tensor, file_bytes
from ckptdiff.diagnosis import Case
from ckptdiff.loaders.members import companions
from ckptdiff.loaders.runs import is_numbered
from ckptdiff.loaders.shards import INDEX
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, json_bytes, model_files, read_json
from ckptdiff.loaders.state_dicts import holder_of, model_of, replacing
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, FSDP_WEIGHTS, VARIANT, safe_weights

TORCH_ENDINGS = (".pt", ".bin", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
BARE_ENDINGS = (".safetensors", *TORCH_ENDINGS)
_DEFAULT_SHARD_BYTES = 50 * 10**9  # as in save_pretrained
_DEEPEST_FOLDER = 16
_NEVER_COPIED = (".git", ".cache", "__pycache__", "lost+found")


@dataclass(frozen=True)
class Storing:
    """How the user wants the weights stored; None leaves it as it is."""

    dtype: DType | None = None
    max_shard_bytes: int | None = None


@dataclass(frozen=True)
class Pickled:
    root: object


# A file is its pieces, one after another, or an object to be saved as torch.save would.
Content = list[Tensor] | Pickled


@dataclass
class Weights:
    files: dict[str, Content] = field(default_factory=dict)
    replaces: set[str] = field(default_factory=set)  # files of the input that these stand for


def weights_in_file(case: Case, name: str) -> Weights:
    # A LoRA's alpha, and what trainers note about a run, are in the header.
    files = case.draft.source.files
    kept = files[0].metadata if len(files) == 1 and files[0].container == "safetensors" else None
    content = _container(case, name, case.draft.tensors, kept)
    if case.keeps_file_form:
        content = Pickled(_with_other_entries(case))
    return Weights({name: content}, _source_files(case))


def _with_other_entries(case: Case) -> object:
    """The input file's object, with the fixed weights and moments where the old ones were."""
    part = case.checkpoint.part(case.part_name)
    holder = holder_of(part.files[0].root, part) or {}
    state = OrderedDict(case.draft.tensors)
    state.update((key, value) for key, value in holder.items() if not flatten(value))
    if list(case.draft.tensors) == list(holder):  # modules' versions, which go by their names
        vars(state).update(getattr(holder, "__dict__", {}))
    replacements: dict[int, object] = {id(holder): state}
    for name, moments in case.draft.optimizers.items():
        replacements[id(case.checkpoint.part(name).state)] = moments
    return replacing(part.files[0].root, replacements)


def weights_in_folder(case: Case, storing: Storing) -> Weights:
    draft, part = case.draft, case.draft.source
    weights = Weights(replaces=_source_files(case))
    if case.is_adapter and (not case.checkpoint.keeps_layout or storing.max_shard_bytes):
        name = ADAPTER_WEIGHTS[0]  # PEFT reads no shards
        weights.files = {name: _container(case, name, draft.tensors)}
        return weights
    if not case.checkpoint.keeps_layout or storing.max_shard_bytes:
        weights.files = _sharded(case, storing.max_shard_bytes or _DEFAULT_SHARD_BYTES)
        weights.replaces.update(case.known.equal_copies)
        return weights
    names = _file_names(case)
    members: dict[str, dict[str, Tensor]] = {name: {} for name in names}
    for name, tensor in draft.tensors.items():
        members[draft.file_of.get(name, names[-1])][name] = tensor
    for name, file in zip(names, part.files, strict=True):
        if _holds(file, members[name]) and file.source.name not in draft.rewritten:
            weights.files[name] = _verbatim(file, members[name])
        else:
            weights.files[name] = _container(case, name, members[name], file.metadata)
    changed = draft.tensors != part.tensors
    if part.index_name and (changed or draft.new_index):
        weights.files[part.index_name] = _index(members, part.index)
    elif part.index_name:
        weights.replaces.discard(part.index_name)
    if changed:
        weights.replaces.update(case.known.equal_copies)
        if FSDP_WEIGHTS in case.known.equal_copies:
            weights.files[FSDP_WEIGHTS] = _container(case, FSDP_WEIGHTS, draft.tensors)
    if names == [FSDP_WEIGHTS]:  # a resume reads it, but from_pretrained does not
        weights.files |= _sharded(case, _DEFAULT_SHARD_BYTES)
    return weights


def _file_names(case: Case) -> list[str]:
    return [file.path for file in case.draft.source.files]


def _source_files(case: Case) -> set[str]:
    return {*_file_names(case), *filter(None, [case.draft.source.index_name])}


def _holds(file: WeightFile, tensors: dict[str, Tensor]) -> bool:
    return model_of(file).tensors == tensors


def _sharded(case: Case, limit: int) -> dict[str, Content]:
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in case.draft.tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    whole = safe_weights(case.draft.config)
    stem, index = whole.removesuffix(".safetensors"), whole + INDEX
    variant = VARIANT.fullmatch(case.draft.source.main_file or "")
    if variant and case.checkpoint.keeps_layout:
        label = variant[1] or variant[2]
        stem, index = f"{stem}.{label}", f"{whole}.index.{label}.json"
    if len(shards) == 1:
        return {f"{stem}.safetensors": _container(case, whole, shards[0])}
    members = {f"{stem}-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}
    files = {name: _container(case, name, tensors) for name, tensors in members.items()}
    return {**files, index: _index(members, None)}


def _container(
    case: Case, name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> Content:
    for file in case.draft.source.files:
        if not file.rewritable:
            raise CkptdiffError(
                f"{file.source.name} holds sparse, torch-quantized or subclassed tensors, which "
                "ckptdiff can read but not write"
            )
    if not name.endswith(".safetensors"):
        return Pickled(OrderedDict(tensors))
    header, ordered = lay_out(tensors, {"format": "pt", **(metadata or {}), **case.draft.metadata})
    return [_literal(header), *ordered]


def _verbatim(file: WeightFile, tensors: dict[str, Tensor]) -> Content:
    """The file's own bytes, cut at its tensors so that those are scanned on the way."""
    places = []
    for tensor in tensors.values():
        if isinstance(tensor, Stored) and tensor.source is file.source:
            places.append((tensor.offset, tensor))
        elif isinstance(tensor, Stored) and isinstance(tensor.source, Member):
            places.append((tensor.source.start + tensor.offset, tensor))
    pieces, end = [], 0
    for start, tensor in sorted(places, key=lambda place: place[0]):
        if start >= end:
            pieces += [file_bytes(file.source, end, start), tensor]
            end = start + tensor.nbytes
    return [*pieces, file_bytes(file.source, end, file.source.size)]


def _index(members: dict[str, dict[str, Tensor]], old: Config | None) -> Content:
    tensors = [tensor for shard in members.values() for tensor in shard.values()]
    kept = (old or {}).get("metadata")
    metadata = {**(kept if isinstance(kept, dict) else {})}
    metadata["total_size"] = sum(tensor.nbytes for tensor in tensors)
    if "total_parameters" in metadata:
        metadata["total_parameters"] = sum(tensor.numel for tensor in tensors)
    weight_map = dict(sorted((name, file) for file, shard in members.items() for name in shard))
    return [_literal(json_bytes({"metadata": metadata, "weight_map": weight_map}))]


def _literal(content: bytes) -> Tensor:
    return InMemory(np.frombuffer(content, np.uint8))


def _copy_of(source: Source) -> Content:
    source.fetch()
    return [file_bytes(source, 0, source.size)]


def other_files(case: Case, weights: Weights) -> dict[str, Content]:
    """Everything but the weights. Asked for last, as a check of values may edit the config."""
    checkpoint, draft = case.checkpoint, case.draft
    files: dict[str, Content] = {
        name: _copy_of(source)
        for name, source in carried(case)
        if name not in weights.replaces
        and name not in weights.files
        and name not in draft.side_files
    }
    for name, content in draft.side_files.items():
        if content is not None:
            files[name] = (
                _copy_of(content)
                if isinstance(content, Source)
                else [_literal(json_bytes(content))]
            )
    for part_name, state in draft.optimizers.items():
        files[checkpoint.part(part_name).files[0].source.name] = Pickled(state)
    config = dict(draft.config or {})
    if config.get("transformers_weights") not in list(weights.files):
        config.pop("transformers_weights", None)
    # With several models in a folder, its config describes the first.
    if (
        config
        and (config != checkpoint.config or checkpoint.is_translated)
        and (case.part_name == "model" or not checkpoint.keeps_layout)
    ):
        if (
            checkpoint.config is None
            and CONFIG in files
            and read_json(checkpoint.folder.files[CONFIG])[0]
        ):
            files["config.original.json"] = files[CONFIG]  # the user's own settings, not a model's
        files[CONFIG] = [_literal(json_bytes(config))]
    return files


def carried(case: Case) -> Iterator[tuple[str, Source]]:
    """A folder's further models are repaired on their own."""
    inside = tuple(f"{name}/" for name in case.checkpoint.members)
    return ((name, source) for name, source in _every_file(case) if not name.startswith(inside))


def _every_file(case: Case) -> Iterator[tuple[str, Source]]:
    folder = case.checkpoint.folder
    if case.checkpoint.keeps_layout:
        for prefix, inner in _walk(folder):
            if not (prefix and inner.is_link):
                yield from ((prefix + name, source) for name, source in inner.files.items())
    elif case.stored.folder is folder:
        # Either config would make from_pretrained take the folder for the other kind.
        other = CONFIG if case.is_adapter else ADAPTER_CONFIG
        files = model_files(folder) | (companions(folder) if case.checkpoint.owns_folder else {})
        yield from ((name, source) for name, source in files.items() if name != other)


def _walk(folder: Folder, prefix: str = "") -> Iterator[tuple[str, Folder]]:
    """A link is not entered: a stranger's could lead to any of the user's own folders."""
    if prefix.count("/") > _DEEPEST_FOLDER:
        raise CkptdiffError(f"{folder.path} is nested too deeply")
    yield prefix, folder
    for name, child in {} if prefix and folder.is_link else folder.folders.items():
        if name not in _NEVER_COPIED and not is_numbered(child):
            yield from _walk(child, f"{prefix}{name}/")


def not_carried(
    checkpoint: Checkpoint, part_name: str, weights: Weights, written: set[str], kept: bool
) -> list[str]:
    """`kept` says whether the output has the input's layout."""
    left_out = [] if kept else [name for name in checkpoint.parts if name != part_name]
    if not checkpoint.owns_folder:
        return left_out
    tops = {name.partition("/")[0] for name in written}
    folder = checkpoint.folder
    files = [n for n in folder.files if n not in tops and (kept or n not in weights.replaces)]
    files += [f"{name}/" for name in folder.folders if name not in tops]
    inner = _walk(folder) if kept else ()
    files += [path for path, each in inner if path.count("/") > 1 and each.is_link]
    return [name for name in left_out if not any(f.startswith(name) for f in files)] + files
