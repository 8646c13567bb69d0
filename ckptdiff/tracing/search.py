"""Finds the models under some paths. It opens their headers, and reads no values."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError, DamagedFile, NotACheckpoint, Unsupported
from ckptdiff.core.files import Folder
from ckptdiff.core.findings import Skipped
from ckptdiff.core.formats import EXPORT_ENDINGS
from ckptdiff.core.names import natural_sorted
from ckptdiff.history.series import Member, members
from ckptdiff.loaders import exports_in, open_checkpoint, open_own_model
from ckptdiff.loaders.foreign import refuse_piece
from ckptdiff.loaders.layouts.loose_files import weight_files
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, FSDP_WEIGHTS, weight_sets
from ckptdiff.storage import LocalFolder, Location

MOST_FILES, MOST_MODELS = 500_000, 1000
_TOOLS = re.compile(r"\..*|node_modules|site-packages|__pycache__|wandb")
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}
# Only a folder with such a name in it is worth asking the size of every file.
_OF_A_MODEL = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|tar|distcp|onnx|h5|msgpack|nemo)$|config\.json$"
    r"|^(modules|model_index|trainer_state)\.json$|^latest",
    re.IGNORECASE,
)
# Unlike `v1` or `epochs3`, these names say that one came after the other.
_OF_A_RUN = re.compile(r"(checkpoint|ckpt|step|epoch|iter|iteration)[\W_]?\d", re.IGNORECASE)
_OF_ONE_SAVE = re.compile(
    r"global_step\d+(_universal)?|(pytorch_model_fsdp|optimizer)(_\d+)?|mp_rank_[\d_]+|actor|huggingface|zero"
)
_FOREIGN = "another program's format"


@dataclass(frozen=True)
class Run:
    location: Location
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Found:
    """A model, or why one that should be there cannot be opened."""

    location: Location
    checkpoint: Checkpoint | None
    damage: str | None = None
    run: Run | None = None
    member: Member | None = None


@dataclass
class Search:
    models: list[Found] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)
    _files: int = 0

    def under(self, places: Iterable[Location]) -> Search:
        """Links come last, so that a model is listed under its real path where it has one."""
        links: list[Folder] = []
        for place in places:
            if place.file:
                self._add(place, lambda: open_checkpoint(place))  # noqa: B023
            else:
                self._walk(place, links)
        while links:
            link = links.pop(0)
            self._walk(Location(link.path, link), links)
        return self

    def _walk(self, top: Location, links: list[Folder]) -> None:
        waiting = [top.folder]
        while waiting:
            folder = waiting.pop()
            named = top.text if folder is top.folder and folder.published else folder.path
            try:
                below = (
                    self._visit(Location(named, folder)) if self._is_new(folder.path, "/") else []
                )
            except DamagedFile as error:
                self.skipped.append(Skipped(folder.path, str(error)))
                continue
            links += (each for each in below if each.is_link)
            waiting += (each for each in reversed(below) if not each.is_link)

    def _is_new(self, path: str, role: str = "") -> bool:
        real = (os.path.realpath(path) if os.path.lexists(path) else path) + role
        new = real not in self._seen
        self._seen.add(real)
        return new

    def _visit(self, place: Location) -> list[Folder]:
        """The subfolders that are still to be searched."""
        folder = place.folder
        files, below = _listing(folder)
        self._files += len(files) + len(below)
        if self._files > MOST_FILES:
            raise CkptdiffError(
                f"there are more than {MOST_FILES:,} files to search, at {folder.path}; name the "
                "folders that hold the models"
            )
        if _ENVIRONMENTS.intersection([*files, *below]):
            return []
        may_hold_one = any(
            _OF_A_MODEL.search(n) or n.lower().endswith(EXPORT_ENDINGS) for n in files
        )
        run = self._run_in(place) if may_hold_one or any(map(_OF_A_RUN.search, below)) else None
        own = self._own_model(place, run) if may_hold_one or _has_pieces(below) else None
        for member in run.members if run else ():
            self._add(member.location, member.open, run, member)
        if may_hold_one:
            self._single_files(folder, own)
        parts = {*own.members, *own.parts} if own else set()
        return [
            below[name]
            for name in natural_sorted(below)
            if not (_TOOLS.fullmatch(name) or name in parts)
            if not (own and _OF_ONE_SAVE.fullmatch(name))
        ]

    def _run_in(self, place: Location) -> Run | None:
        if "latest" in place.folder.files:  # DeepSpeed's own name for one save's folder
            return None
        try:
            series = members(place)
        except (NotACheckpoint, Unsupported):
            return None
        # A number that differs before that word is a fold, a seed or a rank.
        starts = {
            (found := _OF_A_RUN.search(m.name)) and m.name[: found.start() + 1] for m in series
        }
        is_series = len(starts) == 1 and all(starts) and (series[1:] or not series[0].location.file)
        return Run(place, tuple(series)) if is_series else None

    def _own_model(self, place: Location, run: Run | None) -> Checkpoint | None:
        try:
            own = open_own_model(place.folder, may_lack_weights=run is None)
        except Unsupported as reason:
            self.skipped.append(Skipped(_FOREIGN, str(reason)))
            return None
        except (NotACheckpoint, DamagedFile) as error:
            self._keep(Found(place, None, str(error)))
            return None
        if own:
            own.location = place.text
            self._keep(Found(place, own))
        return own

    def _single_files(self, folder: Folder, own: Checkpoint | None) -> None:
        of_the_folder = {*weight_sets(folder, None), *ADAPTER_WEIGHTS, FSDP_WEIGHTS}
        is_one_save = own is not None and (own.format.resumed_by or own.format.partitioned)
        names = [] if is_one_save or (own and own.members) else weight_files(folder)
        names = [name for name in names if not (own and name in of_the_folder)]
        for name in (*names, *exports_in(folder)):
            place = Location(folder.path_of(name), folder, folder.files[name])
            self._add(place, lambda: _model_in_file(place))  # noqa: B023

    def _add(
        self,
        place: Location,
        opener: Callable[[], Checkpoint | None],
        run: Run | None = None,
        member: Member | None = None,
    ) -> None:
        try:
            if checkpoint := opener():
                self._keep(Found(place, checkpoint, None, run, member))
        except Unsupported as reason:
            self.skipped.append(Skipped(_FOREIGN, str(reason)))
        except (NotACheckpoint, DamagedFile) as error:
            self._keep(Found(place, None, str(error), run, member))

    def _keep(self, found: Found) -> None:
        if self._is_new(found.location.text):
            self.models.append(found)
        if len(self.models) > MOST_MODELS:
            raise CkptdiffError(
                f"there are more than {MOST_MODELS:,} models to trace; name the folders of those "
                "that you mean"
            )


def _listing(folder: Folder) -> tuple[list[str], dict[str, Folder]]:
    if isinstance(folder, LocalFolder):
        return folder.names()
    return list(folder.files), folder.folders


def _has_pieces(folders: Iterable[str]) -> bool:
    return any(map(_OF_ONE_SAVE.fullmatch, folders))


def _model_in_file(place: Location) -> Checkpoint | None:
    """None for data, features and the like, which are saved under the same endings."""
    try:
        checkpoint = open_checkpoint(place)
    except NotACheckpoint:
        return None
    if checkpoint.not_a_model or "model" not in checkpoint.parts:
        return None
    refuse_piece(checkpoint)
    part = checkpoint.part("model")
    if part.damage:  # raw token ids are saved as .bin too
        known = any(file.container != "unknown" for file in part.files)
        return checkpoint if known or not place.text.endswith(".bin") else None
    matrices = sum(len(t.shape) > 1 and "weight" in name for name, t in part.tensors.items())
    return checkpoint if matrices > 1 or place.text.endswith(EXPORT_ENDINGS) else None
