"""GPU discovery through NVML, and a check that the installed torch can run on the GPUs.

Nothing here creates a CUDA context or imports Ray. Only the standard library is required.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

from cluster.allocation import get_slurm_gpu_ids, is_slurm_job_without_gpus
from cluster.errors import ClusterError
from cluster.ray_compat import load_nvml

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
CONTEXT_BYTES = 600 * 2**20  # GPU memory that each process uses outside torch's allocator.

TORCH_WHEEL_INDEX = "https://download.pytorch.org/whl"
# PyTorch's CUDA builds, newest first: tag, CUDA major version, minimum driver release, and the
# minimum and maximum compute capability.
_TORCH_BUILDS = (("cu130", 13, 580, (7, 5), (12, 9)), ("cu126", 12, 525, (5, 0), (9, 0)))


@dataclass(frozen=True)
class GpuInfo:
    """A physical GPU, or one MIG slice of it."""

    index: int  # Of the physical GPU, in NVML's order.
    uuid: str
    name: str
    capability: tuple[int, int]
    driver_cuda_version: tuple[int, int]  # The newest CUDA that the driver supports.
    free_bytes: int | None  # None if NVML does not report it.
    is_exclusive: bool = False  # Whether the compute mode admits only one process.

    @property
    def is_mig_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


def list_gpus() -> list[GpuInfo]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` and Slurm allow. Each MIG slice is one GPU."""
    gpus = _list_all_gpus()
    if (visible_devices := _get_visible_devices()) is None:
        return gpus
    selected: list[GpuInfo] = []
    for device_id in map(str.strip, visible_devices.split(",")):
        matches = [
            gpu
            for gpu in gpus
            if device_id == str(gpu.index) or (device_id and gpu.uuid.startswith(device_id))
        ]
        if not matches:  # CUDA ignores an invalid id and all ids after it.
            break
        selected += matches
    return list(dict.fromkeys(selected))


def select_visible_gpus(requested_count: int | None = None) -> int | None:
    """Set `CUDA_VISIBLE_DEVICES` to the GPUs that a new Ray node may use. Call before Ray starts.

    Args:
        requested_count: The number of GPUs that the node offers, or None for all.

    Returns:
        The GPU count to give Ray, or None if Ray detects the right one.

    Raises:
        ClusterError: If GPUs are requested in a Slurm job that has none.
    """
    if requested_count and is_slurm_job_without_gpus():
        raise ClusterError(f"--gpus is {requested_count}, but {_describe_missing_allocation()}")
    if requested_count == 0 or is_slurm_job_without_gpus():
        os.environ[VISIBLE_DEVICES] = ""
        return 0
    _apply_slurm_allocation()
    gpus = list_gpus()
    if not any(gpu.is_mig_slice for gpu in gpus):
        return requested_count
    # Ray counts only physical GPUs, and CUDA selects a slice only by its UUID.
    os.environ[VISIBLE_DEVICES] = ",".join(gpu.uuid for gpu in gpus)
    return requested_count or len(gpus)


def has_unused_gpus() -> bool:
    """Return whether a launch on the CPU should say why. One that hides its GPUs need not."""
    return bool(_list_all_gpus() if is_slurm_job_without_gpus() else list_gpus())


def _get_visible_devices() -> str | None:
    """Return the value that `CUDA_VISIBLE_DEVICES` must have, or None if all GPUs are allowed."""
    if is_slurm_job_without_gpus():
        return ""
    if VISIBLE_DEVICES in os.environ:
        return os.environ[VISIBLE_DEVICES]
    # A site may configure Slurm not to set the variable. If a cgroup hides the other GPUs
    # instead, the machine-wide indices do not apply.
    gpu_ids = get_slurm_gpu_ids()
    return ",".join(gpu_ids) if 0 < len(gpu_ids) < len(_list_all_gpus()) else None


def _apply_slurm_allocation() -> None:
    """Make CUDA in this process and its children see exactly the Slurm job's GPUs."""
    if get_slurm_gpu_ids():
        # Slurm numbers GPUs by bus, and CUDA by default numbers the fastest first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        if VISIBLE_DEVICES not in os.environ and (visible_devices := _get_visible_devices()):
            os.environ[VISIBLE_DEVICES] = visible_devices


def _describe_missing_allocation() -> str:
    return (
        f"Slurm job {os.environ['SLURM_JOB_ID']} has no GPUs in this environment. Request them "
        "with --gres=gpu:N, and start the launch with srun or sbatch. If your site does not "
        "schedule GPUs, unset SLURM_JOB_ID"
    )


def find_cuda_problem() -> str | None:
    """Return why torch cannot use the visible GPUs and what to install, or None if it can.

    In a Slurm job, this also restricts the process to the job's GPUs before torch looks for any.
    """
    if is_slurm_job_without_gpus():
        return _describe_missing_allocation()
    _apply_slurm_allocation()
    gpus = list_gpus()
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return "torch is not installed"
    if version.endswith("+cpu"):  # Saves the seconds that importing torch takes.
        return _describe_cpu_build(version, gpus)
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return _describe_cpu_build(version, gpus)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None if torch.version.hip else _find_architecture_problem(version, gpus)
    if gpus and torch.version.cuda:
        gpu, required_major = gpus[0], int(torch.version.cuda.partition(".")[0])
        if gpu.driver_cuda_version[0] < required_major:
            return (
                f"torch {version} needs a driver for CUDA {required_major}, and the driver of "
                f"{gpu.name} supports CUDA {_format_version(gpu.driver_cuda_version)}. "
                f"{_suggest_install(version, gpu)}"
            )
    cause = f" ({str(caught[0].message).strip().splitlines()[0]})" if gpus and caught else ""
    return f"torch {version} finds no GPU{cause}"


def _describe_cpu_build(version: str, gpus: Sequence[GpuInfo]) -> str:
    problem = f"torch {version} was built without CUDA"
    if not gpus:
        return problem
    return f"{problem}, so it cannot use {gpus[0].name}. {_suggest_install(version, gpus[0])}"


def _find_architecture_problem(version: str, gpus: Sequence[GpuInfo]) -> str | None:
    import torch

    architectures = torch.cuda.get_arch_list()
    unsupported = [gpu for gpu in _list_all_gpus() if not _has_kernels(architectures, gpu)]
    if not architectures or not unsupported:
        return None
    # CUDA and NVML may number different models differently, so torch reports which are visible.
    visible = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    if not (gpu := next((gpu for gpu in unsupported if gpu.capability in visible), None)):
        return None
    problem = (
        f"torch {version} has no kernels for {gpu.name} (compute capability "
        f"{_format_version(gpu.capability)}), only for {', '.join(architectures)}"
    )
    if supported_ids := [other.uuid for other in gpus if _has_kernels(architectures, other)]:
        return f"{problem}. Select the other GPUs with {VISIBLE_DEVICES}={','.join(supported_ids)}"
    return f"{problem}. {_suggest_install(version, gpu, f'cu{torch.version.cuda}')}"


def _has_kernels(architectures: Sequence[str], gpu: GpuInfo) -> bool:
    """Binary code (`sm_`) runs on later minor versions, and PTX (`compute_`) on all later ones."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        is_compatible = kind == "compute" or int(major) == gpu.capability[0]
        if is_compatible and (int(major), int(minor)) <= gpu.capability:
            return True
    return False


def _suggest_install(version: str, gpu: GpuInfo, excluded_tag: str = "") -> str:
    """Return a sentence that names a torch build for `gpu`, and a driver if it needs a new one."""
    builds = [
        (cuda_major > gpu.driver_cuda_version[0], tag, driver_release)
        for tag, cuda_major, driver_release, min_capability, max_capability in _TORCH_BUILDS
        if min_capability <= gpu.capability <= max_capability
        and tag != excluded_tag.replace(".", "")
    ]
    if not builds:
        return f"Install a torch build for compute capability {_format_version(gpu.capability)}"
    needs_driver, tag, driver_release = min(builds, key=lambda build: build[0])
    requirement = f"torch=={version.partition('+')[0]}+{tag}"
    command = f"`pip install {requirement} --index-url {TORCH_WHEEL_INDEX}/{tag}`"
    if needs_driver:
        return f"Install NVIDIA driver {driver_release} or later, and run {command}"
    return f"Run {command}"


def _format_version(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _list_all_gpus() -> list[GpuInfo]:
    """Return every accessible GPU, visible or not. The list is empty without an NVIDIA driver."""
    gpus: list[GpuInfo] = []
    if nvml := load_nvml():
        with suppress(nvml.NVMLError), _open_session(nvml):
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # A cgroup may deny access to this GPU.
                    gpus += _query_physical_gpu(nvml, index)
    return gpus


def _query_physical_gpu(nvml: Any, index: int) -> list[GpuInfo]:
    """Return the GPU at `index`, or its slices if MIG is enabled on it."""

    def query_optional(function: Callable[..., Any], *arguments: object) -> Any:
        with suppress(nvml.NVMLError):
            return function(*arguments)
        return None

    def get_free_bytes(handle: object) -> int | None:
        memory = query_optional(nvml.nvmlDeviceGetMemoryInfo, handle)
        return None if memory is None else int(memory.free)

    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    cuda_version = nvml.nvmlSystemGetCudaDriverVersion()  # 12040 stands for 12.4.
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    gpu = GpuInfo(
        index,
        nvml.nvmlDeviceGetUUID(handle),
        nvml.nvmlDeviceGetName(handle),
        (major, minor),
        (cuda_version // 1000, cuda_version % 1000 // 10),
        get_free_bytes(handle),
        is_exclusive=bool(query_optional(nvml.nvmlDeviceGetComputeMode, handle)),  # 0 is shared.
    )
    mig_modes = query_optional(nvml.nvmlDeviceGetMigMode, handle)  # Current and pending.
    if not mig_modes or mig_modes[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return [gpu]
    slices = []
    for slice_index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError):  # No slice has this index.
            slice_handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slice_index)
            uuid = nvml.nvmlDeviceGetUUID(slice_handle)
            slices.append(replace(gpu, uuid=uuid, free_bytes=get_free_bytes(slice_handle)))
    return slices


@contextmanager
def _open_session(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()
