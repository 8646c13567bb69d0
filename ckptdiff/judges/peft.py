"""PEFT as the judge of an adapter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ckptdiff.core.checkpoint import Config
from ckptdiff.judges.answers import Blueprint, Change, Headers, Prediction
from ckptdiff.judges.transformers import TransformersJudge


@dataclass(frozen=True)
class PeftJudge:
    """The blueprint is the base model's; a prediction's names are as an adapter file has them."""

    call: ClassVar[str] = "PeftModel.from_pretrained"
    strict: ClassVar[bool] = False

    base: TransformersJudge
    settings: Config  # adapter_config.json

    @property
    def library(self) -> str:
        return f"peft {self.base.environment.version('peft')}"

    @property
    def blueprint(self) -> Blueprint:
        return self.base.blueprint

    def predict(self, headers: Headers) -> Prediction:
        shapes = {name: shape for name, (_, shape) in headers.items()}
        return Prediction(**self.base.ask("adapter.predict", self.settings, shapes))

    def changes(self, headers: Headers) -> list[Change]:
        shapes = {name: shape for name, (_, shape) in headers.items()}
        return [Change(**each) for each in self.base.ask("adapter.changes", self.settings, shapes)]
