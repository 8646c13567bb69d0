"""A PEFT adapter under examination, and the base model that it is held against."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ckptdiff.diagnosis.case import Case
from ckptdiff.errors import CkptdiffError, Unreachable
from ckptdiff.expected import Blueprint, ExpectedModel, Unavailable
from ckptdiff.loaders.adapters import LORA, PREFIX
from ckptdiff.loaders.reference import Reference, open_reference
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.storage.locate import locate
from ckptdiff.tensors import Tensor

_NULL = type(None)
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "r": (int,),
    "lora_alpha": (int, float),
    "lora_dropout": (int, float),
    "bias": (str,),
    "alpha_pattern": (dict,),
    "rank_pattern": (dict,),
    "task_type": (str, _NULL),
    "target_modules": (str, list, _NULL),
    "target_parameters": (list, _NULL),
    "modules_to_save": (str, list, _NULL),
}
_TASK_CLASSES = {
    "CAUSAL_LM": "CausalLM|LMHeadModel",
    "SEQ_2_SEQ_LM": "ConditionalGeneration|MTModel",
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}


@dataclass(frozen=True)
class Layer:
    """One adapted module: its two factors, by stored name."""

    a: str | None = None
    b: str | None = None


def adapter_config(case: Case) -> dict[str, Any]:
    return case.side_json(ADAPTER_CONFIG) or {}


def mistyped_fields(config: dict[str, Any]) -> list[str]:
    """Those of LoRA's usual fields that hold something PEFT would not have written."""

    def fits(value: Any, kinds: tuple[type, ...]) -> bool:
        words = not isinstance(value, list) or all(isinstance(item, str) for item in value)
        return isinstance(value, kinds) and words

    return [f for f, kinds in _FIELD_TYPES.items() if f in config and not fits(config[f], kinds)]


def layers_of(tensors: dict[str, Tensor]) -> dict[str, Layer]:
    """By the module's name in the base model."""
    factors: dict[str, dict[str, str]] = {}
    for name in tensors:
        match = LORA.fullmatch(name)
        if match and match["piece"][-2] == "_" and match["rest"] in ("", ".weight"):
            module = match["module"].removeprefix(PREFIX)
            factors.setdefault(module, {})[match["piece"][-1].lower()] = name
    return {module: Layer(**names) for module, names in factors.items()}


def whole_tensors(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Saved embeddings and `modules_to_save`: the base model's name, and the stored one."""
    return {
        name.removeprefix(PREFIX).replace(".base_layer.", "."): name
        for name in tensors
        if not LORA.fullmatch(name) and "trainable_tokens" not in name
    }


def base_of(case: Case) -> Reference:
    if case.reference:
        return case.reference
    config = adapter_config(case)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name:
        if case.checkpoint.config:
            return Reference("its config.json", case.checkpoint.config, None)
        raise Unavailable("the adapter names no base model; give one with --against")
    if "://" in name:
        raise Unavailable(f"its base is at a URL, {name}; give it with --against to have it read")
    try:
        return open_reference(
            locate(name, revision if isinstance(revision, str) else None, bare_ids=True)
        )
    except Unreachable:
        raise
    except CkptdiffError as error:
        raise Unavailable(f"its base model is out of reach ({error}); use --against") from error


def base_model(case: Case, base: Reference) -> ExpectedModel:
    """The base under the class that has most of the adapter's modules, by preference its task's."""
    model = ExpectedModel(base.config, case.options.model_class, case.options.cache)
    if case.options.model_class:
        return model
    wanted = {f"{m}.weight" for m in layers_of(case.draft.tensors)} | set(
        whole_tensors(case.draft.tensors)
    )

    def absent(blueprint: Blueprint) -> int:
        return len(wanted - blueprint.shapes.keys())

    task = _TASK_CLASSES.get(str(adapter_config(case).get("task_type")))
    names = model.classes() if task or absent(model.blueprint) else []
    for_task = [name for name in names if task and re.search(task, name)]
    candidates = [ExpectedModel(base.config, name, model.cache) for name in for_task]
    candidates += [model, *(ExpectedModel(base.config, name, model.cache) for name in names)]
    best = candidates[0]
    for candidate in candidates:
        if not absent(best.blueprint):
            break
        try:
            best = min(best, candidate, key=lambda each: absent(each.blueprint))
        except Unavailable:
            continue
    return best
