"""Divides a node's resources into workers. A shape is the resources that one worker requests."""

import math
from collections.abc import Mapping, Sequence

Resources = Mapping[str, float]  # Keyed by Ray's resource names.

# The memory of an idle worker: Python, torch and Ray.
_WORKER_BYTES = 2**30
_RESOURCE_UNITS = 10_000  # Ray counts resources in ten-thousandths.


def get_worker_shape(nodes: Sequence[Resources], gpu_share: float | None) -> dict[str, float]:
    """Return one worker's request: a core, and `gpu_share` of a GPU unless it is None."""
    shape = {"CPU": 1.0}
    if gpu_share:
        shape["GPU"] = _round_down(gpu_share)
        for node in nodes:
            if node.get("CPU") and (count := count_workers(node, {"GPU": shape["GPU"]})):
                # Request part of a core if a GPU would otherwise stay idle.
                shape["CPU"] = min(shape["CPU"], _round_down(node["CPU"] / count))
    insufficient_memory = [
        node["memory"]
        for node in nodes
        if 0 < node.get("memory", 0) < count_workers(node, shape) * _WORKER_BYTES
    ]
    # Memory is requested only if it limits a node, since an autoscaler may not know its amount.
    if insufficient_memory:
        shape["memory"] = math.floor(min(_WORKER_BYTES, *insufficient_memory))
    return shape


def with_workers_per_gpu(shape: Resources, worker_count: int) -> dict[str, float]:
    """Return `shape` with the GPU share at which `worker_count` workers fit one GPU."""
    return {**shape, "GPU": _round_down(1 / worker_count)}


def count_workers_per_gpu(shape: Resources) -> int:
    return count_workers({"GPU": 1}, {"GPU": shape["GPU"]})


def count_workers(node: Resources, shape: Resources) -> int:
    """Return how many workers of `shape` fit `node`. A worker never spans two GPUs."""

    def count_by_resource(name: str) -> int:
        requested_units, available = round(shape[name] * _RESOURCE_UNITS), node.get(name, 0)
        if name == "GPU":
            return int(available) * (_RESOURCE_UNITS // requested_units)
        return round(available * _RESOURCE_UNITS) // requested_units

    return min(map(count_by_resource, shape))


def _round_down(amount: float) -> float:
    return math.floor(round(amount * _RESOURCE_UNITS, 6)) / _RESOURCE_UNITS
