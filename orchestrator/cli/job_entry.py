"""The entry point of a job. It runs on the head, and executes a launch that a client planned."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from cluster.address import find_cluster
from cluster.environment import use_user_home
from orchestrator import api
from orchestrator.cli.launch import get_exit_code
from orchestrator.cli.main import run_with_exit_code
from orchestrator.execution.job import read_request


def _run_job() -> int:
    start_time = time.monotonic()
    request = read_request()
    # Imported after `read_request` has checked that the head has the dependencies.
    from orchestrator.console.launch import print_result, show_progress
    from orchestrator.console.output import print_note

    with use_user_home():
        os.chdir(Path.home())  # The job's working directory is deleted when the job ends.
        request = replace(request, config=replace(request.config, address=find_cluster("auto")))
        result = api.execute_request(request, start_time, print_note, show_progress)
        print_result(result)
    return get_exit_code(result)


if __name__ == "__main__":
    sys.exit(run_with_exit_code(_run_job))
