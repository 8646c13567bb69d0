"""Trains each workflow once on each architecture. The saves owe nothing to ckptdiff."""

import hashlib
import inspect
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from fixtures import writers
from trials import adapters, architectures, library, modules_of, ranks, training
from trials.architectures import ARCHITECTURES, VOCABULARY
from trials.library import Loaded
from trials.training import Job, Workflow

_MODULES = {w.name: (w, m) for m in modules_of("trials.workflows").values() for w in m.WORKFLOWS}
WORKFLOWS = {name: workflow for name, (workflow, _) in _MODULES.items()}


class Unsound(Exception):
    """The libraries do not give back what a workflow trained, so it can judge nothing."""


def same_logits(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    return torch.allclose(a, b, rtol=1e-5, atol=2e-5)


@dataclass(frozen=True)
class Save:
    workflow: Workflow
    job: Job
    logits: torch.Tensor
    """Those of the model in memory, as training left it."""
    vocabulary: int

    def within(self, folder: Path) -> Path:
        return folder / (self.workflow.file or "")

    @cached_property
    def reader(self) -> library.Reader:
        return library.reader_of(self.within(self.job.new))

    @property
    def partitioned(self) -> bool:
        return self.reader in library.PARTITIONED

    def load(self, path: Path) -> Loaded:
        return library.load(self.reader, path, self.job, self.vocabulary)

    def load_output(self, path: Path) -> Loaded:
        return library.load(library.reader_of(path, self.reader), path, self.job, self.vocabulary)

    @cached_property
    def trained(self) -> Loaded:
        loaded = self.load(self.within(self.job.new))
        if loaded.tokenizer_error or not same_logits(loaded.logits, self.logits):
            cause = loaded.error or loaded.tokenizer_error or "other logits"
            raise Unsound(f"{self.job.new} does not load as it was trained: {cause}")
        return loaded

    @cached_property
    def earlier(self) -> Loaded:
        return self.load(self.within(self.job.old))

    def resume(self, path: Path) -> Loaded:
        """The training script again, for one more step."""
        with tempfile.TemporaryDirectory() as scratch:
            job = replace(self.job, folder=Path(scratch), resume=path)
            try:
                model = self.workflow.train(job)
            except library.FAILURES as error:
                return Loaded(error=library.brief(error))
        return Loaded(logits=library.logits_of(model, job, self.vocabulary))

    @cached_property
    def resumed(self) -> Loaded:
        return self.resume(self.within(self.job.new))


def _stamp(*sources: Any) -> str:
    """Changes with whatever would change the files. Adapters record their base's absolute path."""
    texts = [inspect.getsource(s) if inspect.ismodule(s) else str(s) for s in sources]
    texts += map(version, ("torch", "transformers", "accelerate", "peft", "trl"))
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:8]


def _base(cache_folder: Path, name: str) -> Path:
    architecture = ARCHITECTURES[name]
    folder = cache_folder / "bases" / f"{name}-{_stamp(architectures, writers)}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            architecture.base().save_pretrained(partial)
            if architecture.reads_text:
                writers.tokenizer(pad_token="<unk>").save_pretrained(partial)
            partial.rename(folder)
    return folder


@cache
def save_of(cache_folder: Path, workflow_name: str, architecture: str) -> Save:
    workflow, module = _MODULES[workflow_name]
    base = _base(cache_folder, architecture)
    stamp = _stamp(base, module, training, adapters, ranks)
    folder = cache_folder / "saves" / f"{workflow_name.replace('/', '-')}-{architecture}-{stamp}"
    job = Job(ARCHITECTURES[architecture], base, folder)
    with FileLock(f"{folder}.lock"):
        if not (folder / "truth.pt").exists():
            shutil.rmtree(folder, ignore_errors=True)
            model = workflow.train(job)
            vocabulary = getattr(model.config, "vocab_size", VOCABULARY)
            torch.save((library.logits_of(model, job, vocabulary), vocabulary), folder / "truth.pt")
    return Save(workflow, job, *torch.load(folder / "truth.pt"))
