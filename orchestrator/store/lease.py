"""Admits one launch at a time to a store, also where the file system has no locks.

Each launch has a lease file named after its id, which it rewrites as a heartbeat. The launch with
the newest id owns the store. No clocks are compared, since they differ between machines.
"""

import errno
import fcntl
import json
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from gfsl.errors import InputError
from orchestrator.paths import Uri
from orchestrator.store.filesystem import ObjectStoreClient
from orchestrator.store.layout import Layout, StoreError
from orchestrator.store.migrations import SHARED_LEASE_NAME

HEARTBEAT_SECONDS = 2.0
_MAX_MISSED_HEARTBEATS = 5

# A launch id is a generation number and a random token. The generation counts down, so that the
# newest id sorts first: pandas takes a table's columns from the file that sorts first.
LAUNCH_ID_PATTERN = r"\d{6}-[0-9a-f]{8}"
_INITIAL_GENERATION = 1_000_000

_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LeaseLostError(StoreError):
    """Another launch has taken over the store."""


class Lease:
    """The right to write to one store.

    Args:
        client: Accesses the store.
        directory: Where the lease files lie, relative to the client's URI.
        name: How messages refer to the store.
        owner: Equal only for launches that another lock keeps from running at the same time. The
            lease of an earlier launch with the same owner is taken over without waiting.
    """

    def __init__(self, client: ObjectStoreClient, directory: str, name: str, owner: str) -> None:
        self._client, self._directory, self._name, self._owner = client, directory, name, owner
        self.launch_id = ""

    @contextmanager
    def hold(self, on_owner_change: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Acquire the lease, renew it in the background, and release it after the block.

        Args:
            on_owner_change: Called before the lease is acquired, if its last owner was another.

        Raises:
            InputError: If a live launch holds the lease.
        """
        self._acquire(on_owner_change)
        stopped = threading.Event()
        heartbeat = threading.Thread(target=self._send_heartbeats, args=[stopped], daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            stopped.set()
            heartbeat.join()
            with suppress(StoreError):  # The next launch then waits for the lease to expire.
                self.verify()
                self._write(None)

    def verify(self) -> None:
        """Raise a `LeaseLostError` unless this launch still owns the store."""
        launch_ids = self._list_launch_ids()
        if launch_ids and _get_generation(launch_ids[0]) < _get_generation(self.launch_id):
            host = self._read(self._get_file_name(launch_ids[0])).get("host", "an unknown host")
            raise LeaseLostError(f"another launch, on {host}, has taken over {self._name}")
        if self.launch_id not in launch_ids:
            raise LeaseLostError(f"{self._name} was deleted during the launch")

    def _acquire(self, on_owner_change: Callable[[], None]) -> None:
        previous_ids = self._list_launch_ids()
        generation = min(map(_get_generation, previous_ids), default=_INITIAL_GENERATION)
        file_names = [
            self._get_file_name(launch_id)
            for launch_id in previous_ids
            if _get_generation(launch_id) == generation
        ]
        owners = {self._wait_for_expiry(name) for name in file_names or [SHARED_LEASE_NAME]}
        if owners != {self._owner}:
            on_owner_change()
        self.launch_id = f"{generation - 1:06}-{secrets.token_hex(4)}"
        self._write(time.time())
        # Of two launches that start at once, at least one sees the other's file here.
        for launch_id in self._list_launch_ids():
            if launch_id != self.launch_id and _get_generation(launch_id) < generation:
                self._client.remove(self._get_file_name(self.launch_id))
                raise InputError(f"another launch is writing to {self._name}")
        for launch_id in previous_ids:
            self._client.remove(self._get_file_name(launch_id))

    def _wait_for_expiry(self, file_name: str) -> str | None:
        """Wait until a lease is released or has expired, and return its owner."""
        lease = self._read(file_name)
        may_be_live = lease.get("beat") and lease.get("owner") != self._owner
        for _ in range(_MAX_MISSED_HEARTBEATS if may_be_live else 0):
            time.sleep(HEARTBEAT_SECONDS)
            if not (current := self._read(file_name)).get("beat"):
                break
            if current != lease:
                raise InputError(f"another launch, on {lease['host']}, is writing to {self._name}")
        return lease.get("owner")

    def _send_heartbeats(self, stopped: threading.Event) -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            try:
                self.verify()
                self._write(time.time())
            except LeaseLostError:
                return
            except StoreError:
                continue  # The store is unreachable or full, which the next write reports.

    def _list_launch_ids(self) -> list[str]:
        """Return the ids of the launches that have any file in the directory, newest first."""
        stems = {PurePosixPath(name).stem for name in self._client.list_files(self._directory)}
        return sorted(stem for stem in stems if re.fullmatch(LAUNCH_ID_PATTERN, stem))

    def _get_file_name(self, launch_id: str) -> str:
        return f"{self._directory}/{launch_id}.lease"

    def _read(self, file_name: str) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._client.read(file_name) or "{}"))
        return {}

    def _write(self, heartbeat_time: float | None) -> None:
        """Write this launch's lease. None marks it as released."""
        lease = {"owner": self._owner, "host": socket.gethostname(), "beat": heartbeat_time}
        self._client.write(self._get_file_name(self.launch_id), json.dumps(lease).encode())


def _get_generation(launch_id: str) -> int:
    return int(launch_id.partition("-")[0])


@contextmanager
def lock_file(path: Path, blocking: bool) -> Iterator[bool]:
    """Hold an exclusive `flock` on `path`. Yield False if the file system has no such locks.

    Raises:
        BlockingIOError: If another process holds the lock and `blocking` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
            is_locked = True
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
            is_locked = False
        yield is_locked


@contextmanager
def lock_directory(layout: Layout, name: str) -> Iterator[None]:
    """Exclude other launches from a local or network directory, which messages call `name`.

    `flock` gives an immediate answer, but may be absent or, as with Lustre's `localflock`, cover
    one host only. The lease covers those cases.
    """
    with ExitStack() as stack:
        try:
            has_flock = stack.enter_context(lock_file(layout.lock, blocking=False))
        except BlockingIOError:
            raise InputError(f"another launch is writing to {name}") from None
        client = ObjectStoreClient(Uri(layout.directory.resolve().as_uri()))
        owner = socket.gethostname() if has_flock else secrets.token_hex()
        lease = Lease(client, layout.leases.name, name, owner)
        stack.enter_context(lease.hold())
        staging_directory = layout.leases / lease.launch_id
        staging_directory.mkdir()
        stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        lease.verify()  # A launch that took over earlier has not deleted this directory.
        for path in layout.leases.iterdir():
            if re.fullmatch(LAUNCH_ID_PATTERN, path.name) and path.name > lease.launch_id:
                shutil.rmtree(path)
        layout.staging_directory = staging_directory
        stack.callback(setattr, layout, "staging_directory", None)
        yield
