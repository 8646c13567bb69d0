"""Loads a save as its user would, with the real libraries. Nothing here imports ckptdiff."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from trials.training import Job

Reader = Callable[[Path, Job, int], tuple[Any, list[str]]]
"""From a path, its job and its vocabulary: the model, and the keys that the library reports."""

FAILURES = (Exception, CheckpointException)  # the latter is a BaseException


@dataclass(frozen=True)
class Loaded:
    error: str | None = None
    reported: list[str] = field(default_factory=list)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    logits: torch.Tensor | None = None
    tokenizer_error: str | None = None


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def logits_of(model: Any, job: Job, vocabulary: int) -> torch.Tensor:
    batch = job.architecture.batch(2, seed=100, vocabulary=vocabulary)
    labels = batch.pop("labels")
    if job.architecture.task in ("Seq2SeqLM", "SpeechSeq2Seq"):
        batch["decoder_input_ids"] = labels
    with torch.no_grad():
        return model.eval()(**batch).logits.float()


def load(reader: Reader, path: Path, job: Job, vocabulary: int) -> Loaded:
    torch.manual_seed(1)
    try:
        model, reported = reader(path, job, vocabulary)
        logits = logits_of(model, job, vocabulary)
    except FAILURES as error:
        return Loaded(error=brief(error))
    state = model.state_dict()
    weights = {n: t.float().clone() for n, t in state.items() if t.is_floating_point()}
    return Loaded(None, reported, weights, logits, _tokenizer_error(path, model))


def _tokenizer_error(path: Path, model: Any) -> str | None:
    if not any(path.glob("tokenizer*.json")):
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        model.get_input_embeddings()(torch.tensor([[max(tokenizer.get_vocab().values())]]))
    except Exception as error:
        return brief(error)
    return None


def reader_of(path: Path, saved_with: Reader | None = None) -> Reader:
    """A repaired model folder or adapter must still load as one, whatever files it has."""
    if path.is_file():
        return _state_file
    if (path / ".metadata").exists():
        return _distributed
    exported = saved_with is _pretrained or (path / "model.safetensors").exists()
    if any(path.glob("global_step*")) and not exported:
        return _zero
    if saved_with is _adapter or (path / "adapter_config.json").exists():
        return _adapter
    if saved_with is _pretrained or (path / "config.json").exists():
        return _pretrained
    return _state_folder


def _pretrained(path: Path, job: Job, _: int) -> tuple[Any, list[str]]:
    model, report = job.architecture.auto_class.from_pretrained(path, output_loading_info=True)
    return model, sorted(str(key) for keys in report.values() for key in keys)


def _adapter(path: Path, job: Job, vocabulary: int) -> tuple[Any, list[str]]:
    def base() -> Any:
        model = job.architecture.auto_class.from_pretrained(job.base)
        if vocabulary != getattr(model.config, "vocab_size", vocabulary):
            model.resize_token_embeddings(vocabulary)
        return model

    reports = []

    # from_pretrained keeps the report of its load to itself.
    def watched(self: Any, *arguments: Any, **options: Any) -> Any:
        reports.append(original(self, *arguments, **options))
        return reports[-1]

    original = peft.PeftModel.load_adapter
    with mock.patch.object(peft.PeftModel, "load_adapter", watched):
        model = peft.PeftModel.from_pretrained(base(), str(path))
    return model, [key for each in reports for key in (*each.missing_keys, *each.unexpected_keys)]


def _into_model(state: dict[str, Any], job: Job, config: Path) -> tuple[Any, list[str]]:
    architecture = job.architecture
    if config.exists():
        model = architecture.auto_class.from_config(transformers.AutoConfig.from_pretrained(config))
    else:
        model = architecture.fresh()
    report = model.load_state_dict(state.get("model", state), strict=False)
    return model, [*report.missing_keys, *report.unexpected_keys]


def _state_file(path: Path, job: Job, _: int) -> tuple[Any, list[str]]:
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path)
    return _into_model(state, job, path.with_name("config.json"))


def _state_folder(path: Path, job: Job, vocabulary: int) -> tuple[Any, list[str]]:
    """As Accelerate's `load_state` chooses."""
    safe = path / "model.safetensors"
    return _state_file(safe if safe.exists() else path / "pytorch_model.bin", job, vocabulary)


def _distributed(path: Path, job: Job, _: int) -> tuple[Any, list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        dcp_to_torch_save(path, f"{scratch}/whole.pt")
        return _into_model(torch.load(f"{scratch}/whole.pt"), job, path / "config.json")


def _zero(path: Path, job: Job, _: int) -> tuple[Any, list[str]]:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    state = get_fp32_state_dict_from_zero_checkpoint(str(path))
    return _into_model(state, job, path / "config.json")


PARTITIONED = (_distributed, _zero)
