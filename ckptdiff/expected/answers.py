"""What transformers can tell us, as plain data that JSON can hold."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ckptdiff.dtypes import Array

# Each stored tensor's dtype and shape.
Headers = dict[str, tuple[str, tuple[int, ...]]]


class Unavailable(Exception):
    """The question has no answer here: remote code, an absent package, a changed library."""


class InvalidConfig(Unavailable):
    """transformers knows the model type, and refuses these values."""


@dataclass(frozen=True)
class Blueprint:
    """A model as built from its config, before any weights are loaded."""

    class_name: str
    base_prefix: str
    shapes: dict[str, list[int]]  # the state dict, in the model's order
    unsaved: dict[str, list[int]]  # tensors that the model holds but does not store
    parameters: list[str]  # in the order of named_parameters(): a tied weight counts once
    buffers: list[str]
    integers: list[str]
    embeddings: list[str]
    matrices: list[str]  # weights of linear, convolution and embedding layers
    layer_norms: list[str]  # parameters inside an nn.LayerNorm
    tied: list[list[str]]  # groups that share one tensor, its owner first
    kept_in_float32: list[str]
    fields: dict[str, Any]  # the config with its defaults, nested fields under dotted names
    generates: bool
    main_input: str
    frozen: list[str]  # parameters that the model is built with requires_grad off
    # Why from_pretrained would refuse the config, though shapes can be derived from it.
    refusal: str | None

    @cached_property
    def tie_of(self) -> dict[str, list[str]]:
        return {name: group for group in self.tied for name in group}


@dataclass(frozen=True)
class Prediction:
    """What from_pretrained would report. Names are the model's, after its own renaming."""

    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, list[list[int]]]  # name: [found, expected]
    unconvertible: list[str]  # the loader fails to assemble these from the stored pieces
    ignored: list[str]  # unexpected, but left out of the report
    excused: list[str]  # missing, but left out of the report
    renamed: dict[str, str]  # stored name: the model's, where they differ
    converted: list[str]  # stored names whose values are stacked, split or permuted on loading

    def model_name(self, stored: str) -> str:
        return self.renamed.get(stored, stored)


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
class Solution:
    """Config edits under which stored tensors fit."""

    options: list[dict[str, Any]]  # several if the shapes cannot tell them apart; fewest first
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
