"""The two questions that every judge answers."""

from __future__ import annotations

from typing import Protocol

from ckptdiff.judges.answers import Blueprint, Headers, Prediction


class Judge(Protocol):
    """One model in one library. Both questions raise Unavailable if it cannot be built."""

    @property
    def call(self) -> str:
        """The library's name for loading, such as from_pretrained."""

    @property
    def strict(self) -> bool:
        """Whether that call raises over a missing or an unexpected name."""

    @property
    def library(self) -> str:
        """With its version, such as "transformers 5.27.1"."""

    @property
    def blueprint(self) -> Blueprint:
        """What the model holds."""

    def predict(self, headers: Headers) -> Prediction:
        """What loading tensors of these names and shapes would report."""
