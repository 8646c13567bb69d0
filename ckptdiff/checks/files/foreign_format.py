from __future__ import annotations

from ckptdiff.convert.trainers import mlx
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import Unsupported
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice
from ckptdiff.diagnosis.shared_rules import QUANTIZATION
from ckptdiff.loaders.foreign import Foreign

FOREIGN = Rule(
    "format-unchecked",
    "warning",
    "The tensors are in another program's layout, which could not be translated.",
    "Megatron, torchtitan, Meta's Llama code and MLX fuse, stack or reorder the model's tensors. "
    "The finding names the option or the tensor that ckptdiff does not cover, or what is not "
    "recorded. The files and the values are checked, but not whether they make up a model. For a "
    "file that holds one rank's shard, the command exits with 2.",
    "Give the base with `--against`, or convert it with its own program's tools and verify that.",
)
UNRECORDED = Rule(
    "setting-not-recorded",
    "error",
    "repair needs a setting for config.json that the trainer did not record.",
    "Megatron pads the vocabulary, and Meta's params.json leaves out the rope factor. A guess "
    "would give a model that loads and is wrong. A setting that changes no logits is a warning.",
    "Give the base with `--against`, or the field with `--set`.",
)
_OF_THE_BASE = ("eos_token_id", "max_position_embeddings")
_FOR_MLX = advice("for anything but MLX, fuse or convert it again with --dequantize")


def why_not_translated(checkpoint: Checkpoint) -> str:
    refusal = checkpoint.translation and checkpoint.translation.refusal
    return refusal or "ckptdiff cannot translate that"


def check(case: Case) -> Effects:
    translation = case.checkpoint.translation
    if case.foreign_format:
        yield from _untranslated(case, case.foreign_format)
    elif translation and translation.writer == mlx.WRITER:
        is_packed = any(tensor.rounding for tensor in case.draft.tensors.values())
        yield QUANTIZATION.found(
            f"The model {'is quantized' if is_packed else 'has its experts stacked'} for MLX, "
            "which from_pretrained and vLLM cannot load. It was checked as MLX decodes it.",
            _FOR_MLX if is_packed else advice("repair writes it for transformers"),
            severity="warning",
            blocks_repair=is_packed,
            about_files=[] if is_packed else [file.path for file in case.draft.source.files],
            format=mlx.WRITER,
        )
    elif translation:
        size, rows = (case.checkpoint.config or {}).get("vocab_size"), translation.padded_rows
        is_told = "vocab_size" in case.options.config_edits or case.checkpoint.arguments().get(
            "vocab_size"
        )
        if case.options.repairing and rows and size != rows and not is_told:
            said = f"the embedding is cut to the base's {size:,} rows"
            yield Known(notices=[f"{said}; if training added tokens, give --set vocab_size=N"])
        absent = [name for name in _OF_THE_BASE if (case.draft.config or {}).get(name) is None]
        if absent and case.options.repairing and not (case.reference or translation.unrecorded):
            yield UNRECORDED.found(
                f"The checkpoint does not record {listing(absent)}, and has no tokenizer. The "
                "output computes what was trained, but needs those before it can be served.",
                advice("give its base with --against"),
                severity="warning",
            )
        for field, what in translation.unrecorded.items():
            other = "" if case.reference else ", or its base with --against"
            step = f"give --set {field}=VALUE{other}"
            step = step if field else "convert it with its trainer's own tools"
            if case.options.repairing:
                message = f"The checkpoint does not record {what}."
                yield UNRECORDED.found(message, advice(step), blocks_repair=True, field=field)
            else:
                yield Skipped(
                    what, "it is not recorded" + ("; --against gives it" if field else "")
                )


def _untranslated(case: Case, foreign: Foreign) -> Effects:
    why = why_not_translated(case.checkpoint)
    if foreign.piece:
        why = "ckptdiff joins the ranks only from their whole folder"
    # A copy under its own names is the same checkpoint. Beside a config it would be no model.
    copyable = case.draft.config is None and not (foreign.piece or case.checkpoint.arguments())
    if case.options.repairing and not copyable:
        what = "one rank's shard in" if foreign.piece else "in the layout of"
        raise Unsupported(f"{case.checkpoint.location} is {what} {foreign.writer}, and {why}")
    convert = advice("convert it with that program's own tools, and verify the result")
    if foreign.piece:
        yield Skipped(
            "the model", f"{foreign.piece} holds one rank's shard; give the whole save", failed=True
        )
        yield FOREIGN.found(
            f"{foreign.piece} is one rank's shard in {foreign.writer}, so it may be only a part of "
            "the model. The model as a whole was not checked.",
            advice("give the folder of the whole save"),
            blocks_repair=True,
            format=foreign.writer,
        )
        return
    yield Skipped("names and shapes", f"they are those of {foreign.writer}")
    if foreign.quantized:
        yield QUANTIZATION.found(
            f"The model is quantized for {foreign.writer}, which from_pretrained and vLLM cannot "
            f"load. Its names and shapes were not checked: {why}.",
            _FOR_MLX,
            severity="warning",
            blocks_repair=True,
            format=foreign.writer,
        )
        return
    other, translation = case.options.source or case.reference, case.checkpoint.translation
    yield FOREIGN.found(
        f"The tensors are in the layout of {foreign.writer}, and {why}. Their names and shapes "
        "were not checked" + (f", and they were not compared with {other.name}." if other else "."),
        None if translation and translation.needs_base else convert,
        blocks_repair=not copyable,
        format=foreign.writer,
    )
