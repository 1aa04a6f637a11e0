"""Writes a sweep to a local mirror, and uploads each change to an object store."""

import itertools
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gfsl.errors import InputError
from gfsl.files import write_atomically
from orchestrator.paths import Uri
from orchestrator.store import object_store
from orchestrator.store.checksums import has_valid_checksum
from orchestrator.store.filesystem import ObjectStoreClient, run_concurrently
from orchestrator.store.layout import INVENTORY_NAME, LAUNCHES_DIRECTORY, MANIFEST_NAME, StoreError
from orchestrator.store.lease import Lease, LeaseLostError, lock_directory
from orchestrator.store.schema import Row
from orchestrator.store.writer import SweepWriter, check_directory_writable

_RETRY_SECONDS = 2.0
_MAX_EVENT_FILES_PER_PASS = 128  # TensorBoard's files must not delay the runs.


class SyncedSweepWriter(SweepWriter):
    """A writer whose sweep continues while the object store is unreachable.

    A launch uploads what a killed launch on this machine had not. If another machine has written
    since then, the object store's files replace the mirror.

    Args:
        uri: The sweep's location.
        on_note: Gets a message when the object store becomes unreachable.
    """

    batch_seconds = 5.0  # Fewer files, since they are never merged.

    def __init__(self, uri: Uri, on_note: Callable[[str], None] = print) -> None:
        super().__init__(object_store.get_cache_path(uri, "mirrors"), str(uri))
        self._client, self._on_note = ObjectStoreClient(uri), on_note
        self._object_names: dict[str, str] = {}  # The uploaded version of each file.
        self._obsolete_objects: set[str] = set()
        # The files to upload or delete. The number tells a later change from the one in progress.
        self._pending_changes: dict[str, int] = {}
        self._change_numbers, self._changes_lock = itertools.count(), threading.Lock()
        self._upload_error: Exception | None = None

    def check_writable(self) -> None:
        """Check the mirror, the credentials and the bucket, and leave nothing behind.

        The permission to write is tested only if the sweep exists: elsewhere, Arrow would leave a
        directory marker in place of the deleted test object.
        """
        check_directory_writable(self.layout.directory)
        client = self._client
        try:
            if object_store.take_snapshot(client, object_store.read_index(client)).infos:
                client.write(name := f".write-test-{uuid.uuid4().hex}", b"")
                client.remove(name)
            elif client.is_bucket_missing():
                raise InputError(f"cannot write to {self.name}: the bucket does not exist")
        except StoreError as error:
            raise InputError(str(error)) from None

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.check_writable()
        with lock_directory(self.layout, self.name):
            self._lease = Lease(self._client, LAUNCHES_DIRECTORY, self.name, self._get_mirror_id())
            with self._lease.hold(on_owner_change=self._clear_mirror):
                self._take_over()
                stopped = threading.Event()
                uploader = threading.Thread(target=self._run_uploads, args=[stopped], daemon=True)
                uploader.start()
                try:
                    yield
                finally:
                    stopped.set()
                    uploader.join()
                    self._finish_uploads()

    def append(self, runs: Sequence[Row], details: Mapping[str, Sequence[Row]]) -> None:
        if self._upload_error:
            raise self._upload_error
        super().append(runs, details)

    def compact(self) -> None:
        """Do nothing: an object store cannot replace many files at once, as pandas would need."""

    def _get_mirror_id(self) -> str:
        path = self.layout.directory.with_suffix(".identity")
        if not path.exists() or not path.read_text():
            path.write_text(uuid.uuid4().hex)
        return path.read_text()

    def _clear_mirror(self) -> None:
        for path in self.layout.directory.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _take_over(self) -> None:
        """Write this launch's index, download what the mirror lacks, and queue what differs."""
        client, launch_id = self._client, self._lease.launch_id
        snapshot = object_store.take_snapshot(client, object_store.read_index(client))
        object_store.write_index(client, launch_id, snapshot.object_names.values())
        self._object_names = dict(snapshot.object_names)
        self._obsolete_objects = set(snapshot.list_obsolete_objects(launch_id))
        local_paths = object_store.list_local_files(self.layout.directory)

        def synchronize_file(name: str) -> None:
            path = self.layout.directory / name
            if name in local_paths and name.startswith(object_store.BULK_PREFIXES):
                info = snapshot.infos.get(snapshot.object_names.get(name, ""))
                if info is None or info.size != path.stat().st_size:
                    self._queue_change(path)
                return
            local = path.read_bytes() if name in local_paths else None
            remote = object_store.read_file(client, snapshot, name)
            if remote is not None and (local is None or _is_corrupt_copy(local, remote)):
                write_atomically(path, remote)
            elif local != remote:
                self._queue_change(path)

        run_concurrently(synchronize_file, local_paths.keys() | snapshot.object_names.keys())

    def _handle_change(self, path: Path) -> None:
        super()._handle_change(path)
        self._queue_change(path)

    def _queue_change(self, path: Path) -> None:
        with self._changes_lock:
            name = str(path.relative_to(self.layout.directory))
            self._pending_changes[name] = next(self._change_numbers)

    def _run_uploads(self, stopped: threading.Event) -> None:
        is_reachable = True
        while not stopped.wait(0 if is_reachable and self._pending_changes else _RETRY_SECONDS):
            try:
                self._upload_changes()
                is_reachable = True
            except Exception as error:
                if isinstance(error, LeaseLostError) or not isinstance(error, StoreError):
                    self._upload_error = error
                    return
                if is_reachable:
                    self._on_note(f"{error}. The sweep continues, and the upload is retried")
                is_reachable = False

    def _finish_uploads(self) -> None:
        try:
            while self._pending_changes or self._obsolete_objects:
                self._upload_changes()
            self._lease.verify()
        except LeaseLostError:
            raise
        except StoreError as error:
            raise StoreError(
                f"{error}. The results are safe in {self.layout.directory}, and a launch on this "
                "machine uploads them"
            ) from None

    def _upload_changes(self) -> None:
        """Apply the pending changes in an order in which every intermediate state is valid."""
        self._lease.verify()
        with self._changes_lock:  # So that this inventory names only parts among these changes.
            changes, inventory = dict(self._pending_changes), self._read_file(INVENTORY_NAME)
        deleted_names = []

        def upload(name: str) -> None:
            content = inventory if name == INVENTORY_NAME else self._read_file(name)
            if content is None:
                deleted_names.append(name)
                return
            object_name = object_store.get_object_name(name, self._lease.launch_id)
            self._client.write(object_name, content)
            self._set_object_name(name, object_name, changes[name])

        names = sorted(changes.keys() - {MANIFEST_NAME, INVENTORY_NAME})
        run_parts = [name for name in names if name.startswith("runs/")]
        event_files = [name for name in names if name.startswith("tensorboard/")]
        # The manifest describes the runs, and a run must not appear before its curves and weights.
        run_concurrently(upload, changes.keys() & {MANIFEST_NAME})
        run_concurrently(upload, set(names).difference(run_parts, event_files))
        for name in (*run_parts, *(changes.keys() & {INVENTORY_NAME})):
            upload(name)
        run_concurrently(upload, event_files[:_MAX_EVENT_FILES_PER_PASS])
        for name in deleted_names:
            self._set_object_name(name, None, changes[name])
        self._delete_obsolete_objects()

    def _read_file(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.layout.directory / name).read_bytes()
        return None

    def _set_object_name(self, name: str, object_name: str | None, change_number: int) -> None:
        """Record that a change is applied. `object_name` is None for a deleted file."""
        with self._changes_lock:
            if previous_name := self._object_names.pop(name, None):
                self._obsolete_objects.add(previous_name)
            if object_name:
                self._object_names[name] = object_name
                self._obsolete_objects.discard(object_name)
            if self._pending_changes[name] == change_number:
                del self._pending_changes[name]

    def _delete_obsolete_objects(self) -> None:
        if not (object_names := set(self._obsolete_objects)):
            return
        # If this launch still owns the store, any later one inherits what replaces these objects.
        # A deletion is then harmless, however late it arrives.
        self._lease.verify()
        run_parts = {name for name in object_names if name.startswith("runs/")}
        for group in (run_parts, object_names - run_parts):  # A run goes before its curves.
            run_concurrently(self._client.remove, group)
        self._obsolete_objects -= object_names


def _is_corrupt_copy(local: bytes, remote: bytes) -> bool:
    """Return whether the mirror's version of a file is corrupt, and the uploaded one is valid."""
    return has_valid_checksum(remote) and not has_valid_checksum(local)
