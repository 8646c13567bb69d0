"""What a backend can tell us, as plain data that JSON can hold."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ckptdiff.backends.readings import Refused
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.dtypes import Array
from ckptdiff.core.errors import BackendBroke, CkptdiffError
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.tensors import Tensor

# Each stored tensor's dtype and shape.
Headers = dict[str, tuple[str, tuple[int, ...]]]
Shapes = dict[str, list[int]]
RESERVED_ROWS = 1024  # some models add rows of their own to the vocabulary's


@dataclass(frozen=True)
class Midway:
    """What the worker says before its answer, while it runs a model."""

    kind: Literal["new pass", "has read", "needs bytes"]
    size: int = 0
    tensor: int = 0  # its number among those that were offered
    start: int = 0


# Answers such a note, with the bytes if it asks for any.
Serve = Callable[[Midway], memoryview | None]


class Unavailable(Exception):
    """The question has no answer here: remote code, an absent package, a changed library."""


class InvalidConfig(Unavailable):
    """transformers knows the model type, and refuses these values."""


class TooLarge(InvalidConfig):
    """The config is beyond one of ckptdiff's own limits, so the library was not asked."""


# Those that the worker hands on to the caller as they are.
RELAYED_ERRORS = {
    kind.__name__: kind
    for kind in (Unavailable, InvalidConfig, TooLarge, Refused, CkptdiffError, BackendBroke)
}


def headers_of(tensors: Mapping[str, Tensor]) -> Headers:
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Blueprint:
    """A model before any weights are loaded."""

    class_name: str
    shapes: dict[str, list[int]]  # the state dict, in the model's order
    # Tensors that the model holds but does not store.
    unsaved: dict[str, list[int]] = field(default_factory=dict)
    # In the order of named_parameters(): a tied weight counts once.
    parameters: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    integers: list[str] = field(default_factory=list)
    embeddings: list[str] = field(default_factory=list)
    # Weights of linear, convolution and embedding layers.
    matrices: list[str] = field(default_factory=list)
    linear: list[str] = field(default_factory=list)  # weights of nn.Linear layers
    layer_norms: list[str] = field(default_factory=list)  # parameters inside an nn.LayerNorm
    # Groups that share one tensor, its owner first.
    tied: list[list[str]] = field(default_factory=list)
    # Parameters that the model is built with requires_grad off.
    frozen: list[str] = field(default_factory=list)
    # The rest is known only of a transformers model.
    base_prefix: str = ""
    kept_in_float32: list[str] = field(default_factory=list)
    # The config with its defaults, nested fields under dotted names.
    fields: Config = field(default_factory=dict)
    generates: bool = False
    main_input: str = ""
    # Why from_pretrained would refuse the config, though shapes can be derived from it.
    refusal: str | None = None

    @property
    def vocabulary_fields(self) -> dict[str, int]:
        return {
            name: value
            for name, value in self.fields.items()
            if "vocab" in name.rpartition(".")[2] and "type_vocab" not in name
            if type(value) is int
        }

    @cached_property
    def tie_of(self) -> dict[str, list[str]]:
        return {name: group for group in self.tied for name in group}

    @property
    def body(self) -> str:
        """What the base model's names begin with in a class that has a head."""
        return f"{self.base_prefix}."

    @property
    def has_head(self) -> bool:
        return any(name.startswith(self.body) for name in self.shapes)

    def spellings(self, name: str) -> tuple[str, str, str]:
        """As it is, and with the base model's prefix added and removed, as the loader tries it."""
        return name, self.body + name, name.removeprefix(self.body)


@dataclass(frozen=True)
class LoadReport:
    """What a load would report. Names are the model's, after the loader's own renaming."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, list[list[int]]] = field(default_factory=dict)  # [found, expected]
    # The loader fails to assemble these from the stored pieces.
    unconvertible: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # unexpected, but left out of the report
    excused: list[str] = field(default_factory=list)  # missing, but left out of the report
    renamed: dict[str, str] = field(default_factory=dict)  # stored name: the model's
    # Stored names whose values are stacked, split or permuted on loading.
    converted: list[str] = field(default_factory=list)
    shared: list[list[str]] = field(default_factory=list)  # groups that load into one tensor
    refusal: str | None = None  # the error that it raises before it looks at any tensor
    stops: bool = False  # whether a loader that usually only warns raises over these tensors

    @property
    def fits(self) -> bool:
        return not (self.refusal or self.unexpected or self.missing or self.mismatched)

    def model_name(self, stored: str) -> str:
        return self.renamed.get(stored, stored)


@dataclass(frozen=True)
class Change:
    """What an adapter does to one tensor of its base. `stored` are the adapter's own names."""

    kind: Literal["whole", "lora", "bias", "tokens"]
    target: str
    stored: list[str]  # for LoRA: A, B, and any DoRA magnitude
    scaling: float = 1.0
    transposed: bool = False
    experts: int = 1
    tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    """A position table as the model's own initialiser computes it, in float32."""

    shape: list[int]
    data: str

    @staticmethod
    def of(values: Array) -> Table:
        return Table(list(values.shape), base64.b64encode(values.astype("<f4").tobytes()).decode())

    @cached_property
    def values(self) -> Array:
        return np.frombuffer(base64.b64decode(self.data), "<f4").reshape(self.shape)


@dataclass(frozen=True)
class RespellingStep:
    """Makes a tensor: a stored one as it is, a view of an earlier step's, or a join of several."""

    kind: Literal["stored", "view", "join"]
    name: str = ""  # of the stored tensor
    inputs: list[int] = field(default_factory=list)  # the earlier steps
    shape: list[int] = field(default_factory=list)
    offset: int = 0
    strides: list[int] = field(default_factory=list)
    axis: int = 0


@dataclass(frozen=True)
class Respelling:
    """The loader's conversions."""

    steps: list[RespellingStep]
    results: dict[str, int]  # the new name, and the step that gives it


@dataclass(frozen=True)
class Solution:
    """Config edits under which stored tensors fit."""

    options: list[Config]  # several if the shapes cannot tell them apart; fewest first
    explained: list[str]
    # The fields among them that set the size of most of the model, such as hidden_size.
    widths: list[str]


@dataclass(frozen=True)
class Usage:
    """A parameter that is in neither `never` nor `from_length` got a gradient at every length."""

    lengths: list[int]  # those that ran
    never: list[str]
    from_length: dict[str, int]  # the shortest input that uses it
    inputs_left_out: list[str]  # such as the images of a model that was given text alone


@dataclass(frozen=True)
class Unbatched:
    batch: int
    leading: dict[str, int]  # parameter: the first dimension of its module's input
    # An argument of forward, and the parameters that are batched once it is given for each sample.
    cured_by: dict[str, list[str]]
