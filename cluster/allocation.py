"""The share of this machine that a Slurm job or a cgroup grants to this process.

Ray detects the resources of the whole machine, and by default Slurm does not hide them.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MIN_LIMIT_BYTES = 2**26  # No launch fits a lower one. Slurm's default size of a node is 1 MiB.
_UNLIMITED_BYTES = 2**62  # cgroup v1 reports no limit as a value near 2**63.
_SCONTROL_TIMEOUT_SECONDS = 10


def is_slurm_job() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def is_slurm_job_without_gpus() -> bool:
    return is_slurm_job() and not (
        get_slurm_gpu_ids()
        or _get_slurm_count("GPUS_ON_NODE")
        or _get_slurm_count("SHARDS_ON_NODE")
    )


def get_slurm_gpu_ids() -> list[str]:
    """Return the machine-wide indices of the GPUs of this step or job, if Slurm lists them."""
    gpu_ids = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return gpu_ids.split(",") if gpu_ids and is_slurm_job() else []


def count_cpus() -> int:
    """Return the number of cores that the CPU affinity, the cgroup and Slurm allow."""
    import joblib

    cpu_count: int = joblib.cpu_count()
    return min(cpu_count, _get_slurm_count("CPUS_ON_NODE") or cpu_count)


def get_memory_limit() -> int | None:
    """Return the lowest memory limit of Slurm and the cgroups in bytes, or None without one."""
    limits = (_get_slurm_mebibytes() * 2**20, *_read_cgroup_limits())
    return min(
        (limit for limit in limits if _MIN_LIMIT_BYTES < limit < _UNLIMITED_BYTES), default=None
    )


def _get_slurm_mebibytes() -> int:
    """Return the job's memory on this node, or 0 if it is unlimited or unknown."""
    if not is_slurm_job():
        return 0
    if any(name.startswith("SLURM_MEM_PER_") for name in os.environ):
        return (
            _get_slurm_count("MEM_PER_NODE")  # `--mem=0` grants the whole machine.
            or _get_slurm_count("MEM_PER_CPU") * _get_slurm_count("CPUS_ON_NODE")
            or _get_slurm_count("MEM_PER_GPU") * _get_slurm_count("GPUS_ON_NODE")
        )
    # `srun` sets none of those variables when it creates the job itself.
    command = ["scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]]
    with suppress(OSError, subprocess.SubprocessError):
        details = subprocess.run(command, capture_output=True, timeout=_SCONTROL_TIMEOUT_SECONDS)
        return min(map(int, re.findall(rb" CPU_IDs=\S+ Mem=(\d+)", details.stdout)), default=0)
    return 0


def _get_slurm_count(name: str) -> int:
    """Return the value of the variable `SLURM_<name>`, or 0 if it is not a number."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if is_slurm_job() and value.isdecimal() else 0


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, in version 1 or 2."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            cgroup = Path(path.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                with suppress(OSError, ValueError):  # Version 2 reports no limit as "max".
                    yield int((_CGROUP_ROOT / controllers / directory / file_name).read_text())
