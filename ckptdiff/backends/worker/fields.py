"""A config and a generation config with their defaults, less what inference does not read."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import transformers

from ckptdiff.backends import Unavailable
from ckptdiff.backends.worker import build
from ckptdiff.backends.worker.libraries import other_library
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.libraries import kind_of
from ckptdiff.core.settings import is_for_beams, is_for_sampling, is_harmless

_SHARED_CODE = ("masking_utils.py", "modeling_rope_utils.py", "cache_utils.py")
_SPECIAL_ID = re.compile(r"(pad|bos|eos|sep|decoder_start)_token_id")


def of_config(config: Config) -> Config:
    if other_library(config):
        stated = build.config_fields(config).items()
        read = {f: value for f, value in stated if value is not None and not is_harmless(f)}
        return read | {"model_type": kind_of(config), "id2label": config.get("label_names")}
    built = build.make_config(config)
    fields = _read_fields(built, _ids_in_forward(config))
    fields["model_type"] = config.get("model_type")
    # Names that the library made up say only how many there are, and the head's shape shows that.
    names = {str(number): name for number, name in sorted((built.id2label or {}).items())}
    if any(name != f"LABEL_{number}" for number, name in names.items()):
        fields["id2label"] = names
    # A pipeline then takes the sigmoid of the logits, or leaves them as they are.
    if built.problem_type in ("multi_label_classification", "regression"):
        fields["problem_type"] = built.problem_type
    return fields


def pad_affects_positions(config: Config, class_name: str | None) -> bool:
    return any(
        "pos" in name.rpartition(".")[2] and getattr(module, "padding_idx", None) is not None
        for name, module in build.build(config, class_name)[0].named_modules()
    )


def forward_reads(config: Config, class_name: str | None, field: str) -> bool:
    return f"config.{field}" in inspect.getsource(build.model_class(config, class_name).forward)


def _ids_in_forward(config: Config) -> Callable[[str], bool]:
    """A model that generates takes its special ids from the generation config, as a rule."""
    if not _generates(config):
        return lambda _: True

    def shifts_positions(field: str) -> bool:
        with suppress(Unavailable):
            return field == "pad_token_id" and pad_affects_positions(config, None)
        return False

    return shifts_positions


def _read_fields(built: transformers.PretrainedConfig, reads_id: Callable[[str], bool]) -> Config:
    in_model, in_config = _words(type(built).__module__)
    of_generation = vars(transformers.GenerationConfig())
    fields: Config = {}
    for name, value in build.with_defaults(built).items():
        if isinstance(section := getattr(built, name, None), transformers.PretrainedConfig):
            fields |= {f"{name}.{f}": v for f, v in _read_fields(section, reads_id).items()}
        elif _SPECIAL_ID.fullmatch(name):
            fields |= {name: value} if name in in_model and reads_id(name) else {}
        elif name in in_model | in_config and name not in of_generation and not is_harmless(name):
            fields |= flat_fields({name: value})
    # Rotary settings had their kind under "type", and may now have it under both names.
    return {f: v for f, v in fields.items() if v is not None and leaf(f) != "type"}


@cache
def _words(config_module: str) -> tuple[set[str], set[str]]:
    """The words of a family's code: a field that is not among them has no effect."""

    def words(paths: Any) -> set[str]:
        return {word for path in paths for word in re.findall(r"\w+", path.read_text("utf-8"))}

    own = Path(str(sys.modules[config_module].__file__))
    shared = [Path(transformers.__file__).with_name(name) for name in _SHARED_CODE]
    return words(own.parent.glob("modeling_*.py")), words([own, *filter(Path.exists, shared)])


def _generates(config: Config) -> bool:
    return not other_library(config) and bool(build.model_class(config, None).can_generate())


def of_generation(config: Config, settings: Config | None) -> Config:
    """With no file of its own, generation takes its settings from the model's config."""
    if not _generates(config):
        return {}
    usual = transformers.GenerationConfig()
    with build.refusals():
        if settings is None:
            built = transformers.GenerationConfig.from_model_config(build.make_config(config))
            settings = built.to_dict() | {f: v for f, v in config.items() if f in vars(usual)}
        stated = transformers.GenerationConfig.from_dict(dict(settings)).to_dict()
    defaults: Config = getattr(usual, "_get_default_generation_params", dict)()
    fields = defaults | {f: v for f, v in stated.items() if v is not None and v != []}
    ends = fields.get("eos_token_id")
    if isinstance(ends, list) and all(type(end) is int for end in ends):
        fields["eos_token_id"] = ends[0] if len(set(ends)) == 1 else sorted(set(ends))
    return {
        field: value
        for field, value in fields.items()
        if value is not None and not is_harmless(field, "generation")
        if fields.get("do_sample") or not is_for_sampling(field)
        if fields.get("num_beams") != 1 or not is_for_beams(field)
    }


def usual_in_generation() -> list[str]:
    return [*vars(transformers.GenerationConfig()), "forced_decoder_ids"]
