"""FSDP2 on two ranks, saved as a distributed checkpoint."""

from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from trials.ranks import RANKS, on_ranks
from trials.training import Job, Workflow, adam, loop, stepper


def train(job: Job, with_config: bool) -> dict[str, torch.Tensor]:
    model = job.model()
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = adam(model)

    def save(folder: Path) -> None:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        if with_config and torch.distributed.get_rank() == 0:
            model.config.save_pretrained(folder)

    loop(job, stepper(model, optimizer), save)
    weights = model.state_dict()
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in weights.items()}


WORKFLOWS = [
    Workflow(name, models, partial(on_ranks, partial(train, with_config=with_config)))
    for name, models, with_config in (
        ("fsdp", ["llama", "gpt2", "t5"], False),
        ("fsdp/config", ["qwen3", "neox"], True),
    )
]
