"""Carries a directory to a job in chunks, since the Jobs server limits the size of a request.

The client zips the directory, and uploads each chunk of the archive as one of the job's
`py_modules`. On the head, `python -m cluster.job_payload MODULE` extracts the archive and runs
MODULE in it. Only the standard library is required.
"""

import os
import runpy
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from cluster.errors import ClusterError
from cluster.ray_compat import MAX_JOB_REQUEST_BYTES, discard_job_runtime_env

MAX_PAYLOAD_BYTES = 2 * 2**30  # The head keeps the uploaded chunks in memory.
CHUNK_BYTES = MAX_JOB_REQUEST_BYTES // 4
_CHUNK_PREFIX = "gfsl-payload-"


def write_chunks(directory: Path, output_directory: Path) -> list[Path]:
    """Archive `directory`, and return one new subdirectory of `output_directory` for each chunk.

    Raises:
        ClusterError: If the files exceed `MAX_PAYLOAD_BYTES` before compression.
    """
    paths = sorted(directory.rglob("*"))
    total_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    if total_bytes > MAX_PAYLOAD_BYTES:
        raise ClusterError(
            f"a job's data must not exceed {MAX_PAYLOAD_BYTES >> 20:,} MiB, got "
            f"{total_bytes / 2**20:,.1f} MiB. Submit one data set at a time (--datasets), or "
            "launch on the head."
        )
    chunk_directories = []
    with tempfile.TemporaryFile(dir=output_directory) as archive_file:
        with ZipFile(archive_file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for path in paths:
                archive.write(path, path.relative_to(directory))
        archive_file.seek(0)
        for index, chunk in enumerate(iter(partial(archive_file.read, CHUNK_BYTES), b"")):
            # Ray identifies a package by its files, so equal chunks need different file names.
            name = f"{_CHUNK_PREFIX}{index:05}"
            (output_directory / name).mkdir()
            (output_directory / name / name).write_bytes(chunk)
            chunk_directories.append(output_directory / name)
    return chunk_directories


def extract_chunks(search_path: Iterable[str | Path], output_directory: Path) -> None:
    """Extract the archive whose chunk directories lie in the directories of `search_path`."""
    pattern = f"{_CHUNK_PREFIX}*/{_CHUNK_PREFIX}*"
    chunks = {file.name: file for entry in search_path for file in Path(entry).glob(pattern)}
    with tempfile.TemporaryFile(dir=output_directory) as archive_file:
        for name in sorted(chunks):
            archive_file.write(chunks[name].read_bytes())
        with ZipFile(archive_file) as archive:
            archive.extractall(output_directory)


def _run_job(module: str) -> None:
    discard_job_runtime_env()
    with tempfile.TemporaryDirectory(prefix="gfsl-job-") as directory:
        extract_chunks(sys.path, Path(directory))
        os.chdir(directory)
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_job(sys.argv.pop(1))
