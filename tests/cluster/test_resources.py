import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.resources import count_workers, get_worker_shape

LARGE_NODE = {"CPU": 16, "GPU": 4, "memory": 2**36}


@pytest.mark.parametrize(
    ("nodes", "gpu_share", "expected_counts"),
    [
        ([LARGE_NODE], 1, [4]),
        ([LARGE_NODE], None, [16]),
        ([LARGE_NODE], 1 / 3, [12]),
        ([LARGE_NODE], 0.6, [4]),
        ([LARGE_NODE, {"CPU": 2, "GPU": 8, "memory": 2**36}], 1, [4, 8]),
        ([LARGE_NODE, {"CPU": 16, "memory": 2**36}, {"GPU": 1, "memory": 2**36}], 1, [4, 0, 0]),
        ([LARGE_NODE, {"CPU": 64, "memory": 2**33}], None, [16, 8]),
        ([{"CPU": 2, "memory": 2**28}], None, [1]),
        ([{"CPU": 2}], None, [2]),
    ],
)
def test_worker_count_is_limited_by_gpus_cores_and_memory(nodes, gpu_share, expected_counts):
    shape = get_worker_shape(nodes, gpu_share)
    assert [count_workers(node, shape) for node in nodes] == expected_counts
    assert ("GPU" in shape) == bool(gpu_share)


@given(
    st.lists(st.tuples(st.integers(1, 128), st.integers(1, 16)), min_size=1, max_size=4),
    st.integers(1, 100),
)
def test_every_gpu_gets_its_workers(node_sizes, workers_per_gpu):
    nodes = [{"CPU": cpus, "GPU": gpus, "memory": 2**42} for cpus, gpus in node_sizes]
    shape = get_worker_shape(nodes, 1 / workers_per_gpu)
    assert [count_workers(node, shape) for node in nodes] == [
        gpus * workers_per_gpu for _, gpus in node_sizes
    ]
