"""Other programs' formats, which ckptdiff can name but does not understand.

Their files may well be sound, so they are reported as not checked. So is one rank's file by itself,
and a layout that could not be translated.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ckptdiff.containers.torch_pickle import Wrapped
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.errors import DamagedFile, Unsupported
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import WRAPPERS

_MEGATRON, _META = "Megatron", "Meta's Llama format"

# Files that hold weights in a container of their own: by their names, and by their first bytes.
_FILE_NAMES = {
    "ONNX": r".+\.(onnx|onnx_data|onnx\.data|ort)",
    "OpenVINO": r"openvino_.+\.(bin|xml)",
    "TensorFlow": r"tf_model.*\.h5|saved_model\.pb|.+\.(keras|tflite)",
    "Flax": r".*flax_model.*\.msgpack",
    "NeMo": r".+\.nemo",
}
_FILE_HEADS = {
    "CTranslate2": rb"[\x02-\x20]\0\0\0.\0\w+Spec\0",  # a version, then the kind of model
    "GGML": rb"lmgg|tjgg",
}
_HEAD_BYTES = 128
# Files of which each rank writes one. The number in brackets is above 0 for all but the first.
_RANK_FILES = {
    _META: r"consolidated\.(\d+)\.pth",
    "DeepSpeed's tensor or pipeline parallelism": r"(?:.*_)?mp_rank_(\d+)_model_states\.pt",
    "verl": r"model_world_size_\d+_rank_(\d+)\.pt",
}
# Files that do not tell how much of the model they hold.
_PIECE_FILES = {
    "Megatron's legacy format": r"model_optim_rng\.pt",
    "DeepSpeed's pipeline parallelism": r"layer_\d+(-model_\d+)?-model_states\.pt",
}
# One tensor name that gives the writer away, with any wrappers that training leaves in it.
_LAYER = rf"(?:(?:{'|'.join(WRAPPERS)}|module)\.)*layers\.\d+\.(?:_\w+\.)*"
_TENSOR_NAMES = {
    _MEGATRON: r"(.*\.)?decoder\.layers\.(\d+\.)?self_attention\.linear_proj\.weight",
    "torchtitan": _LAYER + r"attention\.qkv_linear\..+",
    "Meta's Llama, Mistral or torchtitan": _LAYER + r"attention\.wo\.weight",
    "torchtune": _LAYER + r"sa_norm\.scale",
}


@dataclass(frozen=True)
class Foreign:
    """Tensors that can be read, but that another program has named and arranged."""

    writer: str
    piece: str | None = None  # the file's name, if it holds only a part of the model
    quantized: bool = False


def foreign_format(checkpoint: Checkpoint, part: Part) -> Foreign | None:
    if checkpoint.is_translated:
        return None
    if piece := piece_of(checkpoint, part):
        return piece
    section = (checkpoint.config or {}).get("quantization")
    quantized = isinstance(section, dict) and "group_size" in section
    if quantized or any((file.metadata or {}).get("format") == "mlx" for file in part.files):
        return Foreign("MLX", quantized=quantized)
    for writer, pattern in _TENSOR_NAMES.items():
        if any(map(re.compile(pattern).fullmatch, part.tensors)):
            return Foreign(writer)
    return (
        Foreign(_MEGATRON)
        if part.tensors and checkpoint.owns_folder and _is_megatron_save(checkpoint.folder)
        else None
    )


def piece_of(checkpoint: Checkpoint, part: Part) -> Foreign | None:
    """Set for a lone file that holds only one rank's share."""
    if checkpoint.owns_folder or len(part.files) != 1:
        return None
    name = part.files[0].source.name
    writer = _writer_of_piece(name, checkpoint.folder, part)
    return Foreign(writer, name) if writer else None


def refuse_file(location: str, source: Source) -> None:
    """For a file that is neither safetensors nor PyTorch's."""
    if writer := _writer_of_file(source):
        raise not_checked(location, f"it is a model for {writer}")


def refuse_piece(checkpoint: Checkpoint) -> None:
    """For a file that was taken from a folder: one rank's file must not stand for them all."""
    if found := piece_of(checkpoint, checkpoint.part()):
        raise not_checked(checkpoint.folder.path, f"it is a part of a save in {found.writer}")


def refuse_folder(folder: Folder) -> None:
    """For a folder in which no model was found."""
    if _is_megatron_save(folder):
        raise not_checked(folder.path, "Megatron saved it in another format than torch_dist")
    exports = (folder.folders[name] for name in ("onnx", "openvino") if name in folder.folders)
    for source in (source for each in (folder, *exports) for source in each.files.values()):
        if writer := _matching(_FILE_NAMES, source.name):
            raise not_checked(folder.path, f"it holds a model for {writer} ({source.name})")


def not_checked(location: str, what: str) -> Unsupported:
    return Unsupported(
        f"{location} was not checked: {what}, which ckptdiff does not read; that does not mean "
        "that it is damaged"
    )


def _matching(patterns: dict[str, str], name: str) -> str | None:
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, name)), None)


def _writer_of_file(source: Source) -> str | None:
    try:
        head = source.read(0, _HEAD_BYTES)
    except DamagedFile:
        return None
    by_head = (key for key, pattern in _FILE_HEADS.items() if re.match(pattern, head, re.DOTALL))
    return next(by_head, None) or _matching(_FILE_NAMES, source.name)


def _is_megatron_save(folder: Folder) -> bool:
    source = folder.files.get("metadata.json")
    try:
        return source is not None and b'"sharded_backend"' in source.read(0, _HEAD_BYTES)
    except DamagedFile:
        return False


def _writer_of_piece(name: str, folder: Folder, part: Part) -> str | None:
    # These record their own layout, so the checks of ranks can say more about them.
    if any(isinstance(tensor, Wrapped) for tensor in part.tensors.values()):
        return None
    if writer := _matching(_RANK_FILES, name):
        ranks = (re.fullmatch(_RANK_FILES[writer], other) for other in (name, *folder.files))
        if any(rank and int(rank[1]) for rank in ranks) or _shows_a_cut(name, part):
            return writer
    return _matching(_PIECE_FILES, name)


def _shows_a_cut(name: str, part: Part) -> bool:
    """Whether the first rank's file shows, all by itself, that there were others."""
    if re.match(r"model_world_size_(?!1_)", name):
        return True
    output = part.tensors.get("layers.0.attention.wo.weight")  # square in Meta's whole models
    return output is not None and len(set(output.shape)) > 1
