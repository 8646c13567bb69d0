"""A model: its tensors, settings, tokenizer, further modules, and the parents that it claims."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptdiff.backends import Environment, TransformersBackend, Unavailable
from ckptdiff.backends.readings import TokenizerReading
from ckptdiff.backends.small_files import SmallFiles
from ckptdiff.backends.transformers import VOLATILE
from ckptdiff.convert import QUANTIZED, Conversion, Converter
from ckptdiff.core.checkpoint import Config, Part, Translation
from ckptdiff.core.config_edits import edited, without
from ckptdiff.core.files import Folder
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.releases import edits_for_v4
from ckptdiff.core.tensors import Tensor
from ckptdiff.loaders.harmless import harmless_copies, has_tokenizer
from ckptdiff.loaders.members import PIPELINE_INDEX, members_of
from ckptdiff.loaders.shards import INDEX
from ckptdiff.loaders.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_CONFIG,
    Changes,
    json_object,
    read_json,
    with_changes,
)
from ckptdiff.loaders.tokenizer import Vocabulary, read_vocabulary
from ckptdiff.loaders.weight_sets import read_weight_set, weight_sets
from ckptdiff.storage.memory import MemoryFolder

_NOT_CONVERTED = Conversion({}, {})
_CARD_BYTES = 1 << 14


@dataclass(frozen=True)
class AppliedAdapter:
    """An adapter that PEFT puts on the model when it is run."""

    settings: Config
    tensors: dict[str, Tensor]
    replaces: Collection[str]  # the model's tensors of which it has its own
    rows: int | None  # if the vocabulary was resized for it


@dataclass(frozen=True, eq=False)
class Model:
    """Nothing is read, and no library is asked, before it is needed.

    What a library answers raises Refused if it refuses the files, and Unavailable if it cannot be
    asked.
    """

    name: str
    environment: Environment
    config: Config = field(default_factory=dict)  # empty if it has none
    folder: Folder = field(default_factory=MemoryFolder)  # empty if it has no small files
    given: dict[str, Tensor] | None = None  # in place of the weight files in that folder
    converter: Converter = QUANTIZED
    conversion: Conversion = _NOT_CONVERTED  # what `standard` found out
    class_name: str | None = None  # if not the config's
    base: Model | None = None  # for an adapter that is merged into its base
    adapter_settings: Config | None = None  # for an adapter by itself
    applied: AppliedAdapter | None = None
    is_model_folder: bool = False  # saved for from_pretrained, so that it should have a config
    has_files: bool = False  # a config on disk, so that a small file that it lacks is lost
    live: bool = False  # an object in the caller's memory, which no command can name
    renders: bool = False  # whether the chat template may be run
    lenders: tuple[Folder, ...] = ()  # a run takes their tokenizer or processor, if it has none
    notices: Collection[str] = ()
    translation: Translation | None = None  # if it was stored in another trainer's layout

    @property
    def tensors(self) -> dict[str, Tensor]:
        if self.given is not None:
            return self.given
        if (weights := self.weights(values=False)) is None:
            raise Unavailable(f"{self.name} has no sound weights")
        return weights.tensors

    def weights(self, values: bool) -> Part | None:
        """Those in its folder. None unless they are sound and, if `values`, need no download."""
        if not (sets := weight_sets(self.folder, None)):
            return None
        stem, _, ending = sets[0].removesuffix(INDEX).rpartition(".")
        own = (s for n, s in self.folder.files.items() if n.startswith(stem) and n.endswith(ending))
        if values and not all(source.at_hand for source in own):
            return None
        return None if self._weights.damage else self._weights

    @cached_property
    def _weights(self) -> Part:
        return read_weight_set(self.folder, weight_sets(self.folder, None)[0])

    def fetch(self) -> None:
        """Downloads its folder's weights, if it is on the hub."""
        if self.given is None and (weights := self.weights(values=False)):
            weights.fetch()

    def standard(self, like: Model | None = None) -> Model:
        """With transformers' names and real values. `like` lends the names, where they are lost."""
        if self.conversion is not _NOT_CONVERTED:
            return self
        example = like.standard() if like and self.converter.needs_example else None
        found = self.converter.convert(self.tensors, self.config, example)
        if found.tensors is self.tensors and not self.converter.needs_example:
            return self
        return replace(self, given=found.tensors, config=found.config, conversion=found)

    @property
    def left_out(self) -> dict[str, str]:
        """The tensors that it has no values for, each with the reason."""
        return self.conversion.left_out

    def stored_name(self, name: str) -> str:
        return self.conversion.stored_names.get(name, name)

    @property
    def backend(self) -> TransformersBackend:
        return TransformersBackend(self.config, self.environment, self.class_name)

    @cached_property
    def members(self) -> dict[str, Model]:
        """The further models in its subfolders, such as a sentence model's dense layers."""
        return {
            name: Model(
                f"{self.name}/{name}", self.environment, json_object(each.files.get(CONFIG)), each
            )
            for name, each in members_of(self.folder).items()
        }

    @property
    def adapter_base(self) -> str | None:
        """The path or hub id that an adapter's config gives for its base."""
        name = (self.adapter_settings or {}).get("base_model_name_or_path")
        return name if isinstance(name, str) and name else None

    @property
    def adapter_revision(self) -> str | None:
        revision = (self.adapter_settings or {}).get("revision")
        return revision if isinstance(revision, str) else None

    @property
    def claimed_parents(self) -> list[str]:
        """The models that its files name as its base. They are hints, and often lost in a copy."""
        names = [
            self.adapter_base,
            self.config.get("_name_or_path"),
            (self.json(PIPELINE_INDEX) or {}).get("_name_or_path"),
        ]
        card = self.folder.files.get("README.md")
        if card and "base_model" in (text := card.read(0, _CARD_BYTES).decode(errors="replace")):
            from huggingface_hub import ModelCard  # it takes a while to import

            with suppress(Exception):  # YAML has many ways to fail
                stated = ModelCard(text, ignore_metadata_errors=True).data.get("base_model")
                names += stated if isinstance(stated, list) else [stated]
        return [name for name in names if isinstance(name, str) and name]

    def json(self, name: str) -> Config | None:
        return read_json(self.folder.files.get(name))[0]

    def with_files(self, changes: Changes) -> Model:
        return replace(self, folder=with_changes(self.folder, changes))

    @cached_property
    def for_this_release(self) -> Model:
        """As it was meant, if transformers 5 wrote it and 4.x reads it."""
        if not (self.environment.has_transformers_4 and self.config):
            return self
        return replace(self, config=edited(self.config, edits_for_v4(self.config)))

    @cached_property
    def fields(self) -> Config:
        """The settings that the model's code reads, with their defaults."""
        return self.environment.config_fields(self.portable_config)

    @cached_property
    def generation(self) -> Config:
        return self.environment.generation_fields(
            self.portable_config, self.json(GENERATION_CONFIG)
        )

    @property
    def portable_config(self) -> Config:
        """Without its path, so that the checkpoints of a run share cached answers."""
        if not self.config:
            raise Unavailable(f"{self.name} has no config")
        return without(self.config, VOLATILE)

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """Read from the files directly, with no library."""
        return self.conversion.vocabulary or read_vocabulary(self.folder)

    @cached_property
    def tokenizer(self) -> TokenizerReading:
        return self.tokenizer_files.tokenizer(self._kind, self.renders)

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return self.tokenizer_files.token_ids(self._kind)

    @property
    def tokenizer_files(self) -> SmallFiles:
        if "auto_map" in (self.json(TOKENIZER_CONFIG) or {}):
            raise Unavailable("the tokenizer needs remote code (auto_map)")
        return SmallFiles(self.environment, self.tokenizer_copies)

    @property
    def tokenizer_copies(self) -> dict[str, bytes]:
        return {name: data for name, data in self._copies.items() if name not in PROCESSOR_FILES}

    @property
    def has_processor(self) -> bool:
        return any(name in self.folder.files for name in PROCESSOR_FILES)

    @cached_property
    def processor(self) -> Config:
        return self.processor_files().processor_fields()

    def processor_files(self, with_tokenizer: bool = False) -> SmallFiles:
        if any("auto_map" in (self.json(name) or {}) for name in PROCESSOR_FILES):
            raise Unavailable("the processor needs remote code (auto_map)")
        kind = {CONFIG: json.dumps(self._kind).encode()} if self._kind else {}
        copies = self._copies if with_tokenizer else self.processor_copies
        return SmallFiles(self.environment, copies | kind)

    @property
    def processor_copies(self) -> dict[str, bytes]:
        return {name: data for name, data in self._copies.items() if name in PROCESSOR_FILES}

    @property
    def _kind(self) -> Config:
        """Only these choose the class, so all the checkpoints of a run share an answer."""
        return {f: self.config[f] for f in ("model_type", "tokenizer_class") if self.config.get(f)}

    @cached_property
    def _copies(self) -> dict[str, bytes]:
        return harmless_copies(self.folder)
