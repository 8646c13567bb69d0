"""Names what the survey did not read: files, columns, lines, and rows that a quote swallows."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, advice, undecided
from ckptdiff.loaders.datasets.common import StrayQuote
from ckptdiff.preflight.forms import TOOLS
from ckptdiff.preflight.rules import MALFORMED
from ckptdiff.preflight.survey import Split

_MOST_NAMED = 1000
_AS_TEXT = "give load_dataset quoting=csv.QUOTE_NONE"


def skip_files(case: Case, unread: list[str]) -> None:
    if unread:
        case.skip(
            f"{listing(unread, _MOST_NAMED)} in the data folder",
            "not read; give --data such a file or folder itself if it holds rows",
        )


def account_for(case: Case, split: Split) -> Iterator[Finding]:
    present = dict.fromkeys(name for each in split.remarks.values() for name in each.columns)
    checked = (*split.columns, *split.media.tallies)
    read = {name for column in checked for name in (column, *column.split(" + "))} | {TOOLS}
    if others := [split.label(name) for name in present if name not in read]:
        case.skip(
            f"the column{'s' * (len(others) > 1)} {listing(others, _MOST_NAMED)}",
            "not checked; --column chooses any that hold text or token ids",
        )
    for file, remarks in split.remarks.items():
        for what, reason in remarks.passed_over.items():
            case.skip(f"{what} in {file}", reason)
        if remarks.quote:
            yield _stray_quote(file, remarks.quote)


def _stray_quote(file: str, quote: StrayQuote) -> Finding:
    opens = f"On line {quote.line:,} of {file}, a quote opens the cell {quote.start!r}"
    if quote.certain:
        return MALFORMED.found(
            f"{opens} and does not close it. load_dataset joins the lines up to the next quote "
            "into one row, or fails if there is none. Here, quotes are read as text, and each line "
            "as a row.",
            advice(
                "quote that cell and double the quotes in it; or, if no cell of the file is "
                f"quoted, {_AS_TEXT}"
            ),
            file=file,
            line=quote.line,
        ).finding
    return MALFORMED.found(
        f"{opens}, which goes on over lines that look like rows of their own. Here, as in "
        "load_dataset, they are one row.",
        undecided({"they are rows": _AS_TEXT, "they are one text": "nothing needs to change"}),
        severity="warning",
        file=file,
        line=quote.line,
    ).finding
