"""Loads an image processor or a feature extractor, and tries what it makes on the model."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.errors import one_line
from ckptdiff.judges.answers import Unavailable
from ckptdiff.judges.readings import ProcessorMisfit, Refused
from ckptdiff.judges.worker import build
from ckptdiff.judges.worker.small_copy import accepts, inputs_for, narrow_model

_OF_IMAGES = re.compile(r"image_processor|image_mean|do_resize|\"size\"")
_INERT = re.compile(
    r"^_|_type$|_class$|backend|data_format|device|return_tensors|mel_filters|^window$|labels$"
    r"|grouping|annotations|^format$|default_to_square"
)
# The config field that fixes an input's size.
_SIZES = {"pixel_values": "image_size", "input_features": "num_mel_bins"}
_PARTS = ("vision_config", "audio_config", "encoder")


def fields(folder: str) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    for processor in _loaded(folder):
        stated |= flat_fields(json.loads(processor.to_json_string()))
    return {f: value for f, value in stated.items() if value is not None and not _INERT.search(f)}


def _loaded(folder: str) -> list[Any]:
    paths = (Path(folder, f"{name}processor_config.json") for name in ("pre", ""))
    stated = "".join(path.read_text("utf-8") for path in paths if path.exists())
    kinds = ["AutoImageProcessor"] * bool(_OF_IMAGES.search(stated))
    kinds += ["AutoFeatureExtractor"] * ("sampling_rate" in stated)
    try:
        options = {"trust_remote_code": False, "local_files_only": True}
        return [getattr(transformers, kind).from_pretrained(folder, **options) for kind in kinds]
    except MemoryError:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {one_line(error, 200)}".replace(folder, ".")
        if isinstance(error, ImportError) or re.search("install|Unrecognized", str(error)):
            raise Unavailable(f"the processor cannot be built here ({said})") from error
        raise Refused(said.rstrip(".")) from error


def misfit(folder: str, config: Config, class_name: str | None) -> ProcessorMisfit | None:
    """Some models take any size, so one that is not the config's is tried on a narrow copy."""
    sections = {"": config} | {f"{n}.": config[n] for n in _PARTS if type(config.get(n)) is dict}
    for processor in _loaded(folder):
        name = "input_features" if hasattr(processor, "sampling_rate") else "pixel_values"
        for section, part in sections.items():
            chosen = None if section else class_name
            try:
                model = build.build(part, chosen)[0]
            except Unavailable:
                continue
            if model.main_input_name == name and getattr(model.config, _SIZES[name], None):
                if found := _tried(processor, model, part, chosen, section):
                    return found
                break
    return None


def _tried(
    processor: Any, model: Any, config: Config, class_name: str | None, section: str
) -> ProcessorMisfit | None:
    name = model.main_input_name
    try:
        wanted = inputs_for(model, 1, 4)[name].shape
    except (KeyError, TypeError):  # it takes inputs of any length
        return None
    made = _made(processor, wanted).get(name)
    if made is None or made.dim() != len(wanted) or made.shape == wanted:
        return None
    narrow = narrow_model(config, class_name).eval()
    try:
        narrow(**inputs_for(narrow, 1, 4) | {name: made.float()})
    except MemoryError:
        raise
    except Exception as error:
        shapes = list(made.shape[1:]), list(wanted[1:])
        interpolates = accepts(narrow, "interpolate_pos_encoding")
        return ProcessorMisfit(*shapes, one_line(error), section, interpolates)
    return None


def image_shape(folder: str, mode: str, height: int, width: int) -> list[int] | None:
    """What the processor makes of such an image; None if it raises."""
    from PIL import Image

    for processor in _loaded(folder):
        if not hasattr(processor, "sampling_rate"):
            try:
                made = processor(Image.new(mode, (width, height)), return_tensors="pt")
            except (ValueError, RuntimeError, TypeError, IndexError):
                return None
            if "pixel_values" in made:
                return list(made["pixel_values"].shape[1:])
    raise Unavailable("the processor makes no pixel_values")


def _made(processor: Any, wanted: torch.Size) -> Any:
    """From an input that suits the model as it is, so that any misfit is the processor's doing."""
    try:
        if rate := getattr(processor, "sampling_rate", None):
            return processor(np.zeros(rate, np.float32), sampling_rate=rate, return_tensors="pt")
        image = np.zeros((*wanted[2:], wanted[1]), np.uint8)
        return processor(image, return_tensors="pt", input_data_format="channels_last")
    except MemoryError:
        raise
    except Exception as error:
        raise Unavailable(f"the processor does not take a sample: {one_line(error)}") from error
