"""What became of the trained model, going by the library's load alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from trials.library import Loaded
from trials.saves import Save, same_logits

Kind = Literal["none", "raises", "drops", "shapeless", "other-model"]


@dataclass(frozen=True)
class Harm:
    """`shapeless`: every trained weight loads, and a config field changes the logits.

    `other-model`: two accidents fit each other, as a lost last layer and a config with one layer
    fewer do, so that the library loads every stored weight and misses none.
    """

    kind: Kind
    detail: str = ""

    @property
    def shows(self) -> bool:
        return self.kind in ("raises", "drops")


def _equal(a: torch.Tensor | None, b: torch.Tensor) -> bool:
    return a is not None and a.shape == b.shape and torch.equal(a, b)


def harm_to_model(save: Save, loaded: Loaded) -> Harm:
    if loaded.error:
        return Harm("raises", loaded.error)
    trained = save.trained.weights
    lost = [name for name in trained if not _equal(loaded.weights.get(name), trained[name])]
    if not lost and same_logits(loaded.logits, save.logits):
        return Harm("none")
    if not lost and loaded.weights.keys() == trained.keys():
        return Harm("shapeless", "the trained weights give other logits")
    changed = lost or sorted(loaded.weights.keys() - trained.keys())
    detail = f"{len(changed)} weights are not the trained ones, such as {changed[0]}"
    if set(loaded.reported) - set(save.trained.reported):
        return Harm("drops", detail)
    if _has_earlier_values(save, loaded, lost):
        return Harm("drops", f"the earlier save is loaded: {detail}")
    return Harm("other-model", detail)


def _has_earlier_values(save: Save, loaded: Loaded, lost: list[str]) -> bool:
    """By value and not by tensor, as a rank holds a slice of each."""
    now, earlier, trained = loaded.weights, save.earlier.weights, save.trained.weights
    both = [n for n in lost if n in now and now[n].shape == earlier[n].shape]
    return any(((now[n] == earlier[n]) & (now[n] != trained[n])).sum() > 1 for n in both)


def harm_to_save(save: Save, loaded: Loaded, path: Path) -> Harm:
    """Also asks the tokenizer and a resume."""
    harm = harm_to_model(save, loaded)
    if harm.shows:
        return harm
    if loaded.tokenizer_error:
        return Harm("raises", f"tokenizer: {loaded.tokenizer_error}")
    if save.workflow.resumes and (error := save.resume(path).error) and not save.resumed.error:
        return Harm("raises", f"resume: {error}")
    return harm


def _kept(save: Save, loaded: Loaded) -> set[str]:
    """The trained weights that are in the model, under any name or with rows appended."""
    present = {tensor.numpy().tobytes() for tensor in loaded.weights.values()}
    return {
        name
        for name, tensor in save.trained.weights.items()
        if tensor.numpy().tobytes() in present
        or (tensor.dim() and _equal(loaded.weights.get(name, tensor[:0])[: len(tensor)], tensor))
    }


def _computes_as_trained(save: Save, loaded: Loaded) -> bool:
    width = save.logits.shape[-1]
    return loaded.logits is not None and same_logits(loaded.logits[..., :width], save.logits)


def how_worse(save: Save, before: Loaded, after: Loaded) -> str | None:
    if _computes_as_trained(save, after):
        return None
    if _computes_as_trained(save, before):
        return f"it gave the trained logits before; now {harm_to_model(save, after).detail}"
    if gone := sorted(_kept(save, before) - _kept(save, after)):
        return after.error or f"{len(gone)} more trained weights are gone, such as {gone[0]}"
    return None
