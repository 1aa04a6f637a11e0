"""Runs `gfsl-sweep launch` on a spec, and reads the stored runs."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import MODULE_COMMAND, Measurement, measure_command
from orchestrator.store.reader import SweepReader

Row = dict[str, Any]  # A row of the table `runs`, with `finished_at` also as `finished_epoch`.


class BenchmarkError(Exception):
    """A check failed, or a measurement is invalid."""


class LaunchedSweep(NamedTuple):
    runs: list[Row]  # In the order of cell, trial and seed.
    searched_names: list[str]
    command: Measurement


def prepare_launch(
    spec: dict[str, Any], data_root: Path | None, directory: Path
) -> tuple[list[object], Path]:
    """Write `spec` into `directory`. Return the launch's arguments and its output directory."""
    directory.mkdir(exist_ok=True)
    spec_path, output_directory = directory / "spec.yaml", directory / "out"
    spec_path.write_text(json.dumps(spec))
    arguments: list[object] = ["launch", spec_path, "--out", output_directory]
    arguments += ["--data-root", data_root] if data_root else []
    return arguments, output_directory


def launch_sweep(
    spec: dict[str, Any],
    device: str,
    data_root: Path | None,
    directory: Path,
    options: Sequence[object] = (),
    *,
    one_core: bool = False,
) -> LaunchedSweep:
    """Launch `spec` on a local Ray, with its files in `directory`.

    Raises:
        BenchmarkError: If the launch fails, which includes any failed run.
    """
    arguments, output_directory = prepare_launch(spec, data_root, directory)
    command = [*MODULE_COMMAND, *arguments, *options]
    command += ["--device", device, "--address", "local"]
    try:
        measurement = measure_command(command, one_core=one_core, sample_memory=one_core)
    except subprocess.CalledProcessError as error:
        print(error.output, file=sys.stderr)
        message = f"the launch on {device} exited with status {error.returncode}"
        if any(output_directory.glob("runs/*.parquet")):
            runs = _read_runs(output_directory)
            errors = dict.fromkeys(run["error"].strip() for run in runs if run["error"])
            print(*errors, sep="\n", file=sys.stderr)
            last_lines = dict.fromkeys(text.splitlines()[-1][:200] for text in errors)
            message = "; ".join([message, describe_runs(runs), *list(last_lines)[:3]])
        raise BenchmarkError(message) from error
    cells = SweepReader(output_directory).manifest["cells"].values()
    searched_names = list(dict.fromkeys(name for cell in cells for name in cell["space"]))
    return LaunchedSweep(_read_runs(output_directory), searched_names, measurement)


def describe_runs(runs: Sequence[Row]) -> str:
    """Return the counts of `runs` by status and step mode, and the sizes of their packs."""
    statuses = _format_counts(run["status"] for run in runs)
    step_modes = _format_counts(run["step_mode"] for run in runs)
    packs = {(run["finished_at"], run["pack_size"] or 0) for run in runs}
    size_counts = Counter(size for _, size in sorted(packs))
    sizes = ", ".join(
        f"{size} (x{count})" if count > 1 else str(size) for size, count in size_counts.items()
    )
    return f"status: {statuses}; step_mode: {step_modes}; pack sizes: {sizes}"


def _format_counts(values: Iterable[object]) -> str:
    return ", ".join(f"{count} {value}" for value, count in Counter(values).items())


def _read_runs(output_directory: Path) -> list[Row]:
    sql = "SELECT *, epoch(finished_at) AS finished_epoch FROM runs ORDER BY cell, trial, seed"
    return SweepReader(output_directory).query(sql).to_records()
