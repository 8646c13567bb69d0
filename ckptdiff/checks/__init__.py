"""One cause a file: how to detect it, how to explain it, how to fix it.

A module defines its `Rule`s, a generator `check(case)` and an `ORDER`: files (1xx), the model
(2xx), names (3xx), shapes (4xx), what is left over (5xx), side files (6xx), values (from 900).
Each check sees the checkpoint as the earlier fixes leave it, so one cause gives one finding.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from ckptdiff.diagnosis import Rule, unchecked
from ckptdiff.plugins import modules_in_order

FIT_CHECKS = range(200, 590)  # those that hold the tensors against a model
FIRST_VALUE_CHECK = 900


def checks() -> tuple[Any, ...]:
    return modules_in_order(__name__)


@cache
def rules_of(check: Any) -> tuple[Rule, ...]:
    return tuple(value for value in vars(check).values() if isinstance(value, Rule))


def all_rules() -> dict[str, Rule]:
    return {rule.name: rule for check in (*checks(), unchecked) for rule in rules_of(check)}
