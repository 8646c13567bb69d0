"""Tries the shapes of sound and images on a scaled-down copy of a model."""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
import transformers

from ckptdiff.backends.answers import Unavailable
from ckptdiff.backends.intake import BINS, FRAMES, INPUTS, SAMPLES, SIDES, Intake
from ckptdiff.backends.worker import build
from ckptdiff.backends.worker.small_copy import MAX_VALUES, accepts, inputs_for, plans
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import edited, flat_fields, leaf
from ckptdiff.core.errors import one_line

_OF_THE_INPUT = re.compile(r"input|mel|feature_size|num_channels")
_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers")
_BINS = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size")
_COUNTERS = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
_USUAL_FRAMES = 64
# Attention's cost is quadratic, so trials end here.
_MOST_FRAMES = 3000
_MOST_PIXELS = 1400 * 1400


def inputs(config: Config, class_name: str | None) -> list[str]:
    model = build.build(config, class_name)[0]
    return [name for name in (*INPUTS, "decoder_input_values") if accepts(model, name)]


def frames(config: Config, class_name: str | None, lengths: list[int]) -> list[int]:
    """How many frames the encoder makes of inputs of these lengths."""
    for module in build.build(config, class_name)[0].modules():
        for name in _COUNTERS:
            with suppress(Exception):
                return list(getattr(module, name)(torch.tensor(lengths)).long().clamp(0).tolist())
    raise Unavailable("the model does not say how many frames it makes of an input")


def intake(config: Config, class_name: str | None, name: str) -> Intake:
    model, axes, shape, most = _copy(json.dumps(config), class_name, name)
    free = [axis in (FRAMES, SAMPLES, *SIDES) for axis in axes]
    if SIDES[0] in axes:  # a video model has its one number of frames
        free = [axis in SIDES for axis in axes]
    # A model that takes only smaller images has a size. Sound may be too near either limit.
    factors = (2,) if SIDES[0] in axes else (1.25, 0.75)
    others = ([int(n * k) if f else n for n, f in zip(shape, free, strict=True)] for k in factors)
    any_size = any(not _refusal(model, name, other) for other in others)
    return Intake(axes, shape, free, any_size, most, accepts(model, "interpolate_pos_encoding"))


def refusal(config: Config, class_name: str | None, name: str, shape: list[int]) -> str:
    """What the forward pass raises on one row of this shape; empty if it runs."""
    return _refusal(_copy(json.dumps(config), class_name, name)[0], name, shape)


def drops_blank(config: Config, class_name: str | None) -> bool:
    """Whether the CTC loss takes a blank among the labels for padding; releases differ."""
    name = next(iter(inputs(config, class_name)), "input_values")
    model, _, shape, _ = _copy(json.dumps(config), class_name, name)
    model, sound = copy.deepcopy(model).eval(), {name: torch.randn(1, *shape)}
    if accepts(model, "attention_mask"):
        sound["attention_mask"] = torch.ones(1, shape[0], dtype=torch.long)
    blank = model.config.pad_token_id
    label = 0 if blank else 1
    try:
        with torch.no_grad():
            plain, padded = (
                model(**sound, labels=torch.tensor([ids])).loss for ids in ([label], [label, blank])
            )
    except Exception as error:
        raise Unavailable(
            f"its loss does not run on a scaled-down copy ({one_line(error)})"
        ) from error
    return bool(plain == padded)


def _refusal(model: transformers.PreTrainedModel, name: str, shape: list[int]) -> str:
    try:
        others = inputs_for(model, 1, 2)
    except (KeyError, TypeError, ValueError):  # it knows no input for this model
        needed = model.config.is_encoder_decoder and accepts(model, "decoder_input_ids")
        others = {"decoder_input_ids": torch.ones(1, 2, dtype=torch.long)} if needed else {}
    others = {key: value for key, value in others.items() if key not in INPUTS}
    if model.main_input_name != "input_ids" and not accepts(model, "pixel_values"):
        others.pop("input_ids", None)
    try:
        with torch.no_grad():
            model(**others, **{name: torch.randn(1, *shape)})
    except MemoryError:
        raise
    except Exception as error:  # model code refuses inputs in ways of its own
        if "allocate memory" in str(error):
            raise MemoryError from error
        return one_line(error, 200) or type(error).__name__
    return ""


@lru_cache(maxsize=1)
def _copy(text: str, class_name: str | None, name: str) -> tuple[Any, list[str], list[int], int]:
    """A copy, and an input that it runs on: only beside that does a failure blame the data."""
    config = json.loads(text)
    fields = build.config_fields(config)
    whole = build.build(config, class_name)[0]
    if whole.main_input_name == "input_ids" and whole.can_generate():
        raise Unavailable("they go with the tokens that stand for them in the text")
    shallow: Config = {
        f: min(v, 2) for f, v in fields.items() if leaf(f) in _DEPTHS and type(v) is int
    }
    shallow |= {f: [8] * len(v) for f, v in fields.items() if leaf(f) == "conv_dim"}
    reason = "no input is known for it"
    for plan in plans(fields):
        plan = {f: v for f, v in plan.items() if not _OF_THE_INPUT.search(leaf(f))}
        for edits in (plan | shallow, plan) if shallow else (plan,):
            try:
                model = _built(edited(config, edits), class_name)
            except Exception as error:  # model code refuses sizes in ways of its own
                reason = one_line(error, 160)
                continue
            for axes, shape, most in _layouts(whole, name):
                if not (reason := _refusal(model, name, shape)):
                    return model, axes, shape, most
    raise Unavailable(f"a scaled-down copy of the model does not run on made-up inputs ({reason})")


def _built(config: Config, class_name: str | None) -> Any:
    if sum(p.numel() for p in build.build(config, class_name)[0].parameters()) > MAX_VALUES:
        raise Unavailable("it is too large")
    # Masking in training needs longer rows than inference does.
    model = build.instance(config, class_name)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.eval()  # it would refuse the batch of one, and not the row
    return model


def _layouts(
    model: transformers.PreTrainedModel, name: str
) -> Iterator[tuple[list[str], list[int], int]]:
    """Inputs that the config suggests, each with the largest size that is worth a trial."""
    stated = flat_fields(model.config.to_dict())
    fields = {leaf(f): value for f, value in reversed(stated.items()) if value}
    if name == "pixel_values":
        size = fields.get("image_size") or 224
        sides = list(size) if isinstance(size, (list, tuple)) else [size, size]
        axes, shape = ["channels", *SIDES], [fields.get("num_channels", 3), *sides]
        if "num_frames" in fields:
            yield [FRAMES, *axes], [fields["num_frames"], *shape], _MOST_PIXELS
        yield axes, shape, _MOST_PIXELS
        return
    if "conv_stride" in fields or (name == "input_values" and "num_mel_bins" not in fields):
        stride = math.prod(fields.get("conv_stride", [320]))
        for length in (_USUAL_FRAMES, _USUAL_FRAMES // 4):
            yield [SAMPLES], [stride * length], stride * _MOST_FRAMES
    for field in _BINS:
        if type(bins := fields.get(field)) is int:
            bins *= fields.get("input_channels", 1)
            if field == "num_mel_bins" and "max_source_positions" in fields:
                yield [BINS, FRAMES], [bins, 2 * fields["max_source_positions"]], _MOST_FRAMES
            what = "values a frame" if field == "feature_projection_input_dim" else BINS
            fixed = fields.get("max_length") if "patch_size" in fields else None  # as in AST
            yield [FRAMES, what], [fixed or _USUAL_FRAMES, bins], _MOST_FRAMES
