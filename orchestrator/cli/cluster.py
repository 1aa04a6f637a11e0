"""The command groups `cluster` and `job`."""

import os
import re
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cluster.address import Address, ConnectionMode, find_cluster
from cluster.errors import ClusterError
from gfsl.errors import InputError
from orchestrator.api import defer_signals
from orchestrator.cli import parameters
from orchestrator.cli.launch import validate_launch_arguments

if TYPE_CHECKING:
    from cluster.inventory import NodeInfo, Versions
    from cluster.nodes import NodeConfig
    from orchestrator.execution.job import Job

_GIB_PER_CPU = 4
_MAX_COUNT = 100_000
_MAX_PORT = 65_535
# The variables that a Slurm script records. They locate data and code, and hold no credentials.
_SLURM_VARIABLES = ("GFSL_DATA", "XDG_CACHE_HOME", "PYTHONPATH", "LD_LIBRARY_PATH")


def _create_integer_option(
    name: str, minimum: int, help_text: str, default: int | None = None, maximum: int = _MAX_COUNT
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    bounds = click.IntRange(minimum, maximum)
    return click.option(
        name, metavar="N", type=bounds, default=default, show_default=True, help=help_text
    )


def _create_pattern_type(pattern: str, description: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise click.BadParameter(f"expected {description}, got {text!r}.")
        return text.strip()

    return convert


def _add_node_options(command: Callable[..., Any]) -> Callable[..., Any]:
    memory_help = f"GiB of memory per node.  [default: {_GIB_PER_CPU} per CPU]"
    for option in (
        _create_integer_option("--memory", 1, memory_help),
        _create_integer_option("--gpus-per-node", 0, "GPUs per node.", default=0),
        _create_integer_option("--cpus-per-node", 1, "CPUs per node.", default=8),
        _create_integer_option("--nodes", 1, "The node count.", default=2),
    ):
        command = option(command)
    return command


@click.group("cluster", cls=parameters.Group)
def cluster_group() -> None:
    """Manage Ray nodes, or print files for Slurm and KubeRay."""


@cluster_group.command("up")
@click.option("--address", metavar="HOST:PORT", help="The head to join.")
@click.option(
    "--host", metavar="IP", help="The address at which other nodes connect.  [default: detected]"
)
@click.option("--block", is_flag=True, help="Keep running, and stop the node on Ctrl-C or SIGTERM.")
@_create_integer_option("--cpus", 0, "The CPUs to offer.  [default: all]")
@_create_integer_option("--gpus", 0, "The GPUs to offer.  [default: all]")
@_create_integer_option(
    "--port", 1, f"The head's port.  [default: {ConnectionMode.GCS.value}]", maximum=_MAX_PORT
)
@_create_integer_option(
    "--client-port",
    0,
    f"The port for ray://. 0 disables it.  [default: {ConnectionMode.CLIENT.value}]",
    maximum=_MAX_PORT,
)
@_create_integer_option(
    "--jobs-port",
    0,
    f"The port for http://. 0 disables it.  [default: {ConnectionMode.JOBS.value}]",
    maximum=_MAX_PORT,
)
def bring_node_up(
    address: str | None,
    host: str | None,
    block: bool,
    cpus: int | None,
    gpus: int | None,
    port: int | None,
    client_port: int | None,
    jobs_port: int | None,
) -> int:
    """Start a head on this machine, or with --address join one."""
    from cluster.nodes import run_node

    requested_ports = {
        ConnectionMode.GCS: port,
        ConnectionMode.CLIENT: client_port,
        ConnectionMode.JOBS: jobs_port,
    }
    config = _create_node_config(address, host, requested_ports, cpus, gpus)
    with defer_signals() as received_signals, run_node(config, detach=not block) as node:
        if received_signals:
            node.stop()
            return 128 + received_signals[0]
        # The Slurm script reads the address from the end of this line.
        prefix = "The head is up at" if node.is_head else f"{config.ip} has joined"
        print(f"{prefix} {node.address}", flush=True)
        if node.is_head and not block:
            _print_connection_hints(config)
        while block and not received_signals:
            if not node.list_processes():
                raise ClusterError("the node has exited, or its head has")
            time.sleep(0.5)
    return 0


def _create_node_config(
    address: str | None,
    host: str | None,
    requested_ports: Mapping[ConnectionMode, int | None],
    cpus: int | None,
    gpus: int | None,
) -> "NodeConfig":
    from cluster.nodes import NodeConfig, detect_node_ip, resolve_local_ip

    ip = resolve_local_ip(host) if host else None
    if address is not None:
        head = Address.parse(address)
        if head.mode is not ConnectionMode.GCS or any(requested_ports.values()):
            raise InputError("a node joins with --address HOST:PORT, and takes no port options")
        local_ip, head_ip = head.check_connection()
        return NodeConfig(ip or local_ip, Address(head_ip, head.port), {}, cpus, gpus)
    for mode, port in requested_ports.items():
        if port and not mode.is_installed:
            raise InputError(f"port {port} needs the extra 'remote': pip install '.[remote]'")
    ports = {
        mode: port or mode.value
        for mode, port in requested_ports.items()
        if port != 0 and mode.is_installed
    }
    if len(set(ports.values())) < len(ports):
        raise InputError(
            f"--port, --client-port and --jobs-port must differ, got {list(ports.values())}"
        )
    return NodeConfig(ip or detect_node_ip(), None, ports, cpus, gpus)


def _print_connection_hints(config: "NodeConfig") -> None:
    templates = {
        ConnectionMode.GCS: "To add a node:      gfsl-sweep cluster up --address {}",
        ConnectionMode.CLIENT: "To launch remotely: gfsl-sweep launch SPEC --address ray://{}",
        ConnectionMode.JOBS: "To submit a job:    gfsl-sweep launch SPEC --address http://{}",
    }
    print("To launch locally:  gfsl-sweep launch SPEC --address auto")
    for mode, port in config.ports.items():
        print(templates[mode].format(Address(config.ip, port)))
    print("Other machines need this machine's token, which is in ~/.ray/auth_token by default.")


@cluster_group.command("down")
def bring_nodes_down() -> None:
    """Stop the nodes that `cluster up` started on this machine."""
    from cluster.nodes import list_managed_nodes
    from orchestrator.reporting.text import format_count

    running_count = 0
    for node in list_managed_nodes():
        running_count += bool(node.list_processes())
        node.stop()
    if running_count:
        print(f"Stopped {format_count(running_count, 'node')}.")
    else:
        print("No node of `cluster up` is running on this machine.")


@cluster_group.command("check")
@click.option(
    "--address",
    metavar="ADDRESS",
    help="auto, HOST:PORT, ray://HOST:PORT or local.  [default: $RAY_ADDRESS, else auto]",
)
def check_cluster(address: str | None) -> int:
    """Show each node's resources and versions, and any mismatch."""
    from cluster.driver import start_driver
    from cluster.inventory import list_nodes
    from orchestrator.console.output import print_note, print_table
    from orchestrator.requirements import get_package_directories, get_requirements

    head, requirements = find_cluster(address, default="auto"), get_requirements()
    if head and head.mode is ConnectionMode.JOBS:
        raise InputError(f"check needs --address {head.host}:PORT or ray://{head.host}:PORT")
    with start_driver(head, get_package_directories()) as driver:
        nodes = driver.call(partial(list_nodes, list(requirements.versions), check_gpus=True))
    packages = requirements.version_matched
    local_versions = [requirements.versions[name] for name in packages]
    print_table(
        ["node", "CPUs", "GPUs", "GPU model", "GiB", *packages],
        [
            ("this machine", None, None, None, None, *local_versions),
            *(_create_node_row(node, packages) for node in nodes),
        ],
    )
    for node in nodes:
        if node.cuda_problem:
            print_note(f"the GPUs of {node.name} cannot be used: {node.cuda_problem}")
    exit_code = 0
    for node in nodes:
        problems = requirements.find_mismatches(node.versions) if node.versions else ["no response"]
        if problems:
            print(f"Mismatch on {node.name}: {', '.join(problems)}.")
            exit_code = 1
    if not exit_code:
        print("Every node matches this machine.")
    return exit_code


def _create_node_row(node: "NodeInfo", packages: Collection[str]) -> tuple[object, ...]:
    resources, versions = node.resources, node.versions or dict.fromkeys(packages, "?")
    gpu_models = [key.partition(":")[2] for key in resources if key.startswith("accelerator_type:")]
    return (
        node.name,
        resources.get("CPU", 0),
        resources.get("GPU", 0),
        " ".join(gpu_models),
        round(resources.get("memory", 0) / 2**30, 1),
        *(versions[name] or "-" for name in packages),
    )


_SLURM_NAME = _create_pattern_type(r"[\w.,@+-]+", "a single word")


@cluster_group.command("slurm", context_settings={"ignore_unknown_options": True})
@_add_node_options
@click.option(
    "--time",
    "time_limit",
    metavar="TIME",
    type=_create_pattern_type(r"(\d+-)?\d+(:\d+){0,2}", "an sbatch time such as 12:00:00"),
    default="12:00:00",
    show_default=True,
    help="The time limit of the Slurm job.",
)
@click.option("--partition", metavar="NAME", type=_SLURM_NAME, help="The Slurm partition.")
@click.option("--account", metavar="NAME", type=_SLURM_NAME, help="The Slurm account.")
@click.argument(
    "launch_arguments",
    metavar="SPEC [LAUNCH ARGUMENTS]...",
    nargs=-1,
    type=click.UNPROCESSED,
    shell_complete=parameters.complete_spec,
)
def print_slurm_script(
    nodes: int,
    cpus_per_node: int,
    gpus_per_node: int,
    memory: int | None,
    launch_arguments: Sequence[str],
    time_limit: str,
    partition: str | None,
    account: str | None,
) -> None:
    """Print a batch script for sbatch.

    SPEC and all other arguments are passed to `launch`.
    """
    from cluster.slurm import SlurmJobConfig, create_batch_script

    # Invalid input must fail now, not after hours in the queue.
    launch_values = validate_launch_arguments(launch_arguments)
    if launch_values["address"] or launch_values["detach"]:
        raise InputError("the script starts a cluster, so it takes no --address or --detach")
    memory_gib = memory or _GIB_PER_CPU * cpus_per_node
    job = SlurmJobConfig(
        nodes, cpus_per_node, gpus_per_node, memory_gib, time_limit, partition, account
    )
    environment = {name: os.environ[name] for name in _SLURM_VARIABLES if os.environ.get(name)}
    program = [sys.executable, "-P", "-m", "orchestrator.cli.main"]
    print(create_batch_script(job, program, launch_arguments, Path.cwd(), environment), end="")


@cluster_group.command("kuberay")
@_add_node_options
@click.option(
    "--name",
    metavar="NAME",
    type=_create_pattern_type(
        r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "at most 40 lowercase letters, digits and hyphens"
    ),
    default="gfsl-sweep",
    show_default=True,
    help="The name of the RayCluster.",
)
@click.option(
    "--image",
    metavar="IMAGE",
    help="An image that has the dependencies.  [default: Ray's, in which pip installs them]",
)
def print_kuberay_manifest(
    nodes: int,
    cpus_per_node: int,
    gpus_per_node: int,
    memory: int | None,
    name: str,
    image: str | None,
) -> None:
    """Print a RayCluster manifest for kubectl."""
    from ruamel.yaml import YAML

    from cluster.kuberay import WorkerGroupConfig, create_manifest

    memory_gib = memory or _GIB_PER_CPU * cpus_per_node
    workers = WorkerGroupConfig(nodes, cpus_per_node, gpus_per_node, memory_gib)
    yaml = YAML()
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(create_manifest(name, image, _get_dependency_versions(), workers), sys.stdout)


def _get_dependency_versions() -> "Versions":
    """Return the installed versions of the packages that nodes need or the project declares."""
    from importlib import metadata

    from cluster.inventory import get_installed_versions
    from orchestrator.requirements import get_requirements

    declared_names = [
        re.split(r"[^\w.-]", requirement)[0]
        for requirement in metadata.requires("gfsl-sweep") or ()
        if "extra ==" not in requirement
    ]
    # Distribution names are case-insensitive.
    names = map(str.lower, [*get_requirements().versions, *declared_names])
    return get_installed_versions(list(dict.fromkeys(names)))


@click.group("job", cls=parameters.Group)
def job_group() -> None:
    """Manage the sweeps that were submitted to an http:// address."""


_job_id_argument = click.argument("job_id", metavar="ID")
_jobs_address_option = click.option(
    "--address", metavar="ADDRESS", help="http://HOST:8265  [default: $RAY_ADDRESS]"
)


@job_group.command("list")
@_jobs_address_option
def list_jobs(address: str | None) -> None:
    """List the cluster's jobs."""
    from cluster.jobs import JobClient
    from orchestrator.console.output import print_table

    print_table(["job", "state", "out"], JobClient(_require_address(address)).list_jobs())


@job_group.command("follow")
@_job_id_argument
@_jobs_address_option
def follow_job(job_id: str, address: str | None) -> int:
    """Show a job's output until it ends, and exit with its code.

    ID is the id that `launch` and `job list` show.
    """
    from orchestrator.console import launch as display

    return display.follow_job(_find_job(job_id, address))


@job_group.command("stop")
@_job_id_argument
@_jobs_address_option
def stop_job(job_id: str, address: str | None) -> None:
    """Stop a job, which stores its finished runs.

    ID is the id that `launch` and `job list` show.
    """
    _find_job(job_id, address).client.stop(job_id)
    print(f"Job {job_id} has stopped. Launch the sweep again to resume.")


def _require_address(address: str | None) -> Address:
    if (head := find_cluster(address)) is None:
        raise InputError("pass the cluster's --address, as in http://HOST:8265")
    return head


def _find_job(job_id: str, address: str | None) -> "Job":
    from cluster.jobs import JobClient
    from orchestrator.execution.job import Job

    client = JobClient(_require_address(address))
    if job_id not in (known_id for known_id, *_ in client.list_jobs()):
        raise InputError(f"{client.address} has no job '{job_id}'. See `gfsl-sweep job list`.")
    return Job(client, job_id)


COMMANDS = (cluster_group, job_group)
