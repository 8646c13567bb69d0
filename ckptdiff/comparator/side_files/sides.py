"""Which settings two sides of compare can be held against each other in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckptdiff.comparator.pairing import Side
from ckptdiff.comparator.side_files import differences
from ckptdiff.comparator.side_files.differences import Found
from ckptdiff.comparator.side_files.reading import Reading
from ckptdiff.core.checkpoint import Checkpoint, is_optimizer
from ckptdiff.core.findings import Skipped
from ckptdiff.core.results import SettingDiff
from ckptdiff.judges import Environment
from ckptdiff.loaders.adapters import is_adapter
from ckptdiff.loaders.members import MODULES
from ckptdiff.loaders.reference import Reference
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, json_object
from ckptdiff.storage.memory import MemoryFolder
from ckptdiff.weights import gguf_settings

_MOST_TOKENS = 20


def settings_apart(
    chosen: Sequence[tuple[Checkpoint | Reference, str | None]],
    sides: tuple[Side, Side],
    environment: Environment,
    renders: bool,
) -> Found:
    """Each side is a checkpoint and its part, or a config. `sides` has an adapter on its base."""
    (first, _), (second, _) = chosen
    assert isinstance(first, Checkpoint)
    if isinstance(second, Reference):
        if first.config:
            own = Reading(first.location, first.folder, first.config, environment)
            other = Reading(second.name, MemoryFolder(), second.config, environment)
            yield from differences.of_configs(own, other)
        return
    both = [(first, chosen[0][1] or first.parts[0]), (second, chosen[1][1] or second.parts[0])]
    if any(is_optimizer(part) for _, part in both):
        return
    if first.format.converted or second.format.converted:
        yield from _of_ggufs(first, second, sides)
        return
    adapters = [is_adapter(*each) for each in both]
    a, b = (
        Reading(one.location, one.folder, side.config if ada else one.config, environment, renders)
        for (one, _), side, ada in zip(both, sides, adapters, strict=True)
    )
    if damage := [each for one, r in ((first, a), (second, b)) for each in _damage(one, r)]:
        yield from damage
        return
    if all(adapters):
        yield from differences.of_adapters(a, b, [_adapter_config(*each) for each in both])
    elif not (a.config and b.config):
        bare, lacking = ("B", b) if a.config else ("A", a)
        if (a.config or b.config) and all(
            one.keeps_layout and not one.format.resumed_by and not any(adapters)
            for one in (first, second)
        ):
            x, y = ("present" if each.config else None for each in (a, b))
            yield SettingDiff(CONFIG, "config", x, y, f"{bare} has no config to load")
        elif a.config or b.config:
            yield Skipped("settings", f"{lacking.name} has no config")
        if not (first.owns_folder and second.owns_folder and a.has_tokenizer and b.has_tokenizer):
            return
    else:
        yield from differences.of_configs(a, b)
        yield from () if any(adapters) else differences.of_generation(a, b)
    if first.format.in_memory or second.format.in_memory:
        return
    of_sentences = first.owns_folder and second.owns_folder and not any(adapters)
    yield from differences.of_sentence_models(a, b) if of_sentences else ()
    # An adapter with none of its own uses its base's.
    if not any(adapters) or (a.has_tokenizer and b.has_tokenizer):
        # sentence-transformers has kept its length in either of two files.
        said = "model_max_length" if all(MODULES in r.folder.files for r in (a, b)) else None
        found = differences.of_tokenizers(a, b)
        yield from (each for each in found if getattr(each, "field", "") != said)
    elif a.has_tokenizer or b.has_tokenizer:
        yield Skipped("the tokenizers", f"{(b if a.has_tokenizer else a).name} has none")
    if not any(adapters) or (a.has_processor and b.has_processor):
        yield from differences.of_processors(a, b)


def _damage(checkpoint: Checkpoint, reading: Reading) -> Found:
    if checkpoint.owns_folder or checkpoint.config:
        yield from differences.damage_to(reading)


def _adapter_config(checkpoint: Checkpoint, part: str) -> dict[str, Any]:
    files = checkpoint.part(part).files
    subfolder = files[0].subfolder if files and checkpoint.owns_folder else ""
    return json_object(checkpoint.folder.find(subfolder + ADAPTER_CONFIG))


def _of_ggufs(first: Checkpoint, second: Checkpoint, sides: tuple[Side, Side]) -> Found:
    a, b = first.gguf_metadata, second.gguf_metadata
    computes, reads = "the model computes something else", "text is read or laid out otherwise"
    if a is not None and b is not None:
        for each in gguf_settings.between(a, b):
            yield SettingDiff("GGUF", each.key, each.value, each.wanted, computes)
        for key in {**a, **b}:
            if key.startswith("tokenizer.") and a.get(key) != b.get(key):
                yield SettingDiff("GGUF", key, *_where_apart(a.get(key), b.get(key)), reads)
        return
    gguf, other = (first, second) if b is None else (second, first)
    if config := other.config or sides[other is second].config:
        for each in gguf_settings.differing(a or b or {}, gguf.part().tensors, config):
            x, y = (each.value, each.wanted) if b is None else (each.wanted, each.value)
            yield SettingDiff("config.json", each.field, x, y, computes)
    yield Skipped("the tokens and the chat template", "verify --source compares a GGUF's")


def _where_apart(a: Any, b: Any) -> tuple[Any, Any]:
    """Of two long lists, the first entries that differ, by their places."""
    if not (isinstance(a, list) and isinstance(b, list)):
        return a[:_MOST_TOKENS] if isinstance(a, list) else a, (
            b[:_MOST_TOKENS] if isinstance(b, list) else b
        )
    places = [n for n in range(max(len(a), len(b))) if a[n : n + 1] != b[n : n + 1]][:_MOST_TOKENS]
    return {n: a[n] for n in places if n < len(a)}, {n: b[n] for n in places if n < len(b)}
