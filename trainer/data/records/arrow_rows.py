"""Reads the rows of a Parquet or Arrow file."""

import io
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.records.common import MAX_RECORD, Fields, NoColumn, Record, Source

MAX_BATCH = 1 << 29  # bytes of an Arrow record batch, which is read whole
_MAX_RATIO = 20  # by which a large Parquet row group may expand; text does by 3 to 6
_FRAMES = (0x184D2204, 0xFD2FB528)  # how LZ4 and zstd data begin


def _too_large(source: Source, what: str, size: int) -> ShoalError:
    return ShoalError(
        f"{source.path} has a {what} that takes {size:,} bytes when it is read, which is past the "
        "limit.\nWrite it again with fewer rows in each, and split any very long record."
    )


def _rows_at_once(size: int) -> int:
    """Any one row may be nearly as large as all, and so may each, if they are stored only once."""
    return min(256, max(1, (MAX_RECORD // 2) // (size + 1)))


def _parquet_batches(source: Source, file: Any) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    columns = [name for name in names if source.spelt(name) in source.wanted] or names
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        parts = map(group.column, range(group.num_columns))
        own = [p for p in parts if any(f"{p.path_in_schema}.".startswith(f"{c}.") for c in columns)]
        size = sum(part.total_uncompressed_size for part in own)
        stored = sum(part.total_compressed_size for part in own)
        if size > MAX_RECORD and size > min(_MAX_RATIO * stored, source.limit * group.num_rows):
            raise _too_large(source, "row group", size)
        for batch in table.iter_batches(_rows_at_once(size), [number], columns, use_threads=False):
            yield names, batch


class _BatchReader(io.BufferedReader):
    """Refuses a record batch that is too large: Arrow tells its size only after reading it."""

    refusal: Callable[[int], ShoalError]

    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > MAX_BATCH:
            raise self.refusal(size or 0)
        data = super().read(size)
        # Each compressed buffer starts at a multiple of 8, with its length before its frame.
        words = np.frombuffer(data, "<u8", len(data) // 8)
        starts = np.frombuffer(data, "<u4", 2 * len(words))[2::2]
        lengths = words[:-1][(starts == _FRAMES[0]) | (starts == _FRAMES[1])]
        if (expanded := int(lengths[lengths < 1 << 40].sum())) > MAX_BATCH:
            raise self.refusal(expanded)
        return data


def _ipc_batches(source: Source, file: Any) -> Iterator[Any]:
    from pyarrow import ipc

    is_stream, file = not file.peek(6).startswith(b"ARROW1"), _BatchReader(file)
    file.refusal = partial(_too_large, source, "record batch")
    table = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    for batch in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
        yield batch.schema.names, batch


def _plain(value: Any) -> Any:
    """Arrow gives each dict of a column all the keys that any has, and may hold text as bytes."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value


def _read(batches_of: Callable[[Source, Any], Iterator[Any]], source: Source) -> Iterator[Record]:
    import pyarrow

    numbers, path = itertools.count(1), source.path
    with source.reading.bytes_of(path) as file:
        try:
            for every, batch in batches_of(source, file):
                names = batch.schema.names
                if not (
                    places := [i for i, n in enumerate(names) if source.spelt(n) in source.wanted]
                ):
                    raise NoColumn(path, next(iter(batch[:1].to_pylist()), dict.fromkeys(names)))
                batch, unread = batch.select(places), [(name, None) for name in every]
                for start in range(0, len(batch), step := _rows_at_once(batch.nbytes)):
                    rows = batch.slice(start, step)
                    for row in range(len(rows) * (rows.nbytes > source.limit)):
                        if rows.slice(row, 1).nbytes > source.limit:
                            raise source.too_long(f"Row {next(numbers) + row:,}")
                    for values in zip(
                        *(column.to_pylist() for column in rows.columns), strict=True
                    ):
                        pairs = zip(rows.schema.names, map(_plain, values), strict=True)
                        yield f"Row {next(numbers):,}", Fields([*unread, *pairs])
        except UnicodeError:
            raise ShoalError(f"{path} has binary data that is not UTF-8.\nMend it.") from None
        except pyarrow.ArrowException as error:
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise ShoalError(
                f"{path} is damaged, or is not the table that its name says ({reason}).\n"
                "Fetch it again."
            ) from error


read_parquet, read_ipc = partial(_read, _parquet_batches), partial(_read, _ipc_batches)
