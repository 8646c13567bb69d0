"""The real model, loaded by from_pretrained from tensors that are read only while they are used."""

from __future__ import annotations

import ctypes
import json
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import PreTrainedModel

from ckptdiff.backends.answers import Midway, Unavailable
from ckptdiff.backends.distances import Output
from ckptdiff.backends.outputs import AdapterToRun, RunRequest, TensorHandle
from ckptdiff.backends.worker import build, channel
from ckptdiff.backends.worker.hooks import IS_V4
from ckptdiff.backends.worker.lazy import Lazy, Recipe, values_of
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError, one_line
from ckptdiff.core.names import brief

# They may be absent, as inference does not use them; but some classes read the pooler.
_UNUSED = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked|(pooler)")
_READS_POOLER = re.compile(r"(Sequence|Image|Video)Classification|MultipleChoice|NextSentence")
_PROGRESS_BYTES, _TRIM_BYTES = 32 << 20, 2 << 30
_unreported = _untrimmed = 0
# Small tensors that stay pin the freed blocks around them, so glibc's heap grows with each layer.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def load(side: RunRequest, config: Config | None = None) -> PreTrainedModel:
    """Raises Unavailable unless every stored weight has a place of its shape."""
    config, device = config or side.config, _device(side.device)
    chosen = build.model_class(config, side.class_name)
    built = build.config_for(chosen, build.make_config(config))
    # The grouped kernels take a layer's experts all at once.
    options = {} if IS_V4 else {"experts_implementation": "eager"}
    torch.manual_seed(0)  # for what is not stored, so that two sides get the same
    try:
        with build.module_limit():
            model, report = chosen.from_pretrained(
                None,
                config=built,
                state_dict={
                    name: _lazy(device, name, handle) for name, handle in side.tensors.items()
                },
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,
                **options,
                **({} if device.type == "cpu" else {"device_map": device}),
            )
        lost = {*report["missing_keys"]}
        lost |= {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
        if side.adapter:
            model = _with_adapter(model, device, side.adapter)
            lost -= {*side.adapter.replaces}
    except (Unavailable, MemoryError):
        raise
    except Exception as error:
        raise Unavailable(f"from_pretrained fails on it: {one_line(error, 200)}") from error
    reads_pooler = _READS_POOLER.search(chosen.__name__)
    if lost := {n for n in lost if not (m := _UNUSED.search(n)) or (m[1] and reads_pooler)}:
        raise Unavailable(f"from_pretrained would leave {brief(lost, 2)} random")
    return model.eval().requires_grad_(False)


def _device(name: str) -> torch.device:
    try:
        return torch.ones(1, device=name).add(1).cpu().to(name).device
    except Exception as error:  # each backend refuses in its own way
        raise CkptdiffError(f"--device {name}: {one_line(error, 200)}") from error


def _lazy(device: torch.device, name: str, handle: TensorHandle) -> torch.Tensor:
    stored, shape = getattr(torch, handle.dtype), handle.shape
    row = math.prod(shape[1:]) * stored.itemsize

    def rows(start: int, stop: int) -> torch.Tensor:
        raw = torch.empty((stop - start) * row, dtype=torch.uint8)
        _read(handle, start * row, raw.numpy().data)
        values = raw.view(stored).view(stop - start, *shape[1:]).to(device)
        return values.float() if stored.is_floating_point else values

    def whole() -> torch.Tensor:
        return rows(0, shape[0] if shape else 1).view(shape)

    if not (stored.is_floating_point and math.prod(shape)):
        return whole() if math.prod(shape) else torch.empty(shape, dtype=stored, device=device)
    recipe = Recipe(whole, rows if shape else None, stored=frozenset([name]))
    return cast(torch.Tensor, Lazy(torch.empty(shape, device="meta"), device, recipe))


def _read(handle: TensorHandle, start: int, out: memoryview) -> None:
    global _unreported, _untrimmed
    done = 0
    if handle.path:
        try:
            with open(handle.path, "rb") as file:
                file.seek(handle.offset + start)
                done = file.readinto(out)
        except OSError:
            pass  # the parent's own read will say why
    if done != len(out):
        channel.fetch(handle.number, start, out)
    _unreported += len(out)
    if _unreported > _PROGRESS_BYTES:
        channel.tell(Midway("has read", _unreported))
        _unreported = 0
    _untrimmed += len(out)
    if _untrimmed > _TRIM_BYTES and _trim:
        _trim(0)
        _untrimmed = 0


def _with_adapter(
    model: PreTrainedModel, device: torch.device, adapter: AdapterToRun
) -> PreTrainedModel:
    import peft
    from safetensors.torch import save_file

    from ckptdiff.backends.worker.adapter_settings import bounded_patterns, sanitized

    settings, harmless = adapter.settings, sanitized(adapter.settings)
    # Such a start is taken out of the base again on loading, which needs all of it in memory.
    if harmless.get("init_lora_weights") != settings.get("init_lora_weights"):
        raise Unavailable(f"{settings['init_lora_weights']} changes the base model as it loads")
    if adapter.rows:
        model.resize_token_embeddings(adapter.rows, mean_resizing=False)
    with tempfile.TemporaryDirectory() as folder, bounded_patterns():
        Path(folder, "adapter_config.json").write_text(json.dumps(harmless))
        cpu = torch.device("cpu")
        state = {name: values_of(_lazy(cpu, name, how)) for name, how in adapter.tensors.items()}
        save_file(state, Path(folder, "adapter_model.safetensors"))
        return peft.PeftModel.from_pretrained(model, folder, torch_device=str(device))


def bare(model: transformers.PreTrainedModel) -> Any:
    """Without PEFT's wrapper, so that its modules have the base model's names."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def forward(model: transformers.PreTrainedModel, inputs: dict[str, Any]) -> Output:
    channel.tell(Midway("new pass"))
    torch.manual_seed(0)  # some models drop out even in eval mode
    device = next(model.parameters()).device
    try:
        output = model(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()})
    except (Unavailable, MemoryError, EOFError):
        raise
    except Exception as error:
        raise Unavailable(f"its forward pass fails: {one_line(error, 200)}") from error
    return main_output(output)


def main_output(output: object) -> Output:
    named = (
        output
        if isinstance(output, dict)
        else dict(enumerate(output if isinstance(output, tuple) else [output]))
    )
    # A backbone gives a tuple of feature maps.
    named = {k: v[-1] if isinstance(v, tuple) and v else v for k, v in named.items()}
    floats = {
        k: v for k, v in named.items() if torch.is_tensor(v) and v.is_floating_point() and v.dim()
    }
    if not floats:
        raise Unavailable("its forward pass returns no scores")
    key = next((key for key in floats if "logits" in str(key)), next(iter(floats)))
    main = values_of(floats.pop(key)).cpu()
    others = {str(k): values_of(v).cpu() for k, v in floats.items() if "hidden_state" not in str(k)}
    return Output(main, "logits" in str(key) and main.shape[-1] > 1, others)
