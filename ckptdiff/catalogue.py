"""The rules of every command, by name. They are imported only when someone asks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.names import as_list, listing

if TYPE_CHECKING:
    from ckptdiff.diagnosis import Rule


def every_rule() -> dict[str, Rule]:
    from ckptdiff import explainer, history, preflight, serving, tracing, watching
    from ckptdiff.checks import all_rules
    from ckptdiff.diagnosis.endings import NEVER_ENDS

    more = (
        *preflight.RULES,
        NEVER_ENDS,
        *history.RULES,
        *serving.RULES,
        *tracing.RULES,
        *watching.RULES,
        *explainer.rules(),
    )
    return all_rules() | {rule.name: rule for rule in more}


def rule_examples() -> dict[str, str]:
    from importlib.resources import files

    lines = files("ckptdiff").joinpath("rule_examples.txt").read_text("utf-8").splitlines()
    return dict(line.split(maxsplit=1) for line in lines)


def rule_names(given: Iterable[str]) -> list[str]:
    for name in (names := as_list(given)):
        if name not in every_rule():
            from difflib import get_close_matches

            close = get_close_matches(name, every_rule())
            hint = f"did you mean {listing(close[:1])}?" if close else "`ckptdiff rules` lists them"
            raise CkptdiffError(f"there is no rule named {name}; {hint}")
    return names
