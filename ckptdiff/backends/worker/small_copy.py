"""A copy of an architecture with every module but little width, and made-up inputs for it."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ckptdiff.backends.answers import Unavailable
from ckptdiff.backends.worker import build
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import edited, leaf
from ckptdiff.core.errors import one_line

MAX_VALUES = 200_000_000
_USUAL_LENGTH = 16
_TOKENS = 512
_TOKEN_ID = re.compile(r"token_(id|index)$")
_WIDTH = re.compile(r"hidden_size|d_model|n_embd|dim|embed_dim|embedding_size|emb_dim|d_embed")
_FEED_FORWARD = re.compile(r"intermediate|ffn_(hidden_)?(dim|size)|d_ff|_inner|hidden_dim|mlp_dim")
_HEAD_COUNT = re.compile(r"heads?$")
_HEAD_SIZE = re.compile(r"head_dim|d_kv|head_size|d_head")
_SIZE = re.compile(r"(dim|size|width|channels)$")


def narrow_model(config: Config, class_name: str | None) -> Any:
    """The narrowest version that has the same parameters and runs, in training mode."""
    names = [name for name, _ in build.build(config, class_name)[0].named_parameters()]
    reason = "no scaled-down version of it has the same parameters"
    for edits in plans(build.config_fields(config)):
        try:
            candidate = edited(config, edits)
            sizes = {
                n: p.numel() for n, p in build.build(candidate, class_name)[0].named_parameters()
            }
            if list(sizes) != names or sum(sizes.values()) > MAX_VALUES:
                continue
            torch.default_generator.manual_seed(0)
            model = build.instance(candidate, class_name)
            model(**inputs_for(model, 2, _USUAL_LENGTH))
            return model.requires_grad_()
        except Exception as error:  # model code refuses sizes and inputs in ways of its own
            reason = one_line(error, 160)
    raise Unavailable(f"a scaled-down copy of the model does not run on made-up inputs ({reason})")


def plans(fields: Config) -> Iterator[Config]:
    sizes = {field: value for field, value in fields.items() if type(value) is int}

    def matching(pattern: re.Pattern[str]) -> list[str]:
        return [field for field in sizes if pattern.search(leaf(field))]

    # LayerDrop would make the answer a matter of chance.
    steady = {field: 0.0 for field, value in fields.items() if "layerdrop" in field and value}
    thin = steady | {field: min(sizes[field], 32) for field in matching(_FEED_FORWARD)}
    widths = {sizes[field] for field in sizes if _WIDTH.fullmatch(leaf(field))}
    wide = [f for f in sizes if sizes[f] in widths and f not in thin]
    wide = [f for f in wide if _WIDTH.fullmatch(leaf(f)) or _SIZE.search(f)]
    wide = [f for f in wide if not re.search("vocab|image|patch|window|block|chunk", leaf(f))]
    heads = {field: min(sizes[field], 2) for field in matching(_HEAD_COUNT)}
    few_tokens = {f: min(v, _TOKENS) for f, v in sizes.items() if leaf(f).endswith("vocab_size")}
    special = sorted({v for f, v in sizes.items() if _TOKEN_ID.search(f) and v >= _TOKENS})
    few_tokens |= {
        field: _TOKENS - 1 - special.index(value)
        for field, value in sizes.items()
        if _TOKEN_ID.search(field) and value in special
    }
    # Rotary sections may need larger heads, and some models have token ids built in.
    for head_size, tokens in ((16, few_tokens), (16, {}), (64, few_tokens), (128, few_tokens)):
        head_sizes = dict.fromkeys(matching(_HEAD_SIZE), head_size)
        yield thin | dict.fromkeys(wide, 2 * head_size) | heads | head_sizes | tokens
    yield thin | dict.fromkeys(wide, 128)
    yield thin
    yield steady


def accepts(model: transformers.PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def inputs_for(model: transformers.PreTrainedModel, batch: int, length: int) -> Config:
    """`length` counts tokens; for speech, frames. Images have their one size."""
    fields = build.by_last_name(model)
    special = {value for field, value in fields.items() if "token" in field and type(value) is int}
    ids = torch.full(
        (batch, length), next(n for n in range(3, 4 + len(special) + 1) if n not in special)
    )
    if type(end := fields.get("eos_token_id")) is int and end < (fields.get("vocab_size") or 0):
        ids[:, -1] = end  # some heads read the state at this token

    inputs: dict[str, Any] = {}
    main = model.main_input_name
    # A model that matches texts with images needs both; one that generates can do without.
    if main == "pixel_values" or (accepts(model, "pixel_values") and not model.can_generate()):
        size = fields.get("image_size") or 64
        height, width = size if isinstance(size, (list, tuple)) else (size, size)
        inputs["pixel_values"] = torch.randn(batch, fields.get("num_channels") or 3, height, width)
        inputs |= {"input_ids": ids} if accepts(model, "input_ids") else {}
    elif main == "input_features" and "num_mel_bins" in fields:
        inputs[main] = torch.randn(
            batch, fields["num_mel_bins"], 2 * fields["max_source_positions"]
        )
    elif main == "input_features":
        bins = fields.get("input_feat_per_channel") or fields["feature_projection_input_dim"]
        inputs[main] = torch.randn(batch, 4 * length, bins)
    elif main == "input_values":
        inputs[main] = torch.randn(
            batch, math.prod(fields.get("conv_stride") or [320]) * (length + 1)
        )
    else:
        inputs["input_ids"] = ids
    if fields.get("is_encoder_decoder") and accepts(model, "decoder_input_ids"):
        inputs["decoder_input_ids"] = ids
    elif accepts(model, "decoder_input_values") and "num_mel_bins" in fields:
        inputs["decoder_input_values"] = torch.randn(batch, length, fields["num_mel_bins"])
    return inputs
