"""How a run's time and memory grow with the graph."""

import ctypes
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measure import measure_command

_STEP_VALUES = {"grace": {"max_episodes": 100}, "cgfl": {"max_episodes": 20, "pretrain_steps": 25}}


def measure_scaling(data_root: Path | None) -> Iterator[str]:
    """Yield each method's time and memory on ten copies of Cora, relative to one copy."""
    for method in _STEP_VALUES:
        commands = [
            [sys.executable, "-m", __name__, method, copy_count, data_root or ""]
            for copy_count in (1, 10)
        ]
        (base_seconds, base_bytes), (seconds, memory_bytes) = (
            json.loads(measure_command(command, one_core=True).output) for command in commands
        )
        yield (
            f"{method}, ten times Cora against Cora: {seconds / base_seconds:.1f}x the time "
            f"({seconds:.1f} s), {memory_bytes / base_bytes:.1f}x the memory "
            f"({memory_bytes / 1e6:.0f} MB)"
        )


def _measure_run(name: str, copy_count: int, data_root: Path | None) -> tuple[float, int]:
    """Return the seconds and the additional bytes of one run on disjoint copies of Cora."""
    import numpy as np
    from scipy import sparse

    from gfsl.data.catalog import load_dataset
    from gfsl.data.dataset import Dataset
    from gfsl.data.graph import Graph
    from gfsl.registry import METHODS
    from gfsl.run import DEFAULT_SPLIT, RunConfig
    from gfsl.training.memory import configure_process
    from gfsl.training.trainer import Trainer

    configure_process()
    cora = load_dataset("cora", data_root)
    method = (
        METHODS[name].defaults[cora.graph.task].with_values(_STEP_VALUES[name] | {"patience": 1000})
    )

    def train() -> None:
        features = sparse.vstack([cora.graph.features] * copy_count, "csr")
        graph = Graph(features, sparse.block_diag([cora.graph.adjacency] * copy_count, "csr"))
        dataset = Dataset(graph, np.tile(cora.labels, copy_count), cora.published_split_sizes)
        (result,) = Trainer(dataset).train([RunConfig(method, 2, 5, DEFAULT_SPLIT, 0)])
        assert result.status == "done"

    train()  # Warm up, since the libraries initialize lazily.
    ctypes.CDLL(None).malloc_trim(0)
    initial_bytes, start_time = psutil.Process().memory_info().rss, time.perf_counter()
    train()
    # `configure_process` makes the allocator keep freed memory, so this is the peak.
    return time.perf_counter() - start_time, psutil.Process().memory_info().rss - initial_bytes


if __name__ == "__main__":
    method_name, raw_count, raw_root = sys.argv[1:]
    print(
        json.dumps(_measure_run(method_name, int(raw_count), Path(raw_root) if raw_root else None))
    )
