"""Generates a RayCluster manifest for KubeRay, with token authentication and the autoscaler."""

import shlex
from dataclasses import dataclass
from typing import Any

from cluster.environment import GRPC_ENVIRONMENT
from cluster.gpus import TORCH_WHEEL_INDEX
from cluster.inventory import Versions

_HEAD_CPUS, _HEAD_GIBIBYTES = 2, 8
_INSTALLED_MARKER = "/tmp/gfsl-packages-installed"
_INSTALL_TIMEOUT_SECONDS = 3600  # The autoscaler also gives a new pod an hour.
_PROBE_PERIOD_SECONDS = 10


@dataclass(frozen=True)
class WorkerGroupConfig:
    """The maximum number of worker pods, and the resources of each."""

    max_replicas: int
    cpus: int
    gpus: int
    gibibytes: int


def create_manifest(
    name: str, image: str | None, versions: Versions, workers: WorkerGroupConfig
) -> dict[str, Any]:
    """Return a RayCluster whose head runs no workers.

    Args:
        name: The name of the RayCluster.
        image: The image of all pods. If None, they use Ray's and install `versions` on start-up.
        versions: The versions of "python", "ray", "torch" and the other required packages.
        workers: The worker group.
    """

    def create_pod(role: str, cpus: int, gibibytes: int, gpus: int = 0) -> dict[str, Any]:
        amounts = {"cpu": cpus, "memory": f"{gibibytes}Gi"}
        if gpus:
            amounts["nvidia.com/gpu"] = gpus
        environment = {"RAY_USAGE_STATS_ENABLED": "0", **GRPC_ENVIRONMENT}
        container = {
            "name": f"ray-{role}",
            **(_create_install_fields(versions, gpus > 0) if image is None else {"image": image}),
            "env": [{"name": key, "value": value} for key, value in environment.items()],
            "resources": {"requests": amounts, "limits": amounts},
        }
        return {"spec": {"containers": [container]}}

    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": name},
        "spec": {
            "rayVersion": versions["ray"],
            "authOptions": {"mode": "token"},
            "enableInTreeAutoscaling": True,
            "headGroupSpec": {
                "rayStartParams": {"num-cpus": "0"},
                "template": create_pod("head", _HEAD_CPUS, _HEAD_GIBIBYTES),
            },
            "workerGroupSpecs": [
                {
                    "groupName": "workers",
                    "replicas": 1,
                    "minReplicas": 1,  # A launch inspects this pod to choose its device.
                    "maxReplicas": workers.max_replicas,
                    "rayStartParams": {},
                    "template": create_pod("worker", workers.cpus, workers.gibibytes, workers.gpus),
                }
            ],
        },
    }


def _create_install_fields(versions: Versions, has_gpus: bool) -> dict[str, Any]:
    """Return the container fields that install `versions` on Ray's image before Ray starts."""
    python_tag = "".join(str(versions["python"]).split(".")[:2])
    commands = [*_create_pip_commands(versions, has_gpus), f"touch {_INSTALLED_MARKER}"]
    return {
        "image": f"rayproject/ray:{versions['ray']}-py{python_tag}{'-gpu' if has_gpus else ''}",
        # KubeRay appends `&& ulimit ...; ray start ...`, so only `exit` keeps Ray from starting.
        "args": [f"{' && '.join(commands)} || exit 1"],
        # Kubernetes suspends KubeRay's liveness probe until this probe has succeeded.
        "startupProbe": {
            "exec": {"command": ["test", "-e", _INSTALLED_MARKER]},
            "periodSeconds": _PROBE_PERIOD_SECONDS,
            "timeoutSeconds": _PROBE_PERIOD_SECONDS,
            "failureThreshold": _INSTALL_TIMEOUT_SECONDS // _PROBE_PERIOD_SECONDS,
        },
    }


def _create_pip_commands(versions: Versions, has_gpus: bool) -> list[str]:
    """Return commands that install `versions`, with a CPU build of torch unless `has_gpus`."""
    pins = {
        name: f"{name}=={version.partition('+')[0]}"
        for name, version in versions.items()
        if version and name not in ("python", "ray")
    }
    argument_lists = [list(pins.values())]
    # GPU pods get this machine's CUDA build if it has a tag such as `+cu126`, and else PyPI's.
    build_tag = str(versions["torch"]).partition("+")[2] if has_gpus else "cpu"
    if not has_gpus or build_tag.startswith("cu"):
        # This build then satisfies the pin, and its dependencies come from the default index.
        index_url = f"{TORCH_WHEEL_INDEX}/{build_tag}"
        argument_lists.insert(0, ["--no-deps", "--index-url", index_url, pins["torch"]])
    return [
        shlex.join(["pip", "install", "--quiet", "--no-cache-dir", *arguments])
        for arguments in argument_lists
    ]
