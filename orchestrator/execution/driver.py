"""Runs the search and its workers in Ray's driver process. It writes nothing to the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cluster.monitor import NodeMonitor
from gfsl.training.memory import precompute_matrices
from orchestrator.execution.gpu_sharing import plan_gpu_request
from orchestrator.execution.messages import (
    DriverEvent,
    LogMessage,
    WorkerConfig,
    WorkerCountChanged,
)
from orchestrator.execution.worker import start_worker, train_pack
from orchestrator.imports import suspend_gc
from orchestrator.search.sizing import DeviceInfo
from orchestrator.search.state import PendingWork


@dataclass(frozen=True)
class SweepDriver:
    work: PendingWork
    config: WorkerConfig
    # What the workers run. Benchmarks replace them, to time everything except the training.
    start: Callable[[WorkerConfig, int], DeviceInfo] = start_worker
    train: Callable[..., Any] = train_pack

    def __call__(self, send: Callable[[DriverEvent], None]) -> bool:
        """Return False if the sweep was aborted because every run fails with the same error."""
        # The launcher imports this module too, and needs neither Ray nor Optuna.
        with suspend_gc():
            from orchestrator.execution.dispatcher import PackDispatcher
            from orchestrator.execution.remote_cache import create_cache_opener
            from orchestrator.execution.tuner import run_tuner
            from orchestrator.execution.worker_pool import WorkerPool
            from orchestrator.search.sweep_search import SweepSearch

        work, config = self.work, self.config
        open_cache = create_cache_opener(config, any(cell.base.pretraining for cell in work.cells))

        def send_note(text: str) -> None:
            send(LogMessage(text))

        search = SweepSearch(work, send, config.device, send_note)
        for cell in work.cells:  # Computed once here, and sent to the workers with the data.
            precompute_matrices(work.datasets[cell.dataset].graph, cell.base)
        monitor = NodeMonitor(plan_gpu_request(config, work), send_note)
        dispatcher = PackDispatcher(search, work, config, monitor, partial(self.train, open_cache))
        pool = WorkerPool(
            dispatcher,
            partial(self.start, config, dispatcher.pending_count),
            monitor,
            config.timeout_seconds,
            lambda count: send(WorkerCountChanged(count)),
        )
        run_tuner(pool)
        return not dispatcher.is_aborted
