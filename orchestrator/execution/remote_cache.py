"""Replicates each node's pretraining cache on the driver's node, so that it outlives the node."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from cluster.environment import use_user_home
from cluster.monitor import NODE_ID_LABEL
from gfsl.files import get_cache_directory
from gfsl.training.pretraining_cache import CacheEntry, PretrainingCache
from orchestrator.execution.messages import WorkerConfig

_TIMEOUT_SECONDS = 120


def create_cache_opener(
    config: WorkerConfig, is_needed: bool
) -> Callable[[], PretrainingCache | None]:
    """Return a function that opens the cache on any node. Call this on the driver."""
    max_bytes, driver_node_id = config.cache_bytes if is_needed else 0, _get_node_id()
    server = None
    if max_bytes and config.request.is_elastic:
        actor: Any = ray.remote(
            num_cpus=0, max_restarts=-1, label_selector={NODE_ID_LABEL: driver_node_id}
        )(_CacheServer)
        server = actor.remote(max_bytes)
    return partial(_open_cache, max_bytes, server, driver_node_id)


def _open_cache(max_bytes: int, server: Any, driver_node_id: str) -> PretrainingCache | None:
    if server and driver_node_id != _get_node_id():
        return _ReplicatedCache(_get_directory(), max_bytes, server)
    return PretrainingCache(_get_directory(), max_bytes) if max_bytes else None


@dataclass(frozen=True)
class _ReplicatedCache(PretrainingCache):
    server: Any

    def _read(self, key: str) -> CacheEntry | None:
        if entry := super()._read(key):
            return entry
        with suppress(RayError):
            if entry := ray.get(self.server.read.remote(key), timeout=_TIMEOUT_SECONDS):
                super()._write({key: entry})
        return entry

    def _write(self, entries: dict[str, CacheEntry]) -> None:
        super()._write(entries)
        with suppress(RayError):
            ray.get(self.server.write.remote(entries), timeout=_TIMEOUT_SECONDS)


class _CacheServer(PretrainingCache):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(_get_directory(), max_bytes)

    def read(self, key: str) -> CacheEntry | None:
        return self._read(key)

    def write(self, entries: dict[str, CacheEntry]) -> None:
        with ExitStack() as locks:  # A worker of this node may be training the same stage.
            self._write({k: e for k, e in entries.items() if self._lock(k, locks, timeout=0)})


def _get_directory() -> Path:
    with use_user_home():
        return get_cache_directory("stages")


def _get_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())
