"""What an explanation works with, and the record of what it saw and what it concluded."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ckptdiff.backends import TransformersBackend, Unavailable
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.diagnosis import Options
from ckptdiff.explainer.text import unwrapped_lines
from ckptdiff.model import Model

NUMBER = r"(\d{1,12})"
_SPACE = re.compile(r"(\\.|\[[^\]]*\])| (?![?*+{])")  # in a pattern, outside its classes


@dataclass
class Question:
    text: str
    reference: Model | None
    options: Options
    checkpoint: Checkpoint | None = None
    has_files: bool = False
    observed: list[str] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    settled: bool = False  # explained, though as harmless

    @cached_property
    def sentence(self) -> str:
        """The text on one line."""
        return unwrapped_lines(self.text)

    def last(self, pattern: str) -> re.Match[str] | None:
        """In a log, the error that ended the run comes last."""
        # Rejoining a wrapped line may have lost the space at which it was broken.
        pattern = _SPACE.sub(lambda match: match[1] or " ?", pattern)
        match = None
        for match in re.finditer(pattern, self.sentence):  # noqa: B007
            pass
        return match

    def without_files(self, limit: str) -> None:
        """Says what the text alone cannot show, unless the checkpoint is verified beside it."""
        self.inferred += [] if self.has_files else [limit]

    def skip(self, check: str, reason: str) -> None:
        if Skipped(check, reason) not in self.skipped:
            self.skipped.append(Skipped(check, reason))

    @cached_property
    def model(self) -> TransformersBackend:
        """Under the class that was asked for, else the one that the text names, else its own."""
        if self.options.backend:
            raise Unavailable("that takes a transformers model or its config")
        if self.reference is None:
            raise Unavailable("none was given; name it with --against MODEL, or --checkpoint CKPT")
        config, options = self.reference.config, self.options
        model = TransformersBackend(config, options.environment, options.model_class)
        named = re.findall(
            r"(?:state_dict for|initializing|weights of) (\w{1,80})|(\w{1,80}) LOAD REPORT"
            r"|(\w{1,80})\.forward\(",
            self.sentence,
        )
        if options.model_class or not named:
            return model
        known = model.classes()
        chosen = next((name for names in named for name in names if name in known), None)
        return TransformersBackend(config, options.environment, chosen)
