"""GPU discovery and the torch check, against fakes of NVML and `torch.cuda`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from cluster import gpus
from cluster.errors import ClusterError
from cluster.gpus import VISIBLE_DEVICES, find_cuda_problem, list_gpus, select_visible_gpus
from gfsl.errors import InputError
from orchestrator.devices import resolve_local_device

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


class NvmlError(Exception):
    pass


def create_gpu(uuid, capability=(9, 0), slices=None, compute_mode=0):
    return SimpleNamespace(**locals())


def get_supported(value):
    if value is None:
        raise NvmlError
    return value


@pytest.fixture
def install_nvml(monkeypatch):
    def install(*devices, driver_cuda_version=13_000):
        nvml = SimpleNamespace(
            NVMLError=NvmlError,
            NVML_DEVICE_MIG_ENABLE=1,
            nvmlInit=lambda: get_supported(devices or None),
            nvmlShutdown=lambda: None,
            nvmlSystemGetCudaDriverVersion=lambda: driver_cuda_version,
            nvmlDeviceGetCount=lambda: len(devices),
            nvmlDeviceGetHandleByIndex=lambda index: get_supported(devices[index]),
            nvmlDeviceGetUUID=lambda gpu: gpu.uuid,
            nvmlDeviceGetName=lambda gpu: "Model",
            nvmlDeviceGetCudaComputeCapability=lambda gpu: gpu.capability,
            nvmlDeviceGetComputeMode=lambda gpu: gpu.compute_mode,
            nvmlDeviceGetMemoryInfo=lambda gpu: get_supported(
                None if gpu.slices else SimpleNamespace(free=2**33)
            ),
            nvmlDeviceGetMigMode=lambda gpu: get_supported(gpu.slices and [1, 1]),
            nvmlDeviceGetMaxMigDeviceCount=lambda gpu: len(gpu.slices),
            nvmlDeviceGetMigDeviceHandleByIndex=lambda gpu, index: get_supported(gpu.slices[index]),
        )
        assert set(vars(nvml)) <= set(vars(real_nvml))
        monkeypatch.setattr(gpus, "load_nvml", lambda: nvml)

    real_nvml = gpus.load_nvml()
    monkeypatch.setattr(os, "environ", {})
    return install


@pytest.fixture
def install_torch(monkeypatch):
    def install(version, is_available=False, capabilities=()):
        monkeypatch.setattr(gpus.metadata, "version", lambda name: version)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: capabilities[i])

    return install


@pytest.mark.parametrize(
    ("visible_devices", "expected_uuids"),
    [
        (None, ["GPU-a", "MIG-x", "MIG-y"]),
        ("2", ["MIG-x", "MIG-y"]),
        ("MIG-y,0", ["MIG-y", "GPU-a"]),
        ("GPU-a,-1,2", ["GPU-a"]),
        ("", []),
    ],
)
def test_mig_slices_count_as_gpus(install_nvml, monkeypatch, visible_devices, expected_uuids):
    slices = [create_gpu("MIG-x"), None, create_gpu("MIG-y")]
    install_nvml(create_gpu("GPU-a"), None, create_gpu("GPU-c", slices=slices))
    if visible_devices is not None:
        monkeypatch.setenv(VISIBLE_DEVICES, visible_devices)
    assert [(gpu.uuid, gpu.free_bytes) for gpu in list_gpus()] == [
        (uuid, 2**33) for uuid in expected_uuids
    ]
    if "MIG-y" in expected_uuids:
        assert select_visible_gpus() == len(expected_uuids)
        assert os.environ[VISIBLE_DEVICES] == ",".join(expected_uuids)
    else:
        assert select_visible_gpus() is None and os.environ[VISIBLE_DEVICES] == visible_devices


@pytest.mark.parametrize(
    ("variables", "expected_visible_devices", "expected_uuids"),
    [
        ({}, "", []),
        ({VISIBLE_DEVICES: "0"}, "", []),  # Inherited from the login shell.
        ({"SLURM_GPUS_ON_NODE": "1", VISIBLE_DEVICES: "2"}, "2", ["GPU-c"]),
        ({"SLURM_JOB_GPUS": "1,2", VISIBLE_DEVICES: "1,2"}, "1,2", ["GPU-b", "GPU-c"]),
        ({"SLURM_JOB_GPUS": "1,2", "SLURM_STEP_GPUS": "2"}, "2", ["GPU-c"]),
        ({"SLURM_JOB_GPUS": "4,5,6"}, None, ["GPU-a", "GPU-b", "GPU-c"]),  # A cgroup hides 0 to 3.
    ],
)
def test_slurm_job_uses_only_its_gpus(
    install_nvml, variables, expected_visible_devices, expected_uuids
):
    install_nvml(*map(create_gpu, ["GPU-a", "GPU-b", "GPU-c"]))
    os.environ.update(variables, SLURM_JOB_ID="7")
    assert [gpu.uuid for gpu in list_gpus()] == expected_uuids
    assert select_visible_gpus() == (None if expected_uuids else 0)
    assert os.environ.get(VISIBLE_DEVICES) == expected_visible_devices


def test_slurm_job_without_gpus_rejects_cuda(install_nvml, install_torch):
    install_nvml(create_gpu("GPU-a"))
    install_torch("2.11.0", is_available=True)
    os.environ["SLURM_JOB_ID"], notes = "7", []
    assert resolve_local_device("auto", on_note=notes.append) == "cpu"
    assert len(notes) == 1 and "start the launch with srun or sbatch" in notes[0]
    with pytest.raises(InputError, match="Slurm job 7 has no GPUs"):
        resolve_local_device("cuda")
    with pytest.raises(ClusterError, match="--gpus is 1, but Slurm job 7 has no GPUs"):
        select_visible_gpus(1)


def test_node_without_gpus_hides_them(install_nvml):
    install_nvml(create_gpu("GPU-a"))
    assert select_visible_gpus(0) == 0 and list_gpus() == []


def test_exclusive_compute_mode_is_reported(install_nvml):
    install_nvml(create_gpu("GPU-a"), create_gpu("GPU-b", compute_mode=3))
    assert [gpu.is_exclusive for gpu in list_gpus()] == [False, True]


@pytest.mark.parametrize(
    ("version", "driver_cuda_version", "capability", "expected_pattern"),
    [
        ("2.11.0+cpu", 13_000, (9, 0), r"without CUDA, so it cannot use Model.*2\.11\.0\+cu130"),
        ("2.11.0", 12_040, (9, 0), r"driver for CUDA 13.*CUDA 12\.4\. Run .*2\.11\.0\+cu126"),
        ("2.11.0", 12_080, (12, 0), r"driver for CUDA 13.*Install NVIDIA driver 580"),
        ("2.11.0", 13_000, (7, 0), r"no kernels for Model \(compute capability 7\.0\).*\+cu126"),
        ("2.11.0", 13_000, (11, 0), r"no kernels.*Install a torch build for compute capability 11"),
    ],
)
def test_unusable_gpu_is_a_note_for_auto_and_an_error_for_cuda(
    install_nvml, install_torch, version, driver_cuda_version, capability, expected_pattern
):
    install_nvml(create_gpu("GPU-a", capability), driver_cuda_version=driver_cuda_version)
    install_torch(version, driver_cuda_version >= 13_000, [capability])
    with pytest.raises(InputError, match=expected_pattern):
        resolve_local_device("cuda")
    notes = []
    assert resolve_local_device("auto", notes.append) == "cpu"
    assert notes == [f"using the CPU, because {find_cuda_problem()}"]


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (13, 0)])
def test_compatible_architecture_is_accepted(install_nvml, install_torch, capability):
    install_nvml(create_gpu("GPU-a", capability))
    install_torch("2.11.0", is_available=True)
    assert resolve_local_device("auto") == resolve_local_device("cuda") == "cuda"


def test_unsupported_gpu_matters_only_while_it_is_visible(install_nvml, install_torch):
    install_nvml(create_gpu("GPU-old", (6, 1)), create_gpu("GPU-new"))
    install_torch("2.11.0", True, [(9, 0), (6, 1)])
    assert find_cuda_problem().endswith(f"{VISIBLE_DEVICES}=GPU-new")
    install_torch("2.11.0", True, [(9, 0)])
    assert find_cuda_problem() is None


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0+cpu"])
def test_machine_without_a_gpu_gets_no_note(install_nvml, install_torch, version):
    install_nvml()
    install_torch(version)
    assert resolve_local_device("auto", on_note=pytest.fail) == "cpu"


def test_device_check_imports_no_ray_and_creates_no_context(device):
    if device == "cpu" and not gpus.metadata.version("torch").endswith("+cpu"):
        pytest.skip("needs a CPU build of torch")
    script = f"""
import sys
from cluster.errors import ClusterError
from cluster.gpus import list_gpus
from orchestrator.devices import resolve_local_device
assert resolve_local_device("auto") == {device!r} and "ray" not in sys.modules
if {device!r} == "cuda":
    assert list_gpus()[0].free_bytes > 0
    assert not sys.modules["torch"]._C._cuda_hasPrimaryContext(0)
else:
    assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
