"""A client of Ray's Jobs API. A job runs on the head, and outlives the process that submits it."""

import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cluster import job_payload, ray_compat
from cluster.address import CONNECT_TIMEOUT_SECONDS, Address, ConnectionMode
from cluster.connection import (
    check_prerequisites,
    create_protocol_error,
    create_runtime_env,
    create_token_error,
)
from cluster.errors import ClusterError

_LABEL_KEY = "gfsl-sweep"  # The metadata key that marks this project's jobs.
_POLL_SECONDS = 1.0
_REQUEST_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 60
_SIGTERM_EXIT_CODE = 143
_JOB_ENVIRONMENT = {
    # By default, Ray kills a stopped job after 3 s, which may be before it has stored its results.
    "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_TIMEOUT_SECONDS),
    "PYTHONUNBUFFERED": "1",
}


class JobClient:
    """Submits, lists, follows and stops jobs. Every failure raises `ClusterError`."""

    def __init__(self, address: Address) -> None:
        if address.mode is not ConnectionMode.JOBS:
            raise ClusterError(
                "jobs need the head's Jobs API, as in "
                f"http://{address.host}:{ConnectionMode.JOBS.value}"
            )
        self.address = address
        address.check_connection()
        check_prerequisites(address)
        from ray.exceptions import AuthenticationError

        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # They would override `address`.
            os.environ.pop(name, None)
        logging.disable(logging.WARNING)
        try:
            self._client = ray_compat.create_job_client(
                str(address), CONNECT_TIMEOUT_SECONDS, _REQUEST_TIMEOUT_SECONDS
            )
        except AuthenticationError:
            raise create_token_error(address) from None
        except (OSError, RuntimeError, ValueError, KeyError):
            raise create_protocol_error(address) from None

    def submit(self, module: str, directory: Path, code: Sequence[Path], label: str) -> str:
        """Submit a job, and return its id.

        Args:
            module: The name of the module to run as `__main__`.
            directory: The job's working directory is a copy of it. No other node receives it.
            code: The package directories that the job imports. They must include `cluster`.
            label: The text that `list_jobs` returns for the job.
        """
        with tempfile.TemporaryDirectory() as temp_directory:
            chunks = job_payload.write_chunks(directory, Path(temp_directory))
            runtime_env = create_runtime_env([*code, *chunks]) | {"env_vars": _JOB_ENVIRONMENT}
            with self._translate_errors():
                return self._client.submit_job(
                    entrypoint=f"exec python -P -m {job_payload.__name__} {module}",
                    submission_id=f"gfsl-{secrets.token_hex(4)}",
                    runtime_env=runtime_env,
                    metadata={_LABEL_KEY: label},
                )

    def list_jobs(self) -> list[tuple[str, str, str]]:
        """Return the id, state and label of each job of this project, oldest first."""
        with self._translate_errors():
            jobs = sorted(self._client.list_jobs(), key=lambda job: job.start_time or 0)
        return [
            (job.submission_id, job.status.value.lower(), job.metadata[_LABEL_KEY])
            for job in jobs
            if job.submission_id and job.metadata and _LABEL_KEY in job.metadata
        ]

    def follow(self, job_id: str, on_output: Callable[[str], None]) -> int:
        """Pass all of the job's output to `on_output` until it exits, and return its exit code."""
        offset = 0
        while True:
            with self._translate_errors():
                info, output = self._client.get_job_info(job_id), self._client.get_job_logs(job_id)
            on_output(output[offset:])
            offset = max(offset, len(output))
            if info.status.value == "STOPPED":
                return _SIGTERM_EXIT_CODE
            if info.status.is_terminal():
                if info.driver_exit_code is None or info.driver_exit_code < 0:
                    reason = str(info.message).splitlines()[0]
                    raise ClusterError(f"job {job_id} was lost: {reason}")
                return int(info.driver_exit_code)
            time.sleep(_POLL_SECONDS)

    def stop(self, job_id: str) -> None:
        """Stop the job, and wait until it has exited."""
        timeout_seconds = 2 * _STOP_TIMEOUT_SECONDS
        with self._translate_errors():
            self._client.stop_job(job_id)
            for _ in range(round(timeout_seconds / _POLL_SECONDS)):
                if self._client.get_job_status(job_id).is_terminal():
                    return
                time.sleep(_POLL_SECONDS)
        raise ClusterError(f"job {job_id} did not stop within {timeout_seconds} s")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        import requests

        try:
            yield
        except requests.RequestException:
            raise ClusterError(f"lost {self.address}. Its jobs may still be running") from None
        except RuntimeError as error:
            raise ClusterError(f"{self.address} returned an error: {error}") from None
