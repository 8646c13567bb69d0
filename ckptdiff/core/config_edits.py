"""Reading and changing config fields by dotted name, such as `text_config.vocab_size`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError

Edits = Mapping[str, Any]
Value = TypeVar("Value")

_UNSTRUCTURED = ("id2label", "label2id", "task_specific_params", "auto_map")


def flat_fields(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in config.items():
        if key == "id2label" and isinstance(value, dict):
            fields[f"{prefix}num_labels"] = len(value)
        elif key in _UNSTRUCTURED:
            continue
        elif isinstance(value, dict):
            fields |= flat_fields(value, f"{prefix}{key}.")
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
