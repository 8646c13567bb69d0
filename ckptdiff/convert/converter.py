"""The one interface from a stored form to a model's standard names and real values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.tensors import Tensor
from ckptdiff.loaders.tokenizer import Vocabulary


@dataclass(frozen=True)
class Conversion:
    """A stored model as transformers would hold it."""

    tensors: dict[str, Tensor]
    config: Config
    # What a tensor or a setting is called in the file, where that is another name.
    stored_names: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # tensors, each with the reason
    # The other model's tensors that serve in their place when it is run.
    stand_ins: dict[str, Tensor] = field(default_factory=dict)
    not_undone: str | None = None  # says so, if the writer may have changed it in unknown ways
    # For a form without a config: the settings to compare, as its reader would take them.
    settings: Config | None = None
    vocabulary: Vocabulary | None = None  # for a form without a tokenizer's files
    # Settings in which a difference is no fault of the export, such as those it cannot store.
    excused: Collection[str] = ()
    notices: Collection[str] = ()
    losses: Collection[str] = ()  # what the writer drops though the model needs it, in sentences


class Example(Protocol):
    """A model in standard form, whose names and spellings a conversion takes over."""

    @property
    def tensors(self) -> dict[str, Tensor]: ...

    @property
    def config(self) -> Config: ...

    @property
    def left_out(self) -> Mapping[str, str]: ...

    @property
    def vocabulary(self) -> Vocabulary | None: ...


class Converter:
    """Converting reads no weights: the new tensors are recipes. This one changes nothing."""

    # Whether the standard names come only from another model. Without one they stay as stored.
    needs_example: ClassVar[bool] = False
    # The stored names of the embedding and the output layer, if the format fixes them.
    token_tables: ClassVar[tuple[str, str] | None] = None
    # Whether its calibrated quantizers may move scale between layers, as AWQ does.
    rescales_channels: ClassVar[bool] = True

    def convert(
        self, stored: dict[str, Tensor], config: Config, like: Example | None
    ) -> Conversion:
        return Conversion(stored, config)

    @property
    def is_second_stage(self) -> bool:
        """Whether its writer makes such a file only from another of its own format."""
        return False

    def could_come_from(self, config: Config) -> bool:
        """For a form without a config: whether a model with this one may have been its source."""
        return False
