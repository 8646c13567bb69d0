"""Loads an image processor or a feature extractor, and tries what it makes on the model."""

from __future__ import annotations

import inspect
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto, processing_auto

from ckptdiff.backends.answers import Unavailable
from ckptdiff.backends.readings import ProcessorMisfit, Refused, UnknownClass
from ckptdiff.backends.worker import build
from ckptdiff.backends.worker.small_copy import accepts, inputs_for, narrow_model
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.errors import one_line
from ckptdiff.core.settings import is_harmless

_OF_IMAGES = re.compile(r"image_processor|image_mean|do_resize|\"size\"")
# The config field that fixes an input's size.
_SIZES = {"pixel_values": "image_size", "input_features": "num_mel_bins"}
_PARTS = ("vision_config", "audio_config", "encoder")
_PLAIN_PARTS = {"tokenizer", "image_processor", "video_processor", "feature_extractor"}


def fields(folder: str) -> Config:
    stated: Config = {}
    for processor in _loaded(folder):
        stated |= flat_fields(json.loads(processor.to_json_string()))
    return {
        f: value
        for f, value in stated.items()
        if value is not None and not is_harmless(f, "processor")
    }


def defaults(class_name: str) -> Config:
    if class_name not in processing_auto.PROCESSOR_MAPPING_NAMES.values():
        return {}
    try:
        parameters = inspect.signature(getattr(transformers, class_name).__init__).parameters
    except (ImportError, AttributeError):  # it needs a package that is not installed
        return {}
    return {
        name: each.default
        for name, each in parameters.items()
        if isinstance(each.default, (bool, int, float, str, type(None)))
        if not re.search("tokenizer|processor|extractor|template", name)
    }


def try_loading(folder: str, with_tokenizer: bool) -> str | None:
    """Why it cannot be tried here, if so. That is an answer, so that the cache keeps it."""
    try:
        (_load_with_tokenizer if with_tokenizer else _loaded)(folder)
    except Unavailable as reason:
        return str(reason)
    return None


def _loaded(folder: str) -> list[Any]:
    paths = (Path(folder, f"{name}processor_config.json") for name in ("pre", ""))
    stated = "".join(path.read_text("utf-8") for path in paths if path.exists())
    kinds = ["AutoImageProcessor"] if _OF_IMAGES.search(stated) else []
    kinds += ["AutoFeatureExtractor"] if "sampling_rate" in stated else []
    return [_load(kind, folder) for kind in kinds]


def _load(kind: str, folder: str) -> Any:
    try:
        auto = getattr(transformers, kind)
        return auto.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except MemoryError:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {one_line(error, 200)}".replace(folder, ".")
        # For a kind of model that this release does not know, an unknown class is no fault.
        too_new = "Unrecognized" in str(error) and not unknown_class(folder)
        if too_new or isinstance(error, ImportError) or "install" in str(error):
            raise Unavailable(f"the processor cannot be built here ({said})") from error
        raise Refused(said.partition(". Should have")[0].rstrip(".")) from error


def _stated(folder: str, field: str) -> str | None:
    for name in ("processor_", "preprocessor_", "tokenizer_", ""):
        if (path := Path(folder, f"{name}config.json")).exists():
            for key, value in flat_fields(json.loads(path.read_bytes())).items():
                if leaf(key) == field and isinstance(value, str):
                    return value
    return None


def unknown_class(folder: str) -> UnknownClass | None:
    """A class that the files name and transformers lacks, though it knows this kind of model."""
    whole = _stated(folder, "processor_class")
    kinds = [_stated(folder, "model_type")]  # an adapter's folder has none
    kinds += [k for k, name in processing_auto.PROCESSOR_MAPPING_NAMES.items() if whole == name]
    for field, classes in (
        ("image_processor_type", image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES),
        ("feature_extractor_type", feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES),
    ):
        stated = _stated(folder, field)
        usual = next((classes[kind] for kind in kinds if kind in classes), None)
        if stated and usual and stated.removesuffix("Fast") not in dir(transformers):
            # Releases list a class for each backend, in a tuple or in a dictionary.
            names = re.findall(r"[A-Z]\w+?(?:ImageProcessor|FeatureExtractor)", str(usual))
            return UnknownClass(field, stated, names[0]) if names else None
    return None


def _load_with_tokenizer(folder: str) -> None:
    """Each part may load, and the processor that joins them still refuse one."""
    name = _stated(folder, "processor_class")
    if name not in processing_auto.PROCESSOR_MAPPING_NAMES.values():
        return
    try:
        joined = getattr(transformers, str(name))
        parts = joined.get_attributes() if hasattr(joined, "get_attributes") else joined.attributes
        if _stated(folder, "model_type"):
            transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, AttributeError, ValueError) as error:
        raise Unavailable(f"{name} cannot be built here ({one_line(error, 200)})") from error
    loads_more = joined.from_pretrained.__module__.startswith("transformers.models.")
    if loads_more or not _PLAIN_PARTS.issuperset(parts):
        raise Unavailable(f"{name} reads further files; only its main parts were loaded")
    if "video_processor" in parts and not find_spec("torchvision"):
        raise Unavailable(f"{name} needs the torchvision package; only its other parts were loaded")
    _load("AutoProcessor", folder)


def misfit(folder: str, config: Config, class_name: str | None) -> ProcessorMisfit | None:
    """Some models take any size, so one that is not the config's is tried on a scaled-down copy."""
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
    processor: object,
    model: transformers.PreTrainedModel,
    config: Config,
    class_name: str | None,
    section: str,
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
