"""Runs the parts of a check as subprocesses, each with a timeout, and continues after failures."""

import json
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from benchmarks.measure import build_environment

_GRACE_SECONDS = 3.0  # Between SIGINT and SIGKILL.
_POLL_SECONDS = 0.05
_TAIL_LINE_COUNT = 12
_TAIL_LINE_LENGTH = 200


@dataclass(frozen=True)
class Part:
    """A command whose standard output is its results. Its standard error is only logged."""

    name: str
    command: Sequence[str]
    timeout_seconds: float


@dataclass
class PartResult:
    name: str
    status: str = "not run"  # Or passed, failed, timed out.
    seconds: float = 0.0
    exit_code: int | None = None
    lines: list[str] = field(default_factory=list)


def run_parts(
    batches: Sequence[Sequence[Part]], output_directory: Path, timeout_seconds: float
) -> list[PartResult]:
    """Run the batches in order, and the parts of one batch concurrently.

    Prints results as they come, and writes `parts.log` and `summary.json` to `output_directory`.
    After `timeout_seconds` in all, running parts are killed and the remaining ones are not run.
    """
    deadline = time.monotonic() + timeout_seconds - 2 * _GRACE_SECONDS
    output_directory.mkdir(parents=True, exist_ok=True)
    results = {part.name: PartResult(part.name) for batch in batches for part in batch}
    lock, start = threading.Lock(), time.monotonic()

    def write_summary() -> None:
        summary = [asdict(result) for result in results.values()]
        (output_directory / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    with (output_directory / "parts.log").open("w", encoding="utf-8") as log:

        def write_line(name: str, line: str, is_printed: bool) -> None:
            text = f"[{time.monotonic() - start:3.0f} s {name}] {line}"
            with lock:
                if not log.closed:
                    print(text, file=log, flush=True)
                if is_printed:
                    print(text, flush=True)

        write_summary()
        for batch in batches:
            if time.monotonic() >= deadline:
                break
            running: list[_RunningPart] = []
            try:
                for part in batch:
                    write = partial(write_line, part.name)
                    running.append(_RunningPart(part, results[part.name], deadline, write))
                while running:
                    time.sleep(_POLL_SECONDS)
                    for running_part in [p for p in running if p.has_exited() or p.is_overdue()]:
                        running_part.finish()
                        running.remove(running_part)
                        write_summary()
            finally:
                for running_part in running:
                    running_part.finish()
    return list(results.values())


def format_summary(results: Sequence[PartResult]) -> str:
    lines = []
    for result in results:
        lines.append(f"{result.name}: {result.status} ({result.seconds:.0f} s)")
        lines += [f"  {line}" for line in result.lines]
    passed_count = sum(result.status == "passed" for result in results)
    return "\n".join([*lines, f"{passed_count} of {len(results)} parts passed"])


class _RunningPart:
    """A part's process, which leads a process group of its own."""

    def __init__(
        self,
        part: Part,
        result: PartResult,
        deadline: float,
        write_line: Callable[[str, bool], None],
    ) -> None:
        self._result, self._write_line = result, write_line
        self._start = time.monotonic()
        self._deadline = min(deadline, self._start + part.timeout_seconds)
        self._error_tail: deque[str] = deque(maxlen=_TAIL_LINE_COUNT)
        self._process = subprocess.Popen(
            part.command,
            env=build_environment() | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        streams = (self._process.stdout, True), (self._process.stderr, False)
        self._readers = [
            threading.Thread(target=self._read_lines, args=stream, daemon=True)
            for stream in streams
        ]
        for reader in self._readers:
            reader.start()

    def has_exited(self) -> bool:
        """Check without reaping the process, so that its group id cannot be reused yet."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self._process.pid, flags) is not None

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def finish(self) -> None:
        """Kill what remains of the process group, and record the result."""
        result, has_exited = self._result, self.has_exited()
        result.seconds = round(time.monotonic() - self._start, 1)
        error_tail = list(self._error_tail)  # Before the tracebacks that SIGINT causes.
        if not has_exited:
            # On SIGINT a launch stops its Ray. The pipes close when the last process has exited.
            self._signal_group(signal.SIGINT)
            self._join_readers()
        self._signal_group(signal.SIGKILL)
        result.exit_code = self._process.wait()
        self._join_readers()
        if has_exited:
            result.status = "failed" if result.exit_code else "passed"
            error_tail = list(self._error_tail)
        else:
            result.status = "timed out"
        if result.status != "passed":
            for line in error_tail:
                self._write_line(f"| {line[:_TAIL_LINE_LENGTH]}", True)
        self._write_line(f"{result.status} after {result.seconds:.0f} s", True)

    def _read_lines(self, stream: IO[str], is_result: bool) -> None:
        with stream:
            for line in map(str.rstrip, stream):
                (self._result.lines if is_result else self._error_tail).append(line)
                self._write_line(line, is_result)

    def _join_readers(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _signal_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)
