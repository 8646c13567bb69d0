"""A full fine-tune under transformers' Trainer."""

from typing import Any

from trials.architectures import ARCHITECTURES
from trials.training import Job, Workflow, with_trainer


def train(job: Job) -> Any:
    return with_trainer(job, job.model())


def train_frozen(job: Job) -> Any:
    model = job.model()
    model.get_input_embeddings().requires_grad_(False)
    return with_trainer(job, model, optim="adafactor")


WORKFLOWS = [
    Workflow("trainer", list(ARCHITECTURES), train, resumes=True, takes_callbacks=True),
    Workflow("trainer/frozen", ["llama", "bert"], train_frozen, resumes=True, takes_callbacks=True),
]
