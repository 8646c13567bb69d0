"""From what the search found to nodes, with the bases that their files name."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

from ckptdiff.backends import Environment, Unavailable
from ckptdiff.convert import AS_STORED
from ckptdiff.convert.quantized import quantization_of
from ckptdiff.convert.trainers import translate
from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.core.errors import CkptdiffError, DamagedFile
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.lineage.finder import HUB_ID, on_this_machine, places_after_a_move, places_named
from ckptdiff.loaders.records import Records, key_of
from ckptdiff.loaders.training_arguments import ARGUMENTS
from ckptdiff.loaders.training_files import writer_of
from ckptdiff.model import Model, model_of, open_reference
from ckptdiff.storage import locate
from ckptdiff.tracing.graph import Node
from ckptdiff.tracing.search import Found

_SIZES = ("model_type", "hidden_size", "num_attention_heads", "num_key_value_heads")


def nodes_of(models: list[Found], environment: Environment) -> list[Node]:
    """A project's one config serves a trainer's layout, where that records none of its own."""
    configs = [each.checkpoint.config for each in models if each.checkpoint]
    sizes = {str([*map(each.get, _SIZES)]): each for each in configs if each}
    like = next(iter(sizes.values())) if len(sizes) == 1 else None
    return [node_of(found, environment, like) for found in models]


def node_of(found: Found, environment: Environment, like: Config | None = None) -> Node:
    node, checkpoint = Node(found.location.text, found), found.checkpoint
    with suppress(DamagedFile):  # the checks report it
        node.model = _model_of(checkpoint, environment, like) if checkpoint else None
    if checkpoint:
        folder = checkpoint.folder
        beside = checkpoint.owns_folder and (writer_of(folder) or ARGUMENTS in folder.files)
        # Many published models have the files of their own training too.
        beside = beside and not (".gitattributes" in folder.files or ".cache" in folder.folders)
        node.was_trained = bool(found.run or beside or "optimizer" in checkpoint.parts)
        node.is_adapter = checkpoint.format.adapter
    if node.model:
        node.is_adapter = node.model.adapter_settings is not None
        node.is_quantized = _is_quantized(node.model)
    return node


def _model_of(
    checkpoint: Checkpoint, environment: Environment, like: Config | None
) -> Model | None:
    """A pipeline's parts count as one model."""
    translate(checkpoint, like)
    whole = {"": checkpoint}
    if checkpoint.only_members:
        whole = {f"{name}.": member() for name, member in checkpoint.members.items()}
    if any(each.part().damage or not each.part().tensors for each in whole.values()):
        return None
    if not checkpoint.only_members:
        return model_of(checkpoint, environment)
    tensors = {p + n: t for p, each in whole.items() for n, t in each.part().tensors.items()}
    return replace(model_of(checkpoint, environment), given=tensors, converter=AS_STORED)


def _is_quantized(model: Model) -> bool:
    return bool(quantization_of(model.config)) or any(t.rounding for t in model.tensors.values())


class Bases:
    """Turns the names in a model's files into nodes. A name is a hint, and may lead nowhere."""

    def __init__(self, nodes: list[Node], environment: Environment) -> None:
        self._environment = environment
        self._whole = [node for node in nodes if not node.is_adapter]
        self._by_path = {os.path.realpath(node.path): node for node in self._whole}
        self._outside: dict[tuple[str, str | None], Node | None] = {}
        self.skipped: list[Skipped] = []

    @property
    def added(self) -> list[Node]:
        return [node for node in self._by_path.values() if not node.found]

    def name_bases_of(self, node: Node) -> None:
        model = node.model
        if model is None:
            return
        names = [model.adapter_base] if model.adapter_base else model.claimed_parents
        found = (self._node_named(name, node, model) for name in dict.fromkeys(names))
        node.named = [base for base in found if base and base is not node]
        if not node.is_adapter and (loaded := self._loaded_before(node)):
            node.named = [loaded]
        node.base = next(iter(node.named), None) if node.is_adapter else None

    def _loaded_before(self, node: Node) -> Node | None:
        """The model that watch saw being loaded by the process that saved this one."""
        record = Records.near(node.path).of(node.checkpoint) if node.checkpoint else None
        parent = self._by_key.get(record.parent) if record and record.parent else None
        return None if parent is node else parent

    @cached_property
    def _by_key(self) -> dict[str | None, Node]:
        return {key_of(n.checkpoint): n for n in self._whole if n.model and n.checkpoint}

    def _node_named(self, name: str, node: Node, model: Model) -> Node | None:
        for place in places_named(name, node.path):
            if place in self._by_path:
                return self._by_path[place]
        key = name, model.adapter_revision
        if key not in self._outside:
            self._outside[key] = self._opened(*key, node)
        if base := self._outside[key]:
            return base
        others = {each.path: each for each in self._whole if each is not node}
        moved = places_after_a_move(name, node.path, others)
        return others[moved[0]] if len(moved) == 1 else None

    def _opened(self, name: str, revision: str | None, node: Node) -> Node | None:
        """Only the base of what was trained here is worth a download."""
        needed = node.is_adapter or node.was_trained
        if not (on_this_machine(name) or (needed and HUB_ID.fullmatch(name))):
            return None
        try:
            model = open_reference(locate(name, revision, bare_ids=True), self._environment)
            if not model.config or model.weights(values=not needed) is None:
                return None
            base = Node(name, None, model, is_quantized=_is_quantized(model))
        except (CkptdiffError, Unavailable) as reason:
            self.skipped.append(Skipped(f"the base {name}", str(reason)))
            return None
        return self._by_path.setdefault(os.path.realpath(name), base)
