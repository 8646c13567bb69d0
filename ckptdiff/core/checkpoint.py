"""A checkpoint as every command sees it, whatever wrote it. Nothing here has read a value."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from ckptdiff.core.errors import CkptdiffError, DamagedFile, DamageForm, DamageKind
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.formats import Format
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.tensors import Tensor

Config = dict[str, Any]  # an object from a model's files, whose values may be of any type
MAX_RANKS = 1 << 16  # a file's name or content can claim any number


@dataclass(frozen=True)
class Damage:
    """A file that cannot be read in full. `lost` names the tensors known to be affected."""

    kind: DamageKind
    file: str
    message: str
    lost: tuple[str, ...] = ()
    form: DamageForm | None = None

    @staticmethod
    def of(error: DamagedFile) -> Damage:
        return Damage("unreadable", error.file, str(error), form=error.form)


@dataclass
class WeightFile:
    """One parsed container. `root` is a dict of tensors, or whatever else was pickled."""

    source: Source
    container: str  # such as "safetensors" or "torch"; else "unknown"
    root: Any = None
    metadata: Config | None = None
    damage: Damage | None = None
    # False if some object in it is shown only as its pieces, and could not be written back.
    rewritable: bool = True
    # Each name that its pickles ask for, and whether they call it.
    globals: dict[str, bool] = field(default_factory=dict)
    repeated_keys: list[str] = field(default_factory=list)
    checksums: tuple[int, ...] = ()  # of an archive's entries
    # For a file made of small torch files: those of them that are part of no tensor.
    embedded: list[Source] | None = None
    subfolder: str = ""  # such as "shards/", where an index says so

    @property
    def path(self) -> str:
        """Where it lies in the checkpoint's folder."""
        return self.subfolder + self.source.name

    def note_globals(self, inner: WeightFile) -> None:
        self.globals.update(
            {n: called or self.globals.get(n, False) for n, called in inner.globals.items()}
        )


@dataclass(frozen=True)
class Replica:
    """Values that a partitioned save holds twice: those that were taken, and the other copy."""

    name: str
    taken: Tensor
    other: Tensor
    binding: bool = False  # whether the files rule out an innocent difference


@dataclass(eq=False)
class Part:
    """A model's or an optimizer's tensors. Optimizer names are `<parameter>::<slot>`."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: list[WeightFile] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    # For weights split over files: the index's name and content, and each tensor's file.
    index_name: str | None = None
    index: Config | None = None
    file_of: dict[str, str] = field(default_factory=dict)
    # The names known to have been trained, where the format says.
    trained: set[str] = field(default_factory=set)
    # For an optimizer: its state dict, with `state` and `param_groups`.
    state: Config | None = None
    # Why it has no tensors, if its files are intact but of a form that is not known.
    unknown: str | None = None
    replicas: list[Replica] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def main_file(self) -> str | None:
        """The file that a loader is pointed at: the index, or else the first."""
        return self.index_name or next((file.path for file in self.files), None)

    def fetch(self) -> None:
        for file in self.files:
            file.source.fetch()


@dataclass(frozen=True)
class Serving:
    """What a runtime's own file, such as Ollama's Modelfile, adds to a model."""

    file: str
    template: str | None
    system: str | None
    stops: list[str]
    adapters: list[str]
    has_renderer: bool  # code of the runtime's that takes the template's place


@dataclass(frozen=True)
class Translation:
    """How a model in another program's names and arrangement was read as one of transformers."""

    writer: str
    stored: Part
    own_config: Config | None  # a config.json beside it
    refusal: str | None = None  # why it could not be, in which case it stays as it is stored
    needs_base: bool = False  # whether the base model would overcome that refusal
    # What nothing in reach says, in words, by the config field that would ("" for none).
    unrecorded: dict[str, str] = field(default_factory=dict)
    borrowed: Collection[str] = ()  # settings taken from the model that it is compared with
    padded_rows: int | None = None  # of the embedding, before its padding was cut


@dataclass
class Checkpoint:
    location: str
    format: Format
    folder: Folder
    # Parts are opened on demand: an optimizer is costly to list and seldom needed.
    openers: dict[str, Callable[[], Part]]
    # Whether the whole folder belongs to the checkpoint, rather than one file in it.
    owns_folder: bool = True
    picked: bool = False  # a folder was named, and this file was taken from among its own
    config: Config | None = None
    find_step: Callable[[], int | None] = lambda: None
    notices: list[str] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)  # to files that belong to no part
    state_files: dict[str, WeightFile] = field(default_factory=dict)  # those parsed so far
    given: Folder | None = None  # the folder that the user named, such as a whole run
    # Further models, each in a subfolder with a config of its own.
    members: dict[str, Callable[[], Checkpoint]] = field(default_factory=dict)
    only_members: bool = False  # its own `model` is then empty
    # For a format without a config: the kind of model, and what the file is if it is no model.
    model_type: str | None = None
    not_a_model: str | None = None
    serving: Serving | None = None
    arguments: Callable[[], Config] = dict  # its trainer's own, if they describe the model
    translation: Translation | None = None
    random_layers: list[str] = field(default_factory=list)  # of a live model in training mode
    _opened: dict[str, Part] = field(default_factory=dict)

    @property
    def parts(self) -> list[str]:
        return list(self.openers)

    @property
    def every_part(self) -> list[str]:
        first, *rest = self.parts
        return [*([] if self.only_members else [first]), *self.members, *rest]

    @property
    def opened_parts(self) -> list[Part]:
        return list(self._opened.values())

    @property
    def keeps_layout(self) -> bool:
        """Whether a repaired copy keeps this folder's files and their arrangement."""
        whole = self.format.copyable and self.owns_folder
        return whole and not self.folder.published and "base" not in self.parts

    @property
    def is_translated(self) -> bool:
        return self.translation is not None and self.translation.refusal is None

    @cached_property
    def step(self) -> int | None:
        try:
            return self.find_step()
        except DamagedFile:  # the rules report it
            return None

    def replace_parts(self, openers: dict[str, Callable[[], Part]]) -> None:
        self.openers = {**openers, **{n: o for n, o in self.openers.items() if n not in openers}}
        self._opened = {n: part for n, part in self._opened.items() if n not in openers}

    def part(self, name: str | None = None) -> Part:
        name = name or self.parts[0]
        if name not in self.openers:
            have = ", ".join(self.parts)
            raise CkptdiffError(f"{self.location} has no part named {name}; it has: {have}")
        if name not in self._opened:
            self._opened[name] = self.openers[name]()
            self.notices += [n for n in self._opened[name].notices if n not in self.notices]
        return self._opened[name]


def is_optimizer(part_name: str) -> bool:
    return part_name.startswith("optimizer")
