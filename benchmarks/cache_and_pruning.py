"""The time that the pretraining cache and pruning save, from launches with and without them."""

import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.launching import prepare_launch
from benchmarks.measure import COMMAND, measure_command
from cluster.environment import set_environment
from orchestrator.store.reader import SweepReader

_CACHE_SPEC = {
    "grid": {"dataset": "cora", "method": ["cgfl", "cgfl/teacher"], "shot": [1, 3, 5]},
    "seeds": 2,
}
# The random sampler gives both launches the same trials.
_PRUNING_SPEC = {
    "grid": [
        {"dataset": "cora", "method": "grace", "split": [0, 1234]},
        {"dataset": "citeseer", "method": "protonet", "split": [0, 1234]},
    ],
    "seeds": 3,
    "search": {"trials": 24, "sampler": "random"},
}


def measure_cache(data_root: Path | None, directory: Path) -> Iterator[str]:
    """Yield the time of a launch with the cache disabled, cold and warm, and compare the scores."""
    scores = []
    with set_environment({"XDG_CACHE_HOME": str(directory / "cache")}):
        for name, size in (("off", 0), ("cold", 2), ("warm", 2)):
            seconds, reader = _time_launch(
                _CACHE_SPEC, data_root, directory / name, "--cache-size", size
            )
            scores.append(reader.query("SELECT val_acc, test_acc FROM runs ORDER BY run_id").rows)
            equal_count = sum(map(operator.eq, scores[-1], scores[0]))
            yield (
                f"cache {name}: {seconds:.0f} s; {equal_count} of {len(scores[0])} runs have the "
                "same scores as with the cache off"
            )


def measure_pruning(data_root: Path | None, directory: Path) -> Iterator[str]:
    """Yield the time of a search without and with pruning, and the loss in the best scores."""
    best_scores = []
    for prune in ("false", "true"):
        seconds, reader = _time_launch(
            _PRUNING_SPEC, data_root, directory / prune, f"search.prune={prune}"
        )
        sql = "SELECT sum(episodes), count(*) FILTER (status = 'pruned'), count(*) FROM runs"
        ((step_count, pruned_count, run_count),) = reader.query(sql).rows
        best_scores.append([score for (score,) in reader.query("SELECT val_acc FROM best").rows])
        yield (
            f"prune {prune}: {seconds:.0f} s, {step_count:,} steps, {pruned_count} of "
            f"{run_count} runs pruned"
        )
    losses = [round(100 * (full - pruned), 2) for full, pruned in zip(*best_scores, strict=True)]
    yield f"best validation score lost in each cell, in points: {losses}"


def _time_launch(
    spec: dict[str, Any], data_root: Path | None, directory: Path, *options: object
) -> tuple[float, SweepReader]:
    arguments, output_directory = prepare_launch(spec, data_root, directory)
    return measure_command([COMMAND, *arguments, *options]).seconds, SweepReader(output_directory)
