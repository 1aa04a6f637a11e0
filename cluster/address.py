"""Parsing of cluster addresses, and discovery of a cluster that this machine belongs to."""

import ipaddress
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from typing import Self
from urllib.parse import urlsplit

from cluster.environment import LAUNCH_DIRECTORY_PREFIX
from cluster.errors import ClusterError

CONNECT_TIMEOUT_SECONDS = 5


class ConnectionMode(Enum):
    """The protocols that a head serves. Each value is the default port."""

    GCS = 6379
    CLIENT = 10001
    JOBS = 8265

    @property
    def is_installed(self) -> bool:
        return find_spec(_REQUIRED_MODULES[self]) is not None


_REQUIRED_MODULES = {
    ConnectionMode.GCS: "ray",
    ConnectionMode.CLIENT: "grpc",
    ConnectionMode.JOBS: "aiohttp_cors",
}
_MODES_BY_SCHEME = {
    "": ConnectionMode.GCS,
    "ray": ConnectionMode.CLIENT,
    "http": ConnectionMode.JOBS,
    "https": ConnectionMode.JOBS,
}


@dataclass(frozen=True)
class Address:
    """The address of a head. Its scheme selects the connection mode."""

    host: str
    port: int
    scheme: str = ""
    path: str = ""  # The prefix under which a proxy serves the Jobs API.

    @classmethod
    def parse(cls, raw_address: str) -> Self:
        """Parse `[SCHEME://]HOST[:PORT]`, or raise `ClusterError`."""
        text = raw_address.strip()
        with suppress(ValueError, KeyError):
            parts = urlsplit(text if "://" in text else f"//{text}")
            mode, path = _MODES_BY_SCHEME[parts.scheme], parts.path.rstrip("/")
            host = parts.hostname or ""
            host.encode("idna")  # Raises for a name that no resolver accepts.
            is_valid_host = re.fullmatch(r"[\w.:%-]+", host) and not host.isdigit()
            if is_valid_host and not parts.username and (mode is ConnectionMode.JOBS or not path):
                default_port = 443 if parts.scheme == "https" else mode.value
                return cls(host, parts.port or default_port, parts.scheme, path)
        raise ClusterError(
            f"'{raw_address}' is no address of a cluster. Expected auto, local, HOST:PORT, "
            "ray://HOST:PORT or http://HOST:PORT."
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.endpoint}{self.path}" if self.scheme else self.endpoint

    @property
    def mode(self) -> ConnectionMode:
        return _MODES_BY_SCHEME[self.scheme]

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def check_connection(self) -> tuple[str, str]:
        """Open a TCP connection, and return the IP addresses of this machine and of the head.

        Raises:
            ClusterError: If the port is unreachable. Ray would retry for minutes.
        """
        try:
            with socket.create_connection((self.host, self.port), CONNECT_TIMEOUT_SECONDS) as tcp:
                return tcp.getsockname()[0], tcp.getpeername()[0]
        except OSError as error:
            raise ClusterError(
                f"cannot reach {self}: {error.strerror or error}. Check that the head is running "
                "and that its port is open."
            ) from None


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def find_cluster(raw_address: str | None, default: str = "local") -> Address | None:
    """Resolve `--address`, which takes precedence over `RAY_ADDRESS` and then `default`.

    Returns:
        The head's address, or None for a private Ray on this machine.
    """
    environment_address = os.environ.get("RAY_ADDRESS", "").strip()
    text = (raw_address or "").strip() or environment_address or default
    if text.lower() == "auto" and environment_address.lower() not in ("", "local"):
        text = environment_address
    if text.lower() == "local":
        return None
    return _discover_cluster() if text.lower() == "auto" else Address.parse(text)


def _discover_cluster() -> Address:
    """Return the address of the one cluster that has a node on this machine."""
    from cluster.nodes import list_managed_nodes

    addresses = {node.address for node in list_managed_nodes() if node.list_processes()}
    addresses = addresses or _list_raylet_addresses()
    if len(addresses) == 1:
        return Address.parse(*addresses)
    if addresses:
        raise ClusterError(
            f"this machine is in several clusters: {', '.join(sorted(addresses))}. "
            "Pass one as --address."
        )
    raise ClusterError(
        "no Ray node runs on this machine. Start one with `gfsl-sweep cluster up`, or pass "
        "--address HOST:PORT."
    )


def _list_raylet_addresses() -> set[str]:
    """Return the GCS addresses of this machine's raylets, except those private to a launch."""
    import psutil

    addresses = set()
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet":
            options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
            is_private = options.get("--temp_dir", "").startswith(LAUNCH_DIRECTORY_PREFIX)
            if "--gcs-address" in options and not is_private:
                addresses.add(options["--gcs-address"])
    return addresses
