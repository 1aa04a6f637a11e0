"""Pretraining results on disk, shared by a machine's workers and by later launches."""

import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

CacheEntry = dict[str, NDArray[Any]]

_MAX_ENTRY_COUNT = 5_000  # Each write lists all entries.
_LOCK_TIMEOUT_SECONDS = 600  # The holder of a lock may be a suspended launch.


@dataclass(frozen=True)
class PretrainingCache:
    """It only saves time: an entry that cannot be read or written is computed again."""

    directory: Path
    max_bytes: int  # Beyond it, the least recently used entries are evicted.

    def get_entries(
        self, keys: Sequence[str], compute: Callable[[list[str]], Iterable[CacheEntry]]
    ) -> dict[str, CacheEntry]:
        """Return the entries of `keys`. `compute` gets those that no other process computes."""
        entries: dict[str, CacheEntry] = {}
        while pending_keys := [key for key in keys if key not in entries]:
            with ExitStack() as locks:
                locked_keys = [key for key in pending_keys if self._lock(key, locks, timeout=0)]
                if not locked_keys:  # Only a process that holds no lock waits, so none deadlock.
                    is_locked = self._lock(pending_keys[0], locks, _LOCK_TIMEOUT_SECONDS)
                    locked_keys = pending_keys[:1] if is_locked else pending_keys
                entries |= {key: entry for key in locked_keys if (entry := self._read(key))}
                if missing_keys := [key for key in locked_keys if key not in entries]:
                    new_entries = dict(zip(missing_keys, compute(missing_keys), strict=True))
                    self._write(new_entries)
                    entries |= new_entries
        return entries

    def _lock(self, key: str, locks: ExitStack, timeout: float) -> bool:
        """Return False on a timeout. The system releases a lock when its holder dies."""
        try:
            locks.enter_context(filelock.FileLock(self._get_path(key, ".lock"), timeout=timeout))
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):  # The directory is read-only, or has no locks.
            pass
        return True

    def _read(self, key: str) -> CacheEntry | None:
        path = self._get_path(key, ".npz")
        # The zip format's checksums reveal corruption, and nothing is unpickled.
        with suppress(OSError, EOFError, ValueError, zipfile.BadZipFile), path.open("rb") as file:
            entry = dict(np.load(file))
            path.touch()
            return entry
        return None

    def _write(self, entries: dict[str, CacheEntry]) -> None:
        with suppress(OSError):
            for key, entry in entries.items():
                with self._get_path(key, ".part").open("wb") as file:
                    np.savez(file, **entry)  # type: ignore[arg-type]
                self._get_path(key, ".part").replace(self._get_path(key, ".npz"))
        with suppress(OSError):
            self._evict()

    def _evict(self) -> None:
        files = []
        for file in os.scandir(self.directory):
            with suppress(FileNotFoundError):  # Other workers evict too.
                if file.name.endswith((".npz", ".part")):
                    files.append((file.stat().st_mtime_ns, file.stat().st_size, Path(file)))
        total_bytes = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
            total_bytes += size
            if total_bytes > self.max_bytes or count > _MAX_ENTRY_COUNT:
                path.unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)

    def _get_path(self, key: str, suffix: str) -> Path:
        return self.directory / f"{key}{suffix}"
