"""The checkpoint as the fixes so far would leave it. Making one reads and writes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptdiff.core.checkpoint import Config, Part
from ckptdiff.core.config_edits import Edits, edited
from ckptdiff.core.files import Source
from ckptdiff.core.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Draft:
    source: Part  # where the tensors came from
    tensors: dict[str, Tensor]
    file_of: dict[str, str]
    config: Config | None
    # Files to write anew (a JSON object), to take from elsewhere, or to leave out (None).
    side_files: dict[str, Config | Source | None] = field(default_factory=dict)
    optimizers: dict[str, Config] = field(default_factory=dict)  # by part name
    rewritten: tuple[str, ...] = ()  # weight files to write anew, though no tensor has changed
    metadata: dict[str, str] = field(default_factory=dict)  # entries to change in their headers
    new_index: bool = False
    # A fix has shown the config to be wrong, in a way that another model's config would be.
    config_in_doubt: bool = False

    @staticmethod
    def of(part: Part, config: Config | None) -> Draft:
        return Draft(part, part.tensors, part.file_of, config)

    def with_config(self, edits: Edits) -> Draft:
        return replace(self, config=edited(self.config or {}, edits))

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Draft:
        return replace(self, tensors={**self.tensors, **tensors})

    def with_weights_of(self, part: Part, instead_of: Part) -> Draft:
        stale = dict.fromkeys(file.path for file in instead_of.files)
        return Draft.of(part, self.config).with_files(stale | self.side_files)

    def without_tensors(self, names: set[str]) -> Draft:
        return replace(self, tensors={n: t for n, t in self.tensors.items() if n not in names})

    def with_files(self, files: Mapping[str, Config | Source | None]) -> Draft:
        return replace(self, side_files={**self.side_files, **files})

    def renamed(self, new_names: Mapping[str, str]) -> Draft:
        tensors = {new_names.get(name, name): tensor for name, tensor in self.tensors.items()}
        if len(tensors) != len(self.tensors):
            raise ValueError("a rename must not put two tensors under one name")
        file_of = {new_names.get(n, n): f for n, f in self.file_of.items() if n in self.tensors}
        return replace(self, tensors=tensors, file_of=file_of)

    def free_renames(self, new_names: Mapping[str, str]) -> dict[str, str]:
        """Those of the renames that change a name and collide with nothing."""
        moves = {old: new for old, new in new_names.items() if old != new and old in self.tensors}
        while True:
            claims = Counter(moves.get(name, name) for name in self.tensors)
            free = {old: new for old, new in moves.items() if claims[new] == 1}
            if len(free) == len(moves):
                return free
            moves = free
