"""How an adapter's tensors, its config and its base agree: by PEFT's own load, where it can run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptdiff.adapters.adapter import Adapter, layers_of, modules_of, whole_tensors
from ckptdiff.backends import Blueprint, LoadReport, PeftBackend, TransformersBackend, Unavailable
from ckptdiff.backends.answers import RESERVED_ROWS, headers_of
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import as_ids
from ckptdiff.core.tensors import Tensor
from ckptdiff.loaders.adapters import LORA, in_base
from ckptdiff.model import Model


@dataclass(frozen=True)
class Fit:
    load: LoadReport  # onto the base as `sizes` leave it
    unasked: str | None = None  # why PEFT was not asked; `load` then holds what is certain
    base: Model | None = None
    blueprint: Blueprint | None = None
    judged_by: str = ""
    # The vocabulary or the labels that the base had in training, and the tensors that show it.
    sizes: dict[str, int] = field(default_factory=dict)
    resized: dict[str, list[str]] = field(default_factory=dict)
    # The base's faults. Whatever else `load` reports lies between the config and the tensors.
    homeless: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)

    @property
    def wrong_base(self) -> bool:
        return bool(self.homeless or self.misshapen)

    @property
    def contradicted(self) -> bool:
        load = self.load
        return not self.wrong_base and bool(load.refusal or load.unexpected or load.mismatched)


def fit_of(adapter: Adapter, config: Config, tensors: dict[str, Tensor] | None = None) -> Fit:
    """Of the adapter with this config, and by default with its own tensors."""
    tensors = tensors or adapter.model.tensors
    try:
        base, model = adapter.base, adapter.backend(tensors)
        fit = Fit(LoadReport(), base=base, blueprint=model.blueprint)
    except Unavailable as reason:
        return Fit(_certain(config, tensors, None), str(reason))
    try:
        if model.environment.version("peft") is None:
            raise Unavailable("the package peft is not installed")
        if "peft_type" not in config:
            raise Unavailable("it has no adapter_config.json")
        fit = _with_sizes(adapter, fit, model, config, tensors)
    except Unavailable as reason:
        fit = _with_sizes(adapter, replace(fit, unasked=str(reason)), model, config, tensors)
    load, modules = fit.load, modules_of(tensors, model.blueprint)
    suspects = tensors if load.refusal else load.unexpected
    return replace(
        fit,
        judged_by=model.library
        + ("" if fit.unasked else f" and {PeftBackend(model, config).library}"),
        homeless=[name for name in suspects if modules.get(name, "") is None],
        misshapen=[
            name
            for name, shapes in load.mismatched.items()
            if _set_by_base(name, shapes, model.blueprint, modules.get(name))
        ],
    )


def _with_sizes(
    adapter: Adapter,
    fit: Fit,
    model: TransformersBackend,
    config: Config,
    tensors: dict[str, Tensor],
) -> Fit:
    """A script may resize the base before it adapts it, and the adapter does not record that."""
    headers = headers_of(tensors)

    def load_with(sizes: dict[str, int]) -> LoadReport:
        sized = model.with_edits(sizes) if sizes else model
        if fit.unasked:
            return _certain(config, tensors, sized.blueprint)
        return PeftBackend(sized, config).load(headers)

    fields = model.blueprint.vocabulary_fields
    sizes, resized = {}, {}
    if fields and (last := _last_trained_token(config)) >= max(fields.values()):
        name = max(fields, key=lambda name: (fields[name], "text" in name))
        vocabulary = adapter.model.vocabulary
        sizes[name] = max(last + 1, vocabulary.size if vocabulary else 0)
        resized[name] = [name for name in tensors if "trainable_tokens" in name]
    load = load_with(sizes)
    for name, size in (fields | {"num_labels": model.blueprint.fields.get("num_labels")}).items():
        slack = 0 if name == "num_labels" else RESERVED_ROWS
        for tried in _other_sizes(load, sizes.get(name, size), slack):
            with suppress(Unavailable):
                then = load_with(sizes | {name: tried})
                if not then.refusal and then.mismatched.keys() < load.mismatched.keys():
                    resized[name] = [n for n in load.mismatched if n not in then.mismatched]
                    sizes[name], load = tried, then
                    break
    return replace(fit, load=load, sizes=sizes, resized=resized)


def _last_trained_token(config: Config) -> int:
    indices = config.get("trainable_token_indices") or config.get("token_indices")
    lists = indices.values() if isinstance(indices, dict) else [indices]
    return max((index for each in lists for index in as_ids(each)), default=-1)


def _other_sizes(load: LoadReport, size: object, slack: int) -> list[int]:
    """The values of a field that could explain a tensor which differs along one axis."""
    sizes = []
    for found, expected in load.mismatched.values():
        axes = [(f, e) for f, e in zip(found, expected, strict=False) if f != e]
        if type(size) is int and len(axes) == 1 and 0 <= axes[0][1] - size <= slack:
            sizes.append(size + axes[0][0] - axes[0][1])
    return [size for size in dict.fromkeys(sizes) if size > 0][:3]


def _set_by_base(
    name: str, shapes: list[list[int]], blueprint: Blueprint, module: str | None
) -> bool:
    """Whether the size that differs is one that the base decides, and not the adapter's config."""
    found, expected = shapes
    axes = [axis for axis, (f, e) in enumerate(zip(found, expected, strict=False)) if f != e]
    if in_base(name) in blueprint.shapes:
        return True
    weight = blueprint.shapes.get(f"{module}.weight", [])
    match = LORA.fullmatch(name)
    rank_axis = {"A": 0, "B": 1}.get(match["piece"][-1]) if match else None
    return any(axis != rank_axis and expected[axis] in weight for axis in axes)


def _certain(config: Config, tensors: dict[str, Tensor], blueprint: Blueprint | None) -> LoadReport:
    """What holds in every release of PEFT, for plain LoRA on plain layers."""
    load = LoadReport()
    known = blueprint.shapes if blueprint else {}
    for name, stored in whole_tensors(tensors).items():
        if name in known and (found := list(tensors[stored].shape)) != known[name]:
            load.mismatched[stored] = [found, known[name]]
    unusual = ("target_parameters", "use_bdlora", "ensure_weight_tying")
    if config.get("peft_type", "LORA") != "LORA" or any(map(config.get, unusual)):
        return load
    rank = None if config.get("rank_pattern") else config.get("r")
    for module, layer in layers_of(tensors).items():
        if not (layer.a and layer.b):
            stored = layer.a or layer.b or ""
            swap = ("_A", "_B") if layer.a else ("_B", "_A")
            load.missing.append(swap[1].join(stored.rsplit(swap[0], 1)))
            continue
        a, b = list(tensors[layer.a].shape), list(tensors[layer.b].shape)
        if ".experts" in module or len(a) != 2 or len(b) != 2:
            continue
        weight = known.get(f"{module}.weight", [])
        # Embeddings and GPT-2's Conv1D keep their inputs first.
        if len(weight) == 2 and [b[0], a[1]] not in (weight, weight[::-1]):
            outputs, inputs = weight[::-1] if "lora_embedding" in layer.a else weight
            for name, found, fitting in (layer.a, a, [a[0], inputs]), (layer.b, b, [outputs, b[1]]):
                load.mismatched.update({name: [found, fitting]} if found != fitting else {})
        elif type(rank) is int and a[0] == b[1] != rank:
            load.mismatched[layer.a] = [a, [rank, a[1]]]
        if _is_not_targeted(module, config.get("target_modules")):
            load.unexpected.extend((layer.a, layer.b))
    if "peft_type" in config and not config.get("use_dora"):
        load.unexpected.extend(name for name in tensors if ".lora_magnitude_vector" in name)
    return load


def _is_not_targeted(module: str, targets: object) -> bool:
    if isinstance(targets, list):
        return not any(module == target or module.endswith(f".{target}") for target in targets)
    # A string is a pattern for the whole name. Only a bare word is judged: none is run here.
    return isinstance(targets, str) and targets.isidentifier() and module != targets
