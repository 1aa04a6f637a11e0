"""Atomic file writes and the user cache directory."""

import tempfile
from pathlib import Path

import platformdirs


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` by an atomic rename. A failure leaves an existing file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temp_directory:
        temp_path = Path(temp_directory) / path.name
        temp_path.write_bytes(content)
        temp_path.replace(path)


def get_cache_directory(name: str) -> Path:
    """Return the path of the subdirectory `name` of the user's cache directory."""
    return platformdirs.user_cache_path("gfsl-sweep") / name
