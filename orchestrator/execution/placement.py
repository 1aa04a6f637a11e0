"""Chooses the device and the workers' resources, and refuses nodes that cannot run the sweep."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from cluster.errors import ClusterError
from cluster.inventory import NodeInfo, Requirements
from cluster.monitor import WorkerRequest
from cluster.resources import count_workers, get_worker_shape
from orchestrator.execution.messages import GpuCapacity
from orchestrator.spec.schema import Resources

_DEFAULT_WAIT_SECONDS = 3600.0
_GPU_WORKER_HOST_BYTES = 2 * 2**30  # A process with the CUDA libraries loaded.


def choose_device(requested: str, nodes: Sequence[NodeInfo], note: Callable[[str], None]) -> str:
    """On a cluster, `auto` takes the GPUs if a node has some that its torch can use.

    Raises:
        ClusterError: If `requested` is `cuda`, and torch cannot use the GPUs of some worker node.
    """
    gpu_nodes = [node for node in nodes if node.resources.get("GPU") and node.resources.get("CPU")]
    names_by_problem: dict[str, list[str]] = defaultdict(list)
    for node in gpu_nodes:
        if node.cuda_problem:
            names_by_problem[node.cuda_problem].append(node.name)
    problems = [f"{', '.join(names)}: {problem}" for problem, names in names_by_problem.items()]
    if requested == "cuda" and problems:
        raise ClusterError("\n  ".join(["--device cuda needs GPUs that torch can use:", *problems]))
    if requested != "auto":
        return requested
    for problem in problems:
        note(f"not using the GPUs of {problem}")
    return "cuda" if any(not node.cuda_problem for node in gpu_nodes) else "cpu"


def create_worker_request(
    nodes: Sequence[NodeInfo], device: str, resources: Resources, is_elastic: bool
) -> WorkerRequest:
    """Without `resources.gpu_share` a worker gets a whole GPU, which `plan_gpu_request` divides."""
    share = (resources.gpu_share or 1.0) if device == "cuda" else None
    shape = get_worker_shape([node.resources for node in nodes], share)
    if not any(count_workers(node.resources, shape) for node in nodes) and not (
        is_elastic and resources.wait
    ):
        requirement = "a GPU and a CPU" if share else "a CPU"
        hint = " If nodes are about to join, as under an autoscaler, add --wait 30m." * is_elastic
        raise ClusterError(f"a worker needs {requirement} on one node, and no node has that.{hint}")
    wait = _DEFAULT_WAIT_SECONDS if resources.wait is None else resources.wait
    excluded_ids = frozenset(node.node_id for node in nodes if share and node.cuda_problem)
    return WorkerRequest(
        shape, resources.workers, is_elastic, wait if is_elastic else 0, excluded_ids
    )


def check_nodes(
    nodes: Sequence[NodeInfo], request: WorkerRequest, requirements: Requirements
) -> None:
    """Check the nodes that would run our code. Workers check one that gave no answer."""
    lines = []
    for node in nodes:
        runs_workers = (
            count_workers(node.resources, request.shape) > 0
            and node.node_id not in request.excluded_node_ids
        )
        problems = requirements.find_mismatches(node.versions) if node.versions else []
        if problems and (runs_workers or node.runs_driver):
            lines.append(f"\n  {node.name}: {', '.join(problems)}")
    if lines:
        raise ClusterError(f"some nodes do not match this machine:{''.join(lines)}")


def get_gpu_capacity(nodes: Sequence[NodeInfo], request: WorkerRequest) -> GpuCapacity | None:
    """Return the limits of the GPUs that get workers, or None if one's memory is unknown."""
    gpu_count, free_bytes, worker_limits = 0, [], []
    for node in nodes if "GPU" in request.shape else ():
        if node.node_id in request.excluded_node_ids or not count_workers(
            node.resources, request.shape
        ):
            continue
        node_gpu_count = int(node.resources["GPU"])
        gpus = node.gpus[:node_gpu_count]
        if not gpus or any(gpu.free_bytes is None for gpu in gpus):
            return None
        gpu_count += node_gpu_count
        free_bytes += [gpu.free_bytes or 0 for gpu in gpus]
        memory_limit = node.resources.get("memory", math.inf) / _GPU_WORKER_HOST_BYTES
        worker_limit = int(min(node.resources["CPU"], memory_limit) / node_gpu_count)
        worker_limits.append(1 if any(gpu.is_exclusive for gpu in gpus) else worker_limit)
    return GpuCapacity(gpu_count, min(free_bytes), min(worker_limits)) if gpu_count else None
