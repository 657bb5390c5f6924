"""Parquet, Arrow and JSON files as a stream of small Arrow batches."""

from __future__ import annotations

import gzip
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rldata.errors import RLDataError
from rldata.records.arrow_values import storable

MAX_ROW_BYTES = 256 * 2**20
BATCH_BYTES = 2**20  # a batch is checksummed whole when its first row is read, so it is small
BATCH_ROWS = 1024
BINARY_BATCH_ROWS = 32  # a row group's mean size hides a run of large pictures, or one picture repeated

# JSON rows stay text, so that values keep their types. A row that is refused unread has a `refusal` instead.
TEXT_ROWS = pa.schema({"text": pa.large_binary(), "line": pa.int64(), "refusal": pa.string()}, {"rldata": "text"})
TextRow = tuple[bytes | None, int | None, str | None]

_SPACE = re.compile(r"\s*")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def _too_large(what: str = "the row") -> str:
    return f"{what} is over the limit of {MAX_ROW_BYTES / 2**20:g} MiB"


def _text_batch(rows: list[TextRow]) -> pa.RecordBatch:
    return pa.record_batch([list(column) for column in zip(*rows, strict=True)], schema=TEXT_ROWS)


def _text_batches(rows: Iterable[TextRow]) -> Iterator[pa.RecordBatch]:
    pending: list[TextRow] = []
    size = 0
    for row in rows:
        pending.append(row)
        size += len(row[0] or b"")
        if size >= BATCH_BYTES or len(pending) == BATCH_ROWS:
            yield _text_batch(pending)
            pending, size = [], 0
    if pending:
        yield _text_batch(pending)


def _table_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    if len(set(schema.names)) < len(schema):
        raise ValueError("two columns have the same name")
    plain = pa.schema(storable(pa.struct(schema)))
    for batch in batches:
        yield from _small_batches(batch if plain == schema else batch.cast(plain, safe=False))


def _small_batches(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if len(batch) > BATCH_ROWS or (len(batch) > 1 and batch.nbytes > 2 * BATCH_BYTES):
        yield from _small_batches(batch.slice(0, len(batch) // 2))
        yield from _small_batches(batch.slice(len(batch) // 2))
    elif len(batch) == 1 and batch.nbytes > MAX_ROW_BYTES:
        yield _text_batch([(None, None, _too_large())])
    elif len(batch):
        yield batch.replace_schema_metadata()


def _parquet(path: str) -> Iterator[pa.RecordBatch]:
    # With a buffer and no read-ahead, a column is read a page at a time rather than a row group at a time.
    options = {"buffer_size": BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with pa.OSFile(path) as handle, pq.ParquetFile(handle, **options) as file:
        schema = file.schema_arrow
        binary = any(c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE" for c in file.schema)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            mean = max(1, group.total_byte_size // max(1, group.num_rows))
            if mean > MAX_ROW_BYTES:  # decoding any row of this group would allocate the large ones
                yield from _text_batches([(None, None, _too_large("the mean row of its row group"))] * group.num_rows)
                continue
            size = max(1, min(BATCH_BYTES // mean, BINARY_BATCH_ROWS if binary else BATCH_ROWS))
            missing = group.num_rows
            for batch in _table_batches(file.iter_batches(size, [number], use_threads=False), schema):
                missing -= len(batch)
                yield batch
            if missing:
                raise ValueError(f"row group {number} does not hold the {group.num_rows} rows that it declares")


def _arrow(path: str) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(path) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif file.read_at(8, max(0, file.size() - 8)) == _END_OF_STREAM:  # pyarrow takes a cut for the end
            reader = batches = pa.ipc.open_stream(file)
        else:
            raise ValueError("it does not end as an Arrow file does")
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file
            yield from _table_batches([batch], reader.schema)


def _json_lines(file: IO[str]) -> Iterator[TextRow]:
    number = 0
    while piece := file.readline(BATCH_BYTES):
        number += 1
        pieces, size = [], 0
        while piece:  # in pieces, so that an endless line is never held
            pieces.append(piece.encode(errors="surrogateescape"))
            size += len(pieces[-1])
            if size > MAX_ROW_BYTES:
                pieces.clear()
            piece = "" if piece.endswith("\n") else file.readline(BATCH_BYTES)
        if size > MAX_ROW_BYTES:
            yield None, number, _too_large()
        elif text := b"".join(pieces).removeprefix(b"\xef\xbb\xbf").strip():  # `cat` leaves a BOM on any line
            yield text, number, None


def _json_values(file: IO[str], in_array: bool) -> Iterator[TextRow]:
    """The items of an array, or indented objects one after another, without loading the whole file."""
    decode = json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1  # `line` is the one on which `text` starts

    def read_more() -> bool:
        nonlocal text, at, line
        if len(text) - at > MAX_ROW_BYTES:
            raise ValueError(f"{place(at)}: {_too_large('a row')}, or is not valid JSON")
        more = file.read(max(BATCH_BYTES, min(len(text) - at, MAX_ROW_BYTES // 4)))
        if more:
            text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
        return bool(more)

    def place(position: int) -> str:
        return "line " + str(line + text.count("\n", 0, position))

    def peek() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and read_more():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    def take(expected: str) -> None:
        nonlocal at
        if peek() != expected:
            raise ValueError(f"{place(at)}: expected {repr(expected) if expected else 'the end of the file'}")
        at += 1

    closer = "]" if in_array else ""
    if in_array:
        take("[")
    while peek() != closer:
        try:
            end = decode(text, at)[1]
        except json.JSONDecodeError as error:
            if read_more():
                continue
            raise ValueError(f"{place(error.pos)}: {error.msg}") from None
        yield text[at:end].encode(errors="surrogateescape"), None, None
        at = end
        if in_array and peek() != closer:
            take(",")
    take(closer)
    if in_array:
        take("")


def _json(path: str, opener: Callable[..., Any] = open) -> Iterator[pa.RecordBatch]:
    """People name JSON lines .json and arrays .jsonl, so the first characters decide."""
    with opener(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    # Bytes that are not text are carried along, so that they spoil their own row only.
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        head = file.read(4096).lstrip()
        file.seek(0)
        in_array = head.startswith("[")
        indented = re.match(r'\{ *\n\s*"', head)
        yield from _text_batches(_json_values(file, in_array) if in_array or indented else _json_lines(file))


_READERS: dict[str, Callable[[str], Iterator[pa.RecordBatch]]] = {
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    **dict.fromkeys((".arrow", ".feather"), _arrow),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".jsonl.gz", ".json.gz"), lambda path: _json(path, gzip.open)),
}
SUFFIXES = tuple(_READERS)


def suffix_of(name: str) -> str:
    """The ending that says how to read a file, or "" if it is not a data file."""
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")


def read_batches(path: str, name: str) -> Iterator[pa.RecordBatch]:
    """The rows of the local file `path`, which the user knows as `name`."""
    try:
        with open(path, "rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise RLDataError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
        yield from _READERS[suffix_of(name)](path)
    except MemoryError:
        size = os.path.getsize(path) / 2**20
        raise RLDataError(f"{name} ({size:.0f} MiB) has a page or a row too large for this machine's memory.") from None
    except (pa.ArrowException, OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        cause = str(error).strip().rstrip(".")
        raise RLDataError(f"{name} is damaged or cut short: {cause}. Download or write it again.") from None
