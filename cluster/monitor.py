"""Tracks which nodes can run workers, as nodes join, leave and fail."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from cluster.errors import ClusterError
from cluster.inventory import format_node_name, get_alive_nodes
from cluster.resources import count_workers

NODE_ID_LABEL = "ray.io/node-id"  # Ray sets this label on every node.
_POLL_SECONDS = 1.0
_MAX_START_FAILURES = 3
_BLOCK_SECONDS = 300
_MIN_EXTRA_REQUESTS = 4


@dataclass(frozen=True)
class WorkerRequest:
    """The workers that a sweep requests from the cluster."""

    shape: dict[str, float]  # The resources of one worker.
    max_workers: int | None = None
    is_elastic: bool = False  # Whether nodes can join.
    wait_seconds: float = 0  # How long to wait while no node can run a worker.
    excluded_node_ids: frozenset[str] = frozenset()  # Nodes that never get a worker.


class NodeMonitor:
    """Computes the cluster's worker capacity, and blocks nodes on which workers fail to start.

    The node id None stands for all workers that failed before they reached an alive node.
    """

    def __init__(self, request: WorkerRequest, on_note: Callable[[str], None]) -> None:
        self.request, self.on_note = request, on_note
        self.capacity = 0  # The number of workers that fit the usable nodes.
        self._node_names: dict[str | None, str] = {}  # Of the alive nodes, by id.
        self._failure_counts: Counter[str | None] = Counter()
        self._block_reasons: dict[str | None, str] = {}  # The last error of each blocked node.
        self._healthy_node_ids: set[str | None] = set()  # Nodes on which a worker has started.
        self._last_block_time = self._last_poll_time = -math.inf
        self._last_capacity_time = time.monotonic()
        self.poll()

    @property
    def target_count(self) -> int:
        """The number of workers to request. Those above `capacity` make an autoscaler add nodes."""
        extra_count = max(self.capacity, _MIN_EXTRA_REQUESTS) if self.request.is_elastic else 0
        return self._limit_count(self.capacity + extra_count)

    @property
    def label_selector(self) -> dict[str, str]:
        """The Ray label selector that keeps a worker off blocked and excluded nodes."""
        node_ids = ",".join(sorted(filter(None, self._unusable_node_ids)))
        return {NODE_ID_LABEL: f"!in({node_ids})"} if node_ids else {}

    @property
    def _unusable_node_ids(self) -> set[str | None]:
        return {*self._block_reasons, *self.request.excluded_node_ids}

    def set_worker_shape(self, shape: dict[str, float]) -> None:
        """Request `shape` for later workers. The next `poll` updates the capacity."""
        self.request = replace(self.request, shape=shape)
        self._last_poll_time = -math.inf

    def poll(self, running_count: int = 0) -> None:
        """Update the nodes and the capacity, at most once a second.

        Args:
            running_count: The number of workers that have started and are alive.

        Raises:
            ClusterError: If no worker is running, and none can be expected to start.
        """
        if (now := time.monotonic()) < self._last_poll_time + _POLL_SECONDS:
            return
        self._last_poll_time = now
        nodes = get_alive_nodes()
        self._update_names({node_id: format_node_name(node) for node_id, node in nodes.items()})
        if not running_count or now - self._last_block_time > _BLOCK_SECONDS:
            self._unblock_nodes(is_final_retry=not running_count)
        usable_nodes = (nodes[node_id] for node_id in nodes.keys() - self._unusable_node_ids)
        self.capacity = self._limit_count(
            sum(count_workers(node["Resources"], self.request.shape) for node in usable_nodes)
        )
        if running_count or (self.capacity and None not in self._block_reasons):
            self._last_capacity_time = now
            return
        is_timed_out = now - self._last_capacity_time >= self.request.wait_seconds
        if self._block_reasons and (is_timed_out or not self._healthy_node_ids):
            *_, reason = self._block_reasons.values()
            raise ClusterError(f"workers fail to start. The last error was:\n{reason}".strip())
        if is_timed_out:
            raise ClusterError(
                f"no node has had capacity for a worker for {self.request.wait_seconds:,.0f} s"
            )

    def record_start(self, node_id: str | None) -> None:
        self._healthy_node_ids.add(node_id)
        del self._failure_counts[node_id], self._failure_counts[None]
        self._block_reasons.pop(None, None)

    def record_start_failure(self, node_id: str | None, reason: str) -> None:
        """Count a worker that failed to start, and block its node after several in a row."""
        node_id = node_id if node_id in self._node_names else None
        self._failure_counts[node_id] += 1
        if self._failure_counts[node_id] < _MAX_START_FAILURES or node_id in self._block_reasons:
            return
        self._block_reasons[node_id], self._last_block_time = reason, time.monotonic()
        if node_id is not None and (self.request.is_elastic or self._healthy_node_ids):
            cause = reason.strip().splitlines()[-1]
            self.on_note(f"{self._node_names[node_id]} is blocked, as workers fail there: {cause}")

    def _update_names(self, node_names: dict[str | None, str]) -> None:
        """Store the names of the alive nodes, and report those that have left or joined."""
        for node_id in self._node_names.keys() - node_names.keys():
            self.on_note(f"{self._node_names[node_id]} has left the cluster")
        for node_id in node_names.keys() - self._node_names.keys() if self._node_names else ():
            self.on_note(f"{node_names[node_id]} has joined the cluster")
        self._node_names = node_names

    def _unblock_nodes(self, is_final_retry: bool) -> None:
        """Unblock nodes on which a worker has started before, since the failure may be transient.

        If `is_final_retry` is true, a node that is blocked again stays blocked.
        """
        for node_id in self._healthy_node_ids.intersection(self._block_reasons):
            del self._block_reasons[node_id], self._failure_counts[node_id]
            if is_final_retry:
                self._healthy_node_ids.remove(node_id)

    def _limit_count(self, worker_count: int) -> int:
        return min(worker_count, self.request.max_workers or worker_count)
