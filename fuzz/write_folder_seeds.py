"""The smallest saves that the real writers make: python -m fuzz.write_folder_seeds

The fuzzer reads a whole folder for each input, so its speed depends on their size. This needs
DeepSpeed, installed as fixtures/write_partitions.py says.
"""

import os
import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from fixtures.write_partitions import on_ranks, started_deepspeed
from fuzz.targets import FOLDERS

RANKS = 2


def write_fsdp():
    model = fully_shard(torch.nn.Linear(2, 3, bias=False), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state, moments = get_state_dict(model, optimizer)
    moments["param_groups"] = [{"lr": 0.1}]
    # A relative path, as the metadata records it.
    dcp.save({"model": state, "optimizer": moments, "step": 1}, checkpoint_id="dcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("slices", save_distributed=True))
    (FOLDERS / "dtensor").mkdir(exist_ok=True)
    for name, content in (("model", state), ("optimizer", moments)):
        torch.save(content, f"dtensor/{name}_rank{dist.get_rank()}.pt")


def write_zero(stage):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    partitioning = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
    engine, *_ = started_deepspeed().initialize(
        model=model,
        optimizer=torch.optim.AdamW(p for p in model.parameters() if p.requires_grad),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": partitioning},
    )
    engine.backward(engine(torch.ones(1, 2)).sum())
    engine.step()
    engine.save_checkpoint(".", tag=f"zero{stage}", save_latest=False)


def write_all():
    os.chdir(FOLDERS)
    torch.manual_seed(0)
    write_fsdp()
    for stage in (2, 3):
        write_zero(stage)


if __name__ == "__main__":
    shutil.rmtree(FOLDERS, ignore_errors=True)
    FOLDERS.mkdir()
    on_ranks(RANKS, write_all)
    for converter in FOLDERS.glob("*.py"):  # DeepSpeed copies its own in
        converter.unlink()
