"""The one list of harmless settings. Any other field counts when two models differ in it."""

from __future__ import annotations

import re
from typing import Literal

from ckptdiff.core.secrets import is_secret_field

Use = Literal[
    "config", "loading", "fine-tuning", "forward pass", "generation", "adapter", "processor"
]

# They record how a file came about, or only training reads them, or the tensors say the same.
_IN_A_CONFIG = "|".join(
    (
        r"^_(?!remove)|dtype|_version$|architectures|name_or_path|tokenizer_class|finetuning_task",
        r"use_cache|^cache_(dir|config)$|implementation|torchscript|use_bfloat16|pretraining_tp",
        r"chunk_size_feed|^output_(att|hidden_states|rout|past|scores)|^return_|^prefix$",
        # ESM and NLLB-MoE also scale by their token dropout at inference.
        r"(?<!token_)drop(out|att|_?path|_?connect|_\w*rate|_prob|_p$|$)",
        r"init(?!ial_(prior|query)|_target|_option|_trk)|jitter|checkpointing|spec_augment",
        r"^mask_(time|channel|feature(?!_size|_channels))|loss|^ctc_",
        r"quantization(_config)?$|label(?!_length)|problem_type",
    )
)
# For one pass over given ids, whatever generate() or the shapes make of these.
_IN_A_PASS = (
    _IN_A_CONFIG + r"|(?<!^pad)_token_ids?$|_tokens$|vocab|tie_word|^num_classes$"
    r"|forced_|beam|penalty|ngram|_length$|^top_[kp]$|^temperature$|do_sample|early_stopping"
)
_HARMLESS: dict[Use, str] = {
    "config": _IN_A_CONFIG,
    "forward pass": _IN_A_PASS,
    # A fine-tune also sets these for its task.
    "fine-tuning": _IN_A_PASS + r"|token|positions$|max_position_embeddings$|n_ctx$|model_type$",
    # Two configs that differ only in these load the same tensors.
    "loading": r"^(_name_or_path|transformers_version|use_cache)$",
    "generation": r"^_|version|cache|compile|^output_|^return_|assistant|lookbehind|low_memory"
    r"|^pad_token_id$",
    # The tensors show which modules it has.
    "adapter": r"_path$|revision|version|auto_mapping|dropout|^init_|_init|inference_mode|runtime"
    r"|megatron|(loftq|eva|corda|astra|lora_ga)_config|(target|exclude)_modules|modules_to_save"
    r"|layers_(to_transform|pattern)",
    "processor": r"^_|_type$|_class$|backend|data_format|device|return_tensors|mel_filters"
    r"|^window$|labels$|grouping|annotations|^format$|default_to_square",
}


def is_harmless(field: str, use: Use = "config") -> bool:
    """Whether a field, or the section that holds it, has no effect on what the model puts out."""
    return any(re.search(_HARMLESS[use], n) or is_secret_field(n) for n in field.split("."))


def is_for_sampling(field: str) -> bool:
    """Whether generate() reads it only with do_sample."""
    return bool(re.fullmatch(r"temperature|(top|min|typical)_[khp]|(epsilon|eta)_cutoff", field))


def is_for_beams(field: str) -> bool:
    """Whether generate() reads it only with more than one beam."""
    return field in ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")
