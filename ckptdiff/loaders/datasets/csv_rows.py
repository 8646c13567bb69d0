"""Rows of CSV and TSV. pyarrow parses them, a block of whole rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.names import count
from ckptdiff.loaders.datasets.common import (
    Choose,
    Remarks,
    Row,
    StrayQuote,
    block_of,
    lines_up_to,
)

_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 10
_END = "\uffff"  # a last line, which comes back as a row of its own unless a quote is open

Cells = list[str]


def csv_rows(lines: Iterator[str], choose: Choose, remarks: Remarks, most: int) -> Iterator[Row]:
    """`most` is the number of characters after which an open quote is taken to be astray."""
    import pyarrow.csv

    first = list(islice(lines, _MOST_TITLE_LINES))
    above, delimiter, width = _header(first, choose)
    if titles := sum(bool(line.strip()) for line in first[:above]):
        remarks.passed_over[f"{count(titles, 'line')} above the header"] = (
            f"taken for a title; load_dataset needs skiprows={above} to do the same"
        )
    reader = _Reader(chain(first[above:], lines), delimiter, width, above, remarks, most)
    records = reader.records()
    if (header := next(records, None)) is None:
        return
    names = _distinct(header)
    places = {name: names.index(name) for name in choose(names)}
    # `datasets` reads these as no value, even in a column of text.
    nulls = {*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"}
    empty = 0
    for cells in records:
        if cells == [""] or any(cell.strip() for cell in cells):
            cells += [""] * (len(names) - len(cells))
            yield {name: None if cells[n] in nulls else cells[n] for name, n in places.items()}
        else:
            empty += len(cells) > 1
    if empty:
        remarks.passed_over[f"{count(empty, 'row')} of empty cells"] = (
            "not counted here; load_dataset keeps such rows, with None in every column"
        )


@dataclass
class _Reader:
    lines: Iterator[str]
    delimiter: str
    width: int
    before: int  # lines above the block
    remarks: Remarks
    most: int
    quoting: bool = True

    def records(self) -> Iterator[Cells]:
        widest = 0
        while block := block_of(self.lines):
            records = self._whole_rows(block)
            line = self.before
            for cells in records:
                while not block[line - self.before].strip("\r\n"):
                    line += 1
                widest = widest or len(cells)
                if any(cell.strip() for cell in cells[widest:]):
                    raise ValueError(self._too_wide(line + 1))
                line += 1 + sum(map(_line_ends, cells))
                yield cells
            self.before += len(block)

    def _whole_rows(self, block: list[str]) -> list[Cells]:
        """Extends the block to the end of its last row."""
        while True:
            text = "".join(block)
            records = _parse(f"{text}\n{_END}\n", self.delimiter, self.width, self.quoting)
            if records[-1] == [_END] or len(text) > self.most:
                break
            if not (more := list(lines_up_to(self.lines, len(text)))):
                break
            block += more
        quote = self._stray_quote(text, records)
        if quote and quote.certain:
            self.remarks.quote, self.quoting = quote, False
            return _parse(f"{text}\n", self.delimiter, self.width, False)
        self.remarks.quote = self.remarks.quote or quote
        return records[:-1]

    def _stray_quote(self, text: str, records: list[Cells]) -> StrayQuote | None:
        """A cell that spans lines and is not closed as a quoted cell is, or that holds rows."""
        doubted, position = None, 0
        for cells in records:
            for place, cell in enumerate(cells):
                if not _line_ends(cell):
                    continue
                written = '"' + cell.replace('"', '""')
                found = text.find(f'{written}"', position)
                if found < 0:
                    found = text.find(written.splitlines()[0], position)
                    return self._quote_at(text, max(found, position), cell, True)
                position = found + len(written)
                # Commas are common in prose, but a full set of tabs on every line is not.
                if self.delimiter == "\t" and self.width > 1 and not doubted:
                    row = "\t" * place + cell + "\t" * (len(cells) - place - 1)
                    if all(line.count("\t") == self.width - 1 for line in row.splitlines()):
                        doubted = self._quote_at(text, found, cell, False)
        return doubted

    def _quote_at(self, text: str, position: int, cell: str, certain: bool) -> StrayQuote:
        line = self.before + _line_ends(text[:position]) + 1
        return StrayQuote(line, cell[:30].splitlines()[0], certain)

    def _too_wide(self, line: int) -> str:
        if not self.quoting and self.remarks.quote:
            return (
                f"the quote that opens a cell on line {self.remarks.quote.line:,} is not closed, "
                "and swallows the rows after it; quote that cell, and double the quotes in it"
            )
        return (
            f"line {line:,} has more cells than the header; quote the cells that hold "
            f"{self.delimiter!r}"
        )


def _line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _parse(text: str, delimiter: str, width: int, quoting: bool = True) -> list[Cells]:
    """Every row, of whatever width: `datasets` pads a short one, which pyarrow sets aside."""
    import pyarrow.csv

    others: dict[int, list[Any]] = {}

    def set_aside(row: Any) -> str:
        others.setdefault(row.actual_columns, []).append(row)
        return "skip"

    # pyarrow passes over a blank line, and would drop a byte-order mark that came first.
    raw, names = f"\n{text}".encode(), list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pyarrow.BufferReader(raw),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(raw) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if quoting else False,
            newlines_in_values=True,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
    )
    placed: dict[int, Cells] = {}
    for other_width, rows in others.items():
        again = _parse("".join(f"{row.text}\n" for row in rows), delimiter, other_width, quoting)
        placed |= zip((row.number for row in rows), again, strict=True)
    regular = map(list, zip(*(column.to_pylist() for column in table.columns), strict=True))
    return [placed.get(n) or next(regular) for n in range(1, table.num_rows + len(placed) + 1)]


def _header(first: list[str], choose: Choose) -> tuple[int, str, int]:
    """The first line that names a wanted column, as a title may come before it.

    Returns the number of lines above it, its delimiter and its width.
    """
    trials = []
    for number, line in enumerate(first):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = next(iter(_parse(f"{line}\n", delimiter, 1)), [])
        if any(cell.strip() for cell in cells):
            trials.append((number, delimiter, len(cells)))
            try:
                choose(_distinct(cells))
            except CkptdiffError:
                continue
            return trials[-1]
    return trials[0] if trials else (0, ",", 1)


def _distinct(header: Cells) -> list[str]:
    """The names that `datasets` gives to columns without one, and to a name's later uses."""
    uses: dict[str, int] = {}
    names = []
    for place, cell in enumerate(header):
        name = cell.strip() or f"Unnamed: {place}"
        uses[name] = uses.get(name, -1) + 1
        names.append(f"{name}.{uses[name]}" if uses[name] else name)
    return names
