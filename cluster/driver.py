"""Runs functions in a subprocess that is connected to Ray as its driver.

Ray aborts or blocks a driver whose node or head has died. The calling process never imports Ray,
so it can always store its results, report the cause and kill the remaining processes.

`Driver` sends a pickled function to `serve`, which replies with heartbeats, the function's events
and its result. Under Ray Client, `serve` forwards the function to a `RemoteDriverActor`.
"""

import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from enum import Enum, auto
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil

from cluster.address import Address, ConnectionMode
from cluster.connection import connect_to_cluster, start_local_ray
from cluster.environment import TUNE_ENVIRONMENT, create_temp_directory, remove_temp_directory
from cluster.errors import ClusterError
from cluster.processes import (
    exit_session,
    kill_session,
    read_exit_reason,
    start_session,
    wait_for_exit,
)
from cluster.ray_compat import HEAD_RESOURCE

T = TypeVar("T")
EventCallback = Callable[[Any], None]
_SendFunction = Callable[[bytes], None]

HEARTBEAT_TIMEOUT_SECONDS = 30
_HEARTBEAT_INTERVAL_SECONDS = 1
_START_TIMEOUT_SECONDS = 120
_CLEANUP_TIMEOUT_SECONDS = 4
_MIN_UPLOAD_BYTES_PER_SECOND = 100_000
_POLL_SECONDS = 0.1
_MAX_QUEUED_MESSAGES = 10_000


class MessageType(Enum):
    HEARTBEAT = auto()
    EVENT = auto()
    RESULT = auto()
    ERROR = auto()


class Driver:
    """The calling process's handle on the driver subprocess."""

    def __init__(self, cluster_name: str, arguments: tuple[Any, ...]) -> None:
        self._cluster_name, self._temp_directory = cluster_name, create_temp_directory()
        self._process, self._connection = start_session(serve, self._temp_directory)
        self._connection.send(arguments)
        # None marks the end of the connection.
        self._messages: queue.Queue[bytes | None] = queue.Queue(_MAX_QUEUED_MESSAGES)
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def call(
        self,
        function: Callable[[EventCallback], T],
        on_event: EventCallback = lambda event: None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> T:
        """Call `function` in the driver, and return its result.

        Args:
            function: A picklable callable. Its argument is a callback that emits an event.
            on_event: Receives each event in this process.
            on_tick: Called at least every 0.1 s. It may raise to abandon the call.

        Raises:
            ClusterError: If `function` raises, the driver exits or its heartbeats stop.
        """
        request = pickle.dumps(function, pickle.HIGHEST_PROTOCOL)
        with suppress(OSError):  # The loop below reports why the driver has exited.
            self._connection.send_bytes(request)
        timeout_seconds = _START_TIMEOUT_SECONDS + len(request) / _MIN_UPLOAD_BYTES_PER_SECOND
        del request
        try:
            while True:
                message_type, value = self._get_message(timeout_seconds, on_tick)
                timeout_seconds = HEARTBEAT_TIMEOUT_SECONDS
                if message_type is MessageType.RESULT:
                    return value  # type: ignore[no-any-return]
                if message_type is MessageType.ERROR:
                    raise value
                if message_type is MessageType.EVENT:
                    on_event(value)
        except KeyboardInterrupt:
            self._deliver_queued_events(on_event)
            raise

    def close(self) -> None:
        """Disconnect, and kill all of the driver's processes. A second call does nothing."""
        if self._process.returncode is not None:
            return
        with suppress(OSError):
            self._connection.send_bytes(b"")  # An empty request shuts the driver down.
        wait_for_exit(psutil.Process(self._process.pid), _CLEANUP_TIMEOUT_SECONDS + 1)
        kill_session(self._process.pid)
        self._process.wait()
        remove_temp_directory(self._temp_directory)

    def _get_message(
        self, timeout_seconds: float, on_tick: Callable[[], None]
    ) -> tuple[MessageType, Any]:
        # Polls are counted, since a clock would also advance while this process is suspended.
        for _ in range(round(timeout_seconds / _POLL_SECONDS)):
            on_tick()
            try:
                message = self._messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if message is None:
                exit_reason = read_exit_reason(self._temp_directory)
                raise ClusterError(f"lost {self._cluster_name}{exit_reason}")
            return pickle.loads(message)  # type: ignore[no-any-return]
        raise ClusterError(
            f"lost {self._cluster_name}: no heartbeat within {timeout_seconds:.0f} s"
        )

    def _deliver_queued_events(self, on_event: EventCallback) -> None:
        messages = [self._messages.get() for _ in range(self._messages.qsize())]
        for message_type, value in map(pickle.loads, filter(None, messages)):
            if message_type is MessageType.EVENT:
                on_event(value)

    def _receive_messages(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._messages.put(self._connection.recv_bytes())
        self._messages.put(None)


def start_driver(
    address: Address | None,
    code: Sequence[Path] = (),
    cpus: int | None = None,
    preload_module: str | None = None,
) -> closing[Driver]:
    """Start a driver subprocess, which connects in the background.

    None of its processes outlives the block or the calling process.

    Args:
        address: The cluster, or None to start a private Ray.
        code: The package directories to copy to the cluster's nodes.
        cpus: Overrides a private Ray's number of cores.
        preload_module: What a private Ray's workers import as soon as they start.
    """
    cluster_name = f"the cluster at {address}" if address else "this machine's Ray"
    return closing(Driver(cluster_name, (address, code, cpus, preload_module)))


def serve(connection: Connection) -> None:
    """Connect to Ray and execute requests until `connection` closes. Runs in the subprocess."""
    os.environ.update(TUNE_ENVIRONMENT)
    temp_directory, (address, code, cpus, preload_module) = Path.cwd(), connection.recv()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    cleanup, send_lock = ExitStack(), threading.Lock()

    def receive_requests() -> None:
        with suppress(EOFError, OSError):
            while request := connection.recv_bytes():
                requests.put(request)
        _shut_down(cleanup, temp_directory)

    def send(message: bytes) -> None:
        with send_lock, suppress(OSError):
            connection.send_bytes(message)

    receiver = threading.Thread(target=receive_requests)
    receiver.start()
    try:
        if address is None:
            start_local_ray(temp_directory, cpus, preload_module)
        else:
            connect_to_cluster(address, code, temp_directory, cleanup)
        is_client = address and address.mode is ConnectionMode.CLIENT
        execute = _start_remote_driver(address) if is_client else _execute_request
        while True:
            execute(requests.get(), send)
    except ClusterError as error:
        _send_message(send, MessageType.ERROR, error)
    except Exception as error:
        _send_message(send, MessageType.ERROR, ClusterError(f"Ray failed: {error}".strip()))
    receiver.join()


def _shut_down(cleanup: ExitStack, temp_directory: Path) -> NoReturn:
    """Disconnect from the cluster, then kill the session. A private Ray needs no orderly stop."""
    thread = threading.Thread(target=cleanup.close, daemon=True)
    thread.start()
    thread.join(_CLEANUP_TIMEOUT_SECONDS)
    exit_session(temp_directory)


def _execute_request(request: bytes, send: _SendFunction) -> None:
    """Call the pickled function and send its result or error, with heartbeats until then."""
    import ray

    def send_heartbeats() -> None:
        while not is_finished.is_set():
            with suppress(Exception):
                ray.nodes()  # Blocks or raises if the head is dead.
                with finish_lock:
                    if not is_finished.is_set():
                        _send_message(send, MessageType.HEARTBEAT, None)
            is_finished.wait(_HEARTBEAT_INTERVAL_SECONDS)

    is_finished, finish_lock = threading.Event(), threading.Lock()
    threading.Thread(target=send_heartbeats, daemon=True).start()
    try:
        function = pickle.loads(request)
        del request
        reply = MessageType.RESULT, function(partial(_send_message, send, MessageType.EVENT))
    except ClusterError as error:
        reply = MessageType.ERROR, error
    except Exception:
        details = traceback.format_exc().strip()
        reply = MessageType.ERROR, ClusterError(f"the driver failed:\n{details}")
    with finish_lock:
        is_finished.set()
    _send_message(send, *reply)


def _send_message(send: _SendFunction, message_type: MessageType, value: Any) -> None:
    send(pickle.dumps((message_type, value), pickle.HIGHEST_PROTOCOL))


class RemoteDriverActor:
    """Executes a Ray Client's requests on the head, where the whole driver API is available."""

    def __init__(self) -> None:
        # None marks the end of a request's messages.
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def start_request(self, request: bytes) -> None:
        def execute() -> None:
            _execute_request(request, self._messages.put)
            self._messages.put(None)

        threading.Thread(target=execute, daemon=True).start()

    def get_messages(self) -> list[bytes | None]:
        """Return the queued messages, after waiting for at least one."""
        return [self._messages.get() for _ in range(max(1, self._messages.qsize()))]


def _start_remote_driver(address: Address) -> Callable[[bytes, _SendFunction], None]:
    """Start a `RemoteDriverActor`, and return a replacement for `_execute_request` that uses it."""
    import ray

    remote_on_head = ray.remote(
        num_cpus=0, resources={HEAD_RESOURCE: 0.001}, runtime_env={"env_vars": TUNE_ENVIRONMENT}
    )
    actor: Any = remote_on_head(RemoteDriverActor).remote()

    def execute_remotely(request: bytes, send: _SendFunction) -> None:
        try:
            ray.get(actor.start_request.remote(request))
            while True:
                for message in ray.get(actor.get_messages.remote()):
                    if message is None:
                        return
                    send(message)
        except (ray.exceptions.RayActorError, ConnectionError):
            raise ClusterError(
                f"lost the cluster at {address}, or the driver on its head"
            ) from None

    return execute_remotely
