"""Tensors that one side stores and the other does without: the loader ignores or rebuilds them."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.backends import TransformersBackend, Unavailable
from ckptdiff.comparison.formula import agreement
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import OLD_BUFFER, brief, unwrapped
from ckptdiff.core.results import Status, TensorDiff
from ckptdiff.core.tensors import Tensor
from ckptdiff.model import Model

_POSITIONAL = re.compile(r"(^|[._])(pos|sinus|wpe\b|pe$)")
# A layer's own tensors, a quantizer's, an adapter's and an optimizer's.
_LEARNED = re.compile(r"(weight|bias|scale|zero|g_idx)[^.]*$|\.weight\.|lora_|::")


def excuse_unneeded(
    rows: list[TensorDiff], a: Model, b: Model, read_values: bool
) -> tuple[list[TensorDiff], list[Skipped]]:
    excused: dict[Status, dict[str, Status]] = {}
    skipped = []
    sides: dict[Status, tuple[Model, Model]] = {"only_a": (a, b), "only_b": (b, a)}
    for status, (holder, other) in sides.items():
        lone = [row.name for row in rows if row.status == status]
        try:
            excused[status] = unneeded(lone, holder, other, read_values)
        except Unavailable as reason:
            names = brief(name for name in lone if _may_be_computed(name, holder.tensors[name]))
            skipped.append(Skipped(f"whether the model needs {names}", str(reason)))
    return [
        replace(row, status=new) if (new := excused.get(row.status, {}).get(row.name)) else row
        for row in rows
    ], skipped


def unneeded(lone: list[str], holder: Model, other: Model, read_values: bool) -> dict[str, Status]:
    """Of the tensors that only `holder` has, those that the other does not miss, and why.

    Importing transformers takes seconds, so it is asked only about likely names.
    """
    names = [name for name in lone if _may_be_computed(name, holder.tensors[name])]
    if not (names and (config := holder.config or other.config)):
        return {}
    own, theirs = (_Loader(each, holder) for each in (config, other.config or config))
    return {name: why for name in names if (why := _excuse(name, own, theirs, read_values))}


def _may_be_computed(name: str, tensor: Tensor) -> bool:
    table = len(tensor.shape) > 1 and _POSITIONAL.search(name) and not re.search("lora_|::", name)
    return bool(table) or _is_old_buffer(name, tensor) or not _LEARNED.search(name)


def _is_old_buffer(name: str, tensor: Tensor) -> bool:
    shape = tensor.shape
    is_mask = name.endswith("bias") and len(shape) == 4 and shape[:3] == (1, 1, shape[3])
    return is_mask or bool(OLD_BUFFER.search(name))


class _Loader:
    """What one config's model does with a side's tensors."""

    def __init__(self, config: Config, side: Model) -> None:
        self.model = TransformersBackend(config, side.environment)
        self.tensors = side.tensors

    @cached_property
    def _renamed(self) -> dict[str, str]:
        headers = {unwrapped(n): (t.dtype.name, t.shape) for n, t in self.tensors.items()}
        return self.model.load(headers).renamed

    def place(self, stored: str, among: dict[str, list[int]]) -> str | None:
        name = self._renamed.get(unwrapped(stored), unwrapped(stored))
        spellings = (*self.model.blueprint.spellings(name), name.partition(".")[2])
        return next((spelling for spelling in spellings if spelling in among), None)

    def loads(self, stored: str) -> str | None:
        return self.place(stored, self.model.blueprint.shapes)


def _excuse(name: str, own: _Loader, theirs: _Loader, read_values: bool) -> Status | None:
    tensor = own.tensors[name]
    computed = theirs.place(name, theirs.model.blueprint.unsaved)
    if not (own.loads(name) or theirs.loads(name)):
        # The loader also passes over trained parts, such as a pooler; those are a loss.
        return "ignored" if computed or _is_old_buffer(name, tensor) else None
    place = theirs.loads(name) or computed
    if place is None or tensor.dtype.kind != "float" or not _POSITIONAL.search(place):
        return None
    table = theirs.model.fixed_tables([place]).get(place)
    if table is None or tuple(table.shape) != tensor.shape:
        return None
    return "rebuilt" if not read_values or agreement(tensor, table.values).exact else None
