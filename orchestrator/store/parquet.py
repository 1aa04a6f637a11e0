"""Encodes and decodes one Parquet file."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.store.checksums import CHECKSUM_PLACEHOLDER, fill_checksum


def encode_table(table: pa.Table) -> bytes:
    """Return a Parquet file whose key-value metadata has a checksum of the whole file."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, write_page_checksum=True) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"gfsl_sweep_checksum": CHECKSUM_PLACEHOLDER})
    return fill_checksum(sink.getvalue().to_pybytes())


def open_parquet(content: bytes) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)


def read_table(part: Path) -> pa.Table:
    """Decode a part that `integrity.verify_table` has accepted."""
    return open_parquet(part.read_bytes()).read(use_threads=False)


def count_rows(part: Path) -> int:
    return int(open_parquet(part.read_bytes()).metadata.num_rows)
