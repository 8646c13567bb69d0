"""Runs models in the worker, and serves it the values that it cannot read from a file itself."""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckptdiff.backends import Environment, Unavailable
from ckptdiff.backends.answers import Midway
from ckptdiff.backends.outputs import (
    AdapterToRun,
    Answered,
    Chatting,
    Outputs,
    Prompt,
    Reply,
    RunRequest,
    SampleUsed,
    Scored,
    Scores,
    SideBySide,
    TensorHandle,
)
from ckptdiff.backends.records import in_worker
from ckptdiff.backends.sample_text import SAMPLE_TEXT
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Skipped
from ckptdiff.core.names import brief
from ckptdiff.core.progress import Progress
from ckptdiff.core.tensors import Stored, Tensor
from ckptdiff.loaders.harmless import harmless_copies, has_tokenizer, write_copies
from ckptdiff.model.model import Model

_SAMPLE_TOKENS, _MOST_TOKENS = 256, 512


class RunFailed(Unavailable):
    """The run was tried and gave no result, as when it needs too much memory."""


def not_run(check: str, reason: Unavailable, lead_in: str = "") -> Skipped:
    """A run that failed leaves the user without an answer; one that was never tried is listed."""
    return Skipped(check, f"{lead_in}{reason}", failed=isinstance(reason, RunFailed))


@dataclass(frozen=True)
class Runner:
    """Every method raises Unavailable, with the reason, for a model that cannot be run."""

    environment: Environment
    text: str | None = None  # the user's own
    device: str = "cpu"

    @in_worker("examine.examine")
    def run(self, model: Model) -> Outputs: ...

    @in_worker("examine.search")
    def search(self, model: Model) -> list[Scored]:
        """The model as it is, then the config edits that change no shape and lower its loss."""

    @in_worker("examine.losses_under")
    def losses_under(self, model: Model, possibilities: list[Config]) -> list[Scored]: ...

    @in_worker("divergence.compare")
    def run_both(self, a: Model, b: Model, rounded: dict[str, float]) -> SideBySide:
        """`rounded` has the tensors of A that B may hold rounded, each with the largest error."""

    @in_worker("generate.answer")
    def answer(self, model: Model, prompts: list[Prompt], chatting: Chatting) -> list[Answered]: ...

    @in_worker("score.score")
    def score(self, model: Model, replies: list[Reply], chatting: Chatting) -> list[Scores]: ...

    def notices(self, sample: SampleUsed) -> list[str]:
        if self.text is None:  # that the built-in sample is cut is no news
            return []
        if not sample.is_text:
            return ["--text was not used"]
        return [f"the text was cut to its first {sample.cut_to} tokens"] if sample.cut_to else []

    def ask(self, function: str, *arguments: object) -> object:
        server = _Server()
        with tempfile.TemporaryDirectory() as scratch:
            sent = [
                self._request(each, Path(scratch, str(n)), server)
                if isinstance(each, Model)
                else each
                for n, each in enumerate(arguments)
            ]
            try:
                return self.environment.run(function, *sent, serve=server.serve)
            except Unavailable as reason:
                raise RunFailed(str(reason)) from reason

    def _request(self, model: Model, folder: Path, server: _Server) -> RunRequest:
        model.fetch()
        model = model.standard()
        conversion, adapter = model.conversion, model.applied
        if conversion.not_undone or not model.config:
            raise Unavailable(conversion.not_undone or f"{model.name} has no config")
        if lost := conversion.left_out.keys() - conversion.stand_ins.keys():
            raise Unavailable(f"{model.name} has {brief(lost)}: {conversion.left_out[min(lost)]}")
        _ = model.backend.blueprint  # a model that cannot be built is not a run that failed
        folders = (model.folder, *model.lenders)
        tokenizer_folder = next(filter(has_tokenizer, folders), None)
        # Older processors are known only by the model's type.
        files = {"config.json": json.dumps({"model_type": model.config.get("model_type")}).encode()}
        files |= harmless_copies(tokenizer_folder) if tokenizer_folder else {}
        for each in reversed(folders):
            files |= {n: data for n, data in harmless_copies(each).items() if "processor" in n}
        folder.mkdir()
        write_copies(files, folder)
        return RunRequest(
            model.name,
            model.config,
            model.class_name,
            server.offer(model.tensors | conversion.stand_ins),
            AdapterToRun(
                adapter.settings, server.offer(adapter.tensors), [*adapter.replaces], adapter.rows
            )
            if adapter
            else None,
            str(folder),
            tokenizer_folder is not None,
            self.device,
            self.text or SAMPLE_TEXT,
            _MOST_TOKENS if self.text else _SAMPLE_TOKENS,
        )


class _Server:
    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._passes = self._total = 0
        self._progress = Progress("loading", 0)

    def offer(self, tensors: dict[str, Tensor]) -> dict[str, TensorHandle]:
        offered = {}
        for name, tensor in tensors.items():
            if tensor.dtype.kind not in ("float", "int") or tensor.dtype.bits < 8:
                raise Unavailable(f"{name} is stored as {tensor.dtype.name}")
            place = tensor.source.local_place(tensor.offset) if isinstance(tensor, Stored) else None
            number, shape = len(self._tensors), list(tensor.shape)
            offered[name] = TensorHandle(number, tensor.dtype.name, shape, *(place or (None, 0)))
            self._tensors.append(tensor)
        if not self._total:  # a pass reads about as much as the first model holds
            self._total = sum(tensor.nbytes for tensor in tensors.values())
            self._progress = Progress("loading", self._total)
        return offered

    def serve(self, request: Midway) -> memoryview | None:
        if request.kind == "new pass":
            self._passes += 1
            self._progress = Progress(f"running, pass {self._passes}", self._total)
        elif request.kind == "has read":
            self._progress.advance(request.size)
        else:
            out = np.empty(request.size, np.uint8)
            self._tensors[request.tensor].read_into(request.start, out)
            return out.data
        return None
