"""Which library a config is for. Each keeps it in config.json, and has fields of its own there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Library:
    package: str  # as it is installed
    module: str
    known_by: tuple[str, ...]  # fields that its configs have; the first names the kind of model
    call: str
    strict: bool  # whether that call raises over a missing or an unexpected name
    weights: str = "model"  # the stem of its weight files


TRANSFORMERS = Library("transformers", "transformers", ("model_type",), "from_pretrained", False)
DIFFUSERS = Library(
    "diffusers", "diffusers", ("_class_name",), "from_pretrained", False, "diffusion_pytorch_model"
)
TIMM = Library("timm", "timm", ("architecture", "num_classes"), "create_model", True)
# Of its modules, only the dense layer has both weights and a config that says what it is.
SENTENCE_TRANSFORMERS = Library(
    "sentence-transformers",
    "sentence_transformers",
    ("activation_function", "in_features", "out_features"),
    "SentenceTransformer",
    True,
)
LIBRARIES = (TRANSFORMERS, DIFFUSERS, TIMM, SENTENCE_TRANSFORMERS)


def library_of(config: Mapping[str, object] | None) -> Library:
    fitting = (
        each for each in LIBRARIES if all(field in (config or ()) for field in each.known_by)
    )
    return next(fitting, TRANSFORMERS)


def kind_of(config: Mapping[str, object] | None) -> object:
    """Such as "llama", "UNet2DConditionModel" or "resnet18"."""
    library = library_of(config)
    return "Dense" if library is SENTENCE_TRANSFORMERS else (config or {}).get(library.known_by[0])
