"""Measurement of a command's wall-clock time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

REPOSITORY = Path(__file__).resolve().parents[1]
COMMAND = str(Path(sys.executable).with_name("gfsl-sweep"))
# The same program, for a checkout that is not installed.
MODULE_COMMAND = (sys.executable, "-m", "orchestrator.cli.main")
_SAMPLE_SECONDS = 1.0


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int  # The sum of its processes' proportional set sizes.
    output: str


def build_environment() -> dict[str, str]:
    """Return a subprocess's environment: this checkout first on PYTHONPATH, and one GPU at most."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = dict.fromkeys([str(REPOSITORY), *map(os.path.abspath, inherited)])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    }


def measure_command(
    command: Sequence[object], *, one_core: bool = False, sample_memory: bool = True
) -> Measurement:
    """Run `command`, and raise CalledProcessError with its standard output if it fails.

    Args:
        one_core: Pin all of its processes to one core, so Ray and the driver share the worker's.
        sample_memory: If false, `peak_bytes` is 0. A sample locks each process's memory map.
    """
    pinning_prefix = (
        ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))] if one_core else []
    )
    arguments = [*pinning_prefix, *map(str, command)]
    with tempfile.TemporaryFile("w+") as output:
        start_time, peak_bytes = time.perf_counter(), 0
        with psutil.Popen(arguments, stdout=output, env=build_environment()) as process:
            while process.poll() is None:
                if sample_memory:
                    peak_bytes = max(peak_bytes, _get_tree_memory(process))
                with suppress(psutil.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments, output.read())
        return Measurement(seconds, peak_bytes, output.read())


def _get_tree_memory(parent: psutil.Process) -> int:
    """Return the bytes that `parent` and its descendants use. Shared pages count once."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total_bytes += process.memory_full_info().pss
    return total_bytes
