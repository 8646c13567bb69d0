"""What a workflow is, and the steps that several of them share."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from trials.architectures import Architecture, Batch

OLD_STEP, STEPS = 2, 4
LEARNING_RATE = 1e-2


@dataclass(frozen=True)
class Job:
    """One run of a training script. It saves to `old` at OLD_STEP, and to `new` at STEPS."""

    architecture: Architecture
    base: Path
    folder: Path
    resume: Path | None = None
    """Go on from this save for one step, and save nothing."""
    callbacks: Sequence[Any] = ()

    @property
    def old(self) -> Path:
        return self.folder / "old"

    @property
    def new(self) -> Path:
        return self.folder / "new"

    def model(self) -> Any:
        transformers.set_seed(0)
        return self.architecture.auto_class.from_pretrained(self.base).train()

    def tokenizer(self) -> Any:
        if not self.architecture.reads_text:
            return None
        return transformers.AutoTokenizer.from_pretrained(self.base)


@dataclass(frozen=True)
class Workflow:
    name: str
    architectures: Sequence[str]
    train: Callable[[Job], Any]
    """Returns the trained model."""
    resumes: bool = False
    takes_callbacks: bool = False
    file: str | None = None
    """The checkpoint's name in the saved folder, if it is not the folder itself."""
    needs: str | None = None
    """A package that the development environment lacks."""


def trainer_arguments(job: Job) -> dict[str, Any]:
    return {
        "output_dir": str(job.folder / "run"),
        "max_steps": STEPS + bool(job.resume),
        "save_strategy": "no" if job.resume else "steps",
        "save_steps": OLD_STEP,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "report_to": [],
    }


def run_trainer(job: Job, trainer: Any) -> Any:
    for callback in job.callbacks:
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=job.resume and str(job.resume))
    for step, name in ((OLD_STEP, job.old), (STEPS, job.new)):
        if (saved := job.folder / f"run/checkpoint-{step}").exists():
            shutil.move(saved, name)
    return trainer.model


def with_trainer(job: Job, model: Any, **arguments: Any) -> Any:
    data = job.architecture.batch(16, seed=0)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            **trainer_arguments(job), remove_unused_columns=False, **arguments
        ),
        data_collator=transformers.default_data_collator,
        train_dataset=[{name: data[name][row] for name in data} for row in range(16)],
        processing_class=job.tokenizer(),
    )
    return run_trainer(job, trainer)


def loop(job: Job, step: Callable[[Batch], None], save: Callable[[Path], None]) -> None:
    for number in [STEPS + 1] if job.resume else range(1, STEPS + 1):
        step(job.architecture.batch(2, seed=number))
        if folder := {OLD_STEP: job.old, STEPS: job.new}.get(number):
            folder.mkdir(parents=True, exist_ok=True)
            save(folder)


def adam(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)


def stepper(model: Any, optimizer: Any) -> Callable[[Batch], None]:
    def step(batch: Batch) -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
