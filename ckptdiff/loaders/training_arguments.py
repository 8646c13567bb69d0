"""Those of Trainer's arguments that change what training does."""

from __future__ import annotations

from ckptdiff.containers.records import Record
from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.loaders.training_files import state_file

ARGUMENTS = "training_args.bin"
_DATA = "Trainer finds its place in the data from these, so samples are repeated or skipped"
_SCHEDULE = "the learning-rate schedule is recomputed"
_OVERRIDDEN = "the saved optimizer and scheduler override that, so it has no effect"
# Only these are ever shown: the file also holds access tokens.
EFFECTS = {
    **dict.fromkeys(("per_device_train_batch_size", "gradient_accumulation_steps"), _DATA),
    **dict.fromkeys(("processes", "seed", "data_seed", "packing"), _DATA),
    **dict.fromkeys(("max_steps", "num_train_epochs", "lr_scheduler_type"), _SCHEDULE),
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), _SCHEDULE),
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_beta1", "adam_beta2"), _OVERRIDDEN),
    **dict.fromkeys(
        ("optim", "max_grad_norm", "bf16", "fp16"), "the updates are computed differently"
    ),
    **dict.fromkeys(
        ("max_length", "max_seq_length"), "samples are truncated at a different length"
    ),
    "label_smoothing_factor": "the loss is another",
}


def arguments_of(checkpoint: Checkpoint) -> Config:
    file = state_file(checkpoint, ARGUMENTS) if checkpoint.owns_folder else None
    given = file.root.attributes if file and isinstance(file.root, Record) else {}
    if isinstance(state := given.get("distributed_state"), Record):
        given["processes"] = state.attributes.get("num_processes")
    # An enum is pickled as a call with its value.
    plain = {n: v.args[-1] if isinstance(v, Record) and v.args else v for n, v in given.items()}
    return {name: plain[name] for name in EFFECTS if isinstance(plain.get(name), (str, int, float))}


def changed_between(old: Config, new: Config) -> dict[str, tuple[object, object]]:
    pairs = {name: (old[name], new[name]) for name in old if name in new}
    return {name: (a, b) for name, (a, b) in pairs.items() if repr(a) != repr(b) and a != b}
