"""What a checkpoint records about the run that wrote it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ckptdiff.containers.records import Record
from ckptdiff.core.checkpoint import Checkpoint, Config, Part
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.releases import release_of
from ckptdiff.loaders.side_files import TRAINER_STATE, json_object
from ckptdiff.loaders.state_dicts import parameter_groups
from ckptdiff.loaders.training_arguments import ARGUMENTS
from ckptdiff.loaders.training_files import parameter_steps, state_file, writer_of


@dataclass(frozen=True)
class Training:
    """Whatever is absent or damaged is empty here; other rules report that."""

    checkpoint: Checkpoint

    @cached_property
    def writer(self) -> str | None:
        checkpoint = self.checkpoint
        resumable = checkpoint.owns_folder and not checkpoint.folder.published
        return writer_of(checkpoint.folder) if resumable else None

    def _saved(self, name: str) -> Config:
        file = state_file(self.checkpoint, name) if self.checkpoint.owns_folder else None
        root = file and file.root
        content = root.attributes if isinstance(root, Record) else root
        return content if isinstance(content, dict) else {}

    @cached_property
    def arguments(self) -> Config:
        """It may hold an access token: never show it whole."""
        return self._saved(ARGUMENTS)

    @cached_property
    def state(self) -> Config:
        return json_object(self.checkpoint.folder.files.get(TRAINER_STATE)) if self.writer else {}

    @cached_property
    def history(self) -> list[Config]:
        entries = self.state.get("log_history")
        entries = entries if isinstance(entries, list) else []
        return [e for e in entries if isinstance(e, dict) and type(e.get("step")) is int]

    @cached_property
    def optimizer(self) -> Part:
        checkpoint = self.checkpoint
        if "optimizer" not in checkpoint.parts or checkpoint.folder.published:
            return Part()
        part = checkpoint.part("optimizer")
        return part if part.state and not part.damage else Part()

    @cached_property
    def engine(self) -> Config:
        """What DeepSpeed saved with the model: its counters, and its scheduler if it has one."""
        checkpoint = self.checkpoint
        name = "partitions" if "partitions" in checkpoint.parts else "model"
        files = checkpoint.part(name).files if checkpoint.format.has_engine else []
        roots = (file.root for file in files if isinstance(file.root, dict))
        return next((root for root in roots if "module" in root), {})

    @cached_property
    def groups(self) -> list[Config]:
        return parameter_groups(self.optimizer.state or {})

    @cached_property
    def parameter_steps(self) -> dict[object, int]:
        return parameter_steps(self.optimizer)

    @property
    def optimizer_steps(self) -> int | None:
        return max(self.parameter_steps.values(), default=None)

    @property
    def scheduler_steps(self) -> int | None:
        scheduler = self._saved("scheduler.pt") or self._saved("scheduler.bin")
        # A plateau scheduler counts evaluations.
        return None if "patience" in scheduler else whole_number(scheduler.get("last_epoch"))

    @property
    def scales_gradients(self) -> bool:
        return "scaler.pt" in self.checkpoint.folder.files or self.arguments.get("fp16") is True

    @property
    def logged_overflows(self) -> int:
        """The scaler skipped at least these steps. With a fused optimizer nothing else shows it."""
        norms = (entry.get("grad_norm") for entry in self.history if self.scales_gradients)
        return sum(isinstance(norm, float) and not math.isfinite(norm) for norm in norms)

    @property
    def processes(self) -> int | None:
        if self.writer == "accelerate":
            return sum(name.startswith("random_states_") for name in self.checkpoint.folder.files)
        state = self.arguments.get("distributed_state")
        fields = state.attributes if isinstance(state, Record) else {}
        return whole_number(fields.get("num_processes"))

    @property
    def batch_sizes(self) -> list[int]:
        """From the size asked for to the one in use, by way of those tried in between."""
        asked = whole_number(self.arguments.get("per_device_train_batch_size"))
        used = whole_number(self.state.get("train_batch_size"))
        if not (asked and used and self.arguments.get("auto_find_batch_size") is True):
            return []
        asked *= whole_number(self.arguments.get("_n_gpu")) or 1
        # Accelerate has halved the size, and has taken a tenth off it.
        ladders = [ladder for f in (0.9, 0.5) if (ladder := _ladder(asked, used, f))[-1] == used]
        if () < release_of((self.checkpoint.config or {}).get("transformers_version")) < (4, 53):
            ladders.reverse()
        return (ladders[0] if ladders else [asked, used]) if used < asked else []


def _ladder(start: int, floor: int, factor: float) -> list[int]:
    sizes = [start]
    while sizes[-1] > floor:
        sizes.append(int(sizes[-1] * factor))
    return sizes


def whole_number(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
