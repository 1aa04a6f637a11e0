"""The untimed parts of the GPU check. Each yields result lines, and raises BenchmarkError."""

import ast
import os
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from benchmarks.launching import BenchmarkError, Row, describe_runs, launch_sweep
from benchmarks.measure import REPOSITORY
from benchmarks.workloads import REDUCED_VALUES

if TYPE_CHECKING:
    import pytest

# For the mean absolute difference over a cell's runs. Rounding differs between devices, and
# training amplifies it, so single runs may differ by more.
ACCURACY_TOLERANCE = 0.03
_MAX_PRINTED_FAILURES = 10
_GRID = [
    {"dataset": "cora", "method": ["grace", "cgfl"]},
    {"dataset": "letter-high", "method": "cgfl"},
]
_DESCRIBE_GPU = (
    "import torch; print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}, '"
    "f'CUDA {torch.version.cuda}')"
)


def run_tests(device: str, expression: str | None, directory: Path) -> Iterator[str]:
    """Run the tests that match `expression`, in the files that have CUDA tests."""
    import pytest

    core_count = len(os.sched_getaffinity(0))
    if device == "cuda":
        # Without a GPU the CUDA tests would be skipped, and pytest would succeed.
        probe = subprocess.run([sys.executable, "-c", _DESCRIBE_GPU], stdout=subprocess.PIPE)
        if probe.returncode:
            raise BenchmarkError("torch cannot use a GPU")
        yield f"{probe.stdout.decode().strip()}, {core_count} cores"
    default_expression = "cuda" if device == "cuda" else "cpu and test_baselines.py"
    options = ["-k", expression or default_expression, "--quiet", "--tb=short", "--durations=10"]
    # The launches of the other untimed parts use the remaining cores.
    options += [f"--numprocesses={max(1, core_count // 2)}", "--continue-on-collection-errors"]
    options += [f"--basetemp={directory / 'pytest'}", "-p", "no:cacheprovider"]
    # Other installed plugins could fail to import, or slow down each worker's start.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options += ["-p", "xdist.plugin"]
    recorder = _OutcomeRecorder()
    with chdir(REPOSITORY), redirect_stdout(sys.stderr):
        files = map(str, find_cuda_test_files(Path("tests")))
        exit_code = pytest.main([*options, *files], [recorder])
    yield from recorder.failures[:_MAX_PRINTED_FAILURES]
    yield ", ".join(f"{count} {name}" for name, count in recorder.counts.items()) or "no tests ran"
    if exit_code:
        raise BenchmarkError(f"pytest exited with status {int(exit_code)}")
    if not recorder.counts["passed"]:
        raise BenchmarkError("all selected tests were skipped")


def find_cuda_test_files(directory: Path) -> list[Path]:
    """Return the files that take the fixture `device` or the parameter "cuda", or ask for a GPU.

    Other files may import packages that a GPU host lacks, or only mention CUDA in a test's id.
    """

    def has_cuda_test(path: Path) -> bool:
        source = path.read_text(encoding="utf-8")
        return "cuda.is_available()" in source or any(
            "device" in [argument.arg for argument in node.args.args]
            or any("'cuda'" in ast.unparse(decorator) for decorator in node.decorator_list)
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef)
            and (node.name.startswith("test_") or node.decorator_list)
        )

    return sorted(filter(has_cuda_test, directory.rglob("test_*.py")))


class _OutcomeRecorder:
    """A pytest plugin that logs each failure at once, so that a timeout loses no traceback."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def pytest_collectreport(self, report: "pytest.CollectReport") -> None:
        if report.failed:
            self._record(report)

    def _record(self, report: "pytest.TestReport | pytest.CollectReport") -> None:
        self.counts[report.outcome] += 1
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.stderr)
            errors = [line[1:] for line in report.longreprtext.splitlines() if line[:2] == "E "]
            reason = errors[0].strip()[:120] if errors else "see the log"
            self.failures.append(f"FAILED {report.nodeid}: {reason}")


def check_launch(device: str, data_root: Path | None, directory: Path) -> Iterator[str]:
    """Search GRACE and CGFL with default options. On CUDA, every run must have been captured."""
    spec = _build_spec(device, {"trials": 4 if device == "cuda" else 2})
    runs = launch_sweep(spec, device, data_root, directory).runs
    for name, cell_runs in _group_by_cell(runs).items():
        yield f"{name}: {describe_runs(cell_runs)}"
    verify_runs(runs, device)


def verify_runs(runs: Sequence[Row], device: str) -> None:
    """Raise BenchmarkError unless all `runs` are done, on `device`, in its default step mode."""
    step_mode = "cuda_graph" if device == "cuda" else "eager"
    for column, expected in {"status": "done", "device": device, "step_mode": step_mode}.items():
        if count := sum(run[column] != expected for run in runs):
            raise BenchmarkError(f"{column} is not '{expected}' in {count} of {len(runs)} runs")


def check_accuracy(device: str, data_root: Path | None, directory: Path) -> Iterator[str]:
    """Train the same runs on the CPU and on `device`, and compare their scores."""
    # Unlike TPE, the random sampler gives both launches the same trials.
    spec = _build_spec(device, {"trials": 2, "sampler": "random"})

    def launch_on(name: str, device_type: str) -> list[Row]:
        options = ["--cache-size", 0, "--workers", 6 if device_type == "cpu" else 3]
        return launch_sweep(spec, device_type, data_root, directory / name, options).runs

    with ThreadPoolExecutor() as executor:
        cpu_runs, device_runs = executor.map(launch_on, ("reference", "device"), ("cpu", device))
    yield from compare_scores(cpu_runs, device_runs)


def compare_scores(cpu_runs: Sequence[Row], device_runs: Sequence[Row]) -> Iterator[str]:
    """Yield a line for each cell, and raise BenchmarkError if any exceeds ACCURACY_TOLERANCE."""
    # A run's id is a hash of its cell, trial, seed and parameter values.
    reference = {run["run_id"]: run for run in cpu_runs}
    if reference.keys() != {run["run_id"] for run in device_runs}:
        raise BenchmarkError("the two launches stored different run ids")
    exceeded = []
    for name, runs in _group_by_cell(device_runs).items():
        texts = []
        for column in ("val_acc", "test_acc"):
            expected = [reference[run["run_id"]][column] for run in runs]
            actual = [run[column] for run in runs]
            differences = [abs(a - b) for a, b in zip(actual, expected, strict=True)]
            texts.append(
                f"{column} {fmean(actual):.1%} (CPU {fmean(expected):.1%}), runs differ by "
                f"{100 * fmean(differences):.2f} points, at most {100 * max(differences):.2f}"
            )
            if not fmean(differences) <= ACCURACY_TOLERANCE:
                exceeded.append(f"{column} of {name}")
        yield f"{name}, {len(runs)} runs: {'; '.join(texts)}"
    yield f"tolerance: {100 * ACCURACY_TOLERANCE:g} points for a cell's mean absolute difference"
    if exceeded:
        raise BenchmarkError(f"tolerance exceeded: {', '.join(exceeded)}")


def _build_spec(device: str, search: dict[str, Any]) -> dict[str, Any]:
    if device == "cuda":
        return {"grid": _GRID, "seeds": 2, "search": search}
    return {"grid": _GRID, "search": search, "set": REDUCED_VALUES}


def _group_by_cell(runs: Sequence[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for run in runs:
        groups[f"{run['method']} on {run['dataset']}"].append(run)
    return groups
