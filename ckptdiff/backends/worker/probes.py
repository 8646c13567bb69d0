"""Forward and backward passes on a scaled-down copy, to see what a model does with its inputs."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
import transformers

from ckptdiff.backends.answers import Unavailable, Unbatched, Usage
from ckptdiff.backends.worker.build import build
from ckptdiff.backends.worker.small_copy import accepts, inputs_for, narrow_model
from ckptdiff.core.checkpoint import Config

_LENGTHS = (1, 2, 4, 8, 16, 32, 64)
_FURTHER_LENGTHS = (128, 256, 512)  # only for text, and while some parameter has yet to be used
_LONGEST_TRIAL = 4200
_OTHER_INPUTS = ("pixel_values", "input_features", "input_values", "global_attention_mask")


def usage(config: Config, class_name: str | None) -> Usage:
    model = narrow_model(config, class_name)
    unused_at = cache(partial(_unused, model))
    given = inputs_for(model, 1, 1)
    lengths = _LENGTHS[:1] if list(given) == ["pixel_values"] else _LENGTHS
    ran = {n: unused for n in lengths if (unused := unused_at(n)) is not None}
    if not ran:
        raise Unavailable("a scaled-down copy of the model fails in its backward pass")
    left_out = [n for n in _OTHER_INPUTS if accepts(model, n) and n not in given]
    for length in _FURTHER_LENGTHS if model.main_input_name == "input_ids" else ():
        if left_out or not ran[max(ran)] or (unused := unused_at(length)) is None:
            break
        ran[length] = unused

    names = [name for name, _ in model.named_parameters()]
    from_length = {}
    for name in names:
        short = [length for length, unused in ran.items() if name in unused]
        if short and short == [length for length in ran if length <= short[-1]] != list(ran):
            low, high = short[-1], min(length for length in ran if length > short[-1])
            while high - low > 1:
                middle = (low + high) // 2
                unused = unused_at(middle)
                low, high = (middle, high) if unused is None or name in unused else (low, middle)
            from_length[name] = high
    never = [name for name in names if all(name in unused for unused in ran.values())]
    return Usage(list(ran), never, from_length, left_out)


def _unused(model: transformers.PreTrainedModel, length: int) -> frozenset[str] | None:
    """None if the model does not take this length."""
    model.zero_grad()
    try:
        with torch.enable_grad():
            output = model(**inputs_for(model, 2 if length in _LENGTHS else 1, length))
            named = output if isinstance(output, dict) else dict(enumerate(output))
            values = {k: v for k, v in named.items() if torch.is_tensor(v) and v.requires_grad}
            # A loss is made of the logits, or else of the first output.
            used = [v for k, v in values.items() if "logits" in str(k)] or [*values.values()][:1]
            torch.stack([value.sum() for value in used]).sum().backward()
    except Exception:
        return None
    return frozenset(name for name, p in model.named_parameters() if p.grad is None)


def unbatched(config: Config, class_name: str | None) -> Unbatched:
    model = narrow_model(config, class_name)
    batch, length = 3, 16  # a batch size that no other dimension is likely to have
    inputs = inputs_for(model, batch, length)
    leading = _leading_dimensions(model, inputs, batch)
    cured_by = {}
    for_each_sample = {
        "position_ids": torch.arange(length).expand(batch, length),
        "decoder_position_ids": torch.arange(length).expand(batch, length),
    }
    for argument, value in for_each_sample.items():
        if leading and accepts(model, argument):
            with suppress(Exception):
                left = _leading_dimensions(model, {**inputs, argument: value}, batch)
                if cured := [name for name in leading if name not in left]:
                    cured_by[argument] = cured
    return Unbatched(batch, leading, cured_by)


def _leading_dimensions(model: Any, inputs: dict[str, Any], batch: int) -> dict[str, int]:
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    leading: dict[str, int] = {}

    def look(module: Any, arguments: Any, output: Any) -> None:
        # A position table may be handed the ids only to read their shape.
        for value in (*arguments[:1], output):
            if torch.is_tensor(value) and value.dim() and len(value) != batch:
                own = module.parameters(recurse=False)
                leading.update({name_of[id(parameter)]: len(value) for parameter in own})

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(look))
        model(**inputs)
    return leading


def longest_input(config: Config, class_name: str | None, limit: int, name: str) -> int:
    table = build(config, class_name)[0].get_submodule(name.rpartition(".")[0])
    padding = getattr(table, "padding_idx", None)
    if padding is None or len(table.weight) != limit:
        return limit
    # RoBERTa and its kin count positions from the padding row on; a few others only have one.
    if limit <= _LONGEST_TRIAL:
        with suppress(Exception):
            model = narrow_model(config, class_name)
            model(**inputs_for(model, 1, limit))
            return limit
    return int(limit - padding - 1)
