"""DeepSpeed ZeRO, stages 1 to 3. The weights are the optimizer's float32 masters."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

from ckptdiff.checkpoint import MAX_RANKS, Damage, Part, WeightFile
from ckptdiff.containers import read_file
from ckptdiff.containers.records import Record
from ckptdiff.containers.torch_pickle import sizes
from ckptdiff.containers.walk import flatten
from ckptdiff.errors import Unsupported
from ckptdiff.loaders.partitions.common import Partitions, as_name, copies_among, structure_of
from ckptdiff.loaders.side_files import not_its_content
from ckptdiff.loaders.state_dicts import optimizer_tensors
from ckptdiff.names import natural_sorted
from ckptdiff.storage import Folder
from ckptdiff.tensors import Joined, Shape, Tensor, view

_FILE = re.compile(r"(bf16_)?(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_(model|optim)_states\.pt")
_OTHER_PARALLELISM = re.compile(r"(layer_|expp_rank_).*_states\.pt")
_LATEST = "latest"


def find(folder: Folder) -> Partitions | None:
    tag, damage = _latest(folder)
    steps = natural_sorted(name for name in folder.folders if name.startswith("global_step"))
    names = [name for name in (tag, *reversed(steps), "pytorch_model") if name in folder.folders]
    for candidate in (folder, *(folder.folders[name] for name in names)):
        if any(map(_FILE.fullmatch, candidate.files)):
            saved = _Save(candidate)
            openers: dict[str, Callable[[], Part]] = {"model": saved.model}
            if saved.names["optim"]:
                openers["optimizer"] = saved.optimizer
            below = candidate is not folder
            return Partitions("zero", candidate.path, openers, saved.step, damage * below)
    return None


def _latest(folder: Folder) -> tuple[str, list[Damage]]:
    """The tag to load, and what keeps DeepSpeed from finding it."""
    if (source := folder.files.get(_LATEST)) is None:
        return "", []
    if damage := not_its_content(source):
        return "", [damage]
    raw = source.read(0, 256)
    encoding = json.detect_encoding(raw)
    tag = raw.decode(encoding, errors="replace").strip()
    if tag not in folder.folders:
        message = f"{_LATEST} names the folder {tag}, which is missing, so a resume finds nothing"
        return tag, [Damage("missing", _LATEST, message)]
    message = f"{_LATEST} is not plain UTF-8, so a resume does not find {tag}"
    return tag, [Damage("unreadable", _LATEST, message, form="encoding")] * (encoding != "utf-8")


class _Save:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.names: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
        self.unsupported = any(map(_OTHER_PARALLELISM.fullmatch, folder.files))
        for name in folder.files:
            if match := _FILE.fullmatch(name):
                self.names[match[4]][int(match[2] or 0)] = name
                self.unsupported |= int(match[3]) > 0

    @cached_property
    def files(self) -> dict[str, dict[int, WeightFile]]:
        if self.unsupported:
            raise Unsupported(
                f"{self.folder.path} was saved with tensor, pipeline or expert parallelism, which "
                "ckptdiff does not read"
            )
        return {
            kind: {rank: read_file(self.folder.files[name]) for rank, name in sorted(names.items())}
            for kind, names in self.names.items()
        }

    def roots(self, kind: str) -> list[dict[str, Any]]:
        roots = [file.root for file in self.files[kind].values() if isinstance(file.root, dict)]
        return [root["optimizer_state_dict"] for root in roots] if kind == "optim" else roots

    def step(self) -> int | None:
        step = next((root.get("global_steps") for root in self.roots("model")), None)
        return step if type(step) is int and abs(step) < 2**63 else None

    @cached_property
    def stage_3(self) -> bool:
        return any(name.startswith("zero_pp") for name in self.names["model"].values()) or any(
            _number(root.get("zero_stage", 0)) == 3 for root in self.roots("optim")
        )

    @cached_property
    def ranks(self) -> int:
        stated = [root.get("partition_count", 1) for root in self.roots("optim")]
        stated = stated or [root.get("dp_world_size", 1) for root in self.roots("model")]
        counts = [max(sizes(count if isinstance(count, list) else [count])) for count in stated]
        return min(max(1, *counts, *(r + 1 for n in self.names.values() for r in n)), MAX_RANKS)

    def damage(self, kind: str) -> list[Damage]:
        per_rank = kind == "optim" or self.stage_3
        damages = [file.damage for file in self.files[kind].values() if file.damage]
        damages += copies_among(self.files[kind].values()) if kind == "optim" else []
        prefix = "bf16_" * any(name.startswith("bf16_") for name in self.names[kind].values())
        for rank in range(self.ranks if per_rank else 1):
            if rank not in self.names[kind]:
                name = f"{prefix}{f'zero_pp_rank_{rank}_' * per_rank}mp_rank_00_{kind}_states.pt"
                message = f"{self.folder.name}/{name} is missing (rank {rank} of {self.ranks})"
                damages.append(Damage("missing", name, message))
        return damages

    def new_part(self) -> Part:
        return Part(files=[file for files in self.files.values() for file in files.values()])

    def model(self) -> Part:
        part = self.new_part()
        with structure_of(self.folder.name, part):
            # Stages 1 and 2 also keep whole weights, in the training dtype.
            lost_masters = self.damage("optim")
            locked = any(damage.form == "no-permission" for damage in lost_masters)  # not lost
            part.damage = self.damage("model") + (lost_masters if self.stage_3 or locked else [])
            if part.damage:
                return part
            first = self.roots("model")[0]
            tensors = flatten(first["module"])
            if self.stage_3:  # placeholders; one that nothing replaces was not saved
                tensors = {name: t for name, t in tensors.items() if t.shape != (0,)}
            if lost_masters and first.get("param_shapes"):
                part.notices += _less_precise(tensors, lost_masters[0])
            elif first.get("param_shapes"):
                key = "fp32_flat_groups" if self.stage_3 else "single_partition_of_fp32_groups"
                trained = self.unflatten([root[key] for root in self.roots("optim")])
                tensors |= self.frozen(first) | trained
                part.trained = set(trained)
            shared = first.get("shared_params") or {}  # filled on rank 0 only
            listed = shared.items() if isinstance(shared, dict) else shared
            pairs = ((as_name(alias), as_name(owner)) for alias, owner in listed)
            part.tensors = tensors | {a: tensors[owner] for a, owner in pairs if owner in tensors}
        return part

    def frozen(self, first: dict[str, Any]) -> dict[str, Tensor]:
        fragments = [root.get("frozen_param_fragments") for root in self.roots("model")]
        return {
            name: _slice(_joined([_flat(rank[name]) for rank in fragments if rank]), 0, shape)
            for name, shape in _shapes(first.get("frozen_param_shapes") or {}).items()
        }

    def unflatten(self, flat: list[list[Tensor]]) -> dict[str, Tensor]:
        """`flat[rank][group]` holds that rank's share of one group of parameters."""
        groups = self.roots("model")[0]["param_shapes"]
        groups = [_shapes(group) for group in ([groups] if isinstance(groups, dict) else groups)]
        tensors = {}
        if self.stage_3:  # each parameter is padded and cut on its own
            shares, offset = [_joined([_flat(t) for t in rank]) for rank in flat], 0
            for name, shape in (item for group in groups for item in group.items()):
                length = -(-math.prod(shape) // len(shares))
                whole = _joined([_slice(share, offset, (length,)) for share in shares])
                tensors[name] = _slice(whole, 0, shape)
                offset += length
            if offset != shares[0].numel:
                raise ValueError(f"{shares[0].numel:,} values on a rank, not {offset:,}")
            return tensors
        paddings = self.roots("optim")[0].get("param_alignment_paddings")
        for number, group in enumerate(groups):  # each group is cut as one long vector
            whole, offset = _joined([_flat(rank[number]) for rank in flat]), 0
            for place, (name, shape) in enumerate(group.items()):
                tensors[name] = _slice(whole, offset, shape)
                offset += math.prod(shape) + (paddings[number][place] if paddings else 0)
        return tensors

    def optimizer(self) -> Part:
        part = self.new_part()
        with structure_of(self.folder.name, part):
            part.damage = self.damage("optim") + self.damage("model")
            if part.damage:
                return part
            key = "optimizer_state_dict" if self.stage_3 else "base_optimizer_state"
            ranks = [_group_states(root[key]) for root in self.roots("optim")]
            state: dict[str, dict[str, Tensor]] = {}
            for slot, value in (ranks[0][0] if ranks[0] else {}).items():
                if isinstance(value, Tensor) and value.shape and slot != "step":
                    flat = [[group[slot] for group in rank] for rank in ranks]
                    for name, tensor in self.unflatten(flat).items():
                        state.setdefault(name, {})[slot] = tensor
            part.state = {"state": state, "param_groups": []}
            part.tensors = optimizer_tensors(part.state)
        return part


def _less_precise(tensors: dict[str, Tensor], cause: Damage) -> list[str]:
    floats = (tensor.dtype for tensor in tensors.values() if tensor.dtype.kind == "float")
    return [
        f"took the {dtype} copy of the weights, which is less precise than the float32 masters: "
        f"{cause.message}"
        for dtype in islice((dtype for dtype in floats if dtype.bits < 32), 1)
    ]


def _shapes(saved: Any) -> dict[str, Shape]:
    return {as_name(name): sizes(shape) for name, shape in saved.items()}


def _group_states(saved: Any) -> list[dict[str, Any]]:
    return saved if isinstance(saved, list) else [saved["state"][i] for i in sorted(saved["state"])]


def _number(value: Any) -> Any:
    return value.args[0] if isinstance(value, Record) else value  # a pickled enum


def _joined(pieces: list[Tensor]) -> Tensor:
    if len({piece.dtype for piece in pieces if piece.numel}) > 1:
        raise ValueError("the partitions differ in dtype")
    return Joined([piece for piece in pieces if piece.numel] or pieces)


def _flat(tensor: Tensor) -> Tensor:
    return view(tensor, (tensor.numel,))


def _slice(flat: Tensor, offset: int, shape: Any) -> Tensor:
    if offset < 0 or offset + math.prod(shape) > flat.numel:
        raise ValueError("the partitions hold fewer values than the parameters need")
    return view(flat, tuple(shape), offset)
