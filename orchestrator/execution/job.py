"""Sends a planned launch to a cluster's head as a Ray job, and reads it there.

The head imports this module before its packages are checked, so it has no heavy import.
"""

import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cluster.address import Address
from cluster.errors import ClusterError
from orchestrator.paths import Uri
from orchestrator.requirements import get_package_directories, get_requirements

if TYPE_CHECKING:
    from cluster.jobs import JobClient
    from orchestrator.execution.launcher import ExecutionConfig
    from orchestrator.planning.plan import Plan

_ENTRY_MODULE = "orchestrator.cli.job_entry"
_REQUEST_FILE = "request.pickle"


@dataclass(frozen=True)
class LaunchRequest:
    """A launch that has been validated and planned, with its data loaded."""

    plan: "Plan"
    out: Path | Uri
    config: "ExecutionConfig"
    retry_failed: bool


@dataclass(frozen=True)
class Job:
    client: "JobClient"
    job_id: str


def submit_request(request: LaunchRequest, address: Address) -> Job:
    """Upload `request` and this project's code to the Jobs API at `address`, and start the job."""
    from cluster.jobs import JobClient

    client = JobClient(address)
    with tempfile.TemporaryDirectory() as directory:
        # Two pickles: the second may not load on a head that fails the check of the first.
        with Path(directory, _REQUEST_FILE).open("wb") as file:
            pickle.dump(get_requirements(), file, pickle.HIGHEST_PROTOCOL)
            pickle.dump(request, file, pickle.HIGHEST_PROTOCOL)
        packages = get_package_directories()
        job_id = client.submit(_ENTRY_MODULE, Path(directory), packages, str(request.out))
    return Job(client, job_id)


def read_request() -> LaunchRequest:
    """Read the request in a job's working directory.

    Raises:
        ClusterError: If the head's packages do not match those of the client.
    """
    with Path(_REQUEST_FILE).open("rb") as file:
        if mismatches := pickle.load(file).find_local_mismatches():
            raise ClusterError(f"the head does not match your machine: {', '.join(mismatches)}")
        request: LaunchRequest = pickle.load(file)
    return request


def raise_for_job_status(job: Job, exit_code: int) -> None:
    """Raise what the launch raised on the head. The Jobs API reports only its exit code.

    Raises:
        KeyboardInterrupt: If the job was stopped by a signal.
        ClusterError: If the job ended with an error. Failed runs are not an error.
    """
    if exit_code > 128:
        raise KeyboardInterrupt
    if exit_code == 2:
        raise ClusterError(f"job {job.job_id} failed with the error in its output")
