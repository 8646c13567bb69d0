"""What Trainer and Accelerate write beside the weights."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from ckptdiff.containers import read_among_others
from ckptdiff.core.checkpoint import Checkpoint, Part, WeightFile
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder
from ckptdiff.core.formats import BY_NAME, Format, Writer
from ckptdiff.core.tensors import Tensor
from ckptdiff.loaders.side_files import (
    CONFIG,
    TRAINER_STATE,
    is_model_config,
    json_object,
    read_json,
)
from ckptdiff.loaders.state_dicts import optimizer_of

TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
_OPTIMIZER_FILE = re.compile(r"(optimizer(?:_\d+)?)\.(?:pt|bin)")
_TRAINER_TRACE = re.compile(r"training_args\.bin|pytorch_model_fsdp(_0|\.bin)|global_step\d+")
STATE_FILE = re.compile(
    r"(?:optimizer|scheduler|sampler|dl_state_dict)(?:_\d+)?\.(?:pt|bin)|scaler\.pt"
    r"|training_args\.bin|rng_state(?:_\d+)?\.pth|(?:random_states|custom_checkpoint)_\d+\.pkl"
)


def writer_of(folder: Folder) -> Writer | None:
    """Which library saved training state here: "trainer", "accelerate" or neither."""
    files = folder.files
    # Hand-written loops use these two names as well, but leave none of Trainer's other traces.
    has_state = "optimizer.pt" in files or "scheduler.pt" in files
    traces = map(_TRAINER_TRACE.fullmatch, (*files, *folder.folders))
    if TRAINER_STATE in files or (has_state and any(traces)):
        return "trainer"
    if any(name in files for name in ("random_states_0.pkl", "optimizer.bin", "scheduler.bin")):
        return "accelerate"
    if "training_args.bin" in files and TRAINER_FOLDER.fullmatch(folder.name):
        return "trainer"
    return None


def format_of(folder: Folder, otherwise: Format) -> Format:
    writer = writer_of(folder)
    return BY_NAME[writer] if writer else otherwise


def folder_checkpoint(
    folder: Folder, format: Format, openers: dict[str, Callable[[], Part]]
) -> Checkpoint:
    """These parts, with the config, the optimizers and the step that lie beside them."""
    config, _ = read_json(folder.files.get(CONFIG))
    checkpoint = Checkpoint(
        folder.path,
        format,
        folder,
        dict(openers),
        config=config if is_model_config(config) else None,
    )
    for name in folder.files:
        if match := _OPTIMIZER_FILE.fullmatch(name):
            checkpoint.openers.setdefault(match[1], partial(_open_optimizer, checkpoint, name))
    checkpoint.find_step = partial(_step, checkpoint)
    return checkpoint


def state_file(checkpoint: Checkpoint, name: str) -> WeightFile | None:
    """Parsed once, however many rules ask."""
    if name in checkpoint.folder.files and name not in checkpoint.state_files:
        source = checkpoint.folder.files[name]
        checkpoint.state_files[name] = read_among_others(source, CkptdiffError)
    return checkpoint.state_files.get(name)


def _open_optimizer(checkpoint: Checkpoint, name: str) -> Part:
    file = state_file(checkpoint, name)
    return optimizer_of(file) if file else Part()


def _step(checkpoint: Checkpoint) -> int | None:
    step = json_object(checkpoint.folder.files.get(TRAINER_STATE)).get("global_step")
    return step if type(step) is int and abs(step) < 2**63 else optimizer_step(checkpoint)


def optimizer_step(checkpoint: Checkpoint) -> int | None:
    """The optimizer's own count. Accelerate's counters mislead, and plain files may have none."""
    if "optimizer" not in checkpoint.parts or checkpoint.folder.published:
        return None
    return max(parameter_steps(checkpoint.part("optimizer")).values(), default=None)


def parameter_steps(optimizer: Part) -> dict[object, int]:
    steps = {}
    for key, slots in (optimizer.state or {}).get("state", {}).items():
        step = slots.get("step") if isinstance(slots, dict) else None
        if isinstance(step, Tensor) and step.numel == 1:
            step = step.values()[0].item()
        if isinstance(step, (int, float)) and 0 <= step < 2**63:
            steps[key] = int(step)
    return steps
