"""Kills processes and nodes of a real sweep at random, and compares it with an uninterrupted one.

    sudo .venv/bin/python -m tests.integration.soak [KILL_COUNT] [SEED]

Three nodes and a laptop, each in its own namespaces. A sweep that ends early gets more trials.
"""

import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers.cluster_fixture import OUTPUT_DIRECTORY, start_cluster, write_sweep_files
from tests.helpers.network_namespaces import wait_for_exit, wait_until
from tests.helpers.sweeps import TOY_SPEC, assert_complete, read_runs

TARGET_WEIGHTS = {
    "launch": 5,
    "driver": 2,
    "worker": 6,
    "node": 3,
    "head": 2,
}  # With their weights.
TRIAL_INCREMENT = 40
_HEAD_OPTIONS = "--cpus", 0, "--jobs-port", 0
_NODE_COUNT = 2


class Soak:
    def __init__(self, cluster, rng):
        self.cluster, self.rng = cluster, rng
        self.laptop, self.trials = cluster.laptop, TRIAL_INCREMENT
        self.stored_ids, self.kills, self.exit_codes = set(), Counter(), Counter()
        write_sweep_files(self.laptop, TOY_SPEC.replace("toy.npz", "data/toy.npz"))
        self.nodes = self._add_nodes(_NODE_COUNT)
        self.launch = self._start_launch()

    def kill_random_target(self):
        """Half of the kills wait for a new result, since start-up is most of a launch."""
        if self.rng.random() < 0.5:
            wait_until(lambda: self._check_store() or self.launch.poll() is not None)
            time.sleep(self.rng.uniform(0, 2))
        else:
            time.sleep(self.rng.uniform(0, 15))
        if self.launch.poll() is not None:
            self._wait_for_launch(0)
            self.trials += TRIAL_INCREMENT
            self.launch = self._start_launch()
            return
        (target,) = self.rng.choices(list(TARGET_WEIGHTS), list(TARGET_WEIGHTS.values()))
        if getattr(self, f"_kill_{target}")():
            self.kills[target] += 1
            print(
                f"{self.kills.total():3} {target:9} {len(self.stored_ids):,} runs stored",
                flush=True,
            )

    def verify_results(self):
        self._wait_for_launch(0)
        self.laptop.run(
            *self._create_command(Path("reference")), "--address", "local", timeout_seconds=3600
        )
        budget = 2 * 2 * self.trials
        interrupted, reference = (
            assert_complete(self.laptop.path(out), budget).set_index("run_id").sort_index()
            for out in (OUTPUT_DIRECTORY, "reference")
        )
        varying_columns = [
            "val_acc",
            "test_acc",
            "test_ci95",
            "seconds",
            "pack_size",
            "host",
            "finished_at",
        ]
        assert interrupted.drop(columns=varying_columns).equals(
            reference.drop(columns=varying_columns)
        )
        assert set(interrupted.status) == {"done"}
        equal_count = (
            (interrupted[varying_columns[:2]] == reference[varying_columns[:2]]).all(axis=1).sum()
        )
        print(f"Kills: {dict(self.kills)}. Exit codes: {dict(self.exit_codes)}.")
        print(
            f"The same {budget:,} runs as without kills, {equal_count:,} of them with equal scores."
        )

    def _kill_launch(self):
        return self._kill_one([self.laptop], "bin/gfsl-sweep") and self._restart_launch(None)

    def _kill_driver(self):
        hosts, name = [self.laptop], "cluster.driver"
        if self.scheme == "ray" and self.rng.random() < 0.5:
            hosts, name = [self.cluster.head], "ray::RemoteDriverActor"
        return self._kill_one(hosts, name) and self._restart_launch(0, 2)

    def _kill_worker(self):
        return self._kill_one(self.nodes, "ray::PackWorker")

    def _kill_node(self):
        self.nodes.pop(self.rng.randrange(_NODE_COUNT)).kill()
        self.nodes += self._add_nodes(1)
        return True

    def _kill_head(self):
        self.cluster.head.kill()
        self._wait_for_launch(0, 2)
        for node in self.nodes:
            node.kill()
        self.cluster.head = self.cluster.add_host("head")
        self.cluster.start_head(*_HEAD_OPTIONS)
        self.nodes = self._add_nodes(_NODE_COUNT)
        self.launch = self._start_launch()
        return True

    def _kill_one(self, hosts, name):
        processes = [p for host in hosts for p in host.processes(name)]
        with suppress(IndexError, psutil.NoSuchProcess):
            self.rng.choice(processes).kill()
            return True
        return False

    def _add_nodes(self, count):
        return self.cluster.join(*(f"node{self.rng.randrange(10**6)}" for _ in range(count)))

    def _create_command(self, out):
        return "gfsl-sweep", "launch", "a.yaml", f"search.trials={self.trials}", "--out", out

    def _start_launch(self):
        self.scheme = self.rng.choice(["", "ray"])
        return self.laptop.start(
            *self._create_command(OUTPUT_DIRECTORY), "--address", self.cluster.address(self.scheme)
        )

    def _restart_launch(self, *codes):
        self._wait_for_launch(*codes)
        self.launch = self._start_launch()
        return True

    def _wait_for_launch(self, *codes):
        completed = wait_for_exit(self.launch, None)
        self.exit_codes[completed.returncode] += 1
        print(completed.stderr, end="")
        assert None in codes or completed.returncode in codes, completed
        assert "Traceback" not in completed.stderr
        self._check_store()

    def _check_store(self):
        """Return whether there are new runs, and assert that none was lost or duplicated."""
        with suppress(FileNotFoundError):  # At the start, and in a compaction.
            runs = read_runs(self.laptop.path(OUTPUT_DIRECTORY)).get("run_id", ())
            previous_ids, self.stored_ids = self.stored_ids, set(runs)
            assert previous_ids <= self.stored_ids and len(runs) == len(self.stored_ids)
            return previous_ids < self.stored_ids
        return False


def main(kill_count=50, seed=0):
    with start_cluster(*_HEAD_OPTIONS) as cluster:
        soak = Soak(cluster, random.Random(seed))
        while soak.kills.total() < kill_count:
            soak.kill_random_target()
        soak.verify_results()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
