"""How each node method's time grows with the degree of a hub, on a featureless star."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import build_environment

_LEAF_COUNTS = (20_000, 100_000)
_WARM_UP_LEAF_COUNT = 300
_CLASS_COUNT = 6
# A method takes those of these parameters that it has.
_VALUES = {"max_episodes": 3, "pretrain_steps": 3, "inner_steps": 1, "test_inner_steps": 1}
# A quadratic method must neither stall the row nor exhaust the machine's memory.
_TIMEOUT_SECONDS = 120
_MAX_BYTES = 8 * 2**30


def measure_hub(directory: Path, leaf_counts: Sequence[int] = _LEAF_COUNTS) -> Iterator[str]:
    """Yield each node method's time on a small and a large star, and their ratio."""
    from gfsl.registry import METHODS

    small_count, large_count = leaf_counts
    paths = [_write_star(directory, count) for count in (_WARM_UP_LEAF_COUNT, *leaf_counts)]
    yield f"a ratio of {large_count / small_count:g} is linear in the number of leaves"
    for name, definition in METHODS.items():
        if "nodes" not in definition.defaults:
            continue
        seconds, failure = _time_in_subprocess(name, paths)
        texts = [f"{s:.2f} s at {n:,}" for s, n in zip(seconds[1:], leaf_counts, strict=False)]
        yield f"{name}: " + ", ".join([*texts, failure or f"ratio {seconds[2] / seconds[1]:.1f}"])


def _write_star(directory: Path, leaf_count: int) -> Path:
    """Write a star whose hub is node 0, in the gnn-benchmark format. All nodes are labelled."""
    node_count = leaf_count + 1
    np.savez(
        path := directory / f"star-{leaf_count}.npz",
        adj_data=np.ones(leaf_count, np.float32),
        adj_indices=np.arange(1, node_count),
        adj_indptr=np.concatenate([[0], np.full(node_count, leaf_count)]),
        adj_shape=np.array([node_count, node_count]),
        labels=np.random.default_rng(0).integers(_CLASS_COUNT, size=node_count),
    )
    return path


def _time_in_subprocess(name: str, paths: Sequence[Path]) -> tuple[list[float], str | None]:
    """Return the seconds for each path that finished, and why the next one did not."""
    command = [sys.executable, "-m", "benchmarks.hub", name, *map(str, paths)]
    try:
        process = subprocess.run(
            command, env=build_environment(), capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        output, failure = process.stdout, None
        if process.returncode:
            lines = process.stderr.decode().splitlines() or [f"exit code {process.returncode}"]
            failure = f"failed: {lines[-1][:200]}"
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"timed out after {_TIMEOUT_SECONDS} s"
    return [json.loads(line) for line in output.splitlines()], failure


def _time_run(name: str, path: Path) -> float:
    """Return the seconds for one run, including the matrices derived from the graph."""
    from gfsl.data.catalog import load_dataset
    from gfsl.registry import METHODS
    from gfsl.run import DEFAULT_SPLIT, RunConfig
    from gfsl.training.trainer import Trainer

    dataset = load_dataset(path)
    method = METHODS[name].defaults[dataset.graph.task]
    method = method.with_values({key: _VALUES[key] for key in _VALUES if key in method.values})
    start = time.perf_counter()
    (result,) = Trainer(dataset).train([RunConfig(method, 2, 5, DEFAULT_SPLIT, 0)])
    if result.error:
        raise RuntimeError(result.error)
    return time.perf_counter() - start


def main(name: str, *paths: str) -> None:
    from gfsl.training.memory import configure_process

    configure_process()
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    for path in paths:
        print(json.dumps(_time_run(name, Path(path))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
