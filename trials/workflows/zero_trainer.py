"""ZeRO under Trainer on two ranks, whose checkpoints hold the shards and a whole model."""

import shutil
from functools import partial

import torch
import transformers

from fixtures.write_partitions import started_deepspeed
from trials.ranks import on_ranks
from trials.training import OLD_STEP, STEPS, Job, Workflow, trainer_arguments


def train(job: Job) -> dict[str, torch.Tensor]:
    started_deepspeed()
    zero = {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    arguments = trainer_arguments(job) | {
        "use_cpu": False,  # which would switch DeepSpeed off
        "optim": "adamw_torch",
        "deepspeed": {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero},
    }
    rows = job.architecture.batch(32, seed=0)["input_ids"]
    trainer = transformers.Trainer(
        job.model(),
        transformers.TrainingArguments(**arguments),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    trainer.train(resume_from_checkpoint=job.resume and str(job.resume))
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0 and not job.resume:
        shutil.move(job.folder / f"run/checkpoint-{OLD_STEP}", job.old)
        shutil.move(job.folder / f"run/checkpoint-{STEPS}", job.new)
    return trainer.model.state_dict()


WORKFLOWS = [
    Workflow("zero/trainer", ["llama"], partial(on_ranks, train), resumes=True, needs="deepspeed")
]
