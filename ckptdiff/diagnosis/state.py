"""What the user asked for, and the checkpoint as the fixes so far would leave it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ckptdiff.adapters.adapter import Adapter
from ckptdiff.backends import Backend, Environment
from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.core.files import Source
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.effects import Known
from ckptdiff.diagnosis.training import Training
from ckptdiff.loaders.adapters import config_path, in_adapter_file, is_adapter, is_diffusion_lora
from ckptdiff.loaders.side_files import json_object, with_changes
from ckptdiff.loaders.state_dicts import holder_of
from ckptdiff.model import Model, model_of
from ckptdiff.model.runner import Runner
from ckptdiff.stats import Workers


@dataclass(frozen=True)
class Server:
    url: str
    model: str | None
    runner: Runner  # for the local model


@dataclass(frozen=True)
class Options:
    part: str | None = None
    model_class: str | None = None
    weights: str | None = None
    config_edits: Config = field(default_factory=dict)
    renames: dict[str, str | None] = field(default_factory=dict)  # None for those of --drop
    shapes_only: bool = False
    repairing: bool = False
    must_fit: bool = True  # whether it is to load into MODEL, and was not just trained from it
    to_torch_file: bool = False  # which can hold all that a torch file as input does
    reads_once: bool = False  # leave out what takes a second pass over the weights
    ignore: frozenset[str] = frozenset()
    one_of_several: bool = False  # a part of a pipeline, which fine-tuning may well leave as it was
    traced: bool = False  # trace checks its source, and the checkpoints inside it, by itself
    flags: frozenset[str] = frozenset()  # the lossy fixes allowed, as their command-line flags
    workers: Workers = field(default_factory=Workers)
    runner: Runner | None = None  # with --run
    server: Server | None = None
    ignore_in: Callable[[str], Iterable[str]] = lambda _: ()  # for trace: further rules, by path
    source: Model | None = None  # what it claims to be a copy of
    backend: Backend | None = None  # in place of transformers and a config
    environment: Environment = field(default_factory=Environment)


class State:
    """`draft.config` is what the tensors are checked against: MODEL's, or the checkpoint's own."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config | None,
        reference: Model | None,
        options: Options,
    ) -> None:
        self.checkpoint, self.reference, self.options = checkpoint, reference, options
        self.training = Training(checkpoint)
        self.part_name = options.part or checkpoint.parts[0]
        self.stored = model_of(checkpoint, options.environment, self.part_name)
        part = checkpoint.part(self.part_name)
        # Unless PEFT saved it as its own, diffusers loads it.
        by_peft = in_adapter_file(part) or "base" in checkpoint.parts
        self.is_diffusion_lora = is_diffusion_lora(part) and not by_peft
        self.is_adapter = is_adapter(checkpoint, self.part_name) and not self.is_diffusion_lora
        # An adapter is checked against its base by rules of its own; the others see no model.
        own_rules = self.is_adapter or self.is_diffusion_lora or checkpoint.format.exporter
        self.draft = Draft.of(part, None if own_rules or options.backend else config)
        lost = {part.tensors[n] for d in part.damage for n in d.lost if n in part.tensors}
        self.known = Known(unreadable=lost)
        self._adapter = Adapter(self.stored, checkpoint.folder, reference)
        self._model: tuple[Draft, Model] | None = None

    @property
    def model(self) -> Model:
        """With the fixes so far. Without a config of its own it has MODEL's."""
        if self._model is None or self._model[0] is not self.draft:
            self._model = self.draft, self.model_of(self.draft)
        return self._model[1]

    def model_of(self, draft: Draft) -> Model:
        settings = draft.side_files.get(self.adapter_config_path, self.stored.adapter_settings)
        return replace(
            self.stored,
            config=draft.config or (self.reference.config if self.reference else {}),
            folder=with_changes(self.stored.folder, draft.side_files),
            given=draft.tensors,
            class_name=self.options.model_class,
            adapter_settings=json_object(settings) if isinstance(settings, Source) else settings,
            renders=self.options.runner is not None,
        )

    @property
    def adapter(self) -> Adapter:
        return self.adapter_of(self.draft)

    def adapter_of(self, draft: Draft) -> Adapter:
        model = self.model if draft is self.draft else self.model_of(draft)
        return replace(self._adapter, model=replace(model, config=self.stored.config))

    @property
    def adapter_config_path(self) -> str:
        return config_path(self.checkpoint, self.part_name)

    def with_adapter_config(self, config: Config) -> Draft:
        return self.draft.with_files({self.adapter_config_path: config})

    @property
    def keeps_file_form(self) -> bool:
        """Whether a repaired copy is the input file over again, with all its other entries."""
        files = self.checkpoint.part(self.part_name).files
        one_file = len(files) == 1 and not self.checkpoint.owns_folder
        return (
            self.options.to_torch_file
            and one_file
            and files[0].container == "torch"
            and holder_of(files[0].root, self.checkpoint.part(self.part_name)) is not None
        )

    @property
    def checks_optimizer(self) -> bool:
        """A repair that leaves the optimizer behind need not read it."""
        wanted = self.checkpoint.keeps_layout or self.keeps_file_form or not self.options.repairing
        return wanted and self.part_name == "model"
