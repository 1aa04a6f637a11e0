"""Checks the CUDA path on one GPU: tests, a launch, accuracy against the CPU, and throughput."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu_correctness import check_accuracy, check_launch, run_tests
from benchmarks.launching import BenchmarkError
from benchmarks.part_runner import Part, format_summary, run_parts
from benchmarks.throughput import compare_throughput
from benchmarks.workloads import GPU_WORKLOADS, reduce_workload, set_sharing

# In order of importance. The throughput rows are timed, so each runs alone.
_UNTIMED_PARTS = ("tests", "launch", "accuracy")
_TIMEOUT_SECONDS = {
    "tests": 150,
    "launch": 120,
    "accuracy": 120,
    "grace-cora": 130,
    "cgfl-cora": 180,
    "cgfl-letter": 210,
    "grace-search": 130,
}


def main(argv: Sequence[str]) -> int:
    arguments = _parse_arguments(argv)
    if arguments.in_process:
        return _run_part(arguments)
    forwarded = ["--device", arguments.device]
    forwarded += ["--data-root", str(arguments.data_root.resolve())] if arguments.data_root else []
    forwarded += ["--sharing", *map(str, arguments.sharing)] if arguments.sharing else []
    forwarded += [f"--tests={arguments.tests}"] if arguments.tests else []
    command = [sys.executable, "-m", "benchmarks.gpu_check"]
    parts = [
        Part(
            name,
            [*command, name, "--in-process", *forwarded],
            arguments.part_timeout or _TIMEOUT_SECONDS[name],
        )
        for name in dict.fromkeys(arguments.parts or _TIMEOUT_SECONDS)
    ]
    batches = [[part for part in parts if part.name in _UNTIMED_PARTS]]
    batches += [[part] for part in parts if part.name not in _UNTIMED_PARTS]
    # The parts have their own process groups, so SIGTERM must unwind the stack to end them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = run_parts(batches, arguments.out, arguments.timeout)
    print(f"\nSummary on {arguments.device} (log and JSON in {arguments.out})")
    print(format_summary(results))
    return int(any(result.status != "passed" for result in results))


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", metavar="PART", nargs="*", help=f"default: {', '.join(_TIMEOUT_SECONDS)}")
    add(
        "--out",
        metavar="DIRECTORY",
        type=Path,
        default=Path("sweeps/gpu-check"),
        help="for parts.log and summary.json (default: %(default)s)",
    )
    add(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu runs a reduced form, which only tests the check itself",
    )
    add("--data-root", metavar="DIRECTORY", type=Path, default=os.environ.get("GFSL_DATA") or None)
    add(
        "--sharing",
        metavar="N",
        type=int,
        nargs="+",
        help="numbers of the baseline's trials that share the GPU (default: set by each row)",
    )
    add("--tests", metavar="EXPRESSION", help="pytest's -k expression (default: cuda)")
    add(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=480,
        help="for the whole check (default: %(default)s)",
    )
    add("--part-timeout", metavar="SECONDS", type=float, help="replaces each part's own timeout")
    add("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    for name in arguments.parts:
        if name not in _TIMEOUT_SECONDS:
            parser.error(f"unknown part '{name}', expected one of {', '.join(_TIMEOUT_SECONDS)}")
    return arguments


def _run_part(arguments: argparse.Namespace) -> int:
    """Run one part in this process, and return its exit code."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        try:
            for line in _generate_results(arguments, Path(directory)):
                print(line, flush=True)
        except BenchmarkError as error:
            print(f"error: {error}")
            return 1
    return 0


def _generate_results(arguments: argparse.Namespace, directory: Path) -> Iterator[str]:
    (name,), device, data_root = arguments.parts, arguments.device, arguments.data_root
    if name == "tests":
        return run_tests(device, arguments.tests, directory)
    # A pretraining cache left by an earlier launch would skip pretraining.
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    if name == "launch":
        return check_launch(device, data_root, directory)
    if name == "accuracy":
        return check_accuracy(device, data_root, directory)
    workload = GPU_WORKLOADS[name] if device == "cuda" else reduce_workload(GPU_WORKLOADS[name])
    return compare_throughput(
        set_sharing(workload, arguments.sharing), device, data_root, directory
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
