"""[tool.ckptdiff] in the project's pyproject.toml."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from os.path import abspath, expanduser, realpath, relpath
from pathlib import Path
from typing import Any

from ckptdiff.catalogue import rule_names
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.formats import EXPORT_ENDINGS
from ckptdiff.core.names import listing

FILE = "pyproject.toml"
_KEYS = ("strict", "ignore", "per-path-ignores")
_OF_A_MODEL = ("config.json", "adapter_config.json", "model_index.json", "*.safetensors")
_OF_A_MODEL_OR_EXPORT = (*_OF_A_MODEL, *(f"*{ending}" for ending in EXPORT_ENDINGS))


@dataclass(frozen=True)
class Project:
    file: Path
    strict: bool = False
    ignore: list[str] = field(default_factory=list)
    per_path: dict[str, list[str]] = field(default_factory=dict)

    def ignored_in(self, path: str) -> list[str]:
        """A pattern is relative to the file, and holds for all that is inside a folder."""
        own = Path(path if "://" in path else relpath(abspath(expanduser(path)), self.file.parent))
        places = [each.as_posix() for each in (own, *own.parents)]
        return [
            rule
            for pattern, rules in self.per_path.items()
            if any(fnmatch(place, Path(pattern).as_posix()) for place in places)
            for rule in rules
        ]


def take_settings(arguments: dict[str, Any], projects: Sequence[str] = ()) -> str | None:
    """Fills in what the flags left out. Returns the file, if one had the section."""
    named = [arguments.get(name) for name in ("checkpoint", "run", "against", "source", "adapter")]
    checkpoints = [each for each in named if isinstance(each, str)]
    if (project := _nearest(checkpoints, projects)) is None:
        return None
    arguments.setdefault("strict", project.strict)
    if not arguments.get("ignore"):
        own = project.ignored_in(checkpoints[0]) if checkpoints else []
        arguments["ignore"] = [*project.ignore, *own]
        arguments |= {"ignore_in": project.ignored_in} if projects else {}
    return relpath(project.file)


def _nearest(checkpoints: Iterable[str], projects: Iterable[str]) -> Project | None:
    """The nearest that has the section. A stranger's checkpoint must not silence its own faults."""
    try:
        own = Path.cwd()
    except OSError:  # it has been deleted
        return None
    barred, searched = (
        [Path(realpath(expanduser(p))) for p in each] for each in (checkpoints, projects)
    )
    for folder in (own, *own.parents):
        is_a_model = any(map(folder.is_relative_to, searched)) and any(
            next(folder.glob(name), None) for name in _OF_A_MODEL_OR_EXPORT
        )
        is_barred = is_a_model or any(map(folder.is_relative_to, barred))
        if not is_barred and (folder / FILE).is_file() and (project := _read(folder / FILE)):
            return project
    return None


def _read(file: Path) -> Project | None:
    try:
        text = file.read_text("utf-8-sig")
        if "ckptdiff" not in text:  # the faults of a file that says nothing to us are not ours
            return None
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        tools = tomllib.loads(text).get("tool")
    except (OSError, ValueError) as error:
        raise CkptdiffError(f"cannot read {file}: {error}") from None
    if not isinstance(tools, dict) or "ckptdiff" not in tools:
        return None
    try:
        return _checked(file, tools["ckptdiff"])
    except CkptdiffError as error:
        raise CkptdiffError(f"[tool.ckptdiff] in {file}: {error}") from None


def _checked(file: Path, section: object) -> Project:
    if not isinstance(section, dict):
        raise CkptdiffError("it must be a table")
    if unknown := [key for key in section if key not in _KEYS]:
        raise CkptdiffError(f"it has no key {unknown[0]}; its keys are {listing(list(_KEYS))}")
    strict, per_path = section.get("strict", False), section.get("per-path-ignores", {})
    if not isinstance(strict, bool):
        raise CkptdiffError("strict must be true or false")
    if not isinstance(per_path, dict):
        raise CkptdiffError("per-path-ignores must be a table of paths, each with a list of rules")
    by_path = {path: _rules(path, rules) for path, rules in per_path.items()}
    return Project(file, strict, _rules("ignore", section.get("ignore", [])), by_path)


def _rules(key: str, given: object) -> list[str]:
    if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
        raise CkptdiffError(f"{key} must be a list of rules' names")
    return rule_names(given)
