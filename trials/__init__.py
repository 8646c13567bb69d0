"""Real workflows crossed with ordinary accidents, with the real libraries as the judge.

A workflow is a file in workflows/ with a list `WORKFLOWS`. An accident is a file in accidents/ with
a function `happen(scene)`. Both are found by discovery.
"""

import importlib
import pkgutil
from types import ModuleType


def modules_of(package: str) -> dict[str, ModuleType]:
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found)
    return {name.replace("_", "-"): importlib.import_module(f"{package}.{name}") for name in names}
