"""For test suites."""

from __future__ import annotations

from collections.abc import Iterable

from ckptdiff.api import compare
from ckptdiff.inputs import Weights
from ckptdiff.report import as_text


def assert_same_weights(
    a: Weights,
    b: Weights,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
) -> None:
    """Raise AssertionError with compare's report, unless `a` and `b` have the same weights."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    result = compare(
        a, b, atol=atol, rtol=rtol, ignore_dtype=ignore_dtype, include=include, exclude=exclude
    )
    if not result.ok:
        raise AssertionError(as_text(result))
