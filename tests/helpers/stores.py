"""Small stores that are written without training, and a launch that is suspended in an upload."""

import itertools
import os
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pandas as pd
from pyarrow import fs

from orchestrator.planning.plan import create_plan
from orchestrator.spec.loader import read_spec
from orchestrator.store import lease, synced_writer
from orchestrator.store.filesystem import ObjectStoreClient
from orchestrator.store.reader import open_sweep
from orchestrator.store.resume import create_manifest
from orchestrator.store.writer import SweepWriter
from tests.helpers.fake_search import create_search
from tests.helpers.sweeps import TOY_SPEC, create_fake_rows

# A name that breaks careless SQL quoting, globs, URIs and Hive partitioning.
DIRECTORY = Path("lr=0.1") / "it's [a] sweep* 100%"
# GRACE's validation scores by trial and seed: a tie, a failed run and an unfinished trial.
SCORES = [(0.6, 0.8), (0.7, 0.7), (0.99, None), (0.95,)]
MANIFEST = {"cells": {"cell": {"analyses": ["information"]}}, "parameters": {}}
WEIGHTS = Path("weights", f"{'a' * 16}.safetensors")


def create_toy_plan(*overrides):
    Path("a.yaml").write_text(TOY_SPEC)
    return create_plan(read_spec(Path("a.yaml"), overrides), Path(), None)


def write_store(plan, scores=SCORES):
    """Store runs of the plan's first cell in `DIRECTORY`, one in each part."""
    writer = SweepWriter(DIRECTORY)
    writer.begin(create_manifest(plan, writer.read_manifest(), {}))
    study = create_search(plan.cells[:1]).studies[plan.cells[0].name]
    (dataset,) = plan.datasets.values()
    for trial, trial_scores in enumerate(scores):
        for planned, score in zip(study.ask(), trial_scores, strict=False):
            test_acc = 0.1 * trial + 0.2 * planned.run.seed
            row, details = create_fake_rows(planned, score, test_acc, dataset.fingerprint)
            writer.append([row], details)
    return writer


def append_runs(writer, run_ids, host="here"):
    """Append one part with a run and a curve point for each of `run_ids`."""
    runs = [{"run_id": run_id, "host": host} for run_id in run_ids]
    writer.append(runs, {"curves": [{"run_id": run_id} for run_id in run_ids]})


def flip_bit(content, bit_index):
    changed = bytearray(content)
    changed[bit_index // 8] ^= 1 << bit_index % 8
    return bytes(changed)


def create_synced_writer(uri, cache_directory):
    """Return a writer on the machine that `cache_directory` stands for."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache_directory)):
        return synced_writer.SyncedSweepWriter(uri)


@contextmanager
def launch_into(writer):
    with writer.lock():
        writer.repair()
        writer.begin(MANIFEST)
        yield writer


def read_with_pandas(uri, table):
    filesystem, root = fs.FileSystem.from_uri(uri.text)
    return pd.read_parquet(f"{root}/{table}", filesystem=filesystem)


def check_takeover_race(uri, request_index):
    """Suspend a launch inside one of its requests, let another finish, and wake the first up.

    Args:
        uri: An empty location.
        request_index: Which of the first launch's writes and deletions is delayed.
    """
    suspended, woken = threading.Event(), threading.Event()
    request_numbers, writers_by_name = itertools.count(), {}

    def instrument(writer, is_suspended_launch=False):
        client = writer._client

        def send(request, name, *content):
            is_counted = not name.endswith(".lease") and not name.startswith(".")
            if is_suspended_launch and is_counted and next(request_numbers) == request_index:
                suspended.set()
            if is_suspended_launch and suspended.is_set():
                assert woken.wait(120)
            if content:
                assert writers_by_name.setdefault(name, writer) is writer, name
            request(client, name, *content)

        client.write = lambda *arguments: send(ObjectStoreClient.write, *arguments)
        client.remove = lambda name: send(ObjectStoreClient.remove, name)
        return writer

    def write_other_files(writer, content):
        for path in (WEIGHTS, Path("tensorboard/trial0/events.out.tfevents.00000001")):
            writer.layout.write(writer.layout.directory / path, content)

    def run_suspended_launch(writer):
        with suppress(lease.LeaseLostError), writer.lock():
            writer.remove_runs(["failed"])
            writer.begin(MANIFEST)
            write_other_files(writer, b"suspended")
            for run_id in ("a", "b"):
                append_runs(writer, [run_id], host="suspended")
        suspended.set()

    def assert_consistent():
        reader = open_sweep(uri)
        for table in ("runs", "curves"):
            run_ids = [run_id for (run_id,) in reader.query(f"SELECT run_id FROM {table}").rows]
            assert sorted(run_ids) == ["a", "b", "c", "kept"]
        assert reader.read(WEIGHTS) == b"successor"
        return reader.query("SELECT run_id, host FROM runs ORDER BY ALL").rows

    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(lease, "HEARTBEAT_SECONDS", 0.01))
        stack.callback(woken.set)
        with launch_into(instrument(create_synced_writer(uri, caches / "0"))) as writer:
            append_runs(writer, ["kept", "failed"])
        first_writer = instrument(create_synced_writer(uri, caches / "1"), True)
        thread = threading.Thread(target=run_suspended_launch, args=[first_writer])
        thread.start()
        assert suspended.wait(120)
        assert next(request_numbers) > request_index, "the launch made fewer requests"

        successor = instrument(create_synced_writer(uri, caches / "2"))
        stack.enter_context(mock.patch.object(lease, "_MAX_MISSED_HEARTBEATS", 0))
        with successor.lock():
            successor.repair()
            successor.remove_runs(["failed"])
            successor.begin(MANIFEST)
            stored_ids = {run["run_id"] for run in successor.read_runs_by_cell()[None]}
            write_other_files(successor, b"successor")
            append_runs(successor, sorted({"a", "b", "c"} - stored_ids))
        expected_runs = assert_consistent()
        woken.set()
        thread.join()
        assert assert_consistent() == expected_runs

        with launch_into(instrument(create_synced_writer(uri, caches / "1"))):
            pass
        assert assert_consistent() == expected_runs
        for table in ("runs", "curves"):
            assert sorted(read_with_pandas(uri, table).run_id) == ["a", "b", "c", "kept"]
