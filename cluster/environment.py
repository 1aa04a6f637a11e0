"""Ray's environment variables and temporary directories: no usage reports and no probes."""

import contextlib
import os
import shutil
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from cluster import ray_compat

# Prefixes of the temporary directories of a launch and of `cluster up`. They ignore TMPDIR,
# because they hold Ray's sockets, and a socket's path is limited to 107 bytes.
LAUNCH_DIRECTORY_PREFIX = "/tmp/gfsl-ray-"
NODE_DIRECTORY_PREFIX = "/tmp/gfsl-node-"

# A head's Ray Client proxy forks for each client. gRPC's fork handlers restart its threads in the
# child, which then sometimes crashes before it executes the client's server.
GRPC_ENVIRONMENT = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
# A driver process starts with these. Ray's threads read the environment, so adding or removing a
# variable later can crash the process.
TUNE_ENVIRONMENT = {
    # Tune's logs, snapshots and Ctrl-C handling would describe workers, not runs.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # The caller limits the number of trials.
}
_RAY_ENVIRONMENT = {
    **GRPC_ENVIRONMENT,
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head posts one report even when reports are disabled.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    # Under `uv run`, Ray would upload the working directory and reinstall it for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise SIGTERM prints a native stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Otherwise a call after a lost connection starts a new Ray, with none of these settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Otherwise every node starts a process for each core, whether or not a sweep needs it.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_USER_HOME_VARIABLE = "GFSL_USER_HOME"


def create_temp_directory(prefix: str = LAUNCH_DIRECTORY_PREFIX) -> Path:
    return Path(tempfile.mkdtemp(prefix=prefix))


def remove_temp_directory(temp_directory: Path) -> None:
    shutil.rmtree(temp_directory, ignore_errors=True)


def get_ray_directory(temp_directory: Path) -> str:
    """Return a subdirectory for Ray, which makes it world-writable. The parent serves as `HOME`."""
    return str(temp_directory / "ray")


def prepare_ray_process(temp_directory: Path, *, loopback: bool) -> None:
    """Configure this process and its future children for Ray. Call it before Ray is imported.

    Args:
        temp_directory: Becomes `HOME` and the working directory.
        loopback: Whether Ray must use 127.0.0.1 instead of the address of the default route.
    """
    user_home = Path.home()
    (temp_directory / ".ray").symlink_to(user_home / ".ray")  # Holds the user's token.
    # Without this file, Ray queries cloud metadata addresses.
    (temp_directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        _RAY_ENVIRONMENT,
        HOME=str(temp_directory),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0" if loopback else "1",
    )
    os.environ.setdefault(_USER_HOME_VARIABLE, str(user_home))
    os.environ.setdefault("TRITON_HOME", str(user_home))  # Compiled kernels outlive the launch.
    # Workers import from the working directory, where the user's files could shadow modules.
    os.chdir(temp_directory)
    ray_compat.patch_process(loopback=loopback)


@contextlib.contextmanager
def use_user_home() -> Iterator[None]:
    """Restore the user's `HOME` within the block, in a process that Ray started."""
    with set_environment({"HOME": os.environ.get(_USER_HOME_VARIABLE) or str(Path.home())}):
        yield


@contextlib.contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables within the block."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
