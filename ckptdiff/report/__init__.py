"""Results for people: the verdict first, then one cause at a time, then what to do next."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptdiff.core.results import Result
from ckptdiff.report.comparison import comparison
from ckptdiff.report.explanation import explanation
from ckptdiff.report.history import timeline
from ckptdiff.report.inspection import inspection
from ckptdiff.report.page import Page
from ckptdiff.report.rules import rule_list
from ckptdiff.report.trace import trace
from ckptdiff.report.verdicts import repairs, verification
from ckptdiff.report.watch import watched

if TYPE_CHECKING:
    from ckptdiff.report.outline import Block

_REPORTS: dict[str, Callable[..., None]] = {  # type: ignore[explicit-any]  # each has own options
    "compare": comparison,
    "explain": explanation,
    "inspect": inspection,
    "repair": repairs,
    "rules": rule_list,
    "timeline": timeline,
    "trace": trace,
    "verify": verification,
    "watch": watched,
}


def as_text(result: Result, page: Page | None = None, **options: object) -> str:
    page = page or Page(width=100, colour=False)
    _REPORTS[result.command](page, result, **options)
    return page.text()


def as_markdown(result: Result, **options: object) -> str:
    from ckptdiff.report.markdown import markdown

    return markdown(_blocks(result, **options))


def as_html(result: Result, **options: object) -> str:
    from ckptdiff.report.html import html

    options.pop("every_row", None)  # the page has a table of them anyway
    return html(_blocks(result, **options), result)


def as_notebook_html(result: Result) -> str:
    from ckptdiff.report.html import fragment

    return fragment(_blocks(result))


def _blocks(result: Result, **options: object) -> list[Block]:
    from ckptdiff.report.outline import Outline

    options |= {"every_note": True} if result.command == "verify" else {}  # a page has room
    as_text(result, outline := Outline(), **options)
    return outline.blocks
