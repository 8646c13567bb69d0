"""What a sentence-transformers model's small files say, however its release spelled them."""

from __future__ import annotations

from typing import Any

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.files import Folder
from ckptdiff.loaders.members import SENTENCE_SETTINGS, TRANSFORMER_SETTINGS, modules
from ckptdiff.loaders.side_files import CONFIG, TOKENIZER_CONFIG, json_object

# Older releases have a switch for each, and join the vectors in this order.
_POOLING_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def pooling_modes(config: Config) -> list[str]:
    if stated := config.get("pooling_mode"):
        return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]
    switched = [
        mode for key, mode in _POOLING_SWITCHES.items() if config.get(f"pooling_mode_{key}")
    ]
    return switched or ["mean"]


def pooling_width(config: Config) -> Any:
    return config.get("embedding_dimension", config.get("word_embedding_dimension"))


def sentence_settings(folder: Folder) -> Config:
    """Empty for a folder without modules.json. Dense layers are models of their own."""
    if (listed := modules(folder)) is None:
        return {}
    general = json_object(folder.files.get(SENTENCE_SETTINGS))
    first = folder.folders.get(listed[0].path, folder) if listed else folder
    of_text = json_object(first.files.get(TRANSFORMER_SETTINGS))
    prompts = general.get("prompts")
    is_uncased = json_object(first.files.get(TOKENIZER_CONFIG)).get("do_lower_case")
    settings = {
        "modules": [module.kind for module in listed],
        "prompts": {k: v for k, v in prompts.items() if v} if isinstance(prompts, dict) else {},
        "default_prompt_name": general.get("default_prompt_name"),
        "similarity_fn_name": general.get("similarity_fn_name") or "cosine",
        "truncate_dim": general.get("truncate_dim"),
        "max_seq_length": of_text.get("max_seq_length") or _tokenizers_limit(first),
        "do_lower_case": bool(of_text.get("do_lower_case") and not is_uncased),
    }
    for module in listed:
        if module.kind == "Pooling" and (
            config := json_object(folder.find(f"{module.path}/{CONFIG}"))
        ):
            settings["pooling_mode"] = pooling_modes(config)
            settings["include_prompt"] = config.get("include_prompt", True)
        elif module.path and module.kind not in ("Pooling", "Dense", "Transformer", "Normalize"):
            stated = json_object(folder.find(f"{module.path}/{CONFIG}"))
            settings |= {f"{module.kind}.{field}": value for field, value in stated.items()}
    return settings


def score_activation(folder: Folder) -> str | None:
    """The class that CrossEncoder applies to the logits, wherever its release recorded that."""
    config = flat_fields(json_object(folder.files.get(CONFIG)))
    stated = (
        json_object(folder.files.get(SENTENCE_SETTINGS)).get("activation_fn")
        or config.get("sentence_transformers.activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return leaf(stated) if isinstance(stated, str) else None


def _tokenizers_limit(folder: Folder) -> int | None:
    limits = (
        json_object(folder.files.get(name)).get(field)
        for name, field in (
            (TOKENIZER_CONFIG, "model_max_length"),
            (CONFIG, "max_position_embeddings"),
        )
    )
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)
