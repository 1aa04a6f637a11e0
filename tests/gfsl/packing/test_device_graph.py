"""The mini-batches of a graph collection."""

import numpy as np
import pytest

from gfsl.packing.device_graph import split_into_mini_batches
from tests.helpers.reference_cases import (
    GRAPH_DATASETS,
)


@pytest.mark.parametrize(
    ("max_graphs", "max_nodes", "expected_count"), [(30, 10**6, 3), (999, 100, 6), (1, 1, 40)]
)
def test_mini_batches_partition_graphs_within_both_limits(
    monkeypatch, max_graphs, max_nodes, expected_count
):
    monkeypatch.setattr("gfsl.packing.device_graph.MAX_BATCH_NODES", max_nodes)
    collection = GRAPH_DATASETS["narrow"].graph
    assert (collection.num_items, -(-collection.num_nodes // 100)) == (80, 6)
    batches = split_into_mini_batches(collection, max_graphs)
    assert len(batches) == expected_count and np.ptp([batch.num_items for batch in batches]) <= 1
    assert np.array_equal(
        sum(batch.features.sum(0) for batch in batches), collection.features.sum(0)
    )
    assert sum(batch.adjacency.nnz for batch in batches) == collection.adjacency.nnz
