"""A state dict as the judge: what a strict load into the module that wrote it would report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ckptdiff.judges.answers import Blueprint, Headers, Prediction


class StateDictJudge:
    call: ClassVar[str] = "load_state_dict"
    strict: ClassVar[bool] = True
    library = "a state dict's names and shapes"

    def __init__(
        self, name: str, shapes: Mapping[str, Sequence[int]], integers: Sequence[str] = ()
    ) -> None:
        self.name = name
        # It does not say which tensors are parameters, or of which kind of layer.
        self.blueprint = Blueprint(
            class_name="MODEL",
            shapes={name: list(shape) for name, shape in shapes.items()},
            unsaved={},
            parameters=[],
            buffers=[],
            integers=list(integers),
            embeddings=[],
            matrices=[],
            linear=[],
            layer_norms=[],
            tied=[],
            frozen=[],
        )

    def predict(self, headers: Headers) -> Prediction:
        shapes = self.blueprint.shapes
        found = {name: list(shape) for name, (_, shape) in headers.items()}
        # torch excuses BatchNorm's counter, and takes one value for a scalar.
        return Prediction(
            missing=[n for n in shapes if n not in found and not n.endswith("num_batches_tracked")],
            unexpected=[name for name in found if name not in shapes],
            mismatched={
                name: [found[name], shape]
                for name, shape in shapes.items()
                if name in found and found[name] not in (shape, shape or [1])
            },
        )
