"""Shows the behaviour of Ray that `cluster.ray_compat.patch_tune` avoids.

    sudo .venv/bin/python -m tests.integration.placement_group_leak

A driver creates a placement group just after its node has left, as Tune may when a launch is
killed. Run this on a new Ray release: if no core stays reserved, the patch is no longer needed.
"""

import time

from tests.helpers.cluster_fixture import start_cluster

_DRIVER_SCRIPT = """
import os, sys
from contextlib import ExitStack
from cluster.address import Address
from cluster.connection import connect_to_cluster
from cluster.environment import create_temp_directory

cleanup = ExitStack()
connect_to_cluster(Address.parse(sys.argv[1]), [], create_temp_directory(), cleanup)
import ray

print(ray.available_resources().get("CPU", 0), flush=True)
cleanup.close()
if sys.argv[2:]:
    ray.util.placement_group([{"CPU": 1}])
os._exit(0)
"""


def main():
    with start_cluster("--cpus", 2, "--jobs-port", 0, "--client-port", 0) as cluster:
        command = "python", "-c", _DRIVER_SCRIPT, cluster.address()
        before = cluster.laptop.run(*command, "create-group").stdout.strip()
        cluster.laptop.kill_processes()
        time.sleep(30)
        after = cluster.laptop.run(*command).stdout.strip()
    print(f"Free cores before the driver: {before}. 30 s after its exit: {after}.")


if __name__ == "__main__":
    main()
