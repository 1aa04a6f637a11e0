"""How busy workers would be with a Tune trial for each pack, through Tune's public interface.

The packs sleep, and no search or store delays the driver, so this is an upper bound.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.overheads import PACK_SECONDS, WORKER_COUNT, compute_busy_share
from cluster.driver import start_driver

_PACK_COUNT = 640


def measure_tune_trials() -> Iterator[str]:
    for packs_per_trial in (1, 4):
        with start_driver(None, cpus=WORKER_COUNT) as driver:
            packs = driver.call(partial(_run_tuner, packs_per_trial))
        busy_share = compute_busy_share([(end, seconds) for end, seconds, _ in packs])
        yield (
            f"packs for each Tune trial: {packs_per_trial}. {WORKER_COUNT} workers were "
            f"{busy_share:.1%} busy, and {len({pid for *_, pid in packs})} processes trained"
        )


def _run_tuner(packs_per_trial: int, _send: object) -> list[tuple[float, float, int]]:
    """Return each pack's end time, its duration and its process id."""
    from ray import tune

    packs: list[tuple[float, float, int]] = []

    class SleepingTrainable(tune.Trainable):
        def step(self) -> dict[str, Any]:
            time.sleep(PACK_SECONDS)
            return {"done": self.iteration + 1 == packs_per_trial, "process_id": os.getpid()}

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True

    class PackLogger(tune.Callback):
        def on_trial_result(
            self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
        ) -> None:
            packs.append((time.perf_counter(), PACK_SECONDS, result["process_id"]))

    with tempfile.TemporaryDirectory() as directory:
        tune.Tuner(
            SleepingTrainable,
            tune_config=tune.TuneConfig(
                num_samples=_PACK_COUNT // packs_per_trial,
                max_concurrent_trials=WORKER_COUNT,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=directory,
                callbacks=[PackLogger()],
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    return packs
