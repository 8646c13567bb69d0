"""Runs PEFT's own from_pretrained on the meta device, and watches what becomes of each tensor."""

from __future__ import annotations

import dataclasses
import json
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from ckptdiff.backends.answers import Change, LoadReport, Unavailable
from ckptdiff.backends.worker.adapter_changes import changes_in
from ckptdiff.backends.worker.adapter_settings import bounded_patterns, sanitized
from ckptdiff.backends.worker.build import build, module_limit, skip_initialisation
from ckptdiff.backends.worker.hooks import hooked, replaced
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import one_line

# How PEFT turns down a config. Any other error may come from the lack of values.
_REFUSALS = (ValueError, TypeError, KeyError, IndexError, AttributeError, re.error)
_OF_META = re.compile(r"\bmeta\b|\bdevice\b", re.IGNORECASE)


def predict(
    config: Config,
    class_name: str | None,
    settings: Config,
    shapes: dict[str, list[int]],
) -> LoadReport:
    return _loaded(config, class_name, settings, _Watch(shapes))


def changes(
    config: Config,
    class_name: str | None,
    settings: Config,
    shapes: dict[str, list[int]],
) -> list[Change]:
    """What the loaded adapter does to each of the base's tensors, in the order of doing."""
    start = sanitized(settings).get("init_lora_weights")
    if start != settings.get("init_lora_weights") and settings["init_lora_weights"] not in (
        "eva",
        "orthogonal",
    ):
        raise Unavailable(f"{settings['init_lora_weights']} changes the base model as it loads")
    watch = _Watch(shapes)
    if refusal := _loaded(config, class_name, settings, watch).refusal:
        raise Unavailable(f"PEFT refuses it: {refusal}")
    return changes_in(watch.model.get_base_model(), watch.landed)


def fields(settings: Config) -> Config:
    """An adapter config with its defaults."""
    try:
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]]
        known = {field.name for field in dataclasses.fields(kind)}
        built = kind(**{name: v for name, v in sanitized(settings).items() if name in known})
    except _REFUSALS as error:
        raise Unavailable(f"PEFT refuses it: {one_line(error)}") from error
    return dict(json.loads(json.dumps(built.to_dict(), default=sorted)))


def _loaded(config: Config, class_name: str | None, settings: Config, watch: _Watch) -> LoadReport:
    if settings.get("peft_type") not in list(peft.PEFT_TYPE_TO_CONFIG_MAPPING):
        kind = settings.get("peft_type")
        raise Unavailable(f"peft {peft.__version__} does not know the peft_type {kind}")
    settings = sanitized(settings)
    base, _ = build(config, class_name)
    try:
        with ExitStack() as stack:
            # PEFT looks for both files; the tensors are handed to it in place of the empty one's.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "adapter_config.json").write_text(json.dumps(settings))
            (folder / "adapter_model.safetensors").touch()
            for condition in (
                _hooked(peft.utils.save_and_load, "safe_load_file", watch.read),
                _hooked(peft.peft_model, "set_peft_model_state_dict", watch.set_state),
                _hooked(peft.tuners.boft.layer, "get_fbd_cuda", lambda _: None),  # it compiles
                _hooked(peft.tuners.boft.layer.BOFTLayer, "perm2mat", _permutation_matrix),
                torch.device("meta"),
                skip_initialisation(),
                bounded_patterns(),
                module_limit(),
            ):
                stack.enter_context(condition)
            peft.PeftModel.from_pretrained(base, str(folder), torch_device="meta")
    except Unavailable:
        raise
    except Exception as error:
        if isinstance(error, NotImplementedError) or _OF_META.search(str(error)):
            raise Unavailable("PEFT needs real values to set up this kind of adapter") from error
        if not isinstance(error, _REFUSALS) or watch.answer:
            raise Unavailable(f"PEFT failed on the meta device: {one_line(error)}") from error
        return LoadReport(refusal=f"{type(error).__name__}: {one_line(error)}")
    if not watch.answer:
        raise _changed("load_state_dict")
    if settings.get("monteclora_config"):  # PEFT builds its samplers only off the meta device
        dropped = watch.answer.unexpected
        dropped[:] = [name for name in dropped if "monteclora_sampler" not in name]
    return watch.answer


def _permutation_matrix(_original: Any, _layer: Any, order: Any) -> Any:
    return torch.empty(len(order), len(order))


def _hooked(owner: object, name: str, hook: Callable[..., Any]) -> Any:
    if not hasattr(owner, name):
        raise _changed(name)
    return hooked(owner, name, hook)


def _changed(name: str) -> Unavailable:
    return Unavailable(f"peft {peft.__version__} does not use {name} as ckptdiff expects")


class _Watch:
    """PEFT renames tensors several times on their way, so they are followed by identity."""

    def __init__(self, shapes: dict[str, list[int]]) -> None:
        self.stored = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        self.answer: LoadReport | None = None
        self.model: Any = None
        self.landed: dict[int, set[str]] = {}  # the stored names, by the id of their parameter
        self._stand_ins: dict[str, Any] = {}

    def read(self, *_: object, **__: object) -> dict[str, Any]:
        return dict(self.stored)

    def set_state(
        self,
        original: Callable[..., Any],
        model: transformers.PreTrainedModel,
        state: dict[str, Any],
        **options: object,
    ) -> Any:
        load = model.load_state_dict
        with replaced(model, "load_state_dict", lambda got, **_: self._load(model, load, got)):
            try:
                return original(model, state, **options)
            except KeyError as error:
                # It stops at the first saved module that is absent; the rest is worth knowing too.
                saved = _saved(model, model.state_dict(), embeddings=False)
                if error.args[0] not in saved:
                    raise
                self._stand_ins = {n: t for n, t in saved.items() if n not in state}
                return original(model, state | self._stand_ins, **options)

    def _load(
        self, model: transformers.PreTrainedModel, load: Callable[..., Any], state: dict[str, Any]
    ) -> Any:
        names = {id(tensor): name for name, tensor in self.stored.items()}
        stand_ins = set(map(id, self._stand_ins.values()))
        state = {key: tensor for key, tensor in state.items() if id(tensor) not in stand_ins}
        stored_as = {key: names.get(id(tensor), key) for key, tensor in state.items()}
        misfits = {}
        try:
            result = load(state, strict=False)
        except RuntimeError:
            own = model.state_dict()
            misfits = {k: own[k] for k, t in state.items() if k in own and own[k].shape != t.shape}
            result = load({k: t for k, t in state.items() if k not in misfits}, strict=False)
        own = model.state_dict(keep_vars=True)
        self.model, self.landed = model, {}
        landed = self.landed
        for key in state.keys() & own.keys():
            landed.setdefault(id(own[key]), set()).add(stored_as[key])
        unfilled = {id(own[key]) for key in result.missing_keys if key in own} - landed.keys()
        saved = _saved(model, own, embeddings=False)
        # What PEFT itself would write is no loss, though it reads only some of it back.
        written = saved.keys() | _saved(model, own, embeddings=True).keys()
        self.answer = LoadReport(
            unexpected=sorted({stored_as.get(k, k) for k in result.unexpected_keys} - written),
            missing=[
                name
                for name, tensor in saved.items()
                if id(tensor) in unfilled and name not in self.stored
            ],
            mismatched={
                stored_as[key]: [list(state[key].shape), list(tensor.shape)]
                for key, tensor in misfits.items()
            },
            shared=sorted(sorted(group) for group in landed.values() if len(group) > 1),
            stops=bool(self._stand_ins or misfits),
        )
        return result


def _saved(
    model: transformers.PreTrainedModel, state: dict[str, Any], embeddings: bool
) -> dict[str, Any]:
    try:
        return dict(peft.get_peft_model_state_dict(model, state, save_embedding_layers=embeddings))
    except NotImplementedError:  # a model without an embedding
        if embeddings:
            return {}
        raise
