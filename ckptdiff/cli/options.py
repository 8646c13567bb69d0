"""Arguments that several commands share."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import typer

from ckptdiff.core.errors import CkptdiffError

Number = TypeVar("Number", int, float)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def value(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


Ckpt = Annotated[
    str, typer.Argument(metavar="CKPT", help="A file, a folder, or a hub id (org/name[@revision]).")
]
Against = Annotated[
    str | None,
    value("--against", "MODEL", "A hub id, folder, config or state dict. Default: its own config."),
]
Json = Annotated[bool, flag("--json", "Print one JSON object.")]
Markdown = Annotated[
    bool, flag("--markdown", "Print the report as Markdown, for a forum or a pull request.")
]
Html = Annotated[str | None, value("--html", "FILE", "Also write a self-contained page.")]
Part = Annotated[
    str | None, value("--part", "NAME", "The optimizer, or another model: see inspect.")
]
Strict = Annotated[bool | None, flag("--strict/--no-strict", "Fail on warnings too.")]
Isolated = Annotated[bool, flag("--isolated", "Do not read [tool.ckptdiff] from pyproject.toml.")]
ShapesOnly = Annotated[bool, flag("--shapes-only", "Read headers, and no values.")]
Jobs = Annotated[
    str | None, value("--jobs", "N", "Threads for reading. Default: one for each core.")
]
Scheduler = Annotated[
    str | None, value("--scheduler", "ADDRESS", "Read the values on this Dask cluster.")
]
Python = Annotated[
    str | None, value("--python", "PATH", "Check with this interpreter's transformers.")
]
Run = Annotated[bool, flag("--run", "Also run the model on a sample input. Needs little memory.")]
Text = Annotated[str | None, value("--text", "FILE", "For --run: your own sample text.")]
Server = Annotated[
    str | None, value("--server", "URL", "Check that this OpenAI-compatible server serves it.")
]
ServerModel = Annotated[
    str | None,
    value("--server-model", "NAME", "The name to ask the server for, if it has several."),
]
Device = Annotated[
    str | None, value("--device", "DEVICE", "For --run: such as cuda. Default: cpu.")
]
NoCache = Annotated[bool, flag("--no-cache", "Do not use the cache of load predictions.")]
Ignore = Annotated[list[str] | None, value("--ignore", "RULE", "Leave out a rule. Repeatable.")]
ModelClass = Annotated[
    str | None, value("--class", "NAME", "The transformers class, instead of the config's.")
]
Set = Annotated[
    list[str] | None,
    value("--set", "FIELD=VALUE", "Change a config field before checking. Repeatable."),
]
Rename = Annotated[
    list[str] | None,
    value("--rename", "OLD=NEW", "Rename parts of tensor names before checking. Repeatable."),
]
Drop = Annotated[
    list[str] | None,
    value("--drop", "NAME", "Leave out the tensors whose names have these segments. Repeatable."),
]


def for_the_api(given: dict[str, Any]) -> dict[str, object]:
    """An option that was left out takes the API's default."""
    converters: dict[str, Callable[[Any], object]] = {
        "atol": partial(_number, "--atol", float),
        "rtol": partial(_number, "--rtol", float),
        "jobs": partial(_number, "--jobs", int),
        "set_config": _config_values,
        "rename": partial(_assignments, "--rename"),
    }
    arguments = {n: value for n, value in given.items() if value is not None and n != "no_cache"}
    arguments |= {
        name: convert(arguments[name]) for name, convert in converters.items() if name in arguments
    }
    return arguments | {"cache": not given["no_cache"]}


def _number(option: str, kind: type[Number], text: str) -> Number:
    try:
        return kind(text)
    except ValueError:
        whole = "whole " if kind is int else ""
        raise CkptdiffError(f"{option} takes a {whole}number, not {text}") from None


def _assignments(option: str, words: list[str]) -> dict[str, str]:
    pairs = [word.partition("=") for word in words]
    for name, equals, rest in pairs:
        if not (name and equals):
            raise CkptdiffError(f"{option} takes NAME=VALUE, not {name}{equals}{rest}")
    return {name: text for name, _, text in pairs}


def _config_values(words: list[str]) -> dict[str, object]:
    """Values are JSON, or Python's spelling of its constants; anything else is a string."""
    values: dict[str, object] = {}
    for field, text in _assignments("--set", words).items():
        try:
            values[field] = json.loads(
                {"True": "true", "False": "false", "None": "null"}.get(text, text)
            )
        except ValueError:
            values[field] = text
    return values
