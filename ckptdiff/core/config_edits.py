"""Reading and changing config fields by dotted name, such as `text_config.vocab_size`."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import TypeVar, cast

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError

Edits = Mapping[str, object]
Value = TypeVar("Value")

_UNSTRUCTURED = ("id2label", "label2id", "task_specific_params", "auto_map")
_LABEL_COUNTS = ("num_labels", "_num_labels")


def flat_fields(config: Mapping[str, object], prefix: str = "", whole: str | None = None) -> Config:
    """A section whose name starts with `whole` counts as one field."""
    fields: Config = {}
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
        if key == "num_classes":  # timm repeats it
            for inner in (section.get(name) for name in ("model_args", "pretrained_cfg")):
                if isinstance(inner, dict) and key in inner:
                    inner[key] = value
        if key == "id2label" and isinstance(value, dict):
            section["label2id"] = inverse_labels(value)
            section |= dict.fromkeys(section.keys() & _LABEL_COUNTS, len(value))
        section[key] = value
    return result


def _set_label_count(section: Config, labels: int) -> None:
    names = section.get("id2label")
    if not isinstance(names, dict) or len(names) != labels:
        made_up = {str(i): f"LABEL_{i}" for i in range(labels)}
        # Names for another number of labels belong to another task, unless they count from 1.
        from_one = isinstance(names, dict) and made_up.keys() - {"0"} == names.keys()
        section["id2label"] = made_up | (section["id2label"] if from_one else {})
        section["label2id"] = inverse_labels(section["id2label"])
    section |= dict.fromkeys(section.keys() & _LABEL_COUNTS, labels)


def as_ids(value: object) -> list[int]:
    """A field that holds a token id may also hold a list of them."""
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int]


def label_names(config: Config) -> list[str]:
    """By their ids; empty unless those count from 0."""
    names = config.get("id2label")
    if not isinstance(names, dict) or any(str(n) not in names for n in range(len(names))):
        return []
    return [str(names[str(number)]) for number in range(len(names))]


def inverse_labels(names: Mapping[str, object]) -> dict[str, int]:
    return {str(name): int(number) for number, name in names.items() if is_label_id(number)}


def is_label_id(key: object) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", str(key)) is not None


def _resize_layer_lists(section: Config, old: object, new: int) -> None:
    """Lists with an entry for each layer follow the count, where their pattern leaves no doubt."""
    for key, entries in section.items():
        if "layer" in key and isinstance(entries, list) and entries and len(entries) == old:
            period = next(p for p in range(1, old + 1) if entries[p:] == entries[: old - p])
            if new < old or period == 1 or 2 * period <= old:
                section[key] = [entries[i % period] for i in range(new)]


def without(config: Value, keys: tuple[str, ...]) -> Value:
    """A copy that lacks these keys, at any depth."""
    result: object = config
    if isinstance(config, dict):
        result = {key: without(value, keys) for key, value in config.items() if key not in keys}
    elif isinstance(config, list):
        result = [without(item, keys) for item in config]
    return cast(Value, result)
