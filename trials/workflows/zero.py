"""DeepSpeed's ZeRO on two ranks."""

from functools import partial

import torch

from fixtures.write_partitions import started_deepspeed
from trials.architectures import Batch
from trials.ranks import on_ranks
from trials.training import Job, Workflow, adam, loop


def train(job: Job, stage: int) -> dict[str, torch.Tensor]:
    deepspeed, model = started_deepspeed(), job.model()
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": stage == 3},
        "zero_optimization": {"stage": stage, **buckets},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=settings)

    def step(batch: Batch) -> None:
        engine.backward(engine(**batch).loss)
        engine.step()

    loop(job, step, engine.save_checkpoint)
    gather = deepspeed.utils.safe_get_full_fp32_param
    return {name: gather(parameter) for name, parameter in model.named_parameters()}


WORKFLOWS = [
    Workflow(f"zero/{n}", models, partial(on_ranks, partial(train, stage=n)), needs="deepspeed")
    for n, models in ((1, ["neox"]), (2, ["llama", "gpt2"]), (3, ["llama", "qwen3"]))
]
