"""The host's time per replayed step, which bounds a GPU's speed. It needs no GPU."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gfsl.data.catalog import load_dataset
from gfsl.registry import METHODS
from gfsl.run import DEFAULT_SPLIT, RunConfig
from gfsl.training.memory import configure_process
from gfsl.training.step_runner import CapturingRunner
from gfsl.training.trainer import Trainer

_RUN_COUNT, _WARM_UP_STEPS, _STEPS = 256, 100, 600
# The host's work does not depend on the widths, and small ones keep the idle tensors small.
_VALUES = {"hidden": 1, "gate_hidden": 1, "max_episodes": _STEPS, "patience": _STEPS}


class _IdleBackend:
    """Stands in for a device whose steps take no time, and records when each is launched."""

    def __init__(self) -> None:
        self.launch_times: list[float] = []

    def warm_up(self, function: Callable[[], None]) -> None:
        return

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        return lambda: self.launch_times.append(time.perf_counter())

    def get_memory_share(self) -> float:
        return 0

    def release(self) -> None:
        return


def measure_host_time(data_root: Path | None) -> Iterator[str]:
    """Yield the time for episodes, capacities and early stopping, for GRACE on Cora."""
    configure_process()
    dataset = load_dataset("cora", data_root)
    method = METHODS["grace"].defaults[dataset.graph.task].with_values(_VALUES)
    launches_per_step = 1 + 1 / int(method.values["validate_every"])
    for seed_count in (5, _RUN_COUNT):
        trainer, backend = Trainer(dataset), _IdleBackend()
        trainer.runner = CapturingRunner(backend)
        runs = [RunConfig(method, 2, 5, DEFAULT_SPLIT, i % seed_count) for i in range(_RUN_COUNT)]
        trainer.train(runs)
        # Whole blocks of steps, so that each upload of episodes counts once.
        step_count = _STEPS - _WARM_UP_STEPS
        first_time = backend.launch_times[-1 - round(step_count * launches_per_step)]
        milliseconds = 1000 * (backend.launch_times[-1] - first_time) / step_count
        yield f"a pack of {_RUN_COUNT} with {seed_count} seeds: {milliseconds:.2f} ms a step"
