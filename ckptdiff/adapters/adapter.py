"""A PEFT adapter, and the base model that it is for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ckptdiff.backends import Blueprint, TransformersBackend, Unavailable
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError, Unreachable
from ckptdiff.core.files import Folder
from ckptdiff.core.names import listing, parent
from ckptdiff.core.tensors import Tensor
from ckptdiff.lineage.finder import base_from_elsewhere
from ckptdiff.loaders.adapters import LORA, PREFIX, in_base
from ckptdiff.loaders.harmless import has_tokenizer
from ckptdiff.loaders.runs import is_numbered
from ckptdiff.model import Model, open_reference
from ckptdiff.storage import watching_cache
from ckptdiff.storage.locate import locate

_MODEL_CARD = "README.md"
_CARD_HEADER_BYTES = 1 << 14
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


@dataclass(frozen=True, eq=False)
class Adapter:
    """What needs the base raises Unavailable, with the reason, if that is out of reach."""

    model: Model  # the adapter by itself
    place: Folder  # where it lies
    given_base: Model | None = None  # in place of the one that it names
    # By name and revision, so that a hub is asked once. A string says why there is none.
    bases: dict[tuple[str, str | None], Model | str] = field(default_factory=dict)

    @property
    def settings(self) -> Config:
        return self.model.adapter_settings or {}

    @property
    def folders(self) -> list[Folder]:
        """Those that hold its small files, the closest first.

        PEFT saves an adapter with a name in a subfolder. The tokenizer is then one level up, beside
        the model card, which PEFT writes only there.
        """
        own, above = self.model.folder, self.place.parent
        if has_tokenizer(own) or _MODEL_CARD in self.place.files or is_numbered(self.place):
            return [own]
        card = above.files.get(_MODEL_CARD) if above else None
        of_peft = card and b"library_name: peft" in card.read(0, _CARD_HEADER_BYTES)
        return [own, above] if above and of_peft else [own]

    @property
    def base(self) -> Model:
        if self.given_base:
            return self.given_base
        if (name := self.model.adapter_base) is None:
            if self.model.config:
                return Model("its config.json", self.model.environment, self.model.config)
            raise Unavailable(
                "adapter_config.json names no base model; verify takes one with --against"
            )
        if "://" in name:
            raise Unavailable(
                f"its base is at a URL, {name}; give it with --against to have it read"
            )
        key = name, self.model.adapter_revision
        if key not in self.bases:
            self.bases[key] = self._opened(*key)
        if isinstance(base := self.bases[key], str):
            raise Unavailable(base)
        return base

    def _opened(self, name: str, revision: str | None) -> Model | str:
        with watching_cache() as cache:
            try:
                return open_reference(locate(name, revision, bare_ids=True), self.model.environment)
            except Unreachable:
                raise
            except CkptdiffError as error:
                why = f"the hub cache lacks {listing(cache.doubts)}" if cache.doubts else error
                hint = base_from_elsewhere(name, self.place)
                step = f"if that is {hint}, give it with --against" if hint else "use --against"
                return f"its base model cannot be read ({why}); {step}"

    def backend(self, names: Collection[str] = ()) -> TransformersBackend:
        """The base, as the class with most of the adapter's modules; its task's if it can."""
        config, environment = self.base.config, self.model.environment
        usual = TransformersBackend(config, environment, self.model.class_name)
        if self.model.class_name:
            return usual

        def absent(blueprint: Blueprint) -> int:
            return list(modules_of(names or self.model.tensors, blueprint).values()).count(None)

        task = _TASK_CLASSES.get(str(self.settings.get("task_type")))
        mapping = self.settings.get("auto_mapping")
        # Only ever compared with the names of transformers' own classes.
        recorded = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        other = recorded not in (None, usual.blueprint.class_name)
        classes = usual.classes() if task or other or absent(usual.blueprint) else []
        meant = [name for name in classes if name == recorded or (task and re.search(task, name))]
        candidates = [TransformersBackend(config, environment, name) for name in meant]
        candidates += [usual, *(TransformersBackend(config, environment, name) for name in classes)]
        best = candidates[0]
        for candidate in candidates:
            if not absent(best.blueprint):
                break
            try:
                best = min(best, candidate, key=lambda each: absent(each.blueprint))
            except Unavailable:
                continue
        return best


def mistyped_fields(config: Config) -> list[str]:
    """Those of LoRA's usual fields that hold something PEFT would not have written."""

    def fits(value: object, kinds: tuple[type, ...]) -> bool:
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
        in_base(name): name
        for name in tensors
        if not re.search(r"\.(lora_|trainable_tokens_|modules_to_save\.)", name)
    }


def modules_of(names: Iterable[str], blueprint: Blueprint) -> dict[str, str | None]:
    """The base's module that each stored tensor belongs to; None if the base has no such module."""
    known = set(map(parent, blueprint.shapes))

    def module(name: str) -> str | None:
        while (name := parent(name)) and name not in known:
            pass
        return name or None

    return {name: module(name.removeprefix(PREFIX)) for name in names if name.startswith(PREFIX)}
