"""A plain PyTorch loop, and the ways in which people save from one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trials.architectures import ARCHITECTURES
from trials.training import Job, Workflow, adam, loop, stepper


def train(job: Job, save: Callable[[Job, Any, Any, Path], None]) -> Any:
    model = job.model()
    optimizer = adam(model)
    if job.resume:
        saved = torch.load(job.resume)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    loop(job, stepper(model, optimizer), partial(save, job, model, optimizer))
    return model


def pretrained(job: Job, model: Any, _: Any, folder: Path, shard_size: str = "1GB") -> None:
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer := job.tokenizer():
        tokenizer.save_pretrained(folder)


def pickled(_job: Job, model: Any, _: Any, folder: Path) -> None:
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def nested(_: Job, model: Any, optimizer: Any, folder: Path) -> None:
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}
    torch.save(saved, folder / "last.pt")


WORKFLOWS = [
    Workflow("loop/pretrained", list(ARCHITECTURES)[::2], partial(train, save=pretrained)),
    Workflow(
        "loop/sharded",
        ["llama", *list(ARCHITECTURES)[1::2]],
        partial(train, save=partial(pretrained, shard_size="20KB")),
    ),
    Workflow("loop/bin", ["llama", "gpt2", "t5", "resnet"], partial(train, save=pickled)),
    Workflow(
        "loop/dict",
        ["neox", "qwen3", "bart", "resnet"],
        partial(train, save=nested),
        resumes=True,
        file="last.pt",
    ),
]
