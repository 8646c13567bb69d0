"""An adapter and its base as one model: merged, or with PEFT applying it when it is run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ckptdiff.adapters.adapter import Adapter, whole_tensors
from ckptdiff.adapters.fit import Fit, fit_of
from ckptdiff.adapters.training import as_trained
from ckptdiff.backends import PeftBackend, TransformersBackend, Unavailable
from ckptdiff.comparison import Comparison
from ckptdiff.convert.lora import Lora, Merge
from ckptdiff.core.config_edits import Edits
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import brief
from ckptdiff.lineage.finder import on_this_machine
from ckptdiff.loaders.harmless import has_tokenizer
from ckptdiff.loaders.members import companions
from ckptdiff.loaders.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    TOKENIZER_FILE,
    json_bytes,
    json_object,
    model_files,
    with_changes,
)
from ckptdiff.model import AppliedAdapter, Model, open_reference
from ckptdiff.stats import Workers
from ckptdiff.storage.memory import MemoryFile

_SAMPLED_TENSORS = 4
_PROCESSOR_CONFIG = "processor_config.json"
# transformers 5 keeps each part's settings in a section of that file, and prefers it to these.
_PROCESSOR_SECTIONS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}


def applied(adapter: Adapter) -> Model:
    """To be run. It works for every kind of adapter that PEFT has."""
    base, fit, tensors = adapter.base, _fitting(adapter), adapter.model.tensors
    backend = adapter.backend().with_edits(
        {f: n for f, n in fit.sizes.items() if f == "num_labels"}
    )
    rows = next((size for field, size in fit.sizes.items() if field != "num_labels"), None)
    base.fetch()
    return replace(
        base,
        name=adapter.model.name,
        config=backend.config,
        given=base.tensors,
        class_name=backend.class_name,
        applied=AppliedAdapter(adapter.settings, tensors, whole_tensors(tensors), rows),
        folder=adapter.model.folder,
        lenders=(base.folder,),
    )


def merged_weights(adapter: Adapter) -> Model:
    """The tensors alone, which takes no reading of tokenizers."""
    merge, base = _merge(adapter, lambda backend: backend), adapter.base
    return Model(
        adapter.model.name, base.environment, merge.config, given=merge.tensors, conversion=merge
    )


def _merge(
    adapter: Adapter, changed: Callable[[TransformersBackend], TransformersBackend]
) -> Merge:
    base, settings = adapter.base, adapter.settings
    if settings.get("peft_type", "LORA") not in ("LORA", "TRAINABLE_TOKENS"):
        raise Unavailable(f"it is {settings['peft_type']}, and ckptdiff merges only LoRA")
    if settings.get("layer_replication"):
        raise Unavailable("it repeats layers of its base")
    fit = _fitting(adapter)
    base.fetch()
    plain = base.standard()
    if lost := plain.left_out:
        raise Unavailable(f"{base.name} has {brief(lost)}: {lost[min(lost)]}")
    backend = changed(replace(adapter.backend(), config=plain.config).with_edits(fit.sizes))
    return Lora(PeftBackend(backend, settings)).convert(adapter.model.tensors, {}, plain)


def merged(adapter: Adapter, edits: Edits | None = None) -> Model:
    """With tensors that are computed when they are read, and the small files of both."""
    merge = _merge(adapter, lambda backend: as_trained(adapter, backend).with_edits(edits or {}))
    base, plain = adapter.base, adapter.base.standard()
    merge = replace(
        merge, adapter=adapter.model.name, named_base=_unlike(adapter, plain, merge.targets)
    )
    files = small_files([*adapter.folders, base.folder])
    stale = [name for name in model_files(base.folder) if name not in (*files, CONFIG)]
    return Model(
        f"{base.name} plus the adapter",
        base.environment,
        merge.config,
        with_changes(base.folder, {**dict.fromkeys(stale), **files}),
        merge.tensors,
        conversion=merge,
        base=base,
        has_files=base.has_files,
        live=adapter.model.live,
        notices=adapter.model.notices,
    )


def _fitting(adapter: Adapter) -> Fit:
    fit = fit_of(adapter, adapter.settings)
    if fit.unasked or not fit.load.fits:
        why = f"it does not fit {adapter.base.name}; ckptdiff verify says why"
        raise Unavailable(fit.unasked or why)
    return fit


def _unlike(adapter: Adapter, given: Model, targets: list[str]) -> str | None:
    """The base that the adapter names, if that is on this machine and is not the given one."""
    name = adapter.model.adapter_base
    if adapter.given_base is None or name is None or name == given.name:
        return None
    with suppress(CkptdiffError):
        folder = on_this_machine(name)
        named = folder and open_reference(folder.path, given.environment)
        if named and named.weights(values=True):
            comparison = Comparison(given, named, Workers())
            sample = [each for each in targets if each in comparison.weights.pairs]
            gaps = comparison.gaps(sample[:_SAMPLED_TENSORS])
            return None if all(gap.explained for gap in gaps.values()) else name
    return None


def small_files(folders: list[Folder]) -> dict[str, Source]:
    """By their paths: each folder's over those of the next, but never two tokenizers mixed."""
    files: dict[str, Source] = {}
    for folder in reversed(folders):
        own = {n: s for n, s in model_files(folder).items() if n not in (CONFIG, ADAPTER_CONFIG)}
        stale = [name for name in files if has_tokenizer(folder) and TOKENIZER_FILE.match(name)]
        if any("processor" in name for name in own):
            stale.append("chat_template.json")
            files |= _processor_without(files.get(_PROCESSOR_CONFIG), own)
        files = {name: source for name, source in files.items() if name not in stale} | own
    return files | next(filter(None, map(companions, folders)), {})


def _processor_without(of_base: Source | None, own: dict[str, Source]) -> dict[str, Source]:
    """The base's processor_config.json, less the sections that would hide the adapter's files."""
    hiding = {name for file in own for name in _PROCESSOR_SECTIONS.get(file, ())}
    settings = json_object(of_base)
    if hiding.isdisjoint(settings):
        return {}
    kept = {name: value for name, value in settings.items() if name not in hiding}
    return {_PROCESSOR_CONFIG: MemoryFile(_PROCESSOR_CONFIG, json_bytes(kept))}
