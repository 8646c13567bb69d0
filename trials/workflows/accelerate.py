"""A loop under Accelerate, saved by `save_state`."""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator

from trials.architectures import Batch
from trials.training import Job, Workflow, adam, loop, stepper


def train(job: Job, safe: bool) -> Any:
    accelerator, model = Accelerator(cpu=True), job.model()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if job.resume:
        accelerator.load_state(str(job.resume))

    def step(batch: Batch) -> None:
        stepper(model, optimizer)(batch)
        schedule.step()

    loop(job, step, lambda folder: accelerator.save_state(str(folder), safe_serialization=safe))
    return model


WORKFLOWS = [
    Workflow(
        "accelerate", ["llama", "gpt2", "mixtral", "vit"], partial(train, safe=True), resumes=True
    ),
    Workflow("accelerate/bin", ["qwen3", "whisper"], partial(train, safe=False), resumes=True),
]
