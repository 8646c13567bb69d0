"""A copy of a save for accidents to happen to, and the edits that several of them share."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file

T = TypeVar("T")
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|pytorch_model\.bin|last\.pt")
_LAYER = re.compile(r"(.*?\.(?:layers?|h|block))\.(\d+)\.")


class CannotHappen(Exception):
    """Not to this save. Raised before anything is changed."""


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
    saved = torch.load(path)
    return saved.get("model", saved)


def write_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    if path.suffix == ".safetensors":
        save_file({n: t.contiguous().clone() for n, t in weights.items()}, path, {"format": "pt"})
    elif path.suffix == ".pt":
        torch.save({**torch.load(path), "model": weights}, path)
    else:
        torch.save(weights, path)


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name))


@dataclass(frozen=True)
class Scene:
    folder: Path
    old: Path
    """An earlier save of the same run. Only to be read."""
    random: Random

    def choose(self, options: list[T]) -> T:
        if not options:
            raise CannotHappen
        return self.random.choice(options)

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_text())
        except FileNotFoundError:
            raise CannotHappen from None

    def edit_json(self, name: str, changes: dict[str, Any]) -> str:
        (self.folder / name).write_text(json.dumps(self.read_json(name) | changes, indent=2))
        return ", ".join(f"{field}={json.dumps(value)}" for field, value in changes.items())

    def names(self) -> list[str]:
        names = sorted(name for path in weight_files(self.folder) for name in read_weights(path))
        if not names:
            raise CannotHappen
        return names

    def rename(self, change: Callable[[str], str | None]) -> None:
        """A tensor is dropped if its new name is None. An index follows the shards."""
        places = {}
        for path in weight_files(self.folder):
            weights = {new: t for n, t in read_weights(path).items() if (new := change(n))}
            write_weights(path, weights)
            places |= dict.fromkeys(weights, path.name)
        for index in self.folder.glob("*.index.json"):
            self.edit_json(index.name, {"weight_map": places})

    def drop(self, prefix: str) -> str:
        self.rename(lambda name: None if name.startswith(prefix) else name)
        return f"{prefix}*"

    def stack(self) -> list[str]:
        """The prefix of each layer, in one of the model's stacks."""
        stacks: dict[str, set[int]] = {}
        for match in filter(None, map(_LAYER.match, self.names())):
            stacks.setdefault(match[1], set()).add(int(match[2]))
        name = self.choose([name for name, numbers in stacks.items() if len(numbers) > 1])
        return [f"{name}.{number}." for number in sorted(stacks[name])]
