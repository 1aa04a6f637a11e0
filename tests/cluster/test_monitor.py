"""`NodeMonitor`, against a fake list of nodes and a fake clock."""

from types import SimpleNamespace

import pytest

from cluster import monitor as monitor_module
from cluster.errors import ClusterError
from cluster.monitor import NODE_ID_LABEL, NodeMonitor, WorkerRequest


class FakeCluster:
    def __init__(self, monkeypatch):
        self.now, self.cpus_by_node, self.notes = 0, {"a": 8, "b": 2}, []
        monkeypatch.setattr("ray.nodes", self._list_nodes)
        monkeypatch.setattr(monitor_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        request = WorkerRequest({"CPU": 1}, is_elastic=True, wait_seconds=1000)
        self.monitor = NodeMonitor(request, self.notes.append)

    def poll_after(self, seconds, running_count):
        """Advance the clock, poll, and return the capacity."""
        self.now += seconds
        self.monitor.poll(running_count)
        return self.monitor.capacity

    def fail_starts(self, node_id):
        for _ in range(3):
            self.monitor.record_start_failure(node_id, "GPU error")

    def _list_nodes(self):
        name_keys = "NodeID", "NodeManagerHostname", "NodeManagerAddress"
        return [
            {**dict.fromkeys(name_keys, node_id), "Alive": True, "Resources": {"CPU": cpus}}
            for node_id, cpus in self.cpus_by_node.items()
        ]


@pytest.fixture
def cluster(monkeypatch):
    return FakeCluster(monkeypatch)


def test_previously_healthy_node_is_blocked_temporarily(cluster):
    cluster.monitor.record_start("a")
    cluster.fail_starts("a")
    cluster.fail_starts("b")
    assert cluster.poll_after(2, running_count=7) == 0
    assert cluster.monitor.label_selector == {NODE_ID_LABEL: "!in(a,b)"}
    assert len(cluster.notes) == 2 and cluster.poll_after(300, running_count=7) == 8


def test_blocked_node_is_retried_once_when_no_worker_runs(cluster):
    del cluster.cpus_by_node["b"]
    cluster.monitor.record_start("a")
    cluster.fail_starts("a")
    assert cluster.poll_after(2, running_count=0) == 8
    cluster.fail_starts("a")
    with pytest.raises(ClusterError, match="GPU error"):
        cluster.poll_after(2, running_count=0)


def test_workers_that_never_reach_a_node_abort_the_sweep(cluster):
    cluster.fail_starts("f" * 56)  # Ray's nil node id.
    with pytest.raises(ClusterError, match="workers fail to start"):
        cluster.poll_after(2, running_count=0)


def test_waiting_for_nodes_times_out(cluster):
    assert cluster.monitor.target_count == 20
    cluster.cpus_by_node.clear()
    assert cluster.poll_after(999, running_count=0) == 0 and cluster.monitor.target_count == 4
    with pytest.raises(ClusterError, match="no node has had capacity for a worker for 1,000 s"):
        cluster.poll_after(2, running_count=0)


def test_excluded_nodes_get_no_workers(cluster):
    request = WorkerRequest({"CPU": 1}, excluded_node_ids=frozenset({"a"}))
    monitor = NodeMonitor(request, cluster.notes.append)
    assert (monitor.capacity, monitor.label_selector) == (2, {NODE_ID_LABEL: "!in(a)"})
