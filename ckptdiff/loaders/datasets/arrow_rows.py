"""Rows of Arrow and Parquet files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import IO, Any

from ckptdiff.loaders.datasets.arrays import cells_of
from ckptdiff.loaders.datasets.common import Choose, Remarks, Row
from ckptdiff.loaders.datasets.features import note_features

_BATCH_ROWS = 256
_BATCH_BYTES = 8 << 20


def arrow_rows(
    stream: IO[bytes],
    head: bytes,
    choose: Choose,
    remarks: Remarks,
    is_bulky: Callable[[str], bool],
) -> Iterator[Row]:
    import pyarrow.parquet

    if head.startswith(b"PAR1"):
        # With a buffer, it reads a row group page by page.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        note_features(file.schema_arrow, remarks)
        names = choose(file.schema_arrow.names)
        rows = _rows_at_once(file.metadata) if any(map(is_bulky, names)) else _BATCH_ROWS
        batches = file.iter_batches(rows, columns=names)
    elif head.startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(stream)
        note_features(file.schema, remarks)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
        note_features(batches.schema, remarks)
    for batch in batches:
        yield from _rows(batch.select(choose(batch.schema.names)), is_bulky)
        del batch  # so that two are never held at once


def _rows(batch: Any, is_bulky: Callable[[str], bool]) -> Iterator[Row]:
    names = batch.schema.names
    columns = [
        cells_of(column) if is_bulky(name) else column.to_pylist()
        for name, column in zip(names, batch.columns, strict=True)
    ]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _rows_at_once(metadata: Any) -> int:
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        # The stored size says too little where a dictionary has made the values small.
        values = sum(group.column(n).num_values for n in range(group.num_columns))
        largest = max(largest, max(group.total_byte_size, 8 * values) // max(group.num_rows, 1))
    return min(max(_BATCH_BYTES // largest, 1), _BATCH_ROWS)
