"""Subprocesses that each lead a session, so that all their descendants can be listed and killed."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from cluster.environment import remove_temp_directory

_PATH_VARIABLES = (
    *("PYTHONPATH", "RAY_AUTH_TOKEN_PATH"),
    *("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"),
)
_LOG_FILE = "process.log"
_POLL_SECONDS = 0.05
_MAX_KILL_ROUNDS = 100


def start_session(
    main: Callable[[Connection], object], temp_directory: Path
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Call `main` in a new Python process that leads a new session.

    Args:
        main: A module-level function. It receives the other end of the returned connection.
        temp_directory: The process's working directory, which also holds its log.
    """
    parent_socket, child_socket = socket.socketpair()
    script = (
        f"from multiprocessing.connection import Connection; import {main.__module__} as module\n"
        f"module.{main.__name__}(Connection({child_socket.fileno()}))"
    )
    absolute_paths = {
        name: os.pathsep.join(map(os.path.abspath, filter(None, value.split(os.pathsep))))
        for name in _PATH_VARIABLES
        if (value := os.environ.get(name))
    }
    with child_socket, (temp_directory / _LOG_FILE).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=temp_directory,
            env=os.environ | absolute_paths,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[child_socket.fileno()],
            start_new_session=True,
        )
    return process, Connection(parent_socket.detach())


def read_exit_reason(temp_directory: Path) -> str:
    """Return the fatal error or last line of a session's log as " (TEXT)", or an empty string."""
    log_lines = (temp_directory / _LOG_FILE).read_text(errors="replace").splitlines()
    # Ray's native log lines start with "[", and seldom name the cause.
    lines = [line for line in log_lines if line.strip() and not line.startswith("[")]
    lines = [line for line in lines if line.startswith("Fatal Python error")] or lines
    return f" ({lines[-1].strip()})" if lines else ""


def list_session_processes(session_id: int) -> list[psutil.Process]:
    processes = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == session_id and is_alive(process):
                processes.append(process)
    return processes


def kill_session(session_id: int) -> None:
    """Kill every process of the session except the caller, including orphans."""
    for _ in range(_MAX_KILL_ROUNDS):  # A process may fork between the listing and the kill.
        processes = [p for p in list_session_processes(session_id) if p.pid != os.getpid()]
        if not processes:
            break
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_SECONDS)


def exit_session(temp_directory: Path) -> NoReturn:
    """Kill the session that this process leads, remove its directory and exit, from any thread."""
    # Removed first too, since Ray may abort a driver as soon as its node is killed.
    remove_temp_directory(temp_directory)
    kill_session(os.getpid())
    remove_temp_directory(temp_directory)
    os._exit(0)


def wait_for_exit(process: psutil.Process, timeout_seconds: float) -> None:
    """Wait until `process` exits or the timeout expires. Not reaping it keeps its id reserved."""
    deadline = time.monotonic() + timeout_seconds
    while is_alive(process) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
