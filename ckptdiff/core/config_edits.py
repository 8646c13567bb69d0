"""Reading and changing config fields by dotted name, such as `text_config.vocab_size`."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError

Edits = Mapping[str, Any]
Value = TypeVar("Value")

_UNSTRUCTURED = ("id2label", "label2id", "task_specific_params", "auto_map")


def flat_fields(
    config: Mapping[str, Any], prefix: str = "", whole: str | None = None
) -> dict[str, Any]:
    """A section whose name starts with `whole` counts as one field."""
    fields: dict[str, Any] = {}
    for key, value in config.items():
        if key == "id2label" and isinstance(value, dict):
            fields[f"{prefix}num_labels"] = len(value)
        elif key in _UNSTRUCTURED:
            continue
        elif isinstance(value, dict) and not (whole and key.startswith(whole)):
            fields |= flat_fields(value, f"{prefix}{key}.", whole)
        else:
            fields[f"{prefix}{key}"] = value
    return fields


def leaf(field: str) -> str:
    return field.rpartition(".")[2]


def edited(config: Config, edits: Edits) -> Config:
    result = copy.deepcopy(config)
    for field, value in edits.items():
        *path, key = field.split(".")
        section = result
        for step in path:
            if section.get(step) is None:
                section[step] = {}
            section = section[step]
            if not isinstance(section, dict):
                raise CkptdiffError(f"cannot set {field}: {step} is not a section of the config")
        if key == "num_labels" and type(value) is int:
            _set_label_count(section, value)
            continue
        if key.endswith("layers") and type(value) is int:
            _resize_layer_lists(section, section.get(key), value)
        section[key] = value
    return result


def _set_label_count(section: Config, labels: int) -> None:
    names = section.get("id2label")
    if not isinstance(names, dict) or len(names) != labels:
        # Names for another number of labels belong to another task.
        section["id2label"] = {str(i): f"LABEL_{i}" for i in range(labels)}
        section["label2id"] = {f"LABEL_{i}": i for i in range(labels)}
    for key in ("num_labels", "_num_labels"):
        if key in section:
            section[key] = labels


def _resize_layer_lists(section: Config, old: Any, new: int) -> None:
    """Lists with an entry for each layer follow the count, where their pattern leaves no doubt."""
    for key, entries in section.items():
        if "layer" in key and isinstance(entries, list) and entries and len(entries) == old:
            period = next(p for p in range(1, old + 1) if entries[p:] == entries[: old - p])
            if new < old or period == 1 or 2 * period <= old:
                section[key] = [entries[i % period] for i in range(new)]


def without(config: Value, keys: tuple[str, ...]) -> Value:
    """A copy that lacks these keys, at any depth."""
    result: Any = config
    if isinstance(config, dict):
        result = {key: without(value, keys) for key, value in config.items() if key not in keys}
    elif isinstance(config, list):
        result = [without(item, keys) for item in config]
    return cast(Value, result)


# Fine-tuning changes these as a matter of course, or inference does not read them.
_INCIDENTAL = re.compile(
    r"^_|token|vocab|label|drop|dtype|version|architectures|problem_type|cache|init|^output_"
    r"|^return_|loss|^ctc_|^mask_|spec_augment|checkpointing|quantiz|tie_word|pretraining_tp"
    r"|positions$|^max_position_embeddings$|^n_ctx$|forced_|beam|penalty|ngram|_length$|^top_[kp]$"
    r"|^temperature$|do_sample|early_stopping|^prefix$|finetuning_task|jitter|chunk_size_feed"
    r"|implementation|torchscript|^summary_|^model_type$|^tf_|use_bfloat16"
)
_OF_POSITIONS = re.compile(r"positions$|^max_position_embeddings$|^pad_token_id$")


def differing_settings(ours: Edits, theirs: Edits, positions: bool = False) -> dict[str, Any]:
    """Their values, in the fields that may change what the model computes.

    `positions` adds the limits that fine-tuning may raise, and that scale some models' positions.
    """
    return {
        field: theirs[field]
        for field, value in ours.items()
        if field in theirs
        and theirs[field] != value
        and not field.startswith("quantization_config")
        if not _INCIDENTAL.search(leaf(field)) or (positions and _OF_POSITIONS.search(field))
    }
