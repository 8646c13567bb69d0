"""Streams the rows of a data file, numbered as `datasets.load_dataset` numbers them."""

from __future__ import annotations

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from ckptdiff.core.errors import CkptdiffError, one_line
from ckptdiff.core.files import Source
from ckptdiff.loaders.datasets.common import Choose, Remarks, Row, block_of
from ckptdiff.loaders.datasets.csv_rows import csv_rows
from ckptdiff.loaders.datasets.folders import splits
from ckptdiff.loaders.datasets.json_rows import json_rows

__all__ = ["Remarks", "Row", "rows_of", "splits"]

MAX_LINE_CHARACTERS = 1 << 28
MAX_ARRAY_CHARACTERS = 1 << 30


def rows_of(source: Source, choose: Choose, remarks: Remarks | None = None) -> Iterator[Row]:
    """A row holds the chosen columns; one that it lacks is absent or None."""
    import pyarrow

    remarks = remarks or Remarks()

    def noted(columns: list[str]) -> list[str]:
        chosen = choose(columns)
        remarks.columns |= dict.fromkeys(columns)
        return chosen

    head = source.read(0, 8)
    try:
        with source.open() as stream:
            if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _arrow_rows(stream, head, noted, remarks)
            elif head.startswith(b"PK\x03\x04"):
                raise ValueError("it is a zip archive or a spreadsheet; save it as CSV")
            else:
                unpacked: Any = gzip.open(stream) if head.startswith(b"\x1f\x8b") else stream  # noqa: SIM115
                yield from _text_rows(source.name.removesuffix(".gz"), unpacked, noted, remarks)
    except UnicodeDecodeError as error:
        raise CkptdiffError(f"{source.name} is not UTF-8 text; save it as UTF-8") from error
    except (
        ValueError,
        OSError,
        EOFError,
        zlib.error,
        RecursionError,
        pyarrow.ArrowException,
    ) as error:
        raise CkptdiffError(f"cannot read {source.name}: {one_line(error)}") from error


def _arrow_rows(stream: IO[bytes], head: bytes, choose: Choose, remarks: Remarks) -> Iterator[Row]:
    import pyarrow.parquet

    if head.startswith(b"PAR1"):
        file = pyarrow.parquet.ParquetFile(stream)
        schema = file.schema_arrow
        batches = file.iter_batches(256, columns=choose(schema.names))
    elif head.startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(stream)
        schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
        schema = batches.schema
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    remarks.class_names |= _class_names(described)
    for batch in batches:
        yield from batch.select(choose(batch.schema.names)).to_pylist()


def _class_names(described: Any) -> dict[str, list[str]]:
    """`datasets` keeps its features in the file. A column of tags has them one level down."""

    def inside(value: Any, key: str) -> Any:
        return value.get(key) if isinstance(value, dict) else None

    features = inside(inside(described, "info"), "features")
    return {
        column: list(map(str, names))
        for column, feature in (features.items() if isinstance(features, dict) else ())
        for each in (feature, inside(feature, "feature"))
        if isinstance(names := inside(each, "names"), list)
    }


def _text_rows(name: str, stream: Any, choose: Choose, remarks: Remarks) -> Iterator[Row]:
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), newline="")
    lines = _bounded_lines(text)
    first = block_of(lines)
    start, lines = "".join(first).lstrip()[:1], chain(first, lines)
    if name.lower().endswith(".txt") and start != "{":
        choose(["text"])
        yield from ({"text": line.rstrip("\r\n")} for line in lines)
    elif start in ("{", "[") or name.lower().endswith((".jsonl", ".json", ".ndjson")):
        yield from json_rows(lines, choose, remarks, MAX_ARRAY_CHARACTERS)
    else:
        yield from csv_rows(lines, choose, remarks, MAX_LINE_CHARACTERS)


def _bounded_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise ValueError(f"a line is beyond the limit of {MAX_LINE_CHARACTERS:,} characters")
        yield line
