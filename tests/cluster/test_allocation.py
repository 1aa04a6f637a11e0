import os

import pytest

from cluster import allocation
from cluster.allocation import count_cpus, get_memory_limit
from cluster.ray_compat import MemorySizes, divide_memory

MIB = 2**20


@pytest.fixture(autouse=True)
def _isolate_process(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(allocation, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(allocation, "_CGROUP_ROOT", tmp_path)


@pytest.mark.parametrize(
    ("variables", "expected_bytes"),
    [
        ({"SLURM_MEM_PER_NODE": "512"}, 512 * MIB),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3"}, 300 * MIB),
        ({"SLURM_MEM_PER_GPU": "100", "SLURM_GPUS_ON_NODE": "2"}, 200 * MIB),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
        ({"SLURM_MEM_PER_NODE": "1"}, None),
        ({"SLURM_MEM_PER_NODE": "512", "SLURM_JOB_ID": ""}, None),
    ],
)
def test_memory_limit_is_read_from_slurm(variables, expected_bytes):
    os.environ.update({"SLURM_JOB_ID": "7"} | variables)
    assert get_memory_limit() == expected_bytes


@pytest.mark.parametrize(
    ("membership", "limit_file", "unlimited"),
    [
        ("0::/job/step", "{}/memory.max", "max"),
        ("5:cpu,cpuacct:/\n4:memory:/job/step", "memory/{}/memory.limit_in_bytes", 2**63 - 4096),
    ],
)
def test_memory_limit_is_read_from_a_parent_cgroup(tmp_path, membership, limit_file, unlimited):
    def write_limit(cgroup, value):
        path = tmp_path / limit_file.format(cgroup)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")

    (tmp_path / "membership").write_text(membership)
    write_limit("job/step", unlimited)
    assert get_memory_limit() is None
    write_limit("job", 256 * MIB)
    os.environ.update(SLURM_JOB_ID="7", SLURM_MEM_PER_NODE="512")
    assert get_memory_limit() == 256 * MIB


def test_cpu_count_is_limited_by_slurm():
    os.environ.update(SLURM_JOB_ID="7", SLURM_CPUS_ON_NODE="1")
    assert count_cpus() == 1


def test_workers_and_object_store_divide_the_limit():
    sizes = divide_memory(500 * MIB)
    assert (sizes.worker_bytes, sizes.object_store_bytes) == (350 * MIB, 150 * MIB)
    assert divide_memory(None) == MemorySizes()
