"""Finds the modules of a package, so that a new layout or rule is one new file."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any


@cache
def modules_in_order(package: str) -> tuple[Any, ...]:
    """Every module of the package, sorted by its `ORDER`."""
    folders = importlib.import_module(package).__path__
    modules = [
        importlib.import_module(f"{package}.{module.name}")
        for module in pkgutil.iter_modules(folders)
    ]
    return tuple(sorted(modules, key=lambda module: module.ORDER))
