"""Asking a server again, as late as it says and no later than a person would wait."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from ckptdiff.core.errors import CkptdiffError

Result = TypeVar("Result")

TRANSIENT = (408, 429, 500, 502, 503, 504)
MAX_WAIT_SECONDS = 60  # over all the attempts at one request

_FIRST_WAIT_SECONDS = 0.5
_ATTEMPTS = 4
_SPENT_QUOTA = re.compile(r"\br=0;\s*t=(\d{1,9})")  # the hub's RateLimit header


def retrying(request: Callable[[], Result], may_pass: Callable[[Exception], bool]) -> Result:
    waited = 0.0
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:  # each HTTP library and backend has exceptions of its own
            if isinstance(error, CkptdiffError) or not may_pass(error):
                raise
            asked = _asked_wait(error)
            wait = max(asked, _FIRST_WAIT_SECONDS * 2**attempt)
            waited += wait
            if waited > MAX_WAIT_SECONDS:
                raise
            if asked:
                logging.getLogger("ckptdiff").warning(
                    "ckptdiff: waiting %.0f s, as the server asks (HTTP %s)", wait, status_of(error)
                )
            time.sleep(wait)
    return request()


def status_of(error: BaseException) -> int | None:
    return next((status for status, _ in _responses(error)), None)


def rate_limit(error: BaseException) -> str:
    """What to say of a 429, after the server's name."""
    text = "is limiting your requests (HTTP 429)"
    if asked := _asked_wait(error):
        text += f" and asks for {asked:,.0f} s more; ckptdiff waits at most {MAX_WAIT_SECONDS} s"
    return text


def _responses(error: BaseException | None) -> Iterator[tuple[int, Any]]:
    """httpx and requests attach the response; aiohttp puts its fields on the exception."""
    while error is not None:
        response = getattr(error, "response", error)
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if isinstance(status, int):
            yield status, getattr(response, "headers", None) or {}
        error = error.__cause__


def _asked_wait(error: BaseException) -> float:
    for _, headers in _responses(error):
        after = headers.get("Retry-After", "").strip()
        if after.isdecimal():
            return float(after)
        with suppress(ValueError, OverflowError):
            return max(parsedate_to_datetime(after).timestamp() - time.time(), 0.0)
        if spent := _SPENT_QUOTA.search(headers.get("RateLimit", "")):
            return float(spent[1])
    return 0.0
