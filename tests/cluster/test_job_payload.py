import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster import job_payload
from cluster.errors import ClusterError
from cluster.job_payload import MAX_PAYLOAD_BYTES, extract_chunks, write_chunks


@given(
    st.dictionaries(st.sampled_from(["a", ".gitignore", "nested/ü b"]), st.binary(max_size=500)),
    st.integers(50, 1000),
)
def test_files_survive_any_chunk_size(contents, chunk_bytes):
    with (
        tempfile.TemporaryDirectory() as name,
        patch.object(job_payload, "CHUNK_BYTES", chunk_bytes),
    ):
        source, chunks, target = (Path(tempfile.mkdtemp(dir=name)) for _ in range(3))
        for file_name, content in contents.items():
            (source / file_name).parent.mkdir(exist_ok=True)
            (source / file_name).write_bytes(content)
        chunk_directories = write_chunks(source, chunks)
        sizes = [file.stat().st_size for path in chunk_directories for file in path.iterdir()]
        assert max(sizes) <= chunk_bytes
        extract_chunks([chunks, chunks, source / "missing"], target)
        files = filter(Path.is_file, target.rglob("*"))
        assert {str(file.relative_to(target)): file.read_bytes() for file in files} == contents


def test_oversized_payload_is_rejected_before_compression(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(MAX_PAYLOAD_BYTES + 2**20)
    with pytest.raises(ClusterError, match=r"must not exceed 2,048 MiB, got 2,049\.0 MiB"):
        write_chunks(tmp_path, tmp_path / "missing")
