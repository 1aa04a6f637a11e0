"""A cluster on test hosts, set up as docs/cluster.md describes."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.helpers.network_namespaces import HOME, Host, create_network, wait_for_exit
from tests.helpers.sweeps import read_runs
from tests.helpers.synthetic_data import create_node_dataset, write_npz

OUTPUT_DIRECTORY = Path("sweeps/a")
SPEC = """\
grid: {dataset: data/toy.npz, method: grace, shot: 3}
set: {hidden: 8, max_episodes: 2}
"""
TOKEN_PATH = ".ray/auth_token"
_ADDRESS_FORMATS = {"": "{}:6379", "ray": "ray://{}:10001", "http": "http://{}:8265"}


@dataclass
class ClusterFixture:
    add_host: Callable[[str], Host]
    head: Host
    laptop: Host  # Not a node. Only this host has the spec and the data.

    def address(self, scheme=""):
        return _ADDRESS_FORMATS[scheme].format(self.head.ip)

    def start_head(self, *options):
        self.head.run("gfsl-sweep", "cluster", "up", *options)
        self._copy_token(self.laptop)

    def join(self, *names, options=("--cpus", 1), prepare=lambda host: None):
        """Add a node for each name, and then hide the project's packages on it.

        Args:
            options: The options of `cluster up`.
            prepare: Called with each host before its node starts.
        """
        hosts = [self.add_host(name) for name in names]
        for host in hosts:
            self._copy_token(host)
            prepare(host)
        command = "gfsl-sweep", "cluster", "up", "--address", self.address(), *options
        for process in [host.start(*command) for host in hosts]:
            wait_for_exit(process)
        for host in hosts:
            host.uninstall()
        return hosts

    def _copy_token(self, host):
        host.write(TOKEN_PATH, self.head.path(TOKEN_PATH).read_text())


def get_stored_hosts(output_directory):
    """Return the names of the hosts that have trained a stored run."""
    if not any(output_directory.glob("runs/*")):
        return set()
    return set(read_runs(output_directory, "host").host)


def fake_package_version(host, package, version):
    """Return the environment variables with which Python on `host` reports `version`."""
    metadata = f"Name: {package}\nVersion: {version}\n"
    host.write(f"fake_packages/{package}-{version}.dist-info/METADATA", metadata)
    return {"PYTHONPATH": str(HOME / "fake_packages")}


def write_sweep_files(host, spec=SPEC):
    host.write("a.yaml", spec)
    host.path("data").mkdir(exist_ok=True)
    write_npz(host.path("data/toy.npz"), create_node_dataset())


@contextmanager
def start_cluster(*head_options, prepare_head=lambda host: None):
    """Yield a `ClusterFixture` whose head runs `cluster up` with `head_options`."""
    with create_network() as add_host:
        cluster = ClusterFixture(add_host, add_host("head"), add_host("laptop"))
        write_sweep_files(cluster.laptop)
        prepare_head(cluster.head)
        cluster.start_head(*head_options)
        yield cluster
