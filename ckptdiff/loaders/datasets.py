"""Streams the rows of a data file: JSON lines, CSV, plain text, Parquet or saved `datasets`."""

from __future__ import annotations

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, Any

from ckptdiff.errors import CkptdiffError, one_line
from ckptdiff.names import natural_sorted
from ckptdiff.storage import Folder, Location, Source

Row = dict[str, Any]
# Given a file's columns, those that are wanted. It raises if there are none.
Choose = Callable[[list[str]], list[str]]

MAX_LINE_CHARACTERS = 1 << 28
MAX_ARRAY_CHARACTERS = 1 << 30
_ENDINGS = (".arrow", ".parquet", ".jsonl", ".jsonl.gz", ".csv", ".tsv")
_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 10


def splits(location: Location) -> dict[str, list[Source]]:
    """The files of each split. A lone file or dataset is the split named ""."""
    if location.file:
        return {"": [location.file]}
    if files := _data_files(location.folder):
        return {"": files}
    found = {name: _data_files(folder) for name, folder in location.folder.folders.items()}
    if not any(found.values()):
        raise CkptdiffError(f"{location.text} has no data files ({', '.join(_ENDINGS)})")
    return {name: files for name, files in found.items() if files}


def _data_files(folder: Folder) -> list[Source]:
    # `datasets` leaves the results of map() beside the data, as cache-*.arrow.
    names = (n for n in folder.files if n.endswith(_ENDINGS) and not n.startswith("cache-"))
    return [folder.files[name] for name in natural_sorted(names)]


def rows_of(source: Source, choose: Choose) -> Iterator[Row]:
    head = source.read(0, 8)
    try:
        with source.open() as stream:
            if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _arrow_rows(source.name, stream, head, choose)
            elif head.startswith(b"PK\x03\x04"):
                raise ValueError("it is a zip archive or a spreadsheet; save it as CSV")
            else:
                unpacked: Any = gzip.open(stream) if head.startswith(b"\x1f\x8b") else stream  # noqa: SIM115
                yield from _text_rows(source.name.removesuffix(".gz"), unpacked, choose)
    except UnicodeDecodeError as error:
        raise CkptdiffError(f"{source.name} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, OSError, EOFError, csv.Error, zlib.error, RecursionError) as error:
        raise CkptdiffError(f"cannot read {source.name}: {one_line(error)}") from error


def _arrow_rows(name: str, stream: IO[bytes], head: bytes, choose: Choose) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        if head.startswith(b"PAR1"):
            file = pyarrow.parquet.ParquetFile(stream)
            batches = file.iter_batches(256, columns=choose(file.schema_arrow.names))
        elif head.startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        for batch in batches:
            yield from batch.select(choose(batch.schema.names)).to_pylist()
    except pyarrow.ArrowException as error:
        raise CkptdiffError(f"cannot read {name}: {one_line(error)}") from error


def _text_rows(name: str, stream: Any, choose: Choose) -> Iterator[Row]:
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), newline="")
    lines = _bounded_lines(text)
    first = list(islice(lines, 2 * _MOST_TITLE_LINES))
    start, lines = "".join(first).lstrip()[:1], chain(first, lines)
    if name.lower().endswith(".txt") and start != "{":
        rows: Iterator[Row] = ({"text": line.rstrip("\r\n")} for line in lines if line.strip())
    elif start in ("{", "[") or name.lower().endswith((".jsonl", ".json", ".ndjson")):
        rows = _json_rows(lines)
    else:
        rows = _csv_rows(first, lines, choose)
    columns = None
    for row in rows:
        columns = columns or choose(list(row))
        yield {column: row.get(column) for column in columns}


def _bounded_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise ValueError(f"a line is beyond the limit of {MAX_LINE_CHARACTERS:,} characters")
        yield line


def _json_rows(lines: Iterator[str]) -> Iterator[Row]:
    started = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            if started or not line.lstrip().startswith("["):
                raise ValueError(f"line {number:,} is not valid JSON ({error.msg})") from error
            value = json.loads(_joined(chain([line], lines)))  # one array, over many lines
        started = True
        is_table = isinstance(value, list) and value and not isinstance(value[0], int)
        for row in value if is_table else [value]:
            yield (
                row
                if isinstance(row, dict)
                else {"text" if isinstance(row, str) else "input_ids": row}
            )


def _joined(lines: Iterator[str]) -> str:
    kept, length = [], 0
    for line in lines:
        kept.append(line)
        length += len(line)
        if length > MAX_ARRAY_CHARACTERS:
            raise ValueError(
                f"it is one JSON array beyond the limit of {MAX_ARRAY_CHARACTERS:,} characters; "
                "save it as JSON lines"
            )
    return "".join(kept)


def _csv_rows(first: list[str], lines: Iterator[str], choose: Choose) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    skipped, delimiter = _header(first, choose)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter)
    columns = [cell.strip() for cell in next(reader, [])]
    for cells in reader:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise ValueError(
                f"line {skipped + reader.line_num:,} has more cells than the header; quote the "
                f"cells that hold {delimiter!r}"
            )
        if any(cell.strip() for cell in cells):
            yield dict(zip(columns, [*cells, *[""] * len(columns)], strict=False))


def _header(first: list[str], choose: Choose) -> tuple[int, str]:
    """The first line that names a wanted column, as a title may come before it."""
    trials = []
    for number, line in enumerate(first[:_MOST_TITLE_LINES]):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        if any(cells):
            trials.append((number, delimiter))
            try:
                choose(cells)
            except CkptdiffError:
                continue
            return number, delimiter
    return trials[0] if trials else (0, ",")
