"""Everything except the training: the driver, Tune, and the commands that read."""

import math
import pickle
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.fakes import (
    CELL_COUNT,
    create_fake_results,
    create_fake_sweep,
    start_fake_worker,
    train_fake_pack,
)
from benchmarks.measure import COMMAND, measure_command
from cluster.driver import start_driver
from cluster.monitor import WorkerRequest
from gfsl.run import get_code_version
from orchestrator.execution.driver import SweepDriver
from orchestrator.execution.messages import DriverEvent, WorkerConfig
from orchestrator.records import RunsFinished
from orchestrator.requirements import get_requirements
from orchestrator.search.sizing import DeviceInfo
from orchestrator.search.sweep_search import SweepSearch
from orchestrator.store.compaction import MAX_RUNS_PER_FILE
from orchestrator.store.layout import Layout
from orchestrator.store.parquet import encode_table, read_table
from orchestrator.store.reader import SweepReader

_DEVICE = DeviceInfo("cpu", "nowhere", 2**40)
WORKER_COUNT, PACK_SECONDS, _INSTANT_PACK = 8, 0.3, 64


def measure_driver(directory: Path) -> Iterator[str]:
    for sampler, seeds in (("tpe", 5), ("tpe", 1), ("random", 1)):
        rates = []
        for run_count in (10_000, 100_000) if seeds > 1 else (10_000,):
            output_directory = directory / f"{sampler}-{seeds}-{run_count}"
            seconds = _time_driver(output_directory, run_count, seeds, sampler)
            rates.append(f"{run_count / seconds:,.0f} runs/s for {run_count:,} runs")
        yield f"{sampler}, {seeds} seeds, {CELL_COUNT} cells: {', '.join(rates)}"


def measure_busy_share(directory: Path) -> Iterator[str]:
    """Use real Tune workers that sleep, so that eight of them fit on any machine."""
    launcher = create_fake_sweep(directory, run_count=20_000, seeds=5, sampler="tpe")
    packs: list[tuple[float, float]] = []

    def handle_event(event: DriverEvent) -> None:
        if isinstance(event, RunsFinished):
            packs.append((time.perf_counter(), sum(row["seconds"] for row in event.runs)))
        launcher.handle_event(event)

    config = WorkerConfig(
        "cpu", WorkerRequest({"CPU": 1}), get_requirements(), get_code_version(), 0, math.inf
    )
    sweep_driver = SweepDriver(
        launcher.get_pending_work(),
        config,
        start_fake_worker,
        partial(train_fake_pack, PACK_SECONDS),
    )
    with launcher.record_events() as flush_if_due, start_driver(None, cpus=WORKER_COUNT) as ray:
        ray.call(sweep_driver, handle_event, flush_if_due)
    busy_share = compute_busy_share(packs)
    yield (
        f"{WORKER_COUNT} workers were {busy_share:.1%} busy from the first "
        f"result on, over {len(packs):,} packs of {PACK_SECONDS} s"
    )


def compute_busy_share(packs: Sequence[tuple[float, float]]) -> float:
    """Return the workers' busy share from the first result on. A pack is its end and duration."""
    first_end, last_end = packs[0][0], packs[-1][0]
    busy_seconds = sum(min(seconds, end - first_end) for end, seconds in packs)
    return busy_seconds / (WORKER_COUNT * (last_end - first_end))


def measure_reading(directory: Path) -> Iterator[str]:
    _write_million_runs(directory)
    sql = "SELECT cell, max(val_acc) FROM trials GROUP BY cell"
    for arguments in (
        ["--help"],
        ["best", directory],
        ["query", directory, sql],
        ["status", directory],
    ):
        seconds = median(measure_command([COMMAND, *arguments]).seconds for _ in range(5))
        yield f"{arguments[0]}: {seconds:.2f} s"
    for arguments in (
        ["table", directory],
        ["report", directory, "--out", directory / "report.html"],
    ):
        yield f"{arguments[0]}: {measure_command([COMMAND, *arguments]).seconds:.1f} s"
    ((run_count,),) = SweepReader(directory).query("SELECT count(*) FROM runs").rows
    yield f"runs in the store: {run_count:,}"


def _time_driver(directory: Path, runs: int, seeds: int, sampler: str) -> float:
    """Return the seconds from the first drawn trial until everything is stored and compacted.

    A launch shares this work between two processes. Here one does it all.
    """
    launcher = create_fake_sweep(directory, runs, seeds, sampler)
    with launcher.record_events() as flush_if_due:
        search = SweepSearch(
            launcher.get_pending_work(),
            lambda event: launcher.handle_event(pickle.loads(pickle.dumps(event))),
        )
        start = time.perf_counter()
        while pack := search.scheduler.take_pack(WORKER_COUNT, lambda _: _INSTANT_PACK):
            search.record_pack(
                pack, create_fake_results([planned.run for planned in pack]), 0, _DEVICE
            )
            flush_if_due()
    assert launcher.state.finished_count == runs
    return time.perf_counter() - start


def _write_million_runs(directory: Path) -> None:
    """Repeat a small sweep's runs as further trials. One seed gives the most trials."""
    stored = 2_000
    _time_driver(directory, stored, 1, "random")
    layout = Layout(directory)
    parts = layout.list_parts("runs")[1:]
    runs = pa.concat_tables(map(read_table, parts))
    for part in parts:
        part.unlink()
    layout.inventory.unlink()
    column, copies = runs.column_names.index("trial"), MAX_RUNS_PER_FILE // stored
    for number in range(1_000_000 // MAX_RUNS_PER_FILE):
        offsets = [(number * copies + copy) * stored // CELL_COUNT for copy in range(copies)]
        moved = [
            runs.set_column(column, "trial", pc.add(runs["trial"], offset)) for offset in offsets
        ]
        layout.write(
            layout.get_part_path("runs", number + 1), encode_table(pa.concat_tables(moved))
        )
