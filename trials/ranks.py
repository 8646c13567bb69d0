"""Trains on two CPU ranks, which talk over gloo on the loopback interface."""

import contextlib
import io
import multiprocessing
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fixtures.write_partitions import run_rank
from trials.training import Job

RANKS = 2
Train = Callable[[Job], dict[str, torch.Tensor]]


def _train(train: Train, job: Job) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):
        gathered = train(job)
    if torch.distributed.get_rank() == 0:
        torch.save(gathered, job.folder / "gathered.pt")


def on_ranks(train: Train, job: Job) -> Any:
    """`train` returns the weights as its own library gathers them."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Forked from one server, the ranks of every run share a single import of the libraries.
    multiprocessing.set_forkserver_preload(["trials.saves", "torch._dynamo", "deepspeed"])
    job.folder.mkdir(parents=True, exist_ok=True)
    arguments = (RANKS, job.folder / "rendezvous", _train, (train, job))
    torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="forkserver")
    model = job.model()
    model.load_state_dict(torch.load(job.folder / "gathered.pt"), strict=False)
    return model
