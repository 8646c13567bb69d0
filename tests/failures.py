"""Real failures of the real libraries, as the text that a user would paste."""

import multiprocessing
import os
import traceback
from pathlib import Path

import torch

from fixtures.writers import train


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception:
        return traceback.format_exc()
    return None


def _ddp_rank(rank, model, batches):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = Path("meeting").absolute().as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    wrapped = torch.nn.parallel.DistributedDataParallel(model.train())

    def steps():
        for batch in batches:
            wrapped(**batch)[0].mean().backward()

    Path(f"rank-{rank}.txt").write_text(error_of(steps) or "")


def ddp_error(model, batches):
    """Rank 0's traceback, or "" if every batch trains."""
    Path("meeting").unlink(missing_ok=True)
    context = multiprocessing.get_context("fork")  # a fresh process would import for seconds
    ranks = [
        context.Process(target=_ddp_rank, args=(n, model, batches), daemon=True) for n in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    return Path("rank-0.txt").read_text()


def opacus_error(model, batch_size, **inputs):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    private = GradSampleModule(model.train(), strict=False)
    trained = [parameter for parameter in private.parameters() if parameter.requires_grad]
    optimizer = DPOptimizer(
        torch.optim.SGD(trained, lr=0.1),
        noise_multiplier=1,
        max_grad_norm=1,
        expected_batch_size=batch_size,
    )

    def step():
        private(**inputs)[0].mean().backward()
        optimizer.step()

    return error_of(step)


def train_short_of_memory(model, fails, **settings):
    """`fails(call, ids)` says whether that forward pass runs out of memory."""
    calls = []

    def hook(_module, arguments):
        calls.append(None)
        if fails(len(calls), arguments[0]):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model.get_input_embeddings().register_forward_pre_hook(hook)
    return train(model, "run", auto_find_batch_size=True, **settings)
