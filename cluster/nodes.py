"""The Ray nodes of `cluster up` and `cluster down`.

Each node runs in the session of a supervisor process. A state file identifies that session, so
that a later command stops exactly its processes.
"""

import json
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen

import platformdirs
import psutil

from cluster import ray_compat
from cluster.address import Address, ConnectionMode, is_loopback
from cluster.allocation import count_cpus, get_memory_limit
from cluster.connection import check_head
from cluster.environment import (
    NODE_DIRECTORY_PREFIX,
    create_temp_directory,
    get_ray_directory,
    prepare_ray_process,
    remove_temp_directory,
)
from cluster.errors import ClusterError
from cluster.gpus import select_visible_gpus
from cluster.processes import (
    exit_session,
    kill_session,
    list_session_processes,
    read_exit_reason,
    start_session,
    wait_for_exit,
)

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class NodeConfig:
    ip: str
    head: Address | None  # The head to join, or None if this node is the head.
    ports: dict[ConnectionMode, int]  # The ports that a head listens on.
    cpus: int | None = None  # None means all that are allocated to this process.
    gpus: int | None = None


@dataclass(frozen=True)
class ManagedNode:
    """A node that `run_node` has started. Its state file stores the fields in this order."""

    address: str  # Of the cluster's GCS.
    is_head: bool
    session_id: int
    process_keys: list[str]  # Of the session's processes after start-up.
    temp_directory: str

    @property
    def state_file(self) -> Path:
        return _get_state_directory() / f"{self.session_id}.json"

    def list_processes(self) -> list[psutil.Process]:
        """Return the node's processes, or none if its session id may have been reused."""
        processes = list_session_processes(self.session_id)
        is_same_session = any(_get_process_key(p) in self.process_keys for p in processes)
        return processes if is_same_session else []

    def stop(self) -> None:
        """Stop the node's processes, and remove its temporary directory and state file."""
        if processes := self.list_processes():
            for process in processes:
                with suppress(psutil.Error):
                    if process.name() == "raylet":  # On SIGTERM it deregisters from the head.
                        process.terminate()
                        wait_for_exit(process, _STOP_TIMEOUT_SECONDS)
            kill_session(self.session_id)
        remove_temp_directory(Path(self.temp_directory))
        self.state_file.unlink(missing_ok=True)


def list_managed_nodes() -> list[ManagedNode]:
    """Return this user's nodes on this machine, including exited ones, with heads last."""
    state_files = _get_state_directory().glob("*.json")
    nodes = (ManagedNode(*json.loads(file.read_bytes()).values()) for file in state_files)
    return sorted(nodes, key=lambda node: node.is_head)


@contextmanager
def run_node(config: NodeConfig, *, detach: bool) -> Iterator[ManagedNode]:
    """Start a node, and stop it after the block unless `detach` is true.

    Raises:
        ClusterError: If a port is in use, the head rejects the node, or Ray does not start.
    """
    for port in config.ports.values():
        _check_port_is_free(config.ip, port)
    if config.head is None:
        _create_token_if_missing()
    temp_directory = create_temp_directory(NODE_DIRECTORY_PREFIX)
    temp_directory.chmod(0o711)  # Other users who have the token may connect through this node.
    supervisor, connection = start_session(supervise_node, temp_directory)
    try:
        connection.send((config, detach))
        _wait_for_start(connection, temp_directory)
        node = ManagedNode(
            str(config.head or Address(config.ip, config.ports[ConnectionMode.GCS])),
            config.head is None,
            supervisor.pid,
            list(filter(None, map(_get_process_key, list_session_processes(supervisor.pid)))),
            str(temp_directory),
        )
        _write_state_file(node)
    except BaseException:
        kill_session(supervisor.pid)
        remove_temp_directory(temp_directory)
        raise
    try:
        yield node
    finally:
        if not detach:
            node.stop()


def supervise_node(connection: Connection) -> None:
    """Run a node until its raylet exits or, unless it is detached, until `connection` closes."""
    temp_directory, (config, is_detached) = Path.cwd(), connection.recv()
    # A job's command starts with `python`.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.environ.update(RAY_AUTH_MODE="token", TMPDIR=str(temp_directory))
    try:
        config = replace(config, gpus=select_visible_gpus(config.gpus))
        prepare_ray_process(temp_directory, loopback=is_loopback(config.ip))
        if config.head:
            check_head(config.head)
        raylet = start_node(config, temp_directory)
        connection.send(None)
        while not is_detached and raylet.poll() is None:
            if connection.poll(1):
                stop_raylet(raylet)
        raylet.wait()
        if is_detached:  # The logs show why the raylet exited, and remain until `cluster down`.
            kill_session(os.getpid())
            os._exit(0)
    except Exception as error:
        with suppress(OSError):
            connection.send(error if isinstance(error, ClusterError) else ClusterError(repr(error)))
    finally:
        exit_session(temp_directory)


def start_node(config: NodeConfig, temp_directory: Path) -> "Popen[bytes]":
    """Start a node's processes as children of this process, and return its raylet."""
    return ray_compat.start_node(
        is_head=config.head is None,
        memory=ray_compat.divide_memory(get_memory_limit()),
        node_ip_address=config.ip,
        node_name=config.ip,
        gcs_address=config.head.endpoint if config.head else None,
        gcs_server_port=config.ports.get(ConnectionMode.GCS),
        ray_client_server_port=config.ports.get(ConnectionMode.CLIENT),
        include_dashboard=ConnectionMode.JOBS in config.ports,
        dashboard_host=config.ip,
        dashboard_port=config.ports.get(ConnectionMode.JOBS),
        num_cpus=count_cpus() if config.cpus is None else config.cpus,
        num_gpus=config.gpus,
        temp_dir=get_ray_directory(temp_directory),
    )


def stop_raylet(raylet: "Popen[bytes]") -> None:
    """Stop `raylet` with SIGTERM, on which it deregisters. A killed one would have to time out."""
    raylet.terminate()
    raylet.wait()


def detect_node_ip() -> str:
    """Return the IP address of the default route, or else the first one that is not loopback."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("192.0.2.1", 9))  # A reserved address. Connecting sends no packet.
        return str(probe.getsockname()[0])
    entries = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
    ips = (entry.address for entry in entries if entry.family == socket.AF_INET)
    return str(next((ip for ip in ips if not is_loopback(ip)), "127.0.0.1"))


def resolve_local_ip(host: str) -> str:
    """Return the IPv4 address of `host`, which must name this machine."""
    with suppress(OSError, TypeError, ValueError), socket.create_server((host, 0)) as server:
        if (ip := str(server.getsockname()[0])) != "0.0.0.0":
            return ip
    raise ClusterError(f"{host} is not an IPv4 address of this machine")


def _wait_for_start(connection: Connection, temp_directory: Path) -> None:
    if not connection.poll(_START_TIMEOUT_SECONDS):
        raise ClusterError(f"Ray did not start within {_START_TIMEOUT_SECONDS} s")
    try:
        error = connection.recv()
    except EOFError:
        error = ClusterError(f"Ray did not start{read_exit_reason(temp_directory)}")
    if error:
        raise error


def _check_port_is_free(ip: str, port: int) -> None:
    try:
        socket.create_server((ip, port)).close()
    except OSError as error:
        raise ClusterError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. If a head is "
            "already running, stop it with `gfsl-sweep cluster down`, or choose other ports."
        ) from None


def _create_token_if_missing() -> None:
    token_file = Path.home() / ".ray" / "auth_token"
    if not (token_file.exists() or {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()):
        token_file.parent.mkdir(0o700, exist_ok=True)
        token_file.touch(0o600)
        token_file.write_text(secrets.token_hex(32))


def _get_state_directory() -> Path:
    """Return a directory for this host name, since machines may share a home directory."""
    return platformdirs.user_state_path("gfsl-sweep") / "nodes" / socket.gethostname()


def _write_state_file(node: ManagedNode) -> None:
    temp_file = node.state_file.with_suffix(".new")
    temp_file.parent.mkdir(parents=True, exist_ok=True)
    temp_file.write_text(json.dumps(asdict(node)))
    temp_file.replace(node.state_file)


def _get_process_key(process: psutil.Process) -> str | None:
    """Return a key that survives clock changes, and that no process with the same id shares."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        start_ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[19]
        return f"{boot_id} {process.pid} {start_ticks}"
    return None
