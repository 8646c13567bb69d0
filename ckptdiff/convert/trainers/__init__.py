"""Models in the names and arrangement of another trainer, a file for each layout.

Unlike an export, such a checkpoint is translated as a whole before any check sees it, so that
every command treats it as the transformers model that it stands for.
"""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.convert.trainers import megatron, meta, mlx
from ckptdiff.convert.trainers.decoder import Layout
from ckptdiff.core.checkpoint import Checkpoint, Config, Translation
from ckptdiff.core.config_edits import Edits, edited
from ckptdiff.core.errors import NeedsBase, Unsupported
from ckptdiff.loaders.foreign import piece_of
from ckptdiff.loaders.single_file import ready

_LAYOUTS: tuple[Layout, ...] = (megatron.LAYOUT, meta.LAYOUT, mlx.LAYOUT)


def translate(
    checkpoint: Checkpoint, like: Config | None, is_trusted: bool = True, asked: Edits | None = None
) -> None:
    """Changes the checkpoint's `model` and its config, if they are in such a layout.

    `like` gives what the writer did not record. It is not trusted if it is the config of the very
    model that this one is to be compared with. A later call starts again from the stored form.
    """
    if "model" not in checkpoint.parts:
        return
    before = checkpoint.translation
    stored = before.stored if before else checkpoint.part("model")
    own = before.own_config if before else checkpoint.config
    layout = next((each for each in _LAYOUTS if each.recognises(stored.tensors, own or {})), None)
    # In a model folder, such names are a fault or a remote model's own.
    if layout is None or stored.damage or (checkpoint.keeps_layout and not layout.in_model_folder):
        return
    if piece_of(checkpoint, stored):
        return
    if before and not before.refusal and not (like or asked):
        return
    known = Translation(layout.writer(stored.tensors), stored, own)
    try:
        found = layout.convert(
            stored.tensors, checkpoint, edited(own or like or {}, asked or {}), asked or {}
        )
    except Unsupported as reason:
        refused = replace(known, refusal=str(reason), needs_base=isinstance(reason, NeedsBase))
        checkpoint.translation = before or refused
        return
    checkpoint.translation = replace(
        known,
        unrecorded=found.unrecorded,
        borrowed=() if is_trusted or own else found.borrowed,
        padded_rows=found.padded_rows,
    )
    checkpoint.replace_parts({"model": ready(replace(stored, tensors=found.tensors, file_of={}))})
    checkpoint.config = found.config
    checkpoint.format = replace(checkpoint.format, copyable=False)
    if (said := f"it is in the layout of {known.writer}") not in checkpoint.notices:
        checkpoint.notices.append(said)
